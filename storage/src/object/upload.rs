//! Writing behind. A queued key holds no memory, and an upload holds no pages while it waits.

use super::bucket::{Endpoint, REST};
use super::conditional::Condition;
use super::download::Occupant;
use super::failure::{Backoff, Failure};
use super::removal::wall_clock;
use super::{Description, OBJECT, ObjectTier, Target};
use crate::{Namespace, Storage, Value, envelope};
use object_store::Error;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tensortier_common::NamespaceKind;
use tensortier_common::wire::WriteOptions;
use tensortier_platform::{Cursor, Piece};
use tokio::sync::Semaphore;
use tokio::time::Instant;

const QUEUED_KEYS: usize = 65_536;
/// Each holds one part on the heap.
const UPLOADERS: usize = 8;
const PART_BYTES: u64 = 8 << 20;
/// S3 allows 10,000.
const MAX_PARTS: u64 = 9000;

/// S3 may throttle for minutes while it scales a prefix. Past this, the queue moves on.
const THROTTLE_PATIENCE: Duration = Duration::from_secs(120);
/// A write that another has overtaken finds out why, and needs a further try only after a removal.
const TRIES: usize = 3;
/// What a queued key takes of the heap beside its bytes.
const QUEUED_BYTES: u64 = 160;

struct Queued {
    namespace: Arc<str>,
    key: Vec<u8>,
    since: Instant,
    /// By the wall clock.
    put_at: u64,
}

#[derive(Default)]
struct Waiting {
    keys: VecDeque<Queued>,
    bytes: u64,
}

enum Upload {
    Written,
    /// The bucket has the key from an earlier put.
    Needless,
    /// The value has been evicted or removed, or its place cannot be had.
    Dropped,
}

pub struct Queue {
    waiting: Mutex<Waiting>,
    max_bytes: u64,
    available: Semaphore,
    /// Queued or being uploaded.
    pending: AtomicU64,
    /// When the unbroken run of failed uploads began.
    failing_since: Mutex<Option<Instant>>,
}

impl Queue {
    pub fn new(max_bytes: u64) -> Self {
        let (waiting, pending, failing_since) = Default::default();
        Self { waiting, max_bytes, available: Semaphore::new(0), pending, failing_since }
    }

    /// Returns false if the queue is full.
    fn push(&self, queued: Queued) -> bool {
        let mut waiting = self.waiting.lock();
        let bytes = waiting.bytes + QUEUED_BYTES + queued.key.len() as u64;
        if waiting.keys.len() == QUEUED_KEYS || bytes > self.max_bytes {
            return false;
        }
        waiting.bytes = bytes;
        waiting.keys.push_back(queued);
        self.pending.fetch_add(1, Ordering::Relaxed);
        self.available.add_permits(1);
        true
    }

    async fn pop(&self) -> Queued {
        self.available.acquire().await.expect("it is never closed").forget();
        let mut waiting = self.waiting.lock();
        let queued = waiting.keys.pop_front().expect("there is one for each permit");
        waiting.bytes -= QUEUED_BYTES + queued.key.len() as u64;
        queued
    }

    pub fn pending(&self) -> u64 {
        self.pending.load(Ordering::Relaxed)
    }

    /// Asked after a failure. Time spent behind uploads that worked does not count, or one failure
    /// would cost a long queue all its keys.
    fn time_failing(&self, queued: Instant) -> Duration {
        queued.max(*self.failing_since.lock().get_or_insert_with(Instant::now)).elapsed()
    }

    fn note_success(&self) {
        *self.failing_since.lock() = None;
    }
}

impl Storage {
    /// Has keys that were just stored uploaded.
    pub fn write_behind<'k>(&self, namespace: Namespace<'_>, keys: impl Iterator<Item = &'k [u8]>) {
        let Some(ObjectTier { uploads, .. }) = self.object_tier(namespace) else { return };
        let name = Arc::<str>::from(namespace.name);
        let since = Instant::now();
        let put_at = wall_clock();
        let queued =
            |key: &[u8]| Queued { namespace: name.clone(), key: key.into(), since, put_at };
        let dropped = keys.filter(|key| !uploads.push(queued(key))).count() as u64;
        self.with_store(|store| store.counters().object_drops += dropped);
    }

    pub(crate) fn start_uploads(self: &Arc<Self>) {
        for _ in (0..UPLOADERS).filter(|_| self.object.is_some()) {
            let storage = self.clone();
            tokio::spawn(async move {
                storage.upload_forever(storage.object.as_ref().expect("checked")).await
            });
        }
    }

    async fn upload_forever(&self, tier: &ObjectTier) {
        loop {
            let queued = tier.uploads.pop().await;
            let time_failing = || tier.uploads.time_failing(queued.since);
            let mut backoff = Backoff::default();
            let upload = loop {
                match self.upload(tier, &queued).await {
                    Err(Failure::Throttled) if time_failing() < THROTTLE_PATIENCE => {
                        backoff.pause().await
                    }
                    Err(Failure::Unreachable) if time_failing() < REST + tier.settings.timeout => {
                        tokio::time::sleep(REST).await
                    }
                    outcome => break outcome.unwrap_or(Upload::Dropped),
                }
            };
            if !matches!(upload, Upload::Dropped) {
                tier.uploads.note_success();
            }
            self.with_store(|store| match upload {
                Upload::Written => store.counters().object_writes += 1,
                Upload::Needless => {}
                Upload::Dropped => store.counters().object_drops += 1,
            });
            tier.uploads.pending.fetch_sub(1, Ordering::Relaxed);
        }
    }

    async fn upload(&self, tier: &ObjectTier, queued: &Queued) -> Result<Upload, Failure> {
        let namespace = Namespace { name: &queued.namespace, kind: NamespaceKind::Cache };
        // Read before the value, so that no cleared value lands in a later generation.
        let generation = tier.generation(namespace.name, self.now()).await?;
        let has_conditions = tier.has_conditions().await?;
        let target = tier.target(namespace, generation, &queued.key);
        let _alone = tier.exclusive(target.id).await;
        let Some(own) = self.describe_value(tier, &target).await else {
            return Ok(Upload::Dropped);
        };
        let start = match has_conditions {
            true => envelope::seal(OBJECT, 0, &own),
            false => envelope::seal(OBJECT, 0, &(&own, queued.put_at)),
        };
        for _ in 0..TRIES {
            let condition = match self.occupant(tier, &target).await? {
                Occupant::Value(first) => {
                    self.keep_first(tier, &target, &first, &own).await;
                    return Ok(Upload::Needless);
                }
                Occupant::Nothing => Condition::Absent,
                Occupant::Void { since, e_tag } if since < queued.put_at => {
                    e_tag.map_or(Condition::None, Condition::Is)
                }
                Occupant::Void { .. } | Occupant::NewerFormat => break,
            };
            let condition = if has_conditions { condition } else { Condition::None };
            let send = |endpoint| self.send(tier, endpoint, &target, (&own, &start), &condition);
            if tier.bucket.request(send).await? == Some(true) {
                tier.note(target.id, &own, self.now());
                return Ok(Upload::Written);
            }
        }
        Ok(Upload::Dropped)
    }

    async fn borrow_value(
        &self,
        tier: &ObjectTier,
        target: &Target<'_>,
    ) -> Option<(Value, WriteOptions)> {
        self.borrow(target.namespace, target.key, tier.settings.timeout).await.ok()?
    }

    async fn describe_value(&self, tier: &ObjectTier, target: &Target<'_>) -> Option<Description> {
        let (Value { block, layout, checksum }, terms) = self.borrow_value(tier, target).await?;
        Some(Description {
            namespace: target.namespace.name.into(),
            key: target.key.into(),
            len: block.size(),
            layout,
            checksum,
            expiry: terms.ttl.and_then(|ttl| self.now().after(ttl).stored()),
        })
    }

    /// Lets an earlier put win on this node too, so that all nodes agree on the key's bytes.
    async fn keep_first(
        &self,
        tier: &ObjectTier,
        target: &Target<'_>,
        first: &Description,
        own: &Description,
    ) {
        tier.note(target.id, first, self.now());
        if (first.len, first.checksum, &first.layout) == (own.len, own.checksum, &own.layout) {
            return;
        }
        // The earlier put may be from before a clear that this node has not heard of.
        let name = target.namespace.name;
        let is_current = tier.listed_generation(name).is_some()
            || tier.read_generation(name).await == Ok(target.id.0);
        if is_current {
            let _ =
                self.with_turn(target.namespace, |turn| turn.give_way(target.key, own.checksum));
        }
    }

    /// Returns false if the condition does not hold, or if the value has gone meanwhile.
    async fn send(
        &self,
        tier: &ObjectTier,
        endpoint: &Endpoint,
        target: &Target<'_>,
        (description, start): (&Description, &[u8]),
        condition: &Condition,
    ) -> Result<bool, Error> {
        // Some services want every part but the last to have one size.
        let part_bytes = PART_BYTES.max(description.len / MAX_PARTS) as usize;
        let part = |number: usize| async move {
            let (value, _) = self.borrow_value(tier, target).await?;
            if (value.checksum, value.block.size()) != (description.checksum, description.len) {
                return None;
            }
            let spans: Vec<_> = value.block.spans().collect();
            let mut unread = Cursor::new(&spans);
            unread.advance((number * part_bytes).saturating_sub(start.len()));
            let mut bytes = if number == 0 { start.to_vec() } else { Vec::new() };
            for span in unread.pieces(part_bytes - bytes.len()) {
                bytes.reserve_exact(span.len());
                span.with_slice(|piece| bytes.extend_from_slice(piece));
            }
            Some(bytes)
        };
        let count = (start.len() + description.len as usize).div_ceil(part_bytes);
        if count > 1 {
            return tier.bucket.put_in_parts(endpoint, &target.path, count, part, condition).await;
        }
        let Some(bytes) = part(0).await else { return Ok(false) };
        tier.bucket.put(endpoint, &target.path, bytes, condition).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_key_is_charged_only_for_failures_since_it_was_queued() {
        let queue = Queue::new(0);
        let old = Instant::now();
        let minute = Duration::from_secs(60);
        tokio::time::advance(minute).await;
        assert_eq!(queue.time_failing(old), Duration::ZERO);
        tokio::time::advance(minute).await;
        assert_eq!(queue.time_failing(old), minute);
        assert_eq!(queue.time_failing(Instant::now()), Duration::ZERO);
        queue.note_success();
        assert_eq!(queue.time_failing(old), Duration::ZERO);
    }
}

//! The node's side of a put.
//!
//! The node works in windows: runs of consecutive values that fit in the client's byte budget and
//! in the free space. For each window it reserves pages, has the route fill them, commits the
//! values, and answers with their statuses. A value is invisible until its commit, so a put that is
//! cancelled before then leaves nothing behind.

use super::byte_budget::BytePermit;
use super::handler::RequestHandler;
use super::pooled_put::HELD_ELSEWHERE;
use tensortier_common::gpu::Placement;
use tensortier_common::wire::{PutItem, Reply, RequestId, Route, WriteOptions};
use tensortier_common::{NamespaceKind, Status};
use tensortier_storage::{
    Admission, BlockMut, KeyCheck, StallTimeout, StoreGuard, Value, WouldBlock,
};
use tensortier_transport::{ChecksumDelivery, Error};

/// Who sends a payload, which says where its checksums come from.
#[derive(Clone, Copy)]
pub enum Writer<'a> {
    /// A client, whose checksums come with the payload.
    Client,
    /// Another node, whose message had these checksums: one for each value that has pages.
    Peer(&'a [u32]),
}

/// Separates a window into the pages to fill, and for each item the status that it has if it has none.
fn split_window(window: Vec<Admission>) -> (Vec<BlockMut>, Vec<Option<Status>>) {
    let mut blocks = Vec::with_capacity(window.len());
    let status = |admission| match admission {
        Admission::Reserved(block) => {
            blocks.push(block);
            None
        }
        Admission::Decided(status) => Some(status),
    };
    let decided = window.into_iter().map(status).collect();
    (blocks, decided)
}

/// Each item's filled value, or else its status.
fn filled_values(
    items: &[PutItem<'_>],
    decided: Vec<Option<Status>>,
    blocks: Vec<BlockMut>,
    checksums: Vec<Option<u32>>,
) -> Vec<Result<Value, Status>> {
    let mut filled = blocks.into_iter().zip(checksums);
    let value = |(item, decided): (&PutItem<'_>, Option<Status>)| {
        decided.map_or(Ok(()), Err)?;
        let (block, checksum) = filled.next().expect("each item without a status has pages");
        let checksum = checksum.ok_or(Status::Corrupt)?;
        Ok(Value { block: block.freeze(), layout: item.layout.clone(), checksum })
    };
    items.iter().zip(decided).map(value).collect()
}

/// Why a window ends before the request does.
enum Obstacle {
    ByteBudget,
    Store(WouldBlock),
}

#[derive(Clone, Copy)]
struct Terms {
    /// If this is off, an item that would wait for other transfers or for a disk times out instead.
    may_wait: bool,
    durable: bool,
    /// Whether the request has pages already that it has yet to commit.
    has_pages: bool,
}

/// Admits leading items until one has to wait. Admitting an item reserves its pages, or decides its
/// status without any.
fn admit(
    guard: &mut StoreGuard<'_>,
    gate: KeyCheck<'_>,
    (items, is_elsewhere): (&[PutItem<'_>], &[bool]),
    permit: &mut BytePermit<'_>,
    Terms { may_wait, durable, mut has_pages }: Terms,
    window: &mut Vec<Admission>,
) -> Result<(), Obstacle> {
    let mut reserved_bytes = 0;
    for (item, &is_elsewhere) in items.iter().zip(is_elsewhere) {
        let decided = match item.placement.check().and_then(|()| gate(item.key)) {
            Err(status) => Some(status),
            Ok(()) if is_elsewhere => Some(HELD_ELSEWHERE),
            Ok(()) if item.placement != Placement::Omitted => None,
            Ok(()) if guard.announce(item.key) => Some(Status::Exists),
            Ok(()) => Some(Status::NotFound),
        };
        if let Some(status) = decided {
            window.push(Admission::Decided(status));
            continue;
        }
        if guard.should_commit_first(reserved_bytes, item.len) {
            break;
        }
        if !permit.try_spend(item.len) {
            return Err(Obstacle::ByteBudget);
        }
        let admission = guard.admit_item(item, durable, has_pages);
        if !matches!(admission, Ok(Admission::Reserved(_))) {
            permit.refund(item.len);
        }
        let admission = match admission {
            // Committing this window may free the space, by overwriting.
            Ok(Admission::Decided(Status::Full)) if has_pages => break,
            Err(WouldBlock::Transfers | WouldBlock::Disk(_)) if !may_wait && !has_pages => {
                Admission::Decided(Status::Timeout)
            }
            other => other.map_err(Obstacle::Store)?,
        };
        has_pages |= admission.is_reserved();
        reserved_bytes += if admission.is_reserved() { item.len } else { 0 };
        window.push(admission);
    }
    Ok(())
}

impl<'a> RequestHandler<'a, '_> {
    /// Stores and answers every item, in order, if they are not replicated.
    pub async fn put(
        &mut self,
        mut request_id: RequestId,
        route: Route,
        options: WriteOptions,
        mut items: &[PutItem<'_>],
    ) -> Result<(), Error> {
        let mut unseen = items;
        let mut timeout = StallTimeout::new(self.timeout);
        let is_elsewhere = self.held_elsewhere(route, items).await;
        while !items.is_empty() {
            let is_elsewhere = &is_elsewhere[is_elsewhere.len() - items.len()..];
            let mut next = items;
            let mut room = None;
            if let Some(cluster) = self.pooling() {
                let (count, promised) =
                    Box::pin(self.promise_room(cluster, items, is_elsewhere)).await?;
                next = &items[..count];
                room = Some(promised);
            }
            let next = (next, is_elsewhere);
            let (window, permit) =
                self.admit_window(next, &mut unseen, options.durable, &mut timeout).await?;
            let admitted;
            (admitted, items) = items.split_at(window.len());
            let values = self.receive_values(route, admitted, window).await?;
            let mut statuses = self.commit(&mut request_id, options, admitted, values).await?;
            drop((permit, room));
            self.storage.finish_puts((self.namespace, self.locality), admitted, &statuses).await;
            let has_promised = options.durable || self.namespace.kind == NamespaceKind::Retained;
            if has_promised && self.storage.is_persistent() {
                self.wait_synced(
                    &admitted.iter().map(|item| item.key).collect::<Vec<_>>(),
                    &mut statuses,
                )
                .await;
            }
            self.answer(&Reply::Statuses(statuses)).await?;
        }
        Ok(())
    }

    /// Fills the pages of an admitted window. Returns each item's value, or else its status.
    pub async fn receive_values(
        &mut self,
        route: Route,
        items: &[PutItem<'_>],
        window: Vec<Admission>,
    ) -> Result<Vec<Result<Value, Status>>, Error> {
        let (mut blocks, decided) = split_window(window);
        let places = items.iter().zip(&decided).map(|(item, it)| (item.len, it.is_none()));
        let places: Vec<_> = places.collect();
        let checksums = self.fill(route, &places, &mut blocks, Writer::Client).await?;
        self.report_damage(&checksums);
        Ok(filled_values(items, decided, blocks, checksums))
    }

    /// Admits the leading items that need not wait, beside an earlier window that is not committed yet.
    /// There may be none.
    pub fn admit_early(
        &self,
        next: (&[PutItem<'_>], &[bool]),
        durable: bool,
    ) -> Result<(Vec<Admission>, BytePermit<'a>), Error> {
        let mut window = Vec::with_capacity(next.0.len());
        let mut permit = self.session.byte_budget.empty_permit();
        let terms = Terms { may_wait: true, durable, has_pages: true };
        let _obstacle = self.with_keys_to_write(|guard, gate| {
            admit(guard, gate, next, &mut permit, terms, &mut window)
        })?;
        Ok((window, permit))
    }

    /// Waits until it has admitted at least one item. It prefetches the index entries of `unseen`,
    /// and empties that list so that no later window does so again.
    pub async fn admit_window(
        &mut self,
        next: (&[PutItem<'_>], &[bool]),
        unseen: &mut &[PutItem<'_>],
        durable: bool,
        timeout: &mut StallTimeout,
    ) -> Result<(Vec<Admission>, BytePermit<'a>), Error> {
        let items = next.0;
        let storage = self.storage;
        let budget = &self.session.byte_budget;
        let mut window = Vec::with_capacity(items.len());
        let mut permit = budget.empty_permit();
        loop {
            let terms = Terms { may_wait: !timeout.has_elapsed(), durable, has_pages: false };
            let change = storage.pool().change();
            let obstacle = self
                .with_keys_to_write(|guard, gate| {
                    guard.prefetch(std::mem::take(unseen).iter().map(|item| item.key));
                    admit(guard, gate, next, &mut permit, terms, &mut window)
                })?
                .err();
            let Some(obstacle) = obstacle.filter(|_| window.is_empty()) else {
                if window.iter().any(Admission::is_reserved) {
                    timeout.reset();
                }
                return Ok((window, permit));
            };
            drop(permit);
            if let Obstacle::Store(blocked) = obstacle {
                timeout.wait(blocked, change).await;
            }
            permit = budget.acquire(items[0].len).await;
        }
    }

    /// Receives a window. `values` has each one's length, and whether the next of `blocks` is for it.
    /// Returns each block's checksum, or `None` if it differs from its writer's.
    pub async fn fill(
        &mut self,
        route: Route,
        values: &[(u64, bool)],
        blocks: &mut Vec<BlockMut>,
        writer: Writer<'_>,
    ) -> Result<Vec<Option<u32>>, Error> {
        let delivery = match writer {
            Writer::Client => ChecksumDelivery::WithPayload,
            Writer::Peer(_) => ChecksumDelivery::InMessage,
        };
        let mut checksums = self.receive_window(route, values, blocks, delivery).await?;
        if let Writer::Peer(expected) = writer {
            assert_eq!(checksums.len(), expected.len(), "each block has an expected checksum");
            for (checksum, expected) in checksums.iter_mut().zip(expected) {
                checksum.take_if(|checksum| *checksum != *expected);
            }
        }
        Ok(checksums)
    }

    /// Counts and logs the values that did not arrive as they were sent.
    pub fn report_damage(&self, checksums: &[Option<u32>]) {
        if let count @ 1.. = checksums.iter().filter(|checksum| checksum.is_none()).count() {
            self.storage.with_store(|store| store.counters().checksum_failures += count as u64);
            tracing::warn!(peer = ?self.peer, "{count} values were damaged on their way, and are not stored");
        }
    }

    /// Commits a window's values, and returns their statuses. It advances `request_id` past the window.
    async fn commit(
        &mut self,
        request_id: &mut RequestId,
        options: WriteOptions,
        items: &[PutItem<'_>],
        mut values: Vec<Result<Value, Status>>,
    ) -> Result<Vec<Status>, Error> {
        let pin = self.modifiers.pin_ttl.map(|ttl| (self.session.owner, ttl));
        let if_version = self.modifiers.if_version;
        let mut filled_keys = Vec::new();
        let mut claim = None;
        if let Some(cluster) = self.pooling() {
            let filled = items.iter().zip(&values).filter(|(_, value)| value.is_ok());
            filled_keys.extend(filled.map(|(item, _)| item.key));
            claim = Box::pin(self.claim(cluster, request_id, &filled_keys, &mut values)).await?;
        }
        let mut run = std::mem::take(&mut self.call.run);
        let mut statuses = Vec::with_capacity(items.len());
        let mut timeout = StallTimeout::new(self.timeout);
        loop {
            let items = &items[statuses.len()..];
            let values = &values[statuses.len()..];
            let change = self.storage.pool().change();
            let mut blocked = None;
            let mut is_first = true;
            let mut may_commit = Ok(());
            let done = self.write_once(request_id, items.len(), |guard, check_key, at| {
                let key = items[at].key;
                if std::mem::take(&mut is_first) {
                    guard.prefetch_vacancies(items.iter().map(|item| item.key));
                    guard.continue_run(run.clone());
                    let is_valid = claim.as_ref().is_none_or(|claim| claim.is_valid(guard));
                    may_commit = if is_valid { check_key(key) } else { Err(Status::Moved) };
                }
                let outcome = match (&values[at], may_commit) {
                    (Ok(_), Ok(()))
                        if if_version.is_some_and(|it| it != guard.version(key).unwrap_or(0)) =>
                    {
                        Ok(Status::Conflict)
                    }
                    (Ok(value), Ok(())) => guard.commit(key, value.clone(), options),
                    (Ok(_), Err(status)) => Ok(status),
                    // Only the holder can pin the key or make it durable, so the client has to go there.
                    (Err(HELD_ELSEWHERE), _) if pin.is_some() || options.durable => {
                        Ok(Status::NotFound)
                    }
                    (Err(HELD_ELSEWHERE), _) => Ok(Status::Exists),
                    (Err(status), _) => Ok(guard.finish_without_payload(key, *status, options)),
                };
                let outcome = match (outcome, pin) {
                    (Ok(status @ (Status::Ok | Status::Exists)), Some((owner, ttl))) => {
                        Ok(guard.pin_after_put(key, status, owner, ttl))
                    }
                    (outcome, _) => outcome,
                };
                if at + 1 == items.len() || outcome.is_err() {
                    run = guard.run();
                }
                match outcome {
                    Err(WouldBlock::Transfers | WouldBlock::Disk(_)) if timeout.has_elapsed() => {
                        Ok(Status::Timeout)
                    }
                    outcome => outcome.map_err(|reason| blocked = Some(reason)),
                }
            })?;
            request_id.first += done.len() as u32;
            statuses.extend(&done);
            let Some(blocked) = blocked else {
                self.call.run = run;
                return Ok(statuses);
            };
            if !done.is_empty() {
                timeout.reset();
            }
            timeout.wait(blocked, change).await;
        }
    }
}

//! The put of a value that is too large for one node, which `tensortier_common::split` describes.

use super::binding::Binding;
use super::content::Content;
use super::put::PutOptions;
use crate::batch::Batch;
use crate::buffer::Value;
use crate::client::Client;
use crate::error::Error;
use futures_util::FutureExt;
use std::time::Duration;
use tensortier_common::limits::MAX_TTL;
use tensortier_common::split::{FRAGMENT_BITS, MAX_FRAGMENTS, Split};
use tensortier_common::{Layout, NamespaceKind, Status};
use tensortier_platform::Cursor;
use tensortier_transport::random_id;
use tokio::time::Instant;

/// The smallest node's DRAM holds at least this many fragments.
const FRAGMENTS_IN_DRAM: u64 = 16;
/// A put or get of a split value takes this many fragments at a time, so that a failure ends it early.
pub(super) const FRAGMENTS_PER_STEP: usize = 64;
/// A cache's fragments are written before their head, so they are given this much longer to live.
const FRAGMENTS_TTL_MARGIN: Duration = Duration::from_secs(3600);

/// What keeps a value's fragments.
#[derive(Clone, Copy)]
enum Keeper<'a> {
    Lease(&'a Binding),
    Cache(PutOptions),
}

impl Client {
    /// The size of the smallest node's DRAM tier.
    pub(crate) fn min_dram_bytes(&self) -> u64 {
        let of_cluster = (self.router().routes())
            .and_then(|routes| routes.map.nodes.values().map(|node| node.max_value_bytes).min());
        of_cluster.unwrap_or_else(|| self.max_value_bytes())
    }

    /// Fragments have two to this power bytes.
    pub(crate) fn fragment_bits(&self) -> u8 {
        let bits = (self.min_dram_bytes() / FRAGMENTS_IN_DRAM).max(1).ilog2() as u8;
        bits.clamp(FRAGMENT_BITS.start, FRAGMENT_BITS.end - 1)
    }

    /// Larger values than this are split.
    pub(super) fn split_threshold(&self) -> u64 {
        // A retained key may hash to any node of a cluster, whose DRAM has other keys too.
        match self.kind() {
            NamespaceKind::Retained if self.router().is_cluster() => self.min_dram_bytes() / 2,
            _ => self.max_value_bytes(),
        }
    }

    /// Puts a batch in its order, and splits the values that are too large.
    pub(super) async fn put_splitting(
        &self,
        keys: &[&[u8]],
        values: &[Value<'_>],
        options: PutOptions,
    ) -> Result<Batch<Status>, Error> {
        let threshold = self.split_threshold();
        let start = Instant::now();
        let is_whole = |value: &Value<'_>| value.len as u64 <= threshold;
        let mut batch = Batch::unanswered(0);
        for run in values.chunk_by(|a, b| is_whole(a) && is_whole(b)) {
            let client = self.with_time_left(start);
            let keys = &keys[batch.results.len()..][..run.len()];
            // A standalone node may have restarted with more DRAM. Trying costs nothing, since a value that
            // is too large for it is not sent.
            if is_whole(&run[0]) || !self.router().is_cluster() {
                let stored = client.put_unsplit(keys, run, options).boxed().await?;
                if is_whole(&run[0]) || stored.results != [Err(Status::TooLarge)] {
                    batch.append(stored);
                    continue;
                }
            }
            let content = &mut Content::Value(&run[0]);
            batch.append(Batch::of_one(client.put_split(keys[0], content, options).await)?);
        }
        Ok(batch)
    }

    /// If a cache has the key, this returns `Exists` and leaves the content unread.
    pub(super) async fn put_split(
        &self,
        key: &[u8],
        content: &mut Content<'_, '_>,
        options: PutOptions,
    ) -> Result<Status, Error> {
        let start = Instant::now();
        let (size, layout) = content.describe();
        let split = Split { id: random_id(), size: 0, fragment_bits: self.fragment_bits() };
        let capacity = self.capacity_bytes().await?.min(MAX_FRAGMENTS << split.fragment_bits);
        if Layout::head(split, &layout).is_err() || size > capacity {
            return Err(Error::of_status(Status::TooLarge));
        }
        let put = SplitPut { client: self, start, key, content, split, capacity, options };
        match self.kind() {
            NamespaceKind::Cache => put.in_cache().await,
            _ => put.retained().await,
        }
    }

    /// The most bytes that this namespace could have if the store were empty.
    async fn capacity_bytes(&self) -> Result<u64, Error> {
        // Nodes may have joined since the map was fetched.
        self.router().refresh_map(None, &[]).await;
        if let Some(routes) = self.router().routes() {
            let map = &routes.map;
            let copies =
                if self.is_pooled() { 1 } else { map.nodes.len().min(map.replicas.into()) };
            return Ok(
                map.nodes.values().map(|node| node.weight).sum::<u64>() / copies.max(1) as u64
            );
        }
        match self.every_node_has_disks() {
            true => Ok(self.node_stats().await?.capacity_bytes()),
            false => Ok(self.max_value_bytes()),
        }
    }

    /// If so, fragments are durable. Most of them have to go to a disk anyway, and a crash then cannot
    /// leave a head without them.
    pub(crate) fn every_node_has_disks(&self) -> bool {
        let router = self.router();
        match router.routes() {
            Some(routes) => routes.map.nodes.values().all(|node| node.may_have_disks()),
            None => router.seed_node.peer.welcome().durable,
        }
    }
}

/// One put of a split value.
struct SplitPut<'a, 'c, 'v> {
    client: &'a Client,
    start: Instant,
    key: &'a [u8],
    content: &'a mut Content<'c, 'v>,
    /// Its size is that of the fragments which have been sent so far.
    split: Split,
    capacity: u64,
    options: PutOptions,
}

impl SplitPut<'_, '_, '_> {
    /// The client for the next step, with what is left of the deadline.
    fn client(&self) -> Client {
        self.client.with_time_left(self.start)
    }

    fn fragment_keys(&self) -> Vec<Vec<u8>> {
        self.split.keys().collect()
    }

    async fn retained(mut self) -> Result<Status, Error> {
        let durable = self.options.durable || self.client.every_node_has_disks();
        let binding = self.client().bind(self.key, durable).await?;
        let lease = binding.id();
        self.split.id = self.split.id << u64::BITS | u128::from(lease.bits());
        let mut confirmed = self.start;
        let staged = async {
            self.put_content(Keeper::Lease(&binding)).await?;
            confirmed = Instant::now();
            self.client().confirm(&[lease], &self.fragment_keys()).await?;
            self.client().stat_stored(&[self.key]).boxed().await
        };
        let replaced = match staged.await {
            Ok(stat) => stat.results[0].as_ref().ok().and_then(|it| it.layout.split()?.0.lease()),
            Err(error) => {
                binding.abandon(&self.client()).await;
                return Err(error);
            }
        };
        let committed = self.put_head().await;
        let client = self.client();
        match committed {
            Err(Error::Failed { status: Status::Timeout, .. }) => {}
            Err(_) | Ok(Status::Conflict) => binding.abandon(&client).await,
            // This process has been paused, so the head may have come too late for its fragments.
            Ok(_) if confirmed.elapsed() > lease.ttl() => {
                let confirmation = client.confirm(&[lease], &self.fragment_keys()).await;
                confirmation.map_err(|error| Error::failed(Status::Timeout, error.to_string()))?
            }
            // The node would free the old fragments by itself, but perhaps not before the next put.
            Ok(_) => client.review(replaced.as_slice()).await,
        }
        committed
    }

    /// Fragments of a put that is cut off stay until they are evicted, as any cache entry does.
    async fn in_cache(mut self) -> Result<Status, Error> {
        if self.options.pins() {
            return Err(Error::of_status(Status::Full));
        }
        if self.client().batch_exists(&[self.key]).boxed().await?.into_single()? {
            return Ok(Status::Exists);
        }
        let mut options = PutOptions::default();
        options.durable = self.options.durable || self.client.every_node_has_disks();
        options.ttl = self.options.ttl.map(|ttl| MAX_TTL.min(ttl + FRAGMENTS_TTL_MARGIN));
        let stored = async {
            self.put_content(Keeper::Cache(options)).await?;
            // The later fragments may have evicted the earlier ones.
            let exist = self.client().batch_exists(&self.fragment_keys()).boxed().await?;
            if exist.check()?.contains(&false) {
                return Err(Error::of_status(Status::Full));
            }
            self.put_head().await
        };
        let stored = stored.await;
        if !matches!(stored, Ok(Status::Ok) | Err(Error::Failed { status: Status::Timeout, .. })) {
            let _ = self.client().batch_remove(&self.fragment_keys()).boxed().await;
        }
        match stored {
            // A stream has been read by now, so it cannot be compared with the value that came first.
            Ok(Status::Exists) if matches!(self.content, Content::Stream { .. }) => {
                Err(Error::of_status(Status::Conflict))
            }
            stored => stored,
        }
    }

    async fn put_content(&mut self, keeper: Keeper<'_>) -> Result<(), Error> {
        if let Content::Value(value) = *self.content {
            return self.append(value, keeper).await;
        }
        loop {
            let step = self.content.next_step().await?;
            if step.is_empty() {
                return Ok(());
            }
            self.append(&Value::new(&step), keeper).await?;
        }
    }

    /// Stores the next bytes. Those before must have ended with a whole fragment.
    async fn append(&mut self, bytes: &Value<'_>, keeper: Keeper<'_>) -> Result<(), Error> {
        let first = self.split.fragments();
        if !self.split.size.is_multiple_of(self.split.fragment_bytes()) {
            return Err(Error::failed(
                Status::Unavailable,
                "the value went on after its end had been read",
            ));
        }
        self.split.size += bytes.len as u64;
        if self.split.size > self.capacity {
            return Err(Error::of_status(Status::TooLarge));
        }
        let split = self.split;
        let mut unsent = Cursor::new(&bytes.segments);
        for first in (first..split.fragments()).step_by(FRAGMENTS_PER_STEP) {
            let step = (first..split.fragments()).take(FRAGMENTS_PER_STEP);
            let cut = |fragment| {
                let range = split.bytes_of(fragment);
                let part = Value::from_segments(unsent.pieces((range.end - range.start) as usize));
                (split.key_of(fragment), part.staged_for(bytes.device, bytes.failure.clone()))
            };
            let (keys, values): (Vec<_>, Vec<_>) = step.map(cut).unzip();
            let client = self.client();
            match keeper {
                Keeper::Lease(binding) => binding.put(&client, &keys, &values).await?,
                Keeper::Cache(options) => {
                    let batch = client.put_unsplit(&keys, &values, options).boxed().await?;
                    batch.check_each()?
                }
            }
        }
        Ok(())
    }

    async fn put_head(&mut self) -> Result<Status, Error> {
        let layout = Layout::head(self.split, &self.content.describe().1)
            .expect("its limits have been checked");
        let head = [Value::new(&[]).with_layout(layout)];
        self.client().put_unsplit(&[self.key], &head, self.options).boxed().await?.into_only()
    }
}

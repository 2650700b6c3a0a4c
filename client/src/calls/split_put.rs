//! The put of a value that is too large for one node, which `tensortier_common::split` describes.

use super::binding::Binding;
use super::put::PutOptions;
use crate::batch::Batch;
use crate::buffer::Value;
use crate::client::Client;
use crate::error::Error;
use futures_util::FutureExt;
use std::time::Duration;
use tensortier_common::limits::{INLINE_BYTES, MAX_TTL};
use tensortier_common::split::{FRAGMENT_BITS, Split};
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

    /// The size above which values are split, if any of these is.
    pub(super) fn split_threshold(&self, values: &[Value<'_>]) -> Option<u64> {
        let largest =
            values.iter().map(|value| value.len as u64).max().filter(|&it| it > INLINE_BYTES)?;
        // A retained key may hash to any node of a cluster, whose DRAM has other keys too.
        let threshold = match self.kind() {
            NamespaceKind::Retained if self.router().is_cluster() => self.min_dram_bytes() / 2,
            _ => self.max_value_bytes(),
        };
        (largest > threshold).then_some(threshold)
    }

    /// Puts a batch in its order, and splits the values that are larger than `threshold`.
    pub(super) async fn put_splitting(
        &self,
        keys: &[&[u8]],
        values: &[Value<'_>],
        options: PutOptions,
        threshold: u64,
    ) -> Result<Batch<Status>, Error> {
        let start = Instant::now();
        let is_whole = |value: &Value<'_>| value.len as u64 <= threshold;
        let mut batch = Batch::unanswered(0);
        for run in values.chunk_by(|a, b| is_whole(a) && is_whole(b)) {
            let client = self.with_time_left(start);
            let keys = &keys[batch.results.len()..][..run.len()];
            batch.append(match is_whole(&run[0]) {
                true => client.put_unsplit(keys, run, options).boxed().await?,
                false => Batch::of_one(client.put_split(keys[0], &run[0], options).await)?,
            });
        }
        Ok(batch)
    }

    async fn put_split(
        &self,
        key: &[u8],
        value: &Value<'_>,
        options: PutOptions,
    ) -> Result<Status, Error> {
        let start = Instant::now();
        let size = value.len as u64;
        let split = Split { id: random_id(), size, fragment_bits: self.fragment_bits() };
        if Layout::head(split, &value.layout).is_err() || size > self.capacity_bytes().await? {
            return Err(Error::of_status(Status::TooLarge));
        }
        let client = self.with_time_left(start);
        match self.kind() {
            NamespaceKind::Cache => client.put_split_in_cache(key, value, split, options).await,
            _ => client.put_split_retained(key, value, split, options).await,
        }
    }

    /// The most bytes that this namespace could have if the store were empty.
    async fn capacity_bytes(&self) -> Result<u64, Error> {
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
    fn every_node_has_disks(&self) -> bool {
        let router = self.router();
        match router.routes() {
            Some(routes) => routes.map.nodes.values().all(|node| node.may_have_disks()),
            None => router.seed_node.peer.welcome().durable,
        }
    }

    async fn put_split_retained(
        &self,
        key: &[u8],
        value: &Value<'_>,
        split: Split,
        options: PutOptions,
    ) -> Result<Status, Error> {
        let start = Instant::now();
        let binding = self.bind(key, options.durable || self.every_node_has_disks()).await?;
        let lease = binding.id();
        let split = Split { id: split.id << u64::BITS | u128::from(lease.bits()), ..split };
        let keys: Vec<_> = split.keys().collect();
        let mut confirmed = start;
        let staged = async {
            self.with_time_left(start).put_fragments(value, split, Keeper::Lease(&binding)).await?;
            confirmed = Instant::now();
            self.with_time_left(start).confirm(&[lease], &keys).await?;
            self.with_time_left(start).stat_stored(&[key]).boxed().await
        };
        let replaced = match staged.await {
            Ok(stat) => stat.results[0].as_ref().ok().and_then(|it| it.layout.split()?.0.lease()),
            Err(error) => {
                binding.abandon(&self.with_time_left(start)).await;
                return Err(error);
            }
        };
        let committed = self.with_time_left(start).put_head(key, value, split, options).await;
        let client = self.with_time_left(start);
        match committed {
            Err(Error::Failed { status: Status::Timeout, .. }) => {}
            Err(_) | Ok(Status::Conflict) => binding.abandon(&client).await,
            // This process has been paused, so the head may have come too late for its fragments.
            Ok(_) if confirmed.elapsed() > lease.ttl() => {
                let confirmation = client.confirm(&[lease], &keys).await;
                confirmation.map_err(|error| Error::failed(Status::Timeout, error.to_string()))?
            }
            // The node would free the old fragments by itself, but perhaps not before the next put.
            Ok(_) => client.review(replaced.as_slice()).await,
        }
        committed
    }

    /// Fragments of a put that is cut off stay until they are evicted, as any cache entry does.
    async fn put_split_in_cache(
        &self,
        key: &[u8],
        value: &Value<'_>,
        split: Split,
        options: PutOptions,
    ) -> Result<Status, Error> {
        let start = Instant::now();
        if options.pins() {
            return Err(Error::of_status(Status::Full));
        }
        if self.batch_exists(&[key]).boxed().await?.into_single()? {
            return Ok(Status::Exists);
        }
        let keys: Vec<_> = split.keys().collect();
        let mut for_fragments = PutOptions::default();
        for_fragments.durable = options.durable || self.every_node_has_disks();
        for_fragments.ttl = options.ttl.map(|ttl| MAX_TTL.min(ttl + FRAGMENTS_TTL_MARGIN));
        let stored = async {
            self.with_time_left(start)
                .put_fragments(value, split, Keeper::Cache(for_fragments))
                .await?;
            // The later fragments may have evicted the earlier ones.
            if self
                .with_time_left(start)
                .batch_exists(&keys)
                .boxed()
                .await?
                .check()?
                .contains(&false)
            {
                return Err(Error::of_status(Status::Full));
            }
            self.with_time_left(start).put_head(key, value, split, options).await
        };
        let stored = stored.await;
        if !matches!(stored, Ok(Status::Ok) | Err(Error::Failed { status: Status::Timeout, .. })) {
            let _ = self.with_time_left(start).batch_remove(&keys).boxed().await;
        }
        stored
    }

    async fn put_fragments(
        &self,
        value: &Value<'_>,
        split: Split,
        keeper: Keeper<'_>,
    ) -> Result<(), Error> {
        let start = Instant::now();
        let mut unsent = Cursor::new(&value.segments);
        for first in (0..split.fragments()).step_by(FRAGMENTS_PER_STEP) {
            let step = (first..split.fragments()).take(FRAGMENTS_PER_STEP);
            let cut = |fragment| {
                let bytes = split.bytes_of(fragment);
                let pieces = unsent.pieces((bytes.end - bytes.start) as usize);
                let part =
                    Value::from_segments(pieces).staged_for(value.device, value.failure.clone());
                (split.key_of(fragment), part)
            };
            let (keys, values): (Vec<_>, Vec<_>) = step.map(cut).unzip();
            let client = self.with_time_left(start);
            match keeper {
                Keeper::Lease(binding) => binding.put(&client, &keys, &values).await?,
                Keeper::Cache(options) => {
                    let batch = client.put_unsplit(&keys, &values, options).boxed().await?;
                    batch.first_failure().map_or(Ok(()), Err)?
                }
            }
        }
        Ok(())
    }

    async fn put_head(
        &self,
        key: &[u8],
        value: &Value<'_>,
        split: Split,
        options: PutOptions,
    ) -> Result<Status, Error> {
        let layout = Layout::head(split, &value.layout).expect("the put has checked its length");
        let batch = self
            .put_unsplit(&[key], &[Value::new(&[]).with_layout(layout)], options)
            .boxed()
            .await?;
        batch.into_only()
    }
}

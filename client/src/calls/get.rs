//! The calls that read values. They differ only in their [`Target`], which is where values go.

use super::arguments::{Key, check_keys, check_one_per_key, pick};
use super::split_get::may_be_head;
use crate::batch::Batch;
use crate::buffer::{Allocator, Buffer, Fetched, Heap};
use crate::client::Client;
use crate::device::DeviceKeys;
use crate::error::Error;
use crate::ops::{Buffers, Get, Got, KeyRequest, Target};
use crate::view::{Bytes, View};
use futures_util::FutureExt;
use tensortier_common::Status;
use tensortier_platform::SegmentMut;
use tokio::time::Instant;

impl Client {
    /// One value, or `None` for a miss.
    pub async fn get(&self, key: impl Key) -> Result<Option<Fetched>, Error> {
        self.batch_get(&[key]).await?.into_single()
    }

    /// Each value, or `None` for a miss. A cache also reports a miss for a damaged value, and for a
    /// key whose node does not answer.
    pub async fn batch_get(&self, keys: &[impl Key]) -> Result<Batch<Option<Fetched>>, Error> {
        self.batch_get_with(keys, &Heap).await
    }

    /// [`Client::batch_get`], into memory from `allocator`.
    pub async fn batch_get_with<A: Allocator>(
        &self,
        keys: &[impl Key],
        allocator: &A,
    ) -> Result<Batch<Option<Fetched<A::Memory>>>, Error> {
        let batch = self.get_whole(keys, Target::Allocated, allocator).await?;
        Ok(batch.misses_as_none(|got| match got {
            Got::Allocated(bytes, layout) => Fetched { bytes, layout },
            _ => unreachable!("every value was to be allocated"),
        }))
    }

    /// `Ok` or `NotFound` for each key. Only `Ok` says that a buffer holds the value: a transfer
    /// that broke off may have changed it. `Mismatch` leaves it untouched.
    pub async fn batch_get_into(
        &self,
        keys: &[impl Key],
        buffers: &mut [Buffer<'_>],
    ) -> Result<Batch<Status>, Error> {
        check_one_per_key(keys.len(), buffers.len(), "buffers")?;
        Ok(self.get_whole(keys, Target::Buffers(buffers), &Heap).await?.answers_as_statuses())
    }

    /// Each value, or `None` for a miss. On shared memory a contiguous value is not copied, as
    /// long as this client's views stay under the node's cap.
    pub async fn batch_view(&self, keys: &[impl Key]) -> Result<Batch<Option<View>>, Error> {
        let batch = self.get_whole(keys, Target::Views, &Heap).await?;
        Ok(batch.misses_as_none(|got| match got {
            Got::Allocated(bytes, layout) => View { bytes: Bytes::Copied(bytes), layout },
            Got::InPlace(handle, layout) => View { bytes: Bytes::InPlace(handle), layout },
            Got::InBuffer => unreachable!("there were no buffers"),
        }))
    }

    /// Gets the keys, and puts split values together.
    async fn get_whole<A: Allocator>(
        &self,
        keys: &[impl Key],
        mut target: Target<'_, '_>,
        allocator: &A,
    ) -> Result<Batch<Got<A::Memory>>, Error> {
        let keys = check_keys(keys)?;
        let start = Instant::now();
        // This repeats `get_stored`, since one more level of futures would exceed the compiler's recursion
        // limit in a program that spawns a call.
        let mut batch = self.get_once(&keys, target.reborrow(), allocator).await?;
        if batch.has_failures() {
            self.with_time_left(start)
                .repair(&keys, target.reborrow(), allocator, &mut batch)
                .boxed()
                .await;
        }
        if batch.results.iter().any(may_be_head) {
            let client = self.with_time_left(start);
            client.get_split_values(&keys, target, allocator, &mut batch).boxed().await?;
        }
        Ok(batch)
    }

    /// Gets the keys as they are stored. Values that fail their checksums are repaired and read once more.
    pub(super) async fn get_stored<A: Allocator>(
        &self,
        keys: &[&[u8]],
        mut target: Target<'_, '_>,
        allocator: &A,
    ) -> Result<Batch<Got<A::Memory>>, Error> {
        let start = Instant::now();
        let mut batch = self.get_once(keys, target.reborrow(), allocator).await?;
        self.with_time_left(start).repair(keys, target, allocator, &mut batch).boxed().await;
        Ok(batch)
    }

    async fn repair<A: Allocator>(
        &self,
        keys: &[&[u8]],
        target: Target<'_, '_>,
        allocator: &A,
        batch: &mut Batch<Got<A::Memory>>,
    ) {
        let start = Instant::now();
        let corrupt = batch.corrupt_indices();
        if corrupt.is_empty() {
            return;
        }

        // A value was damaged either in transit or in the node. `Scrub` has the node check its own
        // copies, and repair or drop the damaged ones. A cache is write-once, so otherwise it would
        // keep them.
        let keys = pick(keys, &corrupt);
        let _ =
            Box::pin(self.with_time_left(start).run_at_holders(&KeyRequest::Scrub(&keys))).await;
        let mut picked;
        let target = match target {
            Target::Buffers(all) => {
                picked = PickedBuffers::new(all, &corrupt);
                Target::Buffers(&mut picked.buffers)
            }
            other => other,
        };
        let retry = Box::pin(self.with_time_left(start).get_once(&keys, target, allocator)).await;
        // A key stays `Corrupt` unless the retry has its value.
        for (&index, result) in corrupt.iter().zip(retry.into_iter().flat_map(Batch::into_results))
        {
            if result.is_ok() {
                batch.results[index] = result;
            }
        }
        self.turn_corrupt_into_misses(batch);
    }

    async fn get_once<A: Allocator>(
        &self,
        keys: &[&[u8]],
        target: Target<'_, '_>,
        allocator: &A,
    ) -> Result<Batch<Got<A::Memory>>, Error> {
        let on_gpu = match &target {
            Target::Buffers(buffers) => DeviceKeys::of(buffers, &self.failed_waits),
            _ => DeviceKeys::allocating(allocator.device(), keys.len(), &self.failed_waits),
        };
        let wants_views = matches!(target, Target::Views);
        let buffers =
            if let Target::Buffers(all) = target { Some(Buffers::new(all)) } else { None };
        let verify = self.verify;
        let get = Get { keys, buffers, wants_views, allocator, verify, on_gpu };
        let mut batch = self.run_at_holders(&get).await?;
        get.on_gpu.fail_withdrawn(&mut batch);
        Ok(batch)
    }
}

/// Some of a call's buffers, moved into a list of their own for a retry. Dropping this moves them
/// back, so the caller finds them in place after a cancellation too.
struct PickedBuffers<'a, 'b> {
    all: &'a mut [Buffer<'b>],
    indices: &'a [usize],
    buffers: Vec<Buffer<'b>>,
}

impl<'a, 'b> PickedBuffers<'a, 'b> {
    fn new(all: &'a mut [Buffer<'b>], indices: &'a [usize]) -> Self {
        let empty = || Buffer::from_segments(None::<SegmentMut<'b>>);
        let buffers = indices.iter().map(|&at| std::mem::replace(&mut all[at], empty())).collect();
        Self { all, indices, buffers }
    }
}

impl Drop for PickedBuffers<'_, '_> {
    fn drop(&mut self) {
        for (&at, buffer) in self.indices.iter().zip(self.buffers.drain(..)) {
            self.all[at] = buffer;
        }
    }
}

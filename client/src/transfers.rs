//! The public calls that move values.

use crate::buffer::Heap;
use crate::client::check_keys;
use crate::device::DeviceKeys;
use crate::ops::{Buffers, Get, Got, KeyRequest, Put, Target};
use crate::view::Bytes;
use crate::*;
use tensortier_common::limits;
use tensortier_common::wire::WriteOptions;
use tensortier_platform::Cursor;
use tensortier_platform::cuda::copy_all;
use tokio::time::Instant;

/// A value is compared with a stored one in pieces of this size, since it may be on a GPU.
const COMPARED_BYTES: usize = 1 << 20;

fn check_pairing(keys: usize, others: usize, what: &str) -> Result<(), Error> {
    if keys == others {
        Ok(())
    } else {
        Err(Error::Invalid(format!("got {keys} keys but {others} {what}")))
    }
}

fn damaged<T>(batch: &Batch<T>) -> Vec<usize> {
    let is_damaged = |&index: &usize| matches!(batch.results[index], Err(Status::Corrupt));
    (0..batch.results.len()).filter(is_damaged).collect()
}

fn pick<T: Clone>(items: &[T], indices: &[usize]) -> Vec<T> {
    indices.iter().map(|&index| items[index].clone()).collect()
}

/// Some of a call's buffers, moved into a list of their own until this is dropped.
struct Gathered<'a, 'b> {
    home: &'a mut [Buffer<'b>],
    indices: &'a [usize],
    buffers: Vec<Buffer<'b>>,
}

impl<'a, 'b> Gathered<'a, 'b> {
    fn new(home: &'a mut [Buffer<'b>], indices: &'a [usize]) -> Self {
        let empty = || Buffer::from_segments(None::<SegmentMut<'b>>);
        let buffers = indices.iter().map(|&at| std::mem::replace(&mut home[at], empty())).collect();
        Self { home, indices, buffers }
    }
}

impl Drop for Gathered<'_, '_> {
    fn drop(&mut self) {
        for (&at, buffer) in self.indices.iter().zip(self.buffers.drain(..)) {
            self.home[at] = buffer;
        }
    }
}

fn is_same(value: &Value<'_>, stored: &View) -> Result<bool, CudaError> {
    let ours = &value.layout;
    let theirs = stored.layout();
    if (value.len, ours.dtype(), ours.shape()) != (stored.len(), theirs.dtype(), theirs.shape()) {
        return Ok(false);
    }
    let mut unread = Cursor::new(&value.segments);
    let mut scratch = vec![0; COMPARED_BYTES.min(value.len)];
    for expected in stored.chunks(COMPARED_BYTES) {
        let piece = &mut scratch[..expected.len()];
        let from: Vec<_> = unread.pieces(piece.len()).collect();
        let copied = copy_all(&from, [SegmentMut::from(&mut *piece)]);
        copied.map_err(|failures| CudaError::new(failures.to_string()))?;
        if piece != expected {
            return Ok(false);
        }
    }
    Ok(true)
}

impl Client {
    /// `Ok` for each key, or `Exists` where a cache already had it, which counts as a use.
    pub async fn batch_put(
        &self,
        keys: &[impl Key],
        values: &[Value<'_>],
        options: PutOptions,
    ) -> Result<Batch<Status>, Error> {
        check_pairing(keys.len(), values.len(), "values")?;
        options.ttl.map_or(Ok(()), limits::check_ttl)?;
        let PutOptions { ttl, durable, lease, .. } = options;
        if ttl.is_some() && lease.is_some() {
            return Err(Error::Invalid("a put takes a ttl or a lease, not both".into()));
        }
        if durable && !self.router().seed.peer.welcome().durable {
            return Err(Error::Invalid(format!(
                "a durable put needs a file tier, and node {} has no [file]",
                self.address()
            )));
        }
        let keys = check_keys(keys)?;
        let start = Instant::now();
        let mut batch = match lease {
            None => self.store(&keys, values, options).await?,
            Some(lease) => {
                self.check_lease(lease).await?;
                Box::pin(self.continuing(start).store(&keys, values, options)).await?
            }
        };
        // What was damaged on its way is sent once more, unless that would undo a later repeat of its key.
        let mut again = damaged(&batch);
        if !again.is_empty() {
            let last: foldhash::HashMap<_, _> = keys.iter().zip(0..).collect();
            again.retain(|&index| last[&keys[index]] == index);
            let keys = pick(&keys, &again);
            let values = pick(values, &again);
            if let Ok(second) =
                Box::pin(self.continuing(start).store(&keys, &values, options)).await
            {
                again.into_iter().zip(second.results).for_each(|(at, it)| batch.results[at] = it);
                batch.cause = batch.cause.or(second.cause);
            }
        }
        Ok(batch.statuses())
    }

    async fn store(
        &self,
        keys: &[&[u8]],
        values: &[Value<'_>],
        PutOptions { ttl, durable, lease, check_object_tier }: PutOptions,
    ) -> Result<Batch<()>, Error> {
        let on_gpu = DeviceKeys::of(values, &self.unready);
        let device = self.options().device.or(on_gpu.device.map(Device::ordinal));
        let options = WriteOptions { ttl, durable, device: device.unwrap_or(0), lease };
        let put = Put { keys, values, options, check_object_tier, on_gpu };
        let mut batch = self.run(&put).await?;
        put.on_gpu.report(&mut batch);
        Ok(batch)
    }

    /// Unlike [`Client::batch_put`], it fails with `Conflict` if a cache has another value under the
    /// key. So the key has this value after `Exists` too.
    pub async fn put(&self, key: impl Key, value: Value<'_>) -> Result<Status, Error> {
        self.put_with(key, value, PutOptions::default()).await?.only()
    }

    /// [`Client::put`], with options. The batch has one result.
    pub async fn put_with(
        &self,
        key: impl Key,
        value: Value<'_>,
        options: PutOptions,
    ) -> Result<Batch<Status>, Error> {
        let keys = [key.as_ref()];
        let values = [value];
        let options = PutOptions { check_object_tier: true, ..options };
        let start = Instant::now();
        // The value that was there may be evicted before it has been compared.
        for is_last_attempt in [false, true] {
            let mut batch = self.continuing(start).batch_put(&keys, &values, options).await?;
            if batch.results != [Ok(Status::Exists)] {
                return Ok(batch);
            }
            let stored = Box::pin(self.continuing(start).batch_view(&keys)).await?.only();
            match stored.map(|view| view.map(|view| is_same(&values[0], &view))) {
                Ok(Some(Ok(true))) => {}
                Ok(Some(Ok(false))) => batch.results[0] = Err(Status::Conflict),
                Ok(Some(Err(error))) => batch.fail(0, Status::Unavailable, error),
                _ if !is_last_attempt => continue,
                _ => batch.fail(0, Status::Unavailable, "the key has a value that cannot be read"),
            }
            return Ok(batch);
        }
        unreachable!("the last attempt returns")
    }

    async fn fetch<A: Allocator>(
        &self,
        keys: &[impl Key],
        mut target: Target<'_, '_>,
        allocator: &A,
    ) -> Result<Batch<Got<A::Memory>>, Error> {
        let keys = check_keys(keys)?;
        let start = Instant::now();
        let mut batch = self.fetch_once(&keys, target.reborrow(), allocator).await?;
        let again = damaged(&batch);
        if again.is_empty() {
            return Ok(batch);
        }
        // The node checks its copies, and mends or drops the damaged ones. Otherwise a cache, being
        // write-once, would keep them. The rest were damaged on their way.
        let keys = pick(&keys, &again);
        let _ = Box::pin(self.continuing(start).run(&KeyRequest::Scrub(&keys))).await;
        let mut gathered;
        let target = match target {
            Target::Buffers(all) => {
                gathered = Gathered::new(all, &again);
                Target::Buffers(&mut gathered.buffers)
            }
            other => other,
        };
        let second = Box::pin(self.continuing(start).fetch_once(&keys, target, allocator)).await;
        let results = again.iter().copied().zip(second.into_iter().flat_map(Batch::into_results));
        results.filter(|(_, it)| it.is_ok()).for_each(|(at, it)| batch.results[at] = it);
        self.count_corrupt_as_misses(&mut batch);
        Ok(batch)
    }

    async fn fetch_once<A: Allocator>(
        &self,
        keys: &[&[u8]],
        target: Target<'_, '_>,
        allocator: &A,
    ) -> Result<Batch<Got<A::Memory>>, Error> {
        let on_gpu = match &target {
            Target::Buffers(buffers) => DeviceKeys::of(buffers, &self.unready),
            _ => DeviceKeys::allocating(allocator.device(), keys.len(), &self.unready),
        };
        let wants_views = matches!(target, Target::Views);
        let buffers =
            if let Target::Buffers(all) = target { Some(Buffers::new(all)) } else { None };
        let verify = self.options().verify;
        let get = Get { keys, buffers, wants_views, allocator, verify, on_gpu };
        let mut batch = self.look_up(&get).await?;
        get.on_gpu.report(&mut batch);
        Ok(batch)
    }

    /// Each value, or `None` for a miss.
    pub async fn batch_get(&self, keys: &[impl Key]) -> Result<Batch<Option<Fetched>>, Error> {
        self.batch_get_with(keys, &Heap).await
    }

    /// [`Client::batch_get`], into memory from `allocator`.
    pub async fn batch_get_with<A: Allocator>(
        &self,
        keys: &[impl Key],
        allocator: &A,
    ) -> Result<Batch<Option<Fetched<A::Memory>>>, Error> {
        Ok(self.fetch(keys, Target::Allocated, allocator).await?.optional(|got| match got {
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
        check_pairing(keys.len(), buffers.len(), "buffers")?;
        Ok(self.fetch(keys, Target::Buffers(buffers), &Heap).await?.statuses())
    }

    /// Each value, or `None` for a miss. On shared memory a contiguous value is not copied, as
    /// long as this client's views stay under the node's cap.
    pub async fn batch_view(&self, keys: &[impl Key]) -> Result<Batch<Option<View>>, Error> {
        Ok(self.fetch(keys, Target::Views, &Heap).await?.optional(|got| match got {
            Got::Allocated(bytes, layout) => View { bytes: Bytes::Copied(bytes), layout },
            Got::InPlace(loan, layout) => View { bytes: Bytes::Lent(loan), layout },
            Got::InBuffer => unreachable!("there were no buffers"),
        }))
    }

    pub async fn get(&self, key: impl Key) -> Result<Option<Fetched>, Error> {
        self.batch_get(&[key]).await?.only()
    }
}

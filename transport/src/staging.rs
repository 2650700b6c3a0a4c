//! The staging ring: a fixed set of buffers in host memory. Bytes pass through them when a socket
//! or a network card cannot reach them where they are, on a GPU or in unregistered memory.

use crate::{Error, StagingError};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::limits::ALIGNMENT;
use tensortier_platform::cuda::Device;
use tensortier_platform::pages::{BlockMut, PAGE_BYTES, Pool};
use tensortier_platform::{Arena, Memory, Piece, Segment, SegmentMut};
use tokio::sync::{Semaphore, SemaphorePermit};

pub const BUFFERS: usize = 16;
pub const BUFFER_BYTES: usize = 2 << 20;

/// Hands out staging buffers. Taking one needs a permit from the caller's quota, and then one from
/// the ring.
#[derive(Debug)]
pub struct StagingRing {
    /// All its blocks have one size, so each is contiguous.
    pool: Arc<Pool>,
    buffer_bytes: usize,
    permits: Semaphore,
}

/// Limits the transfers with one peer to half of the buffers, so that a frozen peer stalls no
/// other.
#[derive(Debug)]
pub struct StagingQuota(Semaphore);

impl Default for StagingQuota {
    fn default() -> Self {
        Self(Semaphore::new(BUFFERS / 2))
    }
}

impl StagingRing {
    pub fn new(buffers: usize, buffer_bytes: usize) -> io::Result<Self> {
        assert!((buffer_bytes as u64).is_multiple_of(PAGE_BYTES));
        let pool = Pool::on_arena(Arena::new(buffers * buffer_bytes)?);
        Ok(Self { pool, buffer_bytes, permits: Semaphore::new(buffers) })
    }

    /// The memory of all the buffers.
    pub fn memory(&self) -> &Memory {
        self.pool.memory().expect("the pool is on an arena")
    }

    /// Pins the ring with CUDA, so that GPUs copy to and from it by DMA. A failure only costs
    /// speed.
    pub fn pin(&self, device: Device) {
        let _ = self.pool.arena().expect("the pool is on an arena").pin_more(device);
    }

    /// Waits up to `limit` for a buffer. The caller must not already hold one, or two holders could
    /// wait for each other. If dropped, it has taken nothing.
    pub async fn take<'r>(
        &'r self,
        quota: &'r StagingQuota,
        limit: Duration,
    ) -> Result<StagingBuffer<'r>, Error> {
        let both = async { [quota.0.acquire().await, self.permits.acquire().await] };
        match tokio::time::timeout(limit, both).await {
            Ok(permits) => Ok(self.buffer(permits.map(|permit| permit.expect("never closed")))),
            Err(_) => Err(StagingError::Exhausted(limit).into()),
        }
    }

    pub fn try_take<'r>(&'r self, quota: &'r StagingQuota) -> Option<StagingBuffer<'r>> {
        Some(self.buffer([quota.0.try_acquire().ok()?, self.permits.try_acquire().ok()?]))
    }

    fn buffer<'r>(&'r self, permits: [SemaphorePermit<'r>; 2]) -> StagingBuffer<'r> {
        let block =
            self.pool.allocate(self.buffer_bytes as u64).expect("a permit stands for a buffer");
        StagingBuffer { block, used: 0, _permits: permits }
    }
}

/// One buffer of the ring. It is reused once dropped, so drop it only when nothing can touch it any
/// more.
#[derive(Debug)]
pub struct StagingBuffer<'r> {
    /// Declared first, so that it is free by the time that the permits are.
    pub(crate) block: BlockMut,
    used: usize,
    _permits: [SemaphorePermit<'r>; 2],
}

impl StagingBuffer<'_> {
    /// Reserves room for as much of `len` bytes as fits, or returns `None` if the buffer is full.
    /// The start of a value is aligned.
    pub fn place(&mut self, len: usize, starts_value: bool) -> Option<Range<usize>> {
        let start = if starts_value { self.footprint() } else { self.used };
        let len = Some(len.min(self.block.size() as usize - start)).filter(|&len| len > 0)?;
        self.used = start + len;
        Some(start..self.used)
    }

    pub fn segment(&self, place: &Range<usize>) -> Segment<'_> {
        self.block.segments().next().expect("a buffer is not empty").part(place.start, place.len())
    }

    /// The places must be in the order in which [`Self::place`] gave them.
    pub fn segments_mut(&mut self, places: &[Range<usize>]) -> Vec<SegmentMut<'_>> {
        let mut rest = self.block.segments_mut().next().expect("a buffer is not empty");
        let mut passed = 0;
        let cut = |place: &Range<usize>| {
            rest.take_front(place.start - passed);
            passed = place.end;
            rest.take_front(place.len())
        };
        places.iter().map(cut).collect()
    }

    fn footprint(&self) -> usize {
        self.used.next_multiple_of(ALIGNMENT as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(buffer: &StagingBuffer<'_>) -> u64 {
        buffer.segment(&(0..1)).address()
    }

    #[test]
    fn values_are_packed_at_256_bytes_and_cut_at_the_end() {
        let ring = StagingRing::new(1, 4096).unwrap();
        let quota = StagingQuota::default();
        let mut buffer = ring.try_take(&quota).unwrap();

        let place = |buffer: &mut StagingBuffer<'_>, len, starts_value| {
            buffer.place(len, starts_value).map(|place| (place.start, place.len()))
        };
        let placed = [100, 200, 300].map(|len| place(&mut buffer, len, true).unwrap());
        assert_eq!((placed, buffer.footprint()), ([(0, 100), (256, 200), (512, 300)], 1024));
        assert_eq!(place(&mut buffer, 10, false), Some((812, 10)));
        assert_eq!(place(&mut buffer, 9000, true), Some((1024, 3072)));
        assert_eq!(place(&mut buffer, 1, false), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_buffer_is_reused_only_once_dropped_and_waiting_has_a_deadline() {
        let ring = StagingRing::new(BUFFERS / 2 + 1, 4096).unwrap();
        let frozen = StagingQuota::default();
        let other = StagingQuota::default();
        let second = Duration::from_secs(1);
        let mut held: Vec<_> = std::iter::from_fn(|| ring.try_take(&frozen)).collect();
        assert_eq!(held.len(), BUFFERS / 2);
        let last = ring.take(&other, second).await.unwrap();
        assert!(held.iter().all(|buffer| address(buffer) != address(&last)));
        let error = ring.take(&other, second).await.unwrap_err();
        assert!(matches!(error, Error::Staging(StagingError::Exhausted(_))) && error.is_local());
        let freed = address(&held.pop().unwrap());
        assert_eq!(address(&ring.take(&other, second).await.unwrap()), freed);
    }
}

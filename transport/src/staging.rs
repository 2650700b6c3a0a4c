//! The staging ring: a fixed set of slots for bytes that a device cannot reach where they are.

use crate::Error;
use parking_lot::Mutex;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::limits::ALIGNMENT;
use tensortier_platform::cuda::Device;
use tensortier_platform::{Arena, Memory, SpanMut};
use tokio::sync::{Semaphore, SemaphorePermit};

pub const SLOTS: usize = 16;
pub const SLOT_BYTES: usize = 2 << 20;

#[derive(Debug)]
pub struct Ring {
    arena: Arc<Arena>,
    memory: Memory,
    slot_bytes: usize,
    free: Mutex<Vec<usize>>,
    turns: Semaphore,
}

/// The slots that transfers with one peer may hold, so that a frozen peer stalls no other.
#[derive(Debug)]
pub struct Share(Semaphore);

impl Default for Share {
    fn default() -> Self {
        Self(Semaphore::new(SLOTS / 2))
    }
}

impl Ring {
    pub fn new(slots: usize, slot_bytes: usize) -> io::Result<Self> {
        let len = slots * slot_bytes;
        let arena = Arc::new(Arena::new(len)?);
        let memory = Memory::within(arena.clone(), |arena| {
            arena.mapping().span_mut(0, len as u64).expect("it has this size")
        });
        let free = Mutex::new((0..slots).collect());
        let turns = Semaphore::new(slots);
        Ok(Self { arena, memory, slot_bytes, free, turns })
    }

    /// All its slots.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Has GPUs copy to and from it by DMA, if they can.
    pub fn pin(&self, device: Device) {
        let _ = self.arena.mapping().pin(device);
    }

    /// Whoever holds a slot must not wait for another, or two holders could wait for each other.
    pub async fn take<'r>(&'r self, share: &'r Share, limit: Duration) -> Result<Slot<'r>, Error> {
        let both = async { [share.0.acquire().await, self.turns.acquire().await] };
        match tokio::time::timeout(limit, both).await {
            Ok(permits) => Ok(self.slot(permits.map(|permit| permit.expect("never closed")))),
            Err(_) => {
                Err(io::Error::other(format!("no staging slot came free in {limit:?}")).into())
            }
        }
    }

    pub fn try_take<'r>(&'r self, share: &'r Share) -> Option<Slot<'r>> {
        Some(self.slot([share.0.try_acquire().ok()?, self.turns.try_acquire().ok()?]))
    }

    fn slot<'r>(&'r self, permits: [SemaphorePermit<'r>; 2]) -> Slot<'r> {
        let index = self.free.lock().pop().expect("a permit stands for a slot");
        Slot { ring: self, index, used: 0, _permits: permits }
    }
}

/// It is reused once dropped, so drop it only when nothing can touch it any more.
#[derive(Debug)]
pub struct Slot<'r> {
    ring: &'r Ring,
    index: usize,
    used: usize,
    _permits: [SemaphorePermit<'r>; 2],
}

impl<'r> Slot<'r> {
    /// Room for as much of `len` bytes as fits, or `None` if nothing does.
    pub fn place(&mut self, len: usize, starts_value: bool) -> Option<SpanMut<'r>> {
        let start = if starts_value { self.footprint() } else { self.used };
        let len = Some(len.min(self.ring.slot_bytes - start)).filter(|&len| len > 0)?;
        self.used = start + len;
        self.ring
            .arena
            .mapping()
            .span_mut((self.index * self.ring.slot_bytes + start) as u64, len as u64)
    }

    fn footprint(&self) -> usize {
        self.used.next_multiple_of(ALIGNMENT as usize)
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.ring.free.lock().push(self.index);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tensortier_platform::Piece;

    #[test]
    fn values_are_packed_at_256_bytes_and_cut_at_the_end() {
        let ring = Ring::new(1, 4096).unwrap();
        let share = Share::default();
        let mut slot = ring.try_take(&share).unwrap();
        let start = ring.memory().address() as usize;
        let place = |slot: &mut Slot<'_>, len, starts_value| {
            slot.place(len, starts_value).map(|span| (span.as_ptr().addr() - start, span.len()))
        };
        let placed = [100, 200, 300].map(|len| place(&mut slot, len, true).unwrap());
        assert_eq!((placed, slot.footprint()), ([(0, 100), (256, 200), (512, 300)], 1024));
        assert_eq!(place(&mut slot, 10, false), Some((812, 10)));
        assert_eq!(place(&mut slot, 9000, true), Some((1024, 3072)));
        assert_eq!(place(&mut slot, 1, false), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_slot_is_reused_only_once_dropped_and_waiting_has_a_deadline() {
        let ring = Ring::new(SLOTS / 2 + 1, 4096).unwrap();
        let frozen = Share::default();
        let other = Share::default();
        let second = Duration::from_secs(1);
        let mut held: Vec<_> = std::iter::from_fn(|| ring.try_take(&frozen)).collect();
        assert_eq!(held.len(), SLOTS / 2);
        let last = ring.take(&other, second).await.unwrap();
        assert!(held.iter().all(|slot| slot.index != last.index));
        assert!(
            ring.take(&other, second).await.unwrap_err().to_string().contains("no staging slot")
        );
        let freed = held.pop().unwrap().index;
        assert_eq!(ring.take(&other, second).await.unwrap().index, freed);
    }
}

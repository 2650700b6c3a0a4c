//! Memory that stays in place for as long as a device or a peer may reach it.

use crate::cuda::Device;
use crate::{Piece, Segment, SegmentMut, SpanMut};
use parking_lot::Mutex;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

/// Bytes of the host or of a GPU that live as long as any clone does.
#[derive(Clone)]
pub struct Memory {
    /// It is lent out only for as long as `self` is borrowed.
    segment: Segment<'static>,
    writable: bool,
    _owner: Arc<dyn Send + Sync>,
}

impl Memory {
    pub fn new(owner: impl AsMut<[u8]> + Send + 'static) -> Self {
        Owned::new(owner).memory
    }

    /// The part of `owner` that `part` picks.
    #[doc(hidden)]
    pub fn within<T: Send + Sync + 'static>(
        owner: Arc<T>,
        part: impl FnOnce(&T) -> SpanMut<'_>,
    ) -> Self {
        let span = part(&owner);
        let start = span.as_ptr();
        let len = span.len();
        // SAFETY: the span is valid while `owner` is borrowed, and a shared `Arc` is such a borrow.
        unsafe { Self::from_raw(start, len, true, owner) }
    }

    /// # Safety
    /// `len` bytes at `start` must stay readable, and writable if so declared, while a clone lives.
    pub unsafe fn from_raw(
        start: *mut u8,
        len: usize,
        writable: bool,
        owner: Arc<dyn Send + Sync>,
    ) -> Self {
        // SAFETY: as the caller promises.
        unsafe { Self::on_device(None, (start.expose_provenance() as u64, len), writable, owner) }
    }

    /// # Safety
    /// As for [`Memory::from_raw`], but by `device` if there is one.
    pub unsafe fn on_device(
        device: Option<Device>,
        (address, len): (u64, usize),
        writable: bool,
        owner: Arc<dyn Send + Sync>,
    ) -> Self {
        // SAFETY: as the caller promises.
        let segment = unsafe { Segment::from_raw(address, len, device) };
        Self { segment, writable, _owner: owner }
    }

    pub fn segment(&self) -> Segment<'_> {
        self.segment
    }

    /// `None` if it is read-only.
    pub fn segment_mut(&self) -> Option<SegmentMut<'_>> {
        // SAFETY: it is valid while `self` lives, and was declared writable.
        self.writable.then(|| unsafe {
            SegmentMut::from_raw(self.address(), self.segment.len(), self.device())
        })
    }

    pub fn device(&self) -> Option<Device> {
        self.segment.device()
    }

    pub fn address(&self) -> u64 {
        self.segment.address()
    }

    pub fn size(&self) -> u64 {
        self.segment.len() as u64
    }

    /// Whether `len` bytes from `address` lie inside it.
    #[doc(hidden)]
    pub fn contains(&self, address: u64, len: u64) -> bool {
        let offset = address.checked_sub(self.address());
        offset.and_then(|offset| offset.checked_add(len)).is_some_and(|end| end <= self.size())
    }
}

impl std::fmt::Debug for Memory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Memory({} bytes at {:#x})", self.size(), self.address())
    }
}

/// [`Memory`] whose owner still uses it as a slice, and can have it back.
#[derive(Debug)]
pub struct Owned<M> {
    memory: Memory,
    /// Never locked: the mutex only makes it shareable.
    owner: Arc<Mutex<M>>,
}

impl<M: AsMut<[u8]> + Send + 'static> Owned<M> {
    pub fn new(owner: M) -> Self {
        let owner = Arc::new(Mutex::new(owner));
        let bytes: *mut [u8] = owner.lock().as_mut();
        // SAFETY: the owner is on the heap, and nothing touches it until every clone has gone.
        let memory = unsafe { Memory::from_raw(bytes.cast(), bytes.len(), true, owner.clone()) };
        Self { memory, owner }
    }
}

impl<M> Owned<M> {
    /// Its spans may be used only for what a borrow of `self` has lent.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// `None` while a clone of the memory lives.
    pub fn into_inner(self) -> Option<M> {
        drop(self.memory);
        Arc::into_inner(self.owner).map(Mutex::into_inner)
    }
}

impl<M> Deref for Owned<M> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes live as long as `self`, and are written only through a borrow of it.
        unsafe {
            std::slice::from_raw_parts(
                self.memory.address() as *const u8,
                self.memory.segment.len(),
            )
        }
    }
}

impl<M> DerefMut for Owned<M> {
    fn deref_mut(&mut self) -> &mut [u8] {
        let segment = self.memory.segment;
        // SAFETY: as for `deref`, and they came from an exclusive borrow.
        unsafe { std::slice::from_raw_parts_mut(segment.address() as *mut u8, segment.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_stay_in_place_and_come_back() {
        let mut owned = Owned::new([0u8; 4]);
        owned[1] = 7;
        let memory = owned.memory().clone();
        let at = owned.as_ptr().addr() as u64;
        assert!(memory.contains(at, 4) && memory.contains(at + 4, 0));
        assert!(!memory.contains(at + 1, 4) && !memory.contains(at - 1, 1));
        assert!(!memory.contains(at + 1, u64::MAX));
        drop(memory);
        assert_eq!(owned.into_inner(), Some([0, 7, 0, 0]));
    }
}

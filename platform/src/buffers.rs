//! Memory that stays at its address for as long as a device or a peer may reach it.
//!
//! A [`Memory`] owns the bytes, and a [`Claim`] grants access to them. An [`Owned`] is for a single
//! owner that needs both a plain slice and a `Memory` to register.

use crate::claims::{Access, ClaimError, ClaimGuard, Claims, Conflict, RangeList};
use crate::cuda_driver::Device;
use crate::fork::PerProcess;
use crate::segment::DeviceWrites;
use crate::{Piece, Segment, SegmentMut};
use parking_lot::Mutex;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

/// The claims of the whole process, by address. Host and GPU memory share one address space, so two
/// `Memory` values that cover the same bytes exclude each other too.
static CLAIMS: PerProcess<Arc<Claims>> = PerProcess::new(Claims::new);

type Owner = Arc<dyn Send + Sync>;

/// Bytes of the host or of a GPU that live as long as any clone does.
///
/// A `Memory` gives no access to its bytes. A [`Claim`] does, and an agent's transfers take claims
/// too, so the bytes never change under a reader.
///
/// ```
/// # use tensortier_platform::{Access, ClaimError, Memory};
/// let memory = Memory::new(vec![0; 8]);
/// let mut claim = memory.try_claim(Access::Write)?;
/// claim.bytes_mut().unwrap().fill(7);
/// assert_eq!(memory.try_claim(Access::Read).err(), Some(ClaimError::Busy));
/// # Ok::<(), ClaimError>(())
/// ```
///
/// An RDMA peer gets a key to the whole of a registered `Memory`. It is trusted to touch only the
/// ranges that it is offered, and only until it has answered.
#[derive(Clone)]
pub struct Memory {
    /// The address, length and device of the bytes. Reading them needs a claim, or the owner's
    /// permission.
    location: Segment<'static>,
    writable: bool,
    /// False if an owner, such as a pool, controls access to the bytes by itself.
    claimable: bool,
    owner: Owner,
}

impl Memory {
    /// Takes over a buffer, such as a `Vec<u8>`, until the last clone is dropped.
    pub fn new(owner: impl AsMut<[u8]> + Send + 'static) -> Self {
        Self { claimable: true, ..Owned::new(owner).memory().clone() }
    }

    /// # Safety
    /// `len` bytes at `start` must stay readable, and writable if so declared, while a clone lives.
    /// While a range is claimed, as it is during a transfer, other code must not write to it, nor
    /// read it if the claim is for writing.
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
        let location = unsafe { Segment::from_raw(address, len, device) };
        Self { location, writable, claimable: true, owner }
    }

    /// The same memory, for an owner that alone hands out its bytes. It can still be registered.
    pub(crate) fn unclaimable(self) -> Self {
        Self { claimable: false, ..self }
    }

    /// The `len` bytes from `offset`. They keep all of the memory alive. Panics if they reach past the
    /// end.
    #[must_use]
    pub fn part(&self, offset: usize, len: usize) -> Self {
        Self { location: self.location.part(offset, len), ..self.clone() }
    }

    /// # Safety
    /// The caller must have the right to read every part of the segment that it uses.
    pub(crate) unsafe fn segment(&self) -> Segment<'_> {
        self.location
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    pub fn device(&self) -> Option<Device> {
        self.location.device()
    }

    pub fn address(&self) -> u64 {
        self.location.address()
    }

    /// Where its first byte is.
    #[doc(hidden)]
    pub fn place(&self) -> crate::topology::Place {
        self.location.place()
    }

    pub fn size(&self) -> u64 {
        self.location.len() as u64
    }

    /// Whether the `len` bytes from `address` lie inside this memory.
    #[doc(hidden)]
    pub fn contains(&self, address: u64, len: u64) -> bool {
        let offset = address.checked_sub(self.address());
        offset.and_then(|offset| offset.checked_add(len)).is_some_and(|end| end <= self.size())
    }

    fn whole(&self) -> [MemoryRange<'_>; 1] {
        [MemoryRange { memory: self, address: self.address(), len: self.size() }]
    }

    /// Claims all of the memory, once the conflicting claims and transfers have ended. If the future is
    /// dropped, nothing is claimed.
    pub async fn claim(&self, access: Access) -> Result<Claim, ClaimError> {
        Claim::of_ranges(&self.whole(), access).await
    }

    /// [`Memory::claim`], but it fails with [`ClaimError::Busy`] instead of waiting.
    pub fn try_claim(&self, access: Access) -> Result<Claim, ClaimError> {
        Claim::attempt(&self.whole(), access)?.map_err(|_| ClaimError::Busy)
    }
}

impl std::fmt::Debug for Memory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Memory({} bytes at {:#x})", self.size(), self.address())
    }
}

/// Bytes to claim, and the memory that they lie in.
#[derive(Debug, Clone, Copy)]
pub struct MemoryRange<'a> {
    pub memory: &'a Memory,
    pub address: u64,
    pub len: u64,
}

/// The right to read ranges of [`Memory`], or the sole right to read and write them.
///
/// A transfer that conflicts with a claim waits until the claim is dropped. Every method panics
/// once a transfer into the claim's segments has been leaked.
pub struct Claim {
    /// These are not really `'static`. They are handed out only for as long as `self` is borrowed.
    segments: Vec<Segment<'static>>,
    device_writes: DeviceWrites,
    /// The claim itself, and the owners that keep the bytes alive. Both are leaked if a transfer is.
    held: ManuallyDrop<(ClaimGuard, Vec<Owner>)>,
}

impl Claim {
    /// Claims all of the ranges at once, and holds none of them while it waits.
    #[doc(hidden)]
    pub async fn of_ranges(ranges: &[MemoryRange<'_>], access: Access) -> Result<Self, ClaimError> {
        loop {
            match Self::attempt(ranges, access)? {
                Ok(claim) => return Ok(claim),
                Err(conflict) => conflict.ended().await,
            }
        }
    }

    /// The outer error is final. The inner one names a conflict that the caller can wait for.
    fn attempt(
        ranges: &[MemoryRange<'_>],
        access: Access,
    ) -> Result<Result<Self, Conflict>, ClaimError> {
        let mut segments = Vec::with_capacity(ranges.len());
        let mut owners = Vec::<Owner>::new();
        for &MemoryRange { memory, address, len } in ranges {
            if !memory.contains(address, len) {
                return Err(ClaimError::OutOfBounds);
            } else if !memory.claimable {
                return Err(ClaimError::NotShared);
            } else if access == Access::Write && !memory.writable {
                return Err(ClaimError::ReadOnly);
            }
            segments
                .push(memory.location.part((address - memory.address()) as usize, len as usize));
            if owners.last().is_none_or(|last| !Arc::ptr_eq(last, &memory.owner)) {
                owners.push(memory.owner.clone());
            }
        }
        let list = RangeList::new(ranges.iter().map(|it| it.address..it.address + it.len), access)?;
        Ok(CLAIMS.get().add(list).map(|guard| Self {
            segments,
            device_writes: DeviceWrites::default(),
            held: ManuallyDrop::new((guard, owners)),
        }))
    }

    /// One segment for each range that was claimed.
    pub fn segments(&self) -> &[Segment<'_>] {
        self.device_writes.assert_none_leaked();
        &self.segments
    }

    /// Panics if the claim is only for reading.
    pub fn segments_mut(&mut self) -> Vec<SegmentMut<'_>> {
        assert!(self.held.0.access() == Access::Write, "the claim is only for reading");
        let segments = self.segments().iter();
        // SAFETY: the guard excludes all other access, the ranges of a claim for writing are
        // disjoint, and every use of `self`, its drop included, checks the counter.
        segments.map(|&it| unsafe { SegmentMut::of_owner(it, &self.device_writes) }).collect()
    }

    /// `None` unless the claim is of one range on the host.
    pub fn bytes(&self) -> Option<&[u8]> {
        let [segment] = self.segments() else { return None };
        let span = segment.host()?;
        // SAFETY: the guard excludes other writers, and this claim writes only through `&mut self`.
        Some(unsafe { std::slice::from_raw_parts(span.as_ptr(), span.len()) })
    }

    /// `None` as for [`Claim::bytes`]. Panics if the claim is only for reading.
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        let [segment] = <[_; 1]>::try_from(self.segments_mut()).ok()?;
        let span = segment.host()?;
        // SAFETY: the span is exclusive, and borrows `self` for as long as the slice does.
        Some(unsafe { std::slice::from_raw_parts_mut(span.as_ptr(), span.len()) })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.device_writes.has_leaked() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.held) };
        }
    }
}

impl std::fmt::Debug for Claim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Claim({:?} of {} ranges)", self.held.0.access(), self.segments.len())
    }
}

/// [`Memory`] whose owner still uses it as a slice, and can have it back.
///
/// Every access panics once a transfer into [`Owned::segment_mut`] has been leaked, and the memory
/// is then never freed.
pub struct Owned<M> {
    memory: LeakSafeMemory,
    /// This mutex is never locked. It only makes the owner `Sync`.
    owner: Arc<Mutex<M>>,
}

// A derived `Debug` would lend the owner to its own `fmt`, which could reallocate the bytes.
impl<M> std::fmt::Debug for Owned<M> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Owned").field("memory", &self.memory).finish_non_exhaustive()
    }
}

/// Memory that stays allocated for ever if a transfer into it has been leaked.
#[derive(Debug)]
struct LeakSafeMemory {
    bytes: Memory,
    device_writes: DeviceWrites,
}

impl Drop for LeakSafeMemory {
    fn drop(&mut self) {
        if self.device_writes.has_leaked() {
            std::mem::forget(self.bytes.clone());
        }
    }
}

impl<M: AsMut<[u8]> + Send + 'static> Owned<M> {
    pub fn new(owner: M) -> Self {
        let owner = Arc::new(Mutex::new(owner));
        // SAFETY: nothing else has the owner yet. A lock guard would borrow it again when dropped.
        let bytes: *mut [u8] = unsafe { &mut *owner.data_ptr() }.as_mut();
        // SAFETY: the owner is on the heap, and nothing touches it until every clone has gone.
        let memory = unsafe { Memory::from_raw(bytes.cast(), bytes.len(), true, owner.clone()) };
        let bytes = memory.unclaimable();
        Self { memory: LeakSafeMemory { bytes, device_writes: DeviceWrites::default() }, owner }
    }
}

impl<M> Owned<M> {
    /// The memory, for registration with a device. It cannot be claimed, so `self` keeps sole access.
    pub fn memory(&self) -> &Memory {
        &self.memory.bytes
    }

    /// All of the bytes as a segment. Unlike one made from the slice, it allows RDMA writes.
    pub fn segment_mut(&mut self) -> SegmentMut<'_> {
        self.memory.device_writes.assert_none_leaked();
        // SAFETY: all access goes through `self`, and checks the counter.
        unsafe { SegmentMut::of_owner(self.memory.bytes.location, &self.memory.device_writes) }
    }

    /// Returns the buffer, or `None` while a clone of the memory lives or if a transfer into it has
    /// been leaked.
    pub fn into_inner(self) -> Option<M> {
        drop(self.memory);
        Arc::into_inner(self.owner).map(Mutex::into_inner)
    }

    fn bytes(&self) -> *mut [u8] {
        self.memory.device_writes.assert_none_leaked();
        let span = self.memory.bytes.location.host().expect("a slice is on the host");
        std::ptr::slice_from_raw_parts_mut(span.as_ptr().cast_mut(), span.len())
    }
}

impl<M> Deref for Owned<M> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes live as long as `self`, and are written only through `&mut self`.
        unsafe { &*self.bytes() }
    }
}

impl<M> DerefMut for Owned<M> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the bytes came from an exclusive borrow.
        unsafe { &mut *self.bytes() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::InFlight;
    use std::task::{Context, Poll, Waker};

    #[test]
    fn owned_bytes_keep_their_address_and_are_returned() {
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

    #[test]
    #[cfg_attr(miri, ignore = "it leaks on purpose")]
    fn owned_memory_stays_allocated_after_a_leaked_transfer() {
        let mut owned = Owned::new([0u8; 4]);
        let owner = Arc::downgrade(&owned.owner);
        std::mem::forget(InFlight::new(&mut [owned.segment_mut()]));
        assert_eq!(owned.into_inner(), None);
        assert!(owner.upgrade().is_some());
    }

    #[test]
    fn owned_memory_is_reached_only_through_its_owner() {
        let owned = Owned::new([0u8; 4]);
        let claim = owned.memory().part(0, 1).try_claim(Access::Read);
        assert_eq!(claim.err(), Some(ClaimError::NotShared));
    }

    #[test]
    fn a_claim_waits_only_for_those_that_overlap_it() {
        let memory = Memory::new([0u8; 4]);
        let mut head = memory.part(0, 2).try_claim(Access::Write).unwrap();
        let mut tail = memory.part(2, 2).try_claim(Access::Write).unwrap();
        let mut waiting = std::pin::pin!(memory.claim(Access::Read));
        let mut poll = || waiting.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        assert!(poll().is_pending());
        head.bytes_mut().unwrap().fill(1);
        tail.bytes_mut().unwrap().fill(2);
        drop(head);
        assert!(poll().is_pending());
        drop(tail);
        let Poll::Ready(Ok(whole)) = poll() else { panic!("no claim conflicts with this one") };
        assert_eq!(whole.bytes().unwrap(), [1, 1, 2, 2]);
        assert_eq!(memory.try_claim(Access::Write).err(), Some(ClaimError::Busy));
    }

    #[test]
    #[cfg_attr(miri, ignore = "it leaks on purpose")]
    fn memory_stays_claimed_after_a_leaked_transfer() {
        let memory = Memory::new([0u8; 4]);
        let mut claim = memory.try_claim(Access::Write).unwrap();
        std::mem::forget(InFlight::new(&mut claim.segments_mut()));
        drop(claim);
        assert_eq!(memory.try_claim(Access::Read).err(), Some(ClaimError::Busy));
    }
}

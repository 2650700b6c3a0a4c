//! A segment is a span that may lie in a GPU's memory, which the CPU must not touch.
//!
//! Segments follow the same rules as spans. A network card or a GPU writes to a segment while a
//! future is pending, and safe code can leak that future. [`InFlight`] makes such a leak harmless.

use crate::cuda_driver::Device;
use crate::topology::{Place, numa_node_at};
use crate::{Piece, Span, SpanMut};
use std::sync::atomic::{AtomicUsize, Ordering};

/// Readable memory of the host or of a GPU.
#[derive(Debug, Clone, Copy, Default)]
pub struct Segment<'a> {
    /// For GPU memory, this span only holds the address and the length, and is never handed out.
    span: Span<'a>,
    device: Option<Device>,
}

/// Exclusive access to writable memory of the host or of a GPU. It cannot be copied:
///
/// ```compile_fail,E0382
/// # use tensortier_platform::SegmentMut;
/// let mut bytes = [0; 4];
/// let segment = SegmentMut::from(&mut bytes[..]);
/// let _both = [segment, segment];
/// ```
#[derive(Debug, Default)]
pub struct SegmentMut<'a> {
    segment: Segment<'a>,
    /// The counter that the memory's owner checks before it uses the memory again.
    device_writes: Option<&'a DeviceWrites>,
}

/// How many operations in flight hold segments of one owner.
///
/// The segments borrow their owner. So if the owner is usable again and the count is not zero, an
/// operation has been leaked, and a device may write to the memory at any later time.
#[derive(Debug, Default)]
pub(crate) struct DeviceWrites(AtomicUsize);

/// The counter of segments from [`SegmentMut::from_raw`], whose creator is responsible for leaks.
/// Nothing reads it.
static UNCHECKED: DeviceWrites = DeviceWrites(AtomicUsize::new(0));

impl DeviceWrites {
    pub(crate) fn begin(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn end(&self) {
        self.0.fetch_sub(1, Ordering::Release);
    }

    #[inline]
    pub(crate) fn has_leaked(&self) -> bool {
        self.0.load(Ordering::Acquire) != 0
    }

    #[inline]
    pub(crate) fn assert_none_leaked(&self) {
        assert!(!self.has_leaked(), "a leaked transfer may still write to this memory");
    }
}

impl<'a> Segment<'a> {
    /// # Safety
    /// `len` bytes at `address` must stay readable and unchanged for as long as the segment is used:
    /// by `device`, or with none by the CPU.
    pub unsafe fn from_raw(address: u64, len: usize, device: Option<Device>) -> Self {
        let start = std::ptr::with_exposed_provenance(address as usize);
        // SAFETY: the span is handed out only if it is the host's.
        let span = unsafe { Span::from_raw(start, len) };
        Self { span, device: device.filter(|_| len > 0) }
    }

    pub fn address(&self) -> u64 {
        self.span.address()
    }

    pub fn device(&self) -> Option<Device> {
        self.device
    }

    /// The same bytes as a span, or `None` if they are on a GPU.
    #[doc(hidden)]
    #[inline]
    pub fn host(self) -> Option<Span<'a>> {
        self.device.is_none().then_some(self.span)
    }
}

impl<'a> SegmentMut<'a> {
    /// RDMA may write straight to this segment, if its memory is registered.
    ///
    /// # Safety
    /// `len` bytes at `address` must stay writable, by `device` or with none by the CPU, and nothing
    /// else may read or write them, for as long as the segment is used. If a future that was given
    /// the segment is leaked, as by `mem::forget`, the segment counts as used for ever.
    pub unsafe fn from_raw(address: u64, len: usize, device: Option<Device>) -> Self {
        // SAFETY: writable memory is readable, and the caller's promise covers leaks.
        unsafe { Self::of_owner(Segment::from_raw(address, len, device), &UNCHECKED) }
    }

    /// # Safety
    /// The caller must have exclusive, writable access to the segment for `'a`.
    #[inline]
    pub(crate) unsafe fn exclusive(segment: Segment<'a>) -> Self {
        Self { segment, device_writes: None }
    }

    /// # Safety
    /// The caller must have exclusive, writable access to the segment for `'a`. Afterwards it may
    /// use or free the memory only if `device_writes` shows no leak.
    #[inline]
    pub(crate) unsafe fn of_owner(segment: Segment<'a>, device_writes: &'a DeviceWrites) -> Self {
        Self { segment, device_writes: Some(device_writes) }
    }

    pub fn address(&self) -> u64 {
        self.segment.address()
    }

    pub fn device(&self) -> Option<Device> {
        self.segment.device
    }

    pub fn as_segment(&self) -> Segment<'_> {
        self.segment
    }

    /// The same bytes for a shorter time. RDMA never writes straight to the result, since `self`
    /// could be used again after that write had been leaked.
    #[inline]
    pub fn reborrow(&mut self) -> SegmentMut<'_> {
        SegmentMut { segment: self.segment, device_writes: None }
    }

    pub(crate) fn device_writes(&self) -> Option<&'a DeviceWrites> {
        self.device_writes
    }

    /// Whether a network card may write to the segment. A plain `&mut [u8]` does not allow that,
    /// since its owner cannot learn that a transfer was leaked.
    #[doc(hidden)]
    pub fn allows_rdma_writes(&self) -> bool {
        self.device_writes.is_some()
    }

    /// The same bytes as a span, or `None` if they are on a GPU.
    #[doc(hidden)]
    #[inline]
    pub fn host(self) -> Option<SpanMut<'a>> {
        let span = self.segment.host()?;
        // SAFETY: the bytes are the host's, and `self` gives up its exclusive access to them.
        Some(unsafe { SpanMut::from_raw(span.as_ptr().cast_mut(), span.len()) })
    }
}

impl<'a, S: Into<Span<'a>>> From<S> for Segment<'a> {
    fn from(span: S) -> Self {
        Self { span: span.into(), device: None }
    }
}

impl<'a, S: Into<SpanMut<'a>>> From<S> for SegmentMut<'a> {
    fn from(span: S) -> Self {
        Self { segment: span.into().into(), device_writes: None }
    }
}

impl<'a> From<SegmentMut<'a>> for Segment<'a> {
    fn from(segment: SegmentMut<'a>) -> Self {
        segment.segment
    }
}

impl Segment<'_> {
    /// Where its first byte is.
    #[doc(hidden)]
    pub fn place(&self) -> Place {
        self.device()
            .map_or_else(|| Place::on(numa_node_at(self.address())), |it| it.place().clone())
    }
}

impl Piece for Segment<'_> {
    #[inline]
    fn len(&self) -> usize {
        self.span.len()
    }

    fn address(&self) -> u64 {
        self.span.address()
    }

    fn device(&self) -> Option<Device> {
        self.device
    }

    #[inline]
    fn split_at(self, at: usize) -> (Self, Self) {
        let (head, rest) = self.span.split_at(at);
        (Self { span: head, ..self }, Self { span: rest, ..self })
    }
}

impl Piece for SegmentMut<'_> {
    #[inline]
    fn len(&self) -> usize {
        self.segment.len()
    }

    fn address(&self) -> u64 {
        self.segment.address()
    }

    fn device(&self) -> Option<Device> {
        self.segment.device
    }

    #[inline]
    fn split_at(self, at: usize) -> (Self, Self) {
        let (head, rest) = self.segment.split_at(at);
        (Self { segment: head, ..self }, Self { segment: rest, ..self })
    }
}

/// Segments that a device may be writing to.
///
/// This takes the segments out of the caller's list, and puts them back when it is dropped. Drop it
/// only once the device can write no more. If it is leaked instead, the caller's list stays empty,
/// and the segments' owners refuse every later access and never free the memory.
///
/// It also acts as the owner of the segments that it hands out. If an operation on some of those is
/// leaked, it behaves as if it had been leaked itself.
#[derive(Debug)]
pub struct InFlight<'s, 'a> {
    /// The caller's list, which holds empty segments in the meantime.
    original: &'s mut [SegmentMut<'a>],
    segments: Vec<SegmentMut<'a>>,
    /// Counts the operations on the segments from [`InFlight::segments_mut`].
    device_writes: DeviceWrites,
}

impl<'s, 'a> InFlight<'s, 'a> {
    pub fn new(original: &'s mut [SegmentMut<'a>]) -> Self {
        let segments = original.iter_mut().map(std::mem::take).collect();
        let in_flight = Self { original, segments, device_writes: DeviceWrites::default() };
        in_flight.counters().for_each(DeviceWrites::begin);
        in_flight
    }

    /// The counter of each run of segments that have one owner.
    fn counters(&self) -> impl Iterator<Item = &'a DeviceWrites> {
        let owner = |segment: &SegmentMut<'_>| segment.device_writes.map(std::ptr::from_ref);
        let runs = self.segments.chunk_by(move |first, second| owner(first) == owner(second));
        runs.filter_map(|run| run[0].device_writes)
    }

    /// Borrows the segments. Unlike [`SegmentMut::reborrow`], this keeps the right to device writes.
    pub fn segments_mut(&mut self) -> Vec<SegmentMut<'_>> {
        self.device_writes.assert_none_leaked();
        let borrow = |it: &SegmentMut<'a>| SegmentMut {
            segment: it.segment,
            device_writes: it.device_writes.and(Some(&self.device_writes)),
        };
        self.segments.iter().map(borrow).collect()
    }
}

impl Drop for InFlight<'_, '_> {
    fn drop(&mut self) {
        if !self.device_writes.has_leaked() {
            self.counters().for_each(DeviceWrites::end);
            self.original.swap_with_slice(&mut self.segments);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Owned;

    #[test]
    fn only_an_owners_own_segments_allow_rdma_writes() {
        assert!(!SegmentMut::from(&mut [0; 4][..]).allows_rdma_writes());
        let mut owned = Owned::new([0; 4]);
        let (mut head, tail) = owned.segment_mut().split_at(1);
        assert!(head.allows_rdma_writes() && tail.allows_rdma_writes());
        assert!(!head.reborrow().allows_rdma_writes());
    }

    #[test]
    fn segments_come_back_from_a_transfer_that_ends() {
        let mut owned = Owned::new([0; 4]);
        let mut segments: [_; 2] = owned.segment_mut().split_at(1).into();
        let mut in_flight = InFlight::new(&mut segments);
        let last = in_flight.segments_mut().pop().unwrap();
        crate::copy::copy(b"abc"[..].into(), last.host().unwrap());
        drop(in_flight);
        assert_eq!(segments.each_ref().map(Piece::len), [1, 3]);
        assert_eq!(&owned[..], b"\0abc");
    }

    #[test]
    #[cfg_attr(miri, ignore = "it leaks on purpose")]
    #[should_panic(expected = "a leaked transfer")]
    fn a_leaked_transfer_makes_its_memory_inaccessible() {
        let mut owned = Owned::new([0; 4]);
        let mut segments = [owned.segment_mut()];
        std::mem::forget(InFlight::new(&mut segments));
        assert!(segments[0].is_empty());
        owned[0] = 1;
    }

    #[test]
    #[cfg_attr(miri, ignore = "it leaks on purpose")]
    #[should_panic(expected = "a leaked transfer")]
    fn a_leaked_part_of_a_transfer_counts_against_the_whole() {
        let mut owned = Owned::new([0; 4]);
        let mut segments = [owned.segment_mut()];
        let mut whole = InFlight::new(&mut segments);
        std::mem::forget(InFlight::new(&mut whole.segments_mut()));
        drop(whole);
        assert!(segments[0].is_empty());
        owned[0] = 1;
    }
}

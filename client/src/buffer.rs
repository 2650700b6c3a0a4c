//! The caller's memory: values to put, buffers to fill, and allocators for what a get returns.
//!
//! A *segment* is one contiguous range of bytes, on the host or on a GPU. Values and buffers borrow
//! their segments for the call.

use smallvec::SmallVec;
use std::ops::{Deref, DerefMut};
use tensortier_common::Layout;
use tensortier_common::range::ByteRange;
use tensortier_platform::cuda::{self, Device, Fence};
use tensortier_platform::{Owned, Piece, Segment, SegmentMut, memory};
use tensortier_transport::rdma::Registration;

/// Bytes to put: the concatenation of one or more segments.
pub type Value<'a> = Segments<Segment<'a>>;
/// Room for one value, of exactly its size: the concatenation of one or more segments.
///
/// A buffer cannot be cloned, so no two calls can fill the same bytes:
///
/// ```compile_fail,E0599
/// # use tensortier_client::Buffer;
/// let mut bytes = [0; 4];
/// let _second = Buffer::new(&mut bytes).clone();
/// ```
pub type Buffer<'a> = Segments<SegmentMut<'a>>;

/// A [`Value`] or a [`Buffer`].
#[derive(Debug, Clone)]
pub struct Segments<S> {
    pub(crate) segments: SmallVec<[S; 1]>,
    pub(crate) len: usize,
    pub(crate) layout: Layout,
    /// The first GPU that it has bytes on, or that its bytes are staged for.
    pub(crate) device: Option<Device>,
    /// Set if its bytes could not be staged from the GPU.
    pub(crate) failure: Option<cuda::Error>,
    /// The part of its value that a buffer takes, unless it takes all.
    pub(crate) range: Option<ByteRange>,
}

impl<S: Piece> Segments<S> {
    pub fn from_segments(segments: impl IntoIterator<Item = impl Into<S>>) -> Self {
        let segments: SmallVec<[S; 1]> = segments.into_iter().map(Into::into).collect();
        Self {
            len: segments.iter().map(Piece::len).sum(),
            device: segments.iter().find_map(Piece::device),
            segments,
            layout: Layout::default(),
            failure: None,
            range: None,
        }
    }

    /// A faster way to one segment with a layout.
    #[doc(hidden)]
    #[inline]
    pub fn from_segment(segment: S, layout: Layout) -> Self {
        let (len, device) = (segment.len(), segment.device());
        Self { segments: [segment].into(), len, layout, device, failure: None, range: None }
    }

    /// A value is stored with this dtype and shape. A buffer takes no value of another dtype, nor
    /// of another shape unless one of the two has fewer than two dimensions.
    #[must_use]
    pub fn with_layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Marks host memory as a temporary copy of memory on `device`, so that the node places it as
    /// it would the original. If making that copy has failed, its key fails with `failure`.
    #[must_use]
    #[doc(hidden)]
    pub fn staged_for(self, device: Option<Device>, failure: Option<cuda::Error>) -> Self {
        Self { device: device.or(self.device), failure, ..self }
    }

    /// Every GPU that it has bytes on, possibly with repeats.
    pub(crate) fn devices(&self) -> impl Iterator<Item = Device> {
        let segments = if self.device.is_some() { &self.segments[..] } else { &[] };
        self.device.into_iter().chain(segments.iter().filter_map(Piece::device))
    }
}

impl<'a> Value<'a> {
    pub fn new(bytes: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self::from_segments([bytes.as_ref()])
    }
}

impl<'a> Buffer<'a> {
    pub fn new(bytes: &'a mut (impl AsMut<[u8]> + ?Sized)) -> Self {
        Self::from_segments([bytes.as_mut()])
    }

    /// Makes the buffer take as many bytes of its value as it has room for, from `offset` on. They are
    /// checksummed as a whole value is. Their shape is not compared, and a value that ends too early is a
    /// `Mismatch`.
    #[must_use]
    pub fn at(self, offset: u64) -> Self {
        let range = ByteRange::contiguous(offset, self.len as u64);
        self.with_range(range)
    }

    pub(crate) fn with_range(self, range: ByteRange) -> Self {
        Self { range: Some(range), layout: self.layout.without_shape(), ..self }
    }

    /// Whether it may be filled from a value of this size and layout.
    pub(crate) fn takes(&self, size: u64, layout: &Layout) -> bool {
        self.range.map_or(size == self.len as u64, |range| range.fits(size))
            && layout.accepts(&self.layout)
    }
}

/// A value in memory that the client allocated.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fetched<M = Vec<u8>> {
    pub bytes: M,
    pub layout: Layout,
}

/// Provides the memory that a get fills, once the values' sizes are known.
///
/// One get may call it many times: once for each group of values that a node sends. Memory whose
/// transfer fails or is cancelled is dropped.
pub trait Allocator: Sync {
    type Memory: Send;

    /// Memory of exactly each size, or `None` if there is not enough.
    fn allocate(&self, values: &[(usize, &Layout)]) -> Option<Vec<Self::Memory>>;

    /// All the bytes of an allocation, for the get to fill.
    fn segment(memory: &mut Self::Memory) -> SegmentMut<'_>;

    /// The GPU that it allocates on, or `None` for the host.
    fn device(&self) -> Option<Device> {
        None
    }

    /// The GPU work that must end before the memory that it has just allocated is touched.
    fn fence(&self) -> Option<Fence> {
        None
    }
}

/// Allocates a `Vec` for each value.
pub(crate) struct Heap;

impl Allocator for Heap {
    type Memory = Vec<u8>;

    fn allocate(&self, values: &[(usize, &Layout)]) -> Option<Vec<Vec<u8>>> {
        values.iter().map(|&(len, _)| memory::zeroed(len)).collect()
    }

    fn segment(memory: &mut Vec<u8>) -> SegmentMut<'_> {
        memory.as_mut_slice().into()
    }
}

/// Memory that [`crate::Client::register`] has prepared. It owns the memory, so that it cannot be
/// freed while registered.
#[derive(Debug)]
pub struct Registered<M> {
    pub(crate) registration: Registration,
    pub(crate) bytes: Owned<M>,
}

impl<M> Registered<M> {
    /// All of the memory, for [`Buffer::from_segments`]. [`Piece::split_at`] cuts it into several.
    ///
    /// RDMA writes straight to such a segment. A buffer that is made from a plain slice of the
    /// memory is staged, since nothing could keep that slice from being used if the call was
    /// leaked.
    pub fn segment_mut(&mut self) -> SegmentMut<'_> {
        self.bytes.segment_mut()
    }

    /// Panics if a call that used it was leaked, since a device may then still reach it.
    pub fn unregister(self) -> M {
        drop(self.registration);
        self.bytes.into_inner().expect("a leaked call still uses this memory")
    }
}

impl<M> Deref for Registered<M> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl<M> DerefMut for Registered<M> {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

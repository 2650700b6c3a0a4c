//! This side's bytes of a transfer, in either direction.

use tensortier_platform::cuda::Device;
use tensortier_platform::{Piece, Segment, SegmentMut};

/// Contiguous bytes that go to the peer, or that come from it.
pub(super) enum LocalBytes<'a> {
    Source(Segment<'a>),
    Target(SegmentMut<'a>),
}

impl<'a> LocalBytes<'a> {
    pub fn sources(segments: &[Segment<'a>]) -> Vec<Self> {
        segments.iter().copied().map(Self::Source).collect()
    }

    pub fn targets(segments: Vec<SegmentMut<'a>>) -> Vec<Self> {
        segments.into_iter().map(Self::Target).collect()
    }

    pub fn as_segment(&self) -> Segment<'_> {
        match self {
            Self::Source(source) => *source,
            Self::Target(target) => target.as_segment(),
        }
    }

    pub fn is_target(&self) -> bool {
        matches!(self, Self::Target(_))
    }

    /// Whether a network card may reach the bytes where they are, if they are registered.
    pub fn allows_rdma(&self) -> bool {
        match self {
            Self::Source(_) => true,
            Self::Target(target) => target.allows_rdma_writes(),
        }
    }
}

impl Default for LocalBytes<'_> {
    fn default() -> Self {
        Self::Source(Segment::default())
    }
}

impl Piece for LocalBytes<'_> {
    fn len(&self) -> usize {
        self.as_segment().len()
    }

    fn address(&self) -> u64 {
        self.as_segment().address()
    }

    fn device(&self) -> Option<Device> {
        self.as_segment().device()
    }

    fn split_at(self, at: usize) -> (Self, Self) {
        match self {
            Self::Source(source) => <[_; 2]>::from(source.split_at(at)).map(Self::Source).into(),
            Self::Target(target) => <[_; 2]>::from(target.split_at(at)).map(Self::Target).into(),
        }
    }
}

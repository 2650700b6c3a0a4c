//! Copies to, from and between GPUs, which run while their caller does something else.

use super::{Device, Error, Handle, library};
use crate::{Cursor, Piece, Segment, SegmentMut, Span};
use cudarc::driver::sys;
use std::collections::BTreeMap;

/// A copy between two segments of one length.
#[derive(Debug, Clone, Copy)]
pub struct Move<'a> {
    from: Segment<'a>,
    to: SegmentMut<'a>,
}

impl<'a> Move<'a> {
    /// Its bytes where the CPU can read them once it has ended, if it can.
    pub fn on_host(&self) -> Option<Span<'a>> {
        Segment::from(self.to).host().or(self.from.host())
    }

    fn device(&self) -> Option<Device> {
        self.to.device().or(self.from.device())
    }
}

/// Adds the moves that copy the next `len` bytes. Panics if either side is short.
pub fn pair<'a>(
    from: &mut Cursor<'_, Segment<'a>>,
    to: &mut Cursor<'_, SegmentMut<'a>>,
    mut len: usize,
    moves: &mut Vec<Move<'a>>,
) {
    for mut source in from.pieces(len) {
        for to in to.pieces(source.len()) {
            let from;
            (from, source) = source.split_at(to.len());
            moves.push(Move { from, to });
            len -= to.len();
        }
    }
    assert_eq!(len, 0);
}

/// The moves that failed, by the address of either end.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Failures(BTreeMap<u64, Error>);

impl Failures {
    /// Why a move to or from one of these segments failed, if one did.
    pub fn concerning<'a>(
        &self,
        segments: impl IntoIterator<Item = impl Into<Segment<'a>>>,
    ) -> Option<&Error> {
        let within = |segment: Segment<'a>| {
            self.0.range(segment.address()..segment.address() + segment.len() as u64).next()
        };
        segments.into_iter().map(Into::into).find_map(within).map(|(_, error)| error)
    }
}

impl std::fmt::Display for Failures {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.values().take(1).try_for_each(|error| error.fmt(f))
    }
}

impl std::error::Error for Failures {}

/// A stream that one [`Copying`] has to itself, so that it waits for no other's work.
struct Stream {
    device: Device,
    handle: Handle<sys::CUstream_st>,
}

impl Stream {
    fn take(device: Device) -> Result<Self, Error> {
        let idle = device.0.idle_streams.lock().pop();
        let create = || {
            // Any other kind would wait for the legacy default stream, and so for the caller.
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            let mut stream = std::ptr::null_mut();
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuStreamCreate(&mut stream, flags)).map(|()| Handle(stream)) }
        };
        Ok(Self { device, handle: idle.map_or_else(|| device.enter(create), Ok)? })
    }

    /// # Safety
    /// The segments must outlive the next [`Stream::drain`].
    unsafe fn queue(&self, moves: &[Move<'_>]) -> Result<(), Error> {
        let own = || moves.iter().filter(|copy| copy.device() == Some(self.device));
        let mut to: Vec<_> = own().map(|copy| copy.to.address()).collect();
        let mut from: Vec<_> = own().map(|copy| copy.from.address()).collect();
        let mut lens: Vec<_> = own().map(|copy| copy.to.len()).collect();
        let count = lens.len();
        let stream = self.handle.0;
        let nowhere = sys::CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_INVALID,
            id: 0,
        };
        let mut attributes = sys::CUmemcpyAttributes {
            srcAccessOrder: sys::CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            srcLocHint: nowhere,
            dstLocHint: nowhere,
            flags: 0,
        };
        // SAFETY: each array has `count` items, and the caller vouches for what they point to.
        self.device.enter(|| unsafe {
            if let Some(batch) = library()?.cuMemcpyBatchAsync
                && count > 1
                && self.device.0.batches
            {
                let to = to.as_mut_ptr();
                let from = from.as_mut_ptr();
                let lens = lens.as_mut_ptr();
                let first = &mut 0;
                let failed = &mut 0;
                // A driver may have the call and still refuse it. Copying twice does no harm.
                if batch(to, from, lens, count, &mut attributes, first, 1, failed, stream) == 0 {
                    return Ok(());
                }
            }
            (0..count).try_for_each(|at| call!(cuMemcpyAsync(to[at], from[at], lens[at], stream)))
        })
    }

    fn drain(self) -> Result<(), Error> {
        // SAFETY: streams are never destroyed.
        let drained = self.device.enter(|| unsafe { call!(cuStreamSynchronize(self.handle.0)) });
        self.device.0.idle_streams.lock().push(self.handle);
        drained
    }
}

/// Moves in progress, in no particular order. Dropping it waits for them, so it must not be leaked.
#[must_use = "only `finish` says whether they succeeded"]
pub struct Copying<'a> {
    moves: Vec<Move<'a>>,
    streams: Vec<Stream>,
    outcome: Result<(), Error>,
}

impl<'a> Copying<'a> {
    /// The CPU does those moves that are within the host, before this returns.
    pub fn start(moves: Vec<Move<'a>>) -> Self {
        let mut copying = Self { moves, streams: Vec::new(), outcome: Ok(()) };
        copying.outcome = copying.queue();
        for copy in &copying.moves {
            if let Some((from, to)) = copy.from.host().zip(copy.to.host()) {
                crate::copy::copy(from, to);
            }
        }
        copying
    }

    fn queue(&mut self) -> Result<(), Error> {
        for device in self.moves.iter().filter_map(Move::device) {
            if self.streams.iter().all(|stream| stream.device != device) {
                let stream = self.streams.push_mut(Stream::take(device)?);
                // SAFETY: `self` borrows the segments, and drains its streams before it ends.
                unsafe { stream.queue(&self.moves)? };
            }
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<(), Error> {
        self.streams.drain(..).map(Stream::drain).fold(self.outcome.clone(), Result::and)
    }

    /// Starts to copy the next `len` bytes. Panics if either side is short.
    pub fn next(
        from: &mut Cursor<'_, Segment<'a>>,
        to: &mut Cursor<'_, SegmentMut<'a>>,
        len: usize,
    ) -> Self {
        let mut moves = Vec::new();
        pair(from, to, len, &mut moves);
        Self::start(moves)
    }

    /// Blocks until all have ended.
    pub fn finish(mut self) -> Result<(), Failures> {
        if self.drain().is_ok() {
            return Ok(());
        }
        // The driver does not say which move was at fault, so each gets a try of its own.
        let mut failures = Failures::default();
        for &copy in &self.moves {
            if let Err(error) = Self::start(vec![copy]).drain() {
                failures
                    .0
                    .extend([copy.from.address(), copy.to.address()].map(|at| (at, error.clone())));
            }
        }
        if failures.0.is_empty() { Ok(()) } else { Err(failures) }
    }

    /// Copies one list of segments to the start of another, and blocks meanwhile.
    pub fn run(from: &[Segment<'a>], to: &[SegmentMut<'a>]) -> Result<(), Failures> {
        let len = from.iter().map(|segment| segment.len()).sum();
        Self::next(&mut Cursor::new(from), &mut Cursor::new(to), len).finish()
    }
}

impl Drop for Copying<'_> {
    fn drop(&mut self) {
        let _ = self.drain();
    }
}

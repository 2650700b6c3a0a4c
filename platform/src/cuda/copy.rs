//! Copies to, from and between GPUs, which can run while their caller does something else.
//!
//! [`copy_all`] and [`copy_while`] return only once the devices have finished. A [`Copying`] continues
//! after the call that starts it, and so owns its targets.

use super::pinning::bytes_to_edge;
use crate::cuda_driver::{Device, Error, Handle, call, library};
use crate::segment::DeviceWrites;
use crate::{Cursor, CursorMut, Piece, Segment, SegmentMut, Span};
use cudarc::driver::sys;
use std::collections::BTreeMap;

/// A copy between two segments of the same length.
#[derive(Debug)]
pub struct Move<'a> {
    from: Segment<'a>,
    to: SegmentMut<'a>,
}

impl Move<'_> {
    /// The copied bytes, if either end is on the host.
    pub fn on_host(&self) -> Option<Span<'_>> {
        self.to.as_segment().host().or(self.from.host())
    }

    fn device(&self) -> Option<Device> {
        self.to.device().or(self.from.device())
    }
}

/// Adds the moves that copy the next `len` bytes. Panics if either side is short.
pub fn pair<'a, 'from: 'a, 'to: 'a>(
    from: &mut Cursor<'_, Segment<'from>>,
    to: &mut CursorMut<SegmentMut<'to>>,
    mut len: usize,
    moves: &mut Vec<Move<'a>>,
) {
    for mut source in from.pieces(len) {
        for to in to.pieces(source.len()) {
            len -= to.len();
            moves.push(Move { from: source.take_front(to.len()), to });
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

/// A CUDA stream that only one [`Copying`] uses, so that it never waits for another's work.
struct CudaStream {
    device: Device,
    handle: Handle<sys::CUstream_st>,
}

impl CudaStream {
    fn take(device: Device) -> Result<Self, Error> {
        let idle = device.idle_streams().lock().pop();
        let create = || {
            // A blocking CUDA stream would wait for the legacy default one, and so for the caller's
            // work.
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            let mut stream = std::ptr::null_mut();
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuStreamCreate(&mut stream, flags)).map(|()| Handle(stream)) }
        };
        Ok(Self { device, handle: idle.map_or_else(|| device.enter(create), Ok)? })
    }

    /// # Safety
    /// The segments must outlive the next [`CudaStream::drain`].
    unsafe fn queue(&self, moves: &[Move<'_>]) -> Result<(), Error> {
        let (mut to, mut from, mut lens) = (Vec::new(), Vec::new(), Vec::new());
        for copy in moves.iter().filter(|copy| copy.device() == Some(self.device)) {
            let mut done = 0;
            while done < copy.to.len() {
                let on_host = copy.on_host().map(|span| span.address() + done as u64);
                let len = on_host.map_or(usize::MAX, bytes_to_edge).min(copy.to.len() - done);
                to.push(copy.to.address() + done as u64);
                from.push(copy.from.address() + done as u64);
                lens.push(len);
                done += len;
            }
        }
        let count = lens.len();
        let stream = self.handle.0;
        let no_location = sys::CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_INVALID,
            id: 0,
        };
        let mut attributes = sys::CUmemcpyAttributes {
            srcAccessOrder: sys::CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            srcLocHint: no_location,
            dstLocHint: no_location,
            flags: 0,
        };
        // SAFETY: each array has `count` items, and the caller keeps the segments alive.
        self.device.enter(|| unsafe {
            if let Some(batch) = library()?.cuMemcpyBatchAsync
                && count > 1
                && self.device.allows_batch_copies()
            {
                let to = to.as_mut_ptr();
                let from = from.as_mut_ptr();
                let lens = lens.as_mut_ptr();
                let first = &mut 0;
                let failed = &mut 0;
                // A driver may have the call and still refuse it. The moves are then queued one by one,
                // which is harmless even if some have been queued already.
                if batch(to, from, lens, count, &mut attributes, first, 1, failed, stream) == 0 {
                    return Ok(());
                }
            }
            (0..count).try_for_each(|at| call!(cuMemcpyAsync(to[at], from[at], lens[at], stream)))
        })
    }

    /// Waits for the queued moves, and returns the CUDA stream to its device's idle list.
    fn drain(self) -> Result<(), Error> {
        // SAFETY: CUDA streams are never destroyed.
        let drained = self.device.enter(|| unsafe { call!(cuStreamSynchronize(self.handle.0)) });
        self.device.idle_streams().lock().push(self.handle);
        drained
    }
}

/// Moves in progress, in no particular order. Dropping it waits for them, also during a panic.
///
/// If it is leaked, its targets count as [`crate::InFlight`] for ever. A device may also go on
/// reading its sources, which changes only bytes that nobody can reach.
#[must_use = "only `finish` says whether the moves succeeded"]
pub struct Copying<'a> {
    moves: Vec<Move<'a>>,
    streams: Vec<CudaStream>,
    outcome: Result<(), Error>,
    /// The owners of the targets, which have been told of the copy.
    owners: Vec<&'a DeviceWrites>,
}

impl<'a> Copying<'a> {
    /// Starts the moves. Those within the host have finished when this returns. If a device has a
    /// target whose owner could not learn of a leak, such as a plain slice, all moves have finished.
    pub fn start(moves: Vec<Move<'a>>) -> Self {
        let by_device = moves.iter().filter(|copy| copy.device().is_some());
        let owners: Option<Vec<_>> = by_device.map(|copy| copy.to.device_writes()).collect();
        let mut copying = Self::start_unguarded(moves);
        match owners {
            Some(mut owners) => {
                owners.dedup_by(|next, kept| std::ptr::eq(*next, *kept));
                owners.iter().for_each(|owner| owner.begin());
                copying.owners = owners;
            }
            None => copying.outcome = copying.drain(),
        }
        copying
    }

    /// Starts the moves without telling the targets' owners, so the caller must not leak the result.
    fn start_unguarded(moves: Vec<Move<'a>>) -> Self {
        let mut copying = Self { moves, streams: Vec::new(), outcome: Ok(()), owners: Vec::new() };
        copying.outcome = copying.queue();
        for copy in &mut copying.moves {
            if let Some((from, to)) = copy.from.host().zip(copy.to.reborrow().host()) {
                crate::copy::copy(from, to);
            }
        }
        copying
    }

    fn queue(&mut self) -> Result<(), Error> {
        for device in self.moves.iter().filter_map(Move::device) {
            if self.streams.iter().all(|stream| stream.device != device) {
                let stream = self.streams.push_mut(CudaStream::take(device)?);
                // SAFETY: `self` has the segments, and drains its streams before it gives them up.
                unsafe { stream.queue(&self.moves)? };
            }
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<(), Error> {
        self.streams.drain(..).map(CudaStream::drain).fold(self.outcome.clone(), Result::and)
    }

    /// Blocks until all moves have ended.
    pub fn finish(mut self) -> Result<(), Failures> {
        if self.drain().is_ok() {
            return Ok(());
        }
        // The driver does not say which move failed, so each is retried by itself.
        let mut failures = Failures::default();
        for copy in std::mem::take(&mut self.moves) {
            let ends = [copy.from.address(), copy.to.address()];
            if let Err(error) = Self::start_unguarded(vec![copy]).drain() {
                failures.0.extend(ends.map(|address| (address, error.clone())));
            }
        }
        if failures.0.is_empty() { Ok(()) } else { Err(failures) }
    }
}

impl Drop for Copying<'_> {
    fn drop(&mut self) {
        let _ = self.drain();
        self.owners.iter().for_each(|owner| owner.end());
    }
}

/// Has the devices make the moves while this thread runs `work`, and returns once both have ended.
pub fn copy_while<R>(moves: &mut [Move<'_>], work: impl FnOnce() -> R) -> Result<R, Failures> {
    let borrowed = moves.iter_mut().map(|copy| Move { from: copy.from, to: copy.to.reborrow() });
    let copying = Copying::start_unguarded(borrowed.collect());
    let result = work();
    copying.finish().map(|()| result)
}

/// Copies one list of segments to the start of another. Panics if the targets are too short.
pub fn copy_all<'a>(
    from: &[Segment<'_>],
    to: impl IntoIterator<Item = SegmentMut<'a>>,
) -> Result<(), Failures> {
    let len = from.iter().map(Piece::len).sum();
    let mut moves = Vec::new();
    pair(&mut Cursor::new(from), &mut CursorMut::new(to), len, &mut moves);
    Copying::start_unguarded(moves).finish()
}

//! The buffers of one get, which the streams to several nodes fill at the same time.

use crate::Buffer;
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use tensortier_platform::SegmentMut;

/// A stream takes the segments of one window out of their buffers, fills them, and puts them back.
/// So the lock is taken for each window and not for each value, and is never held during a transfer.
pub struct Buffers<'a, 'b> {
    buffers: Mutex<&'a mut [Buffer<'b>]>,
    lens: SmallVec<[usize; 4]>,
}

impl<'a, 'b> Buffers<'a, 'b> {
    pub fn new(buffers: &'a mut [Buffer<'b>]) -> Self {
        Self { lens: buffers.iter().map(|buffer| buffer.len).collect(), buffers: buffers.into() }
    }

    pub fn len_of(&self, index: usize) -> usize {
        self.lens[index]
    }

    /// A buffer whose segments have been taken has empty ones in their place.
    pub fn lock(&self) -> MutexGuard<'_, &'a mut [Buffer<'b>]> {
        self.buffers.lock()
    }

    pub fn take(&self, indices: SmallVec<[u32; 4]>) -> Taken<'_, 'a, 'b> {
        let mut buffers = self.lock();
        let mut segments = Vec::with_capacity(indices.len());
        for &index in &indices {
            segments.extend(buffers[index as usize].segments.iter_mut().map(std::mem::take));
        }
        Taken { home: self, indices, segments }
    }
}

/// The segments of some buffers, in order. Dropping this puts them back.
pub struct Taken<'s, 'a, 'b> {
    home: &'s Buffers<'a, 'b>,
    indices: SmallVec<[u32; 4]>,
    segments: Vec<SegmentMut<'b>>,
}

impl<'b> Taken<'_, '_, 'b> {
    pub fn segments(&mut self) -> &mut [SegmentMut<'b>] {
        &mut self.segments
    }
}

impl Drop for Taken<'_, '_, '_> {
    fn drop(&mut self) {
        let mut buffers = self.home.lock();
        let mut segments = self.segments.drain(..);
        for &index in &self.indices {
            for (place, segment) in buffers[index as usize].segments.iter_mut().zip(&mut segments) {
                *place = segment;
            }
        }
    }
}

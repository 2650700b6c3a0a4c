//! The checksums of a payload's values, and the trailers that carry them on a stream.
//!
//! A writer that sends values inline follows each with a trailer: its CRC-32C in little endian. It
//! can therefore sum a chunk just before the kernel copies it, and reads each byte from memory only
//! once.

use tensortier_platform::{Piece, Segment, checksum};

pub const TRAILER_BYTES: usize = 4;

/// The checksum that follows a message which is sent outside a frame. An empty message has none.
pub fn trailer(message: &[u8]) -> Vec<u8> {
    if message.is_empty() { Vec::new() } else { checksum::of([message]).to_le_bytes().into() }
}

/// Sums consecutive values as their bytes pass, while those are still in the CPU's cache.
pub(crate) struct Checksums<'a> {
    /// Each value's length.
    pub lens: &'a [usize],
    /// The checksums of the values that are complete.
    pub done: Vec<u32>,
    /// The values that had bytes on a GPU, which the CPU cannot sum.
    incomplete: Vec<usize>,
    /// The checksum so far of the current value.
    sum: u32,
    /// How many bytes of the current value have been summed.
    pub summed_bytes: usize,
}

impl<'a> Checksums<'a> {
    pub fn new(lens: &'a [usize]) -> Self {
        let done = Vec::with_capacity(lens.len());
        Self { done, lens, incomplete: Vec::new(), sum: 0, summed_bytes: 0 }
    }

    /// Sums the next bytes. Those past the last value are taken and ignored.
    pub fn add<'s>(&mut self, pieces: impl IntoIterator<Item = impl Into<Segment<'s>>>) {
        self.end_whole_values();
        for piece in pieces {
            let mut rest: Segment<'s> = piece.into();
            while !rest.is_empty()
                && let Some(&len) = self.lens.get(self.done.len())
            {
                let step = rest.take_front(rest.len().min(len - self.summed_bytes));
                match step.host() {
                    Some(span) => self.sum = checksum::append(self.sum, span),
                    None => self.incomplete.push(self.done.len()),
                }
                self.summed_bytes += step.len();
                self.end_whole_values();
            }
        }
    }

    /// Ends the current value if all of it has been summed, and the empty ones behind it.
    fn end_whole_values(&mut self) {
        while self.lens.get(self.done.len()) == Some(&self.summed_bytes) {
            self.done.push(std::mem::take(&mut self.sum));
            self.summed_bytes = 0;
        }
    }

    /// Each value's checksum, for a payload that was all on the host.
    pub fn into_sums(mut self) -> Vec<u32> {
        self.end_whole_values();
        self.done
    }

    /// Each value's checksum, or `None` for a value that had bytes on a GPU.
    pub fn finish(mut self) -> Vec<Option<u32>> {
        self.end_whole_values();
        let mut sums: Vec<_> = self.done.into_iter().map(Some).collect();
        self.incomplete.into_iter().for_each(|value| sums[value] = None);
        sums
    }
}

//! The checksums of a payload's values, and the trailers that carry them on a stream.
//!
//! A writer that sends values inline follows each with its checksum, in little endian. It can so sum
//! a chunk just before the kernel copies it, and the bytes come from memory only once.

use crate::{Error, Sender, StreamHalves};
use std::num::NonZeroUsize;
use tensortier_platform::{Cursor, CursorMut, Piece, Segment, SegmentMut, Span, checksum};

pub const TRAILER_BYTES: usize = 4;

/// What follows a message that is too long for a frame. An empty one has nothing to check.
pub fn trailer(message: &[u8]) -> Vec<u8> {
    if message.is_empty() { Vec::new() } else { checksum::of([message]).to_le_bytes().into() }
}

/// Sums consecutive values as their bytes pass, while those are still in the CPU's cache.
pub(crate) struct Checksums<'a> {
    lens: &'a [usize],
    done: Vec<u32>,
    /// The values that had bytes on a GPU, which the CPU cannot sum.
    incomplete: Vec<usize>,
    sum: u32,
    summed_bytes: usize,
}

impl<'a> Checksums<'a> {
    pub fn new(lens: &'a [usize]) -> Self {
        let done = Vec::with_capacity(lens.len());
        Self { done, lens, incomplete: Vec::new(), sum: 0, summed_bytes: 0 }
    }

    /// Sums the next bytes. Those past the last value are ignored.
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

    /// `None` for each value that had bytes on a GPU.
    pub fn finish(mut self) -> Vec<Option<u32>> {
        self.end_whole_values();
        let mut sums: Vec<_> = self.done.into_iter().map(Some).collect();
        self.incomplete.into_iter().for_each(|value| sums[value] = None);
        sums
    }

    /// Sends the next bytes of the values, and the trailer of each value that they complete.
    pub async fn send(
        &mut self,
        sender: &mut Sender,
        spans: &[Span<'_>],
        chunk_bytes: NonZeroUsize,
    ) -> Result<(), Error> {
        let mut unsent = Cursor::new(spans);
        loop {
            let mut left: usize = unsent.clone().pieces(chunk_bytes.get()).map(|it| it.len()).sum();
            let is_last = left < chunk_bytes.get();
            let first = self.done.len();
            let mut sent_of_first = self.summed_bytes;
            self.add(unsent.clone().pieces(left));
            let trailers: Vec<_> = self.done[first..].iter().map(|sum| sum.to_le_bytes()).collect();
            let mut chunk = Vec::with_capacity(2 * trailers.len() + 1);
            for (trailer, len) in trailers.iter().zip(&self.lens[first..]) {
                let rest = len - std::mem::take(&mut sent_of_first);
                unsent.pieces(rest).for_each(|piece| chunk.push(piece));
                chunk.push(Span::from(&trailer[..]));
                left -= rest;
            }
            unsent.pieces(left).for_each(|piece| chunk.push(piece));
            sender.send_payload(&chunk, NonZeroUsize::MAX).await?;
            if is_last {
                return Ok(());
            }
        }
    }
}

impl StreamHalves<'_, '_> {
    /// Sends the values that `lens` cuts the segments into, each with its trailer.
    pub async fn send_summed(
        &mut self,
        segments: &[Segment<'_>],
        lens: &[usize],
    ) -> Result<(), Error> {
        self.stage.send(*self.sender.lock().await, segments, Some(lens), self.chunk_bytes).await
    }

    /// Receives what [`StreamHalves::send_summed`] sent. Returns each value's checksum, or `None` if the value
    /// does not match its trailer.
    pub async fn receive_checked(
        &mut self,
        segments: Vec<SegmentMut<'_>>,
        lens: &[usize],
    ) -> Result<Vec<Option<u32>>, Error> {
        let mut trailers = vec![[0; TRAILER_BYTES]; lens.len()];
        let mut targets = Vec::with_capacity(segments.len() + lens.len());
        let mut unfilled = CursorMut::new(segments);
        for (&len, trailer) in lens.iter().zip(&mut trailers) {
            targets.extend(unfilled.pieces(len));
            targets.push(SegmentMut::from(&mut trailer[..]));
        }
        let cuts: Vec<_> = lens.iter().flat_map(|&len| [len, TRAILER_BYTES]).collect();
        let sums = self.receive_inline(&mut targets, &cuts).await?;
        let pairs = sums.into_iter().step_by(2).zip(trailers);
        Ok(pairs.map(|(sum, trailer)| (sum.to_le_bytes() == trailer).then_some(sum)).collect())
    }
}

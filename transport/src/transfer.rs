//! Copies a window of values between two lists of segments: by the CPU, or by DMA if a GPU has any.

use crate::{Activity, Error};
use std::num::NonZeroUsize;
use tensortier_common::chunks;
use tensortier_platform::copy::{self, Mode};
use tensortier_platform::cuda::{self, Copying};
use tensortier_platform::{Cursor, Piece, Segment, SegmentMut, Span, SpanMut, checksum, parallel};

/// A copy blocks its task for this much at a time: a few milliseconds.
const STEP_BYTES: usize = 32 << 20;
/// Waking a helper thread costs about as much as copying half of this.
const BYTES_PER_THREAD: usize = 1 << 20;
/// Threads take small values in bundles of this size.
const BUNDLE_BYTES: usize = 128 << 10;
/// Less than this is likely to stay cached until it is used.
const STREAMING_BYTES: usize = 256 << 10;

/// Consecutive values, and the two lists of segments that they are copied between.
pub struct Transfer<'s, 'a> {
    pub from: &'s [Segment<'a>],
    pub to: &'s [SegmentMut<'a>],
    pub lens: &'s [usize],
    pub chunk_bytes: NonZeroUsize,
    pub checksum: bool,
}

struct Chunk<'s, 'a> {
    from: Cursor<'s, Span<'a>>,
    to: Cursor<'s, SpanMut<'a>>,
    len: usize,
    value: usize,
    sum: u32,
}

impl Transfer<'_, '_> {
    /// Returns each value's checksum, if asked for; bytes that go from device to device are left
    /// out of it. Once it has ended or been dropped, nothing touches the segments.
    pub async fn run(self, activity: &Activity) -> Result<Vec<u32>, Error> {
        let from: Option<Vec<_>> = self.from.iter().map(|segment| segment.host()).collect();
        let to: Option<Vec<_>> = self.to.iter().map(|segment| segment.host()).collect();
        match from.zip(to) {
            Some((from, to)) => Ok(self.by_cpu(&from, &to, activity).await),
            None => Box::pin(self.by_dma(activity)).await,
        }
    }

    /// The device has the next step to do while the CPU waits for one, and sums it.
    async fn by_dma(self, activity: &Activity) -> Result<Vec<u32>, Error> {
        let mut sums = vec![0; if self.checksum { self.lens.len() } else { 0 }];
        let mut from = Cursor::new(self.from);
        let mut to = Cursor::new(self.to);
        let step_bytes = NonZeroUsize::new(STEP_BYTES).expect("it is not");
        let parts = self.lens.iter().enumerate();
        let mut parts = parts
            .flat_map(|(value, &len)| chunks(len, step_bytes).map(move |part| (value, part.len())));
        let mut start_step = || {
            let mut moves = Vec::new();
            let mut unsummed = Vec::new();
            let mut bytes = 0;
            while bytes < STEP_BYTES
                && let Some((value, len)) = parts.next()
            {
                let first = moves.len();
                cuda::pair(&mut from, &mut to, len, &mut moves);
                let spans = moves[first..]
                    .iter()
                    .filter(|_| self.checksum)
                    .filter_map(|copy| copy.on_host());
                for span in spans {
                    let chunks = chunks(span.len(), self.chunk_bytes);
                    unsummed.extend(chunks.map(|at| (value, span.part(at.start, at.len()), 0)));
                }
                bytes += len;
            }
            (bytes > 0).then(|| (Copying::start(moves), unsummed, bytes))
        };
        let mut next = start_step();
        while let Some((copying, mut unsummed, bytes)) = next {
            next = start_step();
            copying.finish()?;
            parallel::for_each(&mut unsummed, bytes / BYTES_PER_THREAD, |(_, span, sum)| {
                *sum = checksum::of([*span])
            });
            for (value, span, sum) in unsummed {
                sums[value] = checksum::combine(sums[value], sum, span.len());
            }
            activity.note();
            if next.is_some() {
                tokio::task::yield_now().await;
            }
        }
        Ok(sums)
    }

    /// Helper threads work only while this is being polled.
    async fn by_cpu(&self, from: &[Span<'_>], to: &[SpanMut<'_>], activity: &Activity) -> Vec<u32> {
        let mode = Mode {
            streaming: self.lens.iter().sum::<usize>() >= STREAMING_BYTES,
            checksum: self.checksum,
        };
        let mut sums = vec![0; if self.checksum { self.lens.len() } else { 0 }];
        let mut step = Vec::with_capacity(self.lens.len());
        let mut step_bytes = 0;
        let mut from = Cursor::new(from);
        let mut to = Cursor::new(to);
        for (value, &len) in self.lens.iter().enumerate() {
            for range in chunks(len, self.chunk_bytes) {
                if step_bytes >= STEP_BYTES {
                    copy_step(&mut step, std::mem::take(&mut step_bytes), mode, &mut sums);
                    activity.note();
                    tokio::task::yield_now().await;
                }
                step.push(Chunk {
                    from: from.clone(),
                    to: to.clone(),
                    len: range.len(),
                    value,
                    sum: 0,
                });
                from.advance(range.len());
                to.advance(range.len());
                step_bytes += range.len();
            }
        }
        copy_step(&mut step, step_bytes, mode, &mut sums);
        activity.note();
        sums
    }
}

fn copy_step(step: &mut Vec<Chunk<'_, '_>>, bytes: usize, mode: Mode, sums: &mut [u32]) {
    let mut bundle_bytes = 0;
    let mut bundles: Vec<_> = step
        .split_inclusive_mut(|chunk| {
            bundle_bytes += chunk.len;
            (bundle_bytes >= BUNDLE_BYTES).then(|| bundle_bytes = 0).is_some()
        })
        .collect();
    parallel::for_each(&mut bundles, bytes / BYTES_PER_THREAD, |bundle| {
        for chunk in bundle.iter_mut() {
            chunk.sum = copy::copy_next(&mut chunk.from, &mut chunk.to, chunk.len, mode);
        }
        copy::publish();
    });
    for chunk in step.drain(..).filter(|_| mode.checksum) {
        sums[chunk.value] = checksum::combine(sums[chunk.value], chunk.sum, chunk.len);
    }
}

//! Copying between spans, with the checksum in the same pass.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx;

use crate::{Cursor, Piece, Span, SpanMut, checksum};

/// How a copy treats the CPU's caches, and whether it sums what it copies.
#[derive(Debug, Clone, Copy)]
pub struct Mode {
    /// Write past the caches. It halves the memory traffic when the target is not cached.
    pub streaming: bool,
    pub checksum: bool,
}

/// Small enough to be summed from the first-level cache.
const PORTABLE_STEP_BYTES: usize = 16 << 10;

/// Copies between spans of one length.
pub fn copy(from: Span<'_>, to: SpanMut<'_>) {
    assert_eq!(from.len(), to.len());
    // SAFETY: both spans are valid for this length, and `copy` allows overlap.
    unsafe { std::ptr::copy(from.as_ptr(), to.as_ptr(), from.len()) }
}

/// Copies the next `len` bytes and returns their checksum, or 0 if `mode` asks for none.
/// Call [`publish`] before anything else reads the target. Panics if either side is short.
pub fn copy_next(
    from: &mut Cursor<'_, Span<'_>>,
    to: &mut Cursor<'_, SpanMut<'_>>,
    len: usize,
    mode: Mode,
) -> u32 {
    let mut sum = 0;
    let mut copied = 0;
    for mut source in from.pieces(len) {
        for target in to.pieces(source.len()) {
            let (now, later) = source.split_at(target.len());
            sum = copy_piece(now, target, sum, mode);
            copied += now.len();
            source = later;
        }
    }
    assert_eq!(copied, len);
    sum
}

/// Orders this thread's streaming stores before its later writes.
pub fn publish() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

fn copy_piece(from: Span<'_>, to: SpanMut<'_>, sum: u32, mode: Mode) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(kernel) = avx::Kernel::detect().filter(|_| mode.streaming) {
        return kernel.stream(from, to, mode.checksum.then_some(sum));
    }
    copy_portable(from, to, mode.checksum.then_some(sum))
}

fn copy_portable(mut from: Span<'_>, mut to: SpanMut<'_>, sum: Option<u32>) -> u32 {
    let Some(mut sum) = sum else {
        copy(from, to);
        return 0;
    };
    while !from.is_empty() {
        let step = from.len().min(PORTABLE_STEP_BYTES);
        let (source, target);
        (source, from) = from.split_at(step);
        (target, to) = to.split_at(step);
        copy(source, target);
        sum = checksum::append(sum, target.into());
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks a kernel at many lengths and alignments against the `crc32c` crate.
    pub(super) fn check_kernel(kernel: impl Fn(Span<'_>, SpanMut<'_>, Option<u32>) -> u32) {
        let mut rng = fastrand::Rng::with_seed(7);
        let source: Vec<u8> = (0..600_000).map(|_| rng.u8(..)).collect();
        for len in (0..700).chain([4095, 4096, 4097, 40_001, 262_143, 262_144, 524_288, 555_555]) {
            let from = &source[rng.usize(..64)..][..len];
            let at = rng.usize(..64);
            for sum in [None, Some(rng.u32(..))] {
                let mut target = vec![0xaa; len + 128];
                let result = kernel(from.into(), (&mut target[at..at + len]).into(), sum);
                publish();
                assert_eq!(&target[at..at + len], from);
                assert!(target[..at].iter().chain(&target[at + len..]).all(|&byte| byte == 0xaa));
                assert_eq!(result, sum.map_or(0, |sum| crc32c::crc32c_append(sum, from)), "{len}");
            }
        }
    }

    #[test]
    fn portable_kernel_copies_and_sums() {
        check_kernel(copy_portable);
    }

    #[test]
    fn copies_between_differently_cut_lists() {
        let source: Vec<u8> = (0..9000u32).map(|n| (n % 251) as u8).collect();
        for streaming in [false, true] {
            let mut target = vec![0; source.len()];
            let from: Vec<Span> = source.chunks(1300).map(Into::into).collect();
            let to: Vec<SpanMut> = target.chunks_mut(777).map(Into::into).collect();
            let mode = Mode { streaming, checksum: true };
            let sum = copy_next(&mut Cursor::new(&from), &mut Cursor::new(&to), 9000, mode);
            publish();
            assert_eq!((sum, &target), (crc32c::crc32c(&source), &source));
        }
    }
}

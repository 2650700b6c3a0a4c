//! Streaming stores, with CRC-32C folded from the registers that are being stored.

use super::avx_pages;
use super::fold::{BLOCK_BYTES, CACHE_LINE_BYTES, advance_narrow, advance_wide, reduce};
use super::portable::{append_portable, combine, copy};
use crate::{Piece, Span, SpanMut};
use std::arch::x86_64::*;

/// Below this length, setting up and reducing the registers costs more than it saves.
const MIN_BYTES: usize = 4 * BLOCK_BYTES;
const PREFETCH_BYTES: usize = 1024;
/// From this length on, the two halves of a copy move at once. That keeps more reads in flight, which
/// outweighs the cost of combining their checksums. With four parts, a Zen 3 core streams at half its
/// rate.
const HALVED_BYTES: usize = 256 << 10;

/// The length of each half, which is an odd number of half pages. A load waits for an earlier store that
/// has the same offset in its page. With halves that are whole pages apart, a Zen 3 core therefore slows to
/// a quarter if the target starts just further into a page than the source, as a large tensor does.
fn half_of(len: usize) -> usize {
    const HALF_PAGE_BYTES: usize = avx_pages::PAGE_BYTES / 2;
    ((len / 2 / HALF_PAGE_BYTES - 1) | 1) * HALF_PAGE_BYTES
}

/// Proof that the CPU has AVX2 and carry-less multiplication.
#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    /// Whether the CPU also multiplies in 256-bit registers.
    wide: bool,
}

impl Kernel {
    pub(crate) fn detect() -> Option<Self> {
        (!cfg!(miri) && is_x86_feature_detected!("avx2") && is_x86_feature_detected!("pclmulqdq"))
            .then(|| Self { wide: is_x86_feature_detected!("vpclmulqdq") })
    }

    pub(crate) fn checksum(self, sum: u32, span: Span<'_>) -> u32 {
        if !self.wide {
            return append_portable(sum, span);
        }
        // SAFETY: the CPU has the features.
        let sum = unsafe { avx_pages::append(sum, span) };
        let (_, span) = span.split_at(span.len() / avx_pages::PAGE_BYTES * avx_pages::PAGE_BYTES);
        if span.len() < MIN_BYTES {
            return append_portable(sum, span);
        }
        let (body, tail) = span.split_at(span.len() / BLOCK_BYTES * BLOCK_BYTES);
        // SAFETY: the CPU has the features, `body` is whole blocks, and nothing is stored.
        let sum = unsafe { fold_wide::<false, 1>(body, std::ptr::null_mut(), sum) };
        append_portable(sum, tail)
    }

    /// Copies with streaming stores, and continues `sum` over the bytes. Returns 0 without a sum. The
    /// caller must issue a store fence afterwards.
    pub(crate) fn stream(self, from: Span<'_>, to: SpanMut<'_>, sum: Option<u32>) -> u32 {
        assert_eq!(from.len(), to.len());
        if from.len() < MIN_BYTES {
            copy_short(from, to, sum)
        } else if from.len() < HALVED_BYTES {
            self.stream_in::<1>(from, to, sum)
        } else {
            self.stream_in::<2>(from, to, sum)
        }
    }

    fn stream_in<const PARTS: usize>(
        self,
        from: Span<'_>,
        to: SpanMut<'_>,
        sum: Option<u32>,
    ) -> u32 {
        let head_len = to.as_ptr().addr().wrapping_neg() % CACHE_LINE_BYTES;
        let aligned_len = from.len() - head_len;
        let part_len = if PARTS == 1 { aligned_len } else { half_of(aligned_len) };
        let body_len = PARTS * (part_len / BLOCK_BYTES * BLOCK_BYTES);
        let (from_head, from) = from.split_at(head_len);
        let (to_head, to) = to.split_at(head_len);
        let (body, from_tail) = from.split_at(body_len);
        let (to_body, to_tail) = to.split_at(body_len);

        let head_sum = copy_short(from_head, to_head, sum);
        // SAFETY: the CPU has the features, each part of `body` is whole blocks, and `to_body` is
        // as long and starts on a cache line.
        let sum = unsafe {
            match sum {
                Some(_) if self.wide => {
                    Some(fold_wide::<true, PARTS>(body, to_body.as_ptr(), head_sum))
                }
                Some(_) => Some(fold_narrow::<true, PARTS>(body, to_body.as_ptr(), head_sum)),
                None => {
                    stream_only::<PARTS>(body, to_body.as_ptr());
                    None
                }
            }
        };
        self.stream(from_tail, to_tail, sum)
    }
}

/// Copies a span that is too short for streaming, and continues `sum` over it. Returns 0 without a sum.
fn copy_short(from: Span<'_>, mut to: SpanMut<'_>, sum: Option<u32>) -> u32 {
    copy(from, to.reborrow());
    sum.map_or(0, |sum| append_portable(sum, to.into()))
}

/// Loads the block at `at`, and streams it to the same offset of `to` if `STORE`.
///
/// # Safety
/// The block must lie within `from`. With `STORE`, `to` must be 32-byte aligned and writable for
/// the length of `from`.
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn move_block<const STORE: bool>(from: Span<'_>, to: *mut u8, at: usize) -> [__m256i; 4] {
    // SAFETY: the caller guarantees that both blocks are valid, and a prefetch cannot fault.
    unsafe {
        let source = from.as_ptr().add(at);
        _mm_prefetch::<_MM_HINT_T0>(source.wrapping_add(PREFETCH_BYTES).cast());
        _mm_prefetch::<_MM_HINT_T0>(source.wrapping_add(PREFETCH_BYTES + CACHE_LINE_BYTES).cast());
        let block = source.cast::<[__m256i; 4]>().read_unaligned();
        if STORE {
            for (index, register) in block.iter().enumerate() {
                _mm256_stream_si256(to.add(at).cast::<__m256i>().add(index), *register);
            }
        }
        block
    }
}

/// # Safety
/// `from` must be `PARTS` equal runs of whole blocks, and `to` as [`move_block`] requires.
#[target_feature(enable = "avx2")]
unsafe fn stream_only<const PARTS: usize>(from: Span<'_>, to: *mut u8) {
    let part_len = from.len() / PARTS;
    for at in (0..part_len).step_by(BLOCK_BYTES) {
        for part in 0..PARTS {
            // SAFETY: the block lies in one of the parts, for which the caller guarantees the same.
            unsafe { move_block::<true>(from, to, part * part_len + at) };
        }
    }
}

/// Defines the folding loop for one width of multiplication. It is a macro because target features
/// cannot be generic.
macro_rules! folding_loop {
    ($name:ident, $features:literal, $advance:ident) => {
        /// # Safety
        /// `from` must not be empty, and both arguments must be as [`stream_only`] requires.
        #[target_feature(enable = $features)]
        unsafe fn $name<const STORE: bool, const PARTS: usize>(
            from: Span<'_>,
            to: *mut u8,
            sum: u32,
        ) -> u32 {
            let part_len = from.len() / PARTS;
            let mut parts: [_; PARTS] = std::array::from_fn(|part| {
                // SAFETY: the block lies in one of the parts, for which the caller guarantees the same.
                let mut folded = unsafe { move_block::<STORE>(from, to, part * part_len) };
                let state = if part == 0 { !sum } else { !0 };
                folded[0] = _mm256_xor_si256(folded[0], _mm256_set_epi64x(0, 0, 0, state.into()));
                folded
            });
            for at in (BLOCK_BYTES..part_len).step_by(BLOCK_BYTES) {
                for (part, folded) in parts.iter_mut().enumerate() {
                    // SAFETY: the block lies in one of the parts, for which the caller guarantees the
                    // same.
                    let block = unsafe { move_block::<STORE>(from, to, part * part_len + at) };
                    for index in 0..4 {
                        folded[index] = _mm256_xor_si256($advance(folded[index]), block[index]);
                    }
                }
            }
            parts.into_iter().fold(0, |sum, folded| combine(sum, reduce(folded), part_len))
        }
    };
}

folding_loop!(fold_wide, "avx2,vpclmulqdq", advance_wide);
folding_loop!(fold_narrow, "avx2,pclmulqdq", advance_narrow);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::copy::tests::check_kernel;

    #[test]
    fn the_halves_of_a_copy_are_half_a_page_out_of_step() {
        for len in (HALVED_BYTES - CACHE_LINE_BYTES..).step_by(64).take(1000) {
            assert_eq!(half_of(len) % 4096, 2048);
            assert!((0..8192).contains(&(len - 2 * half_of(len))), "{len}");
        }
    }

    #[test]
    fn every_kernel_of_this_cpu_copies_and_sums() {
        let Some(best) = Kernel::detect() else {
            return eprintln!("skipped: this CPU lacks AVX2");
        };
        for kernel in [Kernel { wide: false }, best] {
            check_kernel(|from, to, sum| kernel.stream(from, to, sum));
            check_kernel(|from, to, sum| {
                copy(from, to);
                sum.map_or(0, |sum| kernel.checksum(sum, from))
            });
        }
    }
}

//! CRC-32C of whole pages, on two of the CPU's units at once.
//!
//! Carry-less multiplication folds the front of a page, while the CRC instruction processes the rest as
//! three runs. Either alone does about 8 bytes a cycle, which would slow a TCP transfer by an eighth.

use super::fold::{BLOCK_BYTES, CACHE_LINE_BYTES, advance_wide, reduce};
use super::portable::x_to_the;
use crate::{Piece, Span};
use std::arch::x86_64::*;

pub const PAGE_BYTES: usize = 4096;
const STEPS: usize = 16;
const FRONT_BYTES: usize = (1 + STEPS) * BLOCK_BYTES;
const RUN_BYTES: usize = (PAGE_BYTES - FRONT_BYTES) / 3;
const WORDS_PER_STEP: usize = RUN_BYTES / STEPS / 8;
const LINES_PER_STEP: usize = PAGE_BYTES / STEPS / CACHE_LINE_BYTES;
const _: () = assert!(FRONT_BYTES + 3 * STEPS * WORDS_PER_STEP * 8 == PAGE_BYTES);

/// The state of a checksum after `BYTES` more zeroes.
#[target_feature(enable = "avx2,vpclmulqdq")]
#[inline]
fn shift<const BYTES: usize>(state: u64) -> u64 {
    let factor = _mm_cvtsi64_si128(const { x_to_the(8 * BYTES as u64 - 33) as i64 });
    let product = _mm_clmulepi64_si128::<0x00>(_mm_cvtsi64_si128(state as i64), factor);
    _mm_crc32_u64(0, _mm_cvtsi128_si64(product) as u64)
}

/// Continues `checksum` over the whole pages of the span, and ignores the bytes after them.
#[target_feature(enable = "avx2,vpclmulqdq")]
pub fn append(checksum: u32, span: Span<'_>) -> u32 {
    let mut state = u64::from(!checksum);
    for number in 0..span.len() / PAGE_BYTES {
        let page = span.as_ptr().wrapping_add(number * PAGE_BYTES);
        // SAFETY: every offset below lies in this page, which lies in the span.
        let block = |at| unsafe { page.add(at).cast::<[__m256i; 4]>().read_unaligned() };
        // SAFETY: as for a block.
        let word = |at| unsafe { page.add(at).cast::<u64>().read_unaligned() };
        let mut front = block(0);
        let mut runs = [0; 3];
        for step in 0..STEPS {
            for line in step * LINES_PER_STEP..(step + 1) * LINES_PER_STEP {
                let ahead = page.wrapping_add(PAGE_BYTES + line * CACHE_LINE_BYTES);
                _mm_prefetch::<_MM_HINT_T0>(ahead.cast());
            }
            let next = block((1 + step) * BLOCK_BYTES);
            for index in 0..4 {
                front[index] = _mm256_xor_si256(advance_wide(front[index]), next[index]);
            }
            for index in 0..WORDS_PER_STEP {
                let at = FRONT_BYTES + 8 * (step * WORDS_PER_STEP + index);
                for (run, sum) in runs.iter_mut().enumerate() {
                    *sum = _mm_crc32_u64(*sum, word(at + run * RUN_BYTES));
                }
            }
        }
        state = shift::<PAGE_BYTES>(state)
            ^ shift::<{ 3 * RUN_BYTES }>((!reduce(front)).into())
            ^ shift::<{ 2 * RUN_BYTES }>(runs[0])
            ^ shift::<RUN_BYTES>(runs[1])
            ^ runs[2];
    }
    !(state as u32)
}

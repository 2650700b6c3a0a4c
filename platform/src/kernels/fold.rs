//! The steps of computing CRC-32C by carry-less multiplication, which is called folding.
//!
//! Four registers hold 128 bytes that have the same checksum as all the input so far. Each step
//! multiplies them by x^1024, without carries, and adds the next 128 bytes.

use super::portable::x_to_the;
use std::arch::x86_64::*;

pub const BLOCK_BYTES: usize = 128;
pub const CACHE_LINE_BYTES: usize = 64;

/// The factors that move the low and the high half of a 128-bit lane one block ahead.
const FOLD_LOW: i64 = x_to_the(8 * BLOCK_BYTES as u64 + 31) as i64;
const FOLD_HIGH: i64 = x_to_the(8 * BLOCK_BYTES as u64 - 33) as i64;

/// Moves a register one block ahead, with 256-bit multiplications.
#[target_feature(enable = "avx2,vpclmulqdq")]
#[inline]
pub fn advance_wide(lanes: __m256i) -> __m256i {
    let factors = _mm256_set_epi64x(FOLD_HIGH, FOLD_LOW, FOLD_HIGH, FOLD_LOW);
    let low = _mm256_clmulepi64_epi128::<0x00>(lanes, factors);
    _mm256_xor_si256(low, _mm256_clmulepi64_epi128::<0x11>(lanes, factors))
}

/// Moves a register one block ahead, with 128-bit multiplications.
#[target_feature(enable = "avx2,pclmulqdq")]
#[inline]
pub fn advance_narrow(lanes: __m256i) -> __m256i {
    let factors = _mm_set_epi64x(FOLD_HIGH, FOLD_LOW);
    let advance = |lane| {
        let low = _mm_clmulepi64_si128::<0x00>(lane, factors);
        _mm_xor_si128(low, _mm_clmulepi64_si128::<0x11>(lane, factors))
    };
    let high = advance(_mm256_extracti128_si256::<1>(lanes));
    _mm256_set_m128i(high, advance(_mm256_castsi256_si128(lanes)))
}

/// The checksum that four folded registers stand for.
#[target_feature(enable = "avx2")]
#[inline]
pub fn reduce(folded: [__m256i; 4]) -> u32 {
    // SAFETY: both types are 128 bytes, and any bits are valid in either.
    let words = unsafe { std::mem::transmute::<[__m256i; 4], [u64; 16]>(folded) };
    let mut state = 0;
    for word in words {
        state = _mm_crc32_u64(state, word);
    }
    !(state as u32)
}

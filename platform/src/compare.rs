//! Finds where two pieces of memory differ, at the speed at which they can be read.

pub const WORD_BYTES: usize = 8;
/// The bytes that one call compares, which are as many words as its result has bits.
pub const GROUP_BYTES: usize = 64 * WORD_BYTES;

/// Returns a bit for each word that differs, with the first word in the lowest bit. It avoids keeping the
/// memory after `a` in the CPU's caches, which leaves those to `b`.
#[inline]
pub fn differing_words(a: &[u8; GROUP_BYTES], b: &[u8; GROUP_BYTES]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if !cfg!(miri) && is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has AVX2.
        return unsafe { with_avx2(a, b) };
    }
    word_by_word(a, b)
}

fn word_by_word(a: &[u8; GROUP_BYTES], b: &[u8; GROUP_BYTES]) -> u64 {
    let pairs = a.as_chunks::<WORD_BYTES>().0.iter().zip(b.as_chunks().0);
    pairs.rev().fold(0, |bits, (a, b)| bits << 1 | u64::from(a != b))
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn with_avx2(a: &[u8; GROUP_BYTES], b: &[u8; GROUP_BYTES]) -> u64 {
    use std::arch::x86_64::*;
    /// The caller works on the differences between two calls, and the next bytes load meanwhile.
    const PREFETCH_BYTES: usize = 1024;
    let mut equal = 0;
    for (at, (a, b)) in a.as_chunks::<32>().0.iter().zip(b.as_chunks::<32>().0).enumerate() {
        if at % 2 == 0 {
            _mm_prefetch::<_MM_HINT_NTA>(a.as_ptr().wrapping_add(PREFETCH_BYTES).cast());
            _mm_prefetch::<_MM_HINT_T0>(b.as_ptr().wrapping_add(PREFETCH_BYTES).cast());
        }
        // SAFETY: each is 32 readable bytes, and these loads need no alignment.
        let (a, b) = unsafe {
            (_mm256_loadu_si256(a.as_ptr().cast()), _mm256_loadu_si256(b.as_ptr().cast()))
        };
        equal |=
            (_mm256_movemask_pd(_mm256_castsi256_pd(_mm256_cmpeq_epi64(a, b))) as u64) << (4 * at);
    }
    !equal
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_word_that_differs_has_its_bit() {
        let mut changed = [7; GROUP_BYTES];
        for at in [0, 15, 16, 263, 511] {
            changed[at] = 8;
        }
        for compare in [differing_words, word_by_word] {
            assert_eq!(compare(&[7; GROUP_BYTES], &changed), 0b111 | 1 << 32 | 1 << 63);
            assert_eq!(compare(&changed, &changed), 0);
        }
    }
}

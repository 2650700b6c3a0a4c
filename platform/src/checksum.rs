//! CRC-32C, which is the checksum of every value. The checksum of no bytes is 0.

pub use crate::kernels::portable::combine;

use crate::kernels::portable::append_portable;
use crate::{Cursor, Piece, Span, parallel};

/// Continues `checksum` over the bytes of `span`.
pub fn append(checksum: u32, span: Span<'_>) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(kernel) = crate::kernels::avx::Kernel::detect() {
        return kernel.checksum(checksum, span);
    }
    append_portable(checksum, span)
}

/// The checksum of the spans' concatenation.
pub fn of<'a>(spans: impl IntoIterator<Item = impl Into<Span<'a>>>) -> u32 {
    spans.into_iter().fold(0, |checksum, span| append(checksum, span.into()))
}

/// The checksum of each span, with helper threads if they are large together.
pub fn of_each(spans: &[Span<'_>]) -> Vec<u32> {
    const STEP_BYTES: usize = 2 << 20;
    let mut steps = Vec::with_capacity(spans.len());
    for (index, span) in spans.iter().enumerate() {
        let mut cursor = Cursor::new(std::slice::from_ref(span));
        steps.extend(std::iter::from_fn(|| Some((index, cursor.next_piece(STEP_BYTES)?, 0))));
    }
    let helpers = spans.iter().map(|span| span.len()).sum::<usize>() / (2 * STEP_BYTES);
    parallel::for_each(&mut steps, helpers, |(_, step, sum)| *sum = append(0, *step));
    let mut sums = vec![0; spans.len()];
    for (index, step, sum) in steps {
        sums[index] = combine(sums[index], sum, step.len());
    }
    sums
}

/// [`of`], with helper threads if the spans are large.
pub fn of_large(spans: &[Span<'_>]) -> u32 {
    of_each(spans).into_iter().zip(spans).fold(0, |all, (sum, span)| combine(all, sum, span.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_standard_check_value() {
        assert_eq!(of([&b"1234"[..], b"", b"56789"]), 0xe306_9283);
    }

    #[test]
    #[cfg_attr(miri, ignore = "it is too slow")]
    fn helpers_give_the_same_sum() {
        let mut bytes = vec![0; 9 << 20];
        fastrand::Rng::with_seed(2).fill(&mut bytes);
        let spans: Vec<Span> = bytes.chunks(5_000_001).map(Into::into).collect();
        assert_eq!(of_large(&spans), crc32c::crc32c(&bytes));
    }

    #[test]
    #[cfg_attr(miri, ignore = "it is too slow")]
    fn combines_parts_of_any_length() {
        let mut rng = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = (0..70_000).map(|_| rng.u8(..)).collect();
        for cut in [0, 1, 255, 4096, 69_999, 70_000] {
            let (first, second) = bytes.split_at(cut);
            assert_eq!(combine(of([first]), of([second]), second.len()), crc32c::crc32c(&bytes));
        }
    }
}

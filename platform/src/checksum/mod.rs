//! CRC-32C, the checksum of every value. That of no bytes is 0.

#[cfg(target_arch = "x86_64")]
pub(crate) mod pages;

use crate::{Cursor, Piece, Span, parallel};

/// Bit-reflected, as is every polynomial here: the top bit stands for x^0.
const POLYNOMIAL: u32 = 0x82f6_3b78;

/// The checksum of the bytes behind `checksum`, followed by `span`.
pub fn append(checksum: u32, span: Span<'_>) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(kernel) = crate::copy::avx::Kernel::detect() {
        return kernel.checksum(checksum, span);
    }
    append_portable(checksum, span)
}

pub(crate) fn append_portable(checksum: u32, span: Span<'_>) -> u32 {
    span.with_slice(|bytes| crc32c::crc32c_append(checksum, bytes))
}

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

/// The checksum of two parts' concatenation. The `crc32c` crate's own builds matrices on every
/// call, which costs as much as copying a chunk.
pub fn combine(first: u32, second: u32, second_len: usize) -> u32 {
    if first == 0 { second } else { multiply(x_to_the(8 * second_len as u64), first) ^ second }
}

const fn multiply(mut a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    while a != 0 {
        product ^= b & (a >> 31).wrapping_neg();
        a <<= 1;
        b = (b >> 1) ^ (POLYNOMIAL & (b & 1).wrapping_neg());
    }
    product
}

/// x^(2^n), for each n.
const SQUARES: [u32; 64] = {
    let mut squares = [1 << 30; 64];
    let mut n = 1;
    while n < 64 {
        squares[n] = multiply(squares[n - 1], squares[n - 1]);
        n += 1;
    }
    squares
};

pub(crate) const fn x_to_the(mut exponent: u64) -> u32 {
    let mut power = 1 << 31;
    while exponent != 0 {
        power = multiply(power, SQUARES[exponent.trailing_zeros() as usize]);
        exponent &= exponent - 1;
    }
    power
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_standard_check_value() {
        assert_eq!(of([&b"1234"[..], b"", b"56789"]), 0xe306_9283);
    }

    #[test]
    fn helpers_give_the_same_sum() {
        let mut bytes = vec![0; 9 << 20];
        fastrand::Rng::with_seed(2).fill(&mut bytes);
        let spans: Vec<Span> = bytes.chunks(5_000_001).map(Into::into).collect();
        assert_eq!(of_large(&spans), crc32c::crc32c(&bytes));
    }

    #[test]
    fn combines_at_any_cut() {
        let mut rng = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = (0..70_000).map(|_| rng.u8(..)).collect();
        for cut in [0, 1, 255, 4096, 69_999, 70_000] {
            let (first, second) = bytes.split_at(cut);
            assert_eq!(combine(of([first]), of([second]), second.len()), crc32c::crc32c(&bytes));
        }
    }
}

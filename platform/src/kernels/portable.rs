//! Copying, and the arithmetic of CRC-32C, for any CPU.

use crate::{Piece, Span, SpanMut};

/// The polynomial of CRC-32C. Like every polynomial here it is bit-reflected: the top bit stands for
/// x^0.
const POLYNOMIAL: u32 = 0x82f6_3b78;

/// Copies between spans of the same length.
pub fn copy(from: Span<'_>, to: SpanMut<'_>) {
    assert_eq!(from.len(), to.len());
    // SAFETY: both spans are valid for this length. `ptr::copy` also tolerates an overlap, which a
    // caller in Python can cause.
    unsafe { std::ptr::copy(from.as_ptr(), to.as_ptr(), from.len()) }
}

pub fn append_portable(checksum: u32, span: Span<'_>) -> u32 {
    span.with_slice(|bytes| crc32c::crc32c_append(checksum, bytes))
}

/// The checksum of two parts' concatenation. The `crc32c` crate's function for this builds matrices on
/// every call, which costs as much as copying a chunk.
pub fn combine(first: u32, second: u32, second_len: usize) -> u32 {
    if first == 0 { second } else { multiply(x_to_the(8 * second_len as u64), first) ^ second }
}

/// The product of two polynomials, modulo [`POLYNOMIAL`].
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

/// x to the given power, modulo [`POLYNOMIAL`].
pub const fn x_to_the(mut exponent: u64) -> u32 {
    let mut power = 1 << 31;
    while exponent != 0 {
        power = multiply(power, SQUARES[exponent.trailing_zeros() as usize]);
        exponent &= exponent - 1;
    }
    power
}

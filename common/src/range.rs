//! The part of a value that a ranged get asks for.

use crate::limits::{LimitError, check_range};
use bincode::{Decode, Encode};
use std::ops::Range;

/// The runs of one range.
pub const MAX_RANGE_RUNS: u32 = 4096;
/// The runs of all ranges in one request.
pub const MAX_REQUEST_RUNS: u64 = 1 << 18;

/// `count` runs of `len` bytes each, the first at `offset` and each `stride` after the one before. Some
/// columns of a matrix have one run for each row.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Encode, Decode)]
pub struct ByteRange {
    pub offset: u64,
    pub len: u64,
    pub stride: u64,
    pub count: u32,
}

impl ByteRange {
    pub fn contiguous(offset: u64, len: u64) -> Self {
        Self { offset, len, stride: len, count: 1 }
    }

    pub fn bytes(self) -> u64 {
        self.len.saturating_mul(self.count.into())
    }

    /// Whether a value of this size has all its bytes.
    pub fn fits(self, size: u64) -> bool {
        let last = u128::from(self.stride) * u128::from(self.count.saturating_sub(1));
        u128::from(self.offset) + last + u128::from(self.len) <= size.into()
    }

    /// The range must fit some value.
    pub fn runs(self) -> impl Iterator<Item = Range<u64>> {
        let starts = (0..self.count.into()).map(move |run: u64| self.offset + run * self.stride);
        starts.map(move |start| start..start + self.len)
    }

    /// Where a byte of the value is among the range's bytes, if it is one of them.
    #[inline]
    pub fn offset_of(self, position: u64) -> Option<u64> {
        let from_start = position.checked_sub(self.offset)?;
        if from_start < self.len {
            return Some(from_start);
        }
        let (run, in_run) = (from_start.checked_div(self.stride)?, from_start % self.stride);
        (run < self.count.into() && in_run < self.len).then_some(run * self.len + in_run)
    }

    pub fn check_all(ranges: &[Self]) -> Result<(), LimitError> {
        for range in ranges {
            check_range("a range's number of runs", range.count, 1, MAX_RANGE_RUNS)?;
            check_range("a range's stride", range.stride, range.len, u64::MAX)?;
        }
        let runs = ranges.iter().map(|range| u64::from(range.count)).sum();
        check_range("the number of runs in a request", runs, 1, MAX_REQUEST_RUNS)
    }
}

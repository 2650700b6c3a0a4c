//! What a [`Usage`] holds. From its highest bits down, that is a time, a depth, a count and a class.

use tensortier_common::cache::Usage;

const CLASS_BITS: u32 = 7;
const COUNT_BITS: u32 = 4;
const DEPTH_BITS: u32 = 12;
const DEPTH_SHIFT: u32 = CLASS_BITS + COUNT_BITS;
const TIME_SHIFT: u32 = DEPTH_SHIFT + DEPTH_BITS;

pub const CLASSES: usize = 1 << CLASS_BITS;
const MAX_COUNT: u32 = (1 << COUNT_BITS) - 1;
pub const MAX_DEPTH: u32 = (1 << DEPTH_BITS) - 1;

/// A usage keeps only the low 41 bits of its time, so times are compared by their difference.
pub trait UsageFields: Copy {
    /// The depth and the count saturate.
    fn new(time: u64, depth: u32, count: u32, class: usize) -> Self;
    /// A usage that is older than any real one.
    fn ancient(now: u64) -> Self {
        Self::new(now.wrapping_sub(1 << (u64::BITS - TIME_SHIFT - 2)), 0, 0, 0)
    }

    fn class(self) -> usize;
    /// How often the key has been used.
    fn count(self) -> u32;
    /// The key's position in its run.
    fn depth(self) -> u32;
    /// How far the clock is past the use. It is negative if the use is from a clock that is ahead.
    fn lag(self, now: u64) -> i64;
    /// Later uses have higher numbers, and so has the head of a run beside its tail.
    fn recency(self) -> u64;

    fn age(self, now: u64) -> u64 {
        self.lag(now).max(0) as u64
    }

    fn time(self, now: u64) -> u64 {
        now.saturating_sub(self.age(now))
    }

    /// Whether this is the key before `other` in one run.
    fn comes_just_before(self, other: Self) -> bool {
        other.depth() > 0 && self.recency().wrapping_sub(other.recency()) == 1 << DEPTH_SHIFT
    }

    fn is_older_than(self, other: Self) -> bool {
        (self.recency().wrapping_sub(other.recency()) as i64) < 0
    }
}

impl UsageFields for Usage {
    #[inline]
    fn new(time: u64, depth: u32, count: u32, class: usize) -> Self {
        let height = u64::from(MAX_DEPTH - depth.min(MAX_DEPTH));
        let count = u64::from(count.min(MAX_COUNT));
        Self(time << TIME_SHIFT | height << DEPTH_SHIFT | count << CLASS_BITS | class as u64)
    }

    #[inline]
    fn class(self) -> usize {
        self.0 as usize % CLASSES
    }

    #[inline]
    fn count(self) -> u32 {
        (self.0 >> CLASS_BITS) as u32 & MAX_COUNT
    }

    #[inline]
    fn depth(self) -> u32 {
        MAX_DEPTH - ((self.0 >> DEPTH_SHIFT) as u32 & MAX_DEPTH)
    }

    #[inline]
    fn lag(self, now: u64) -> i64 {
        (now.wrapping_sub(self.0 >> TIME_SHIFT) << TIME_SHIFT) as i64 >> TIME_SHIFT
    }

    #[inline]
    fn recency(self) -> u64 {
        self.0 >> DEPTH_SHIFT << DEPTH_SHIFT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ages_and_order_hold_where_the_time_wraps_around() {
        let wrap = 1 << (64 - TIME_SHIFT);
        let before = Usage::new(wrap - 2, 0, 99, 5);
        let head = Usage::new(wrap + 1, 0, 1, 5);
        let tail = Usage::new(wrap + 1, 9, 1, 5);
        assert_eq!((before.age(wrap + 3), head.time(wrap + 3), head.lag(wrap)), (5, wrap + 1, -1));
        assert!(before.is_older_than(tail) && tail.is_older_than(head));
        assert_eq!((before.count(), before.class(), tail.depth()), (MAX_COUNT, 5, 9));
    }
}

//! What keys are told apart by. How likely each class is to be used again is learned.

use crate::core::eviction::policy::{Access, CLASSES};
use std::ops::Range;

/// Keys that have been seen once, by the logarithm of their place in their batch.
const NEW: Range<usize> = 1..7;
/// Keys that have been seen twice, three times and so on.
const SEEN_AGAIN: Range<usize> = NEW.end..NEW.end + 4;
/// Entries that wait for an announced use.
pub const NOTICED: usize = CLASSES - 1;
pub const LEARNED: Range<usize> = NEW.start..SEEN_AGAIN.end;

/// A number for each class.
pub type ByClass<T = f32> = [T; LEARNED.end];

pub fn first(access: Access) -> usize {
    let place = if let Access::Put(place) = access { place } else { 0 };
    (NEW.start + place.saturating_add(1).ilog2() as usize).min(NEW.end - 1)
}

pub fn next(class: usize) -> usize {
    (class + 1).clamp(SEEN_AGAIN.start, SEEN_AGAIN.end - 1)
}

/// A KV block is of no use without those before it, which have been seen at least as often and
/// came earlier in their batch. So at one age, none of those may be worth less.
pub fn keep_prefixes(worth: &mut ByClass) {
    for class in NEW.skip(1) {
        worth[class] = worth[class].min(worth[class - 1]);
    }
    let mut most = worth[NEW.start];
    for worth in &mut worth[SEEN_AGAIN] {
        most = most.max(*worth);
        *worth = most;
    }
}

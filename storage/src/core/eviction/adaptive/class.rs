//! Sorts keys into classes that tend to be reused alike. The hit density of each class is learned.

use crate::core::eviction::policy::{Access, CLASSES};
use std::ops::Range;

/// The classes of keys that have been seen once, by the logarithm of their position in their batch.
const NEW: Range<usize> = 1..7;
/// The classes of keys that have been seen twice, three times, four times, and more often.
const SEEN_AGAIN: Range<usize> = NEW.end..NEW.end + 4;
/// The class of entries that wait for an announced access.
pub const ANNOUNCED: usize = CLASSES - 1;
/// The classes whose hit density is learned.
pub const LEARNED: Range<usize> = NEW.start..SEEN_AGAIN.end;

/// A number for each class.
pub type ByClass<T = f32> = [T; LEARNED.end];

/// The class of a key that is seen for the first time.
pub fn first(access: Access) -> usize {
    let position = if let Access::Put(position) = access { position } else { 0 };
    (NEW.start + position.saturating_add(1).ilog2() as usize).min(NEW.end - 1)
}

/// The class that a key of `class` moves to when it is seen again.
pub fn next(class: usize) -> usize {
    (class + 1).clamp(SEEN_AGAIN.start, SEEN_AGAIN.end - 1)
}

/// Adjusts the densities of one age, so that no KV block ranks above those before it in its prefix,
/// without which it is useless. Those have been seen at least as often, and came earlier in their
/// batch.
pub fn rank_prefixes_higher(density: &mut ByClass) {
    for class in NEW.skip(1) {
        density[class] = density[class].min(density[class - 1]);
    }
    let mut most = density[NEW.start];
    for density in &mut density[SEEN_AGAIN] {
        most = most.max(*density);
        *density = most;
    }
}

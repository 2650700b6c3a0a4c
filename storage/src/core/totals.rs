//! Running totals over entries.
//!
//! An entry is taken out of every total before it changes, and added again afterwards. One function
//! does both, so the two directions cannot disagree.

/// [`ADD`] or [`SUBTRACT`]. Both panic on overflow, which would mean that a total has drifted.
pub type Adjust = fn(u64, u64) -> u64;

pub const ADD: Adjust = u64::strict_add;
pub const SUBTRACT: Adjust = u64::strict_sub;

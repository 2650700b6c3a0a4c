//! What the store knows of an entry's copies, by class of tier: DRAM, device memory and disk.
//!
//! These are plain records and totals. The store changes them, and no tier sees them.

pub mod disk;
pub mod dram;
pub mod gpu;
pub mod volume;

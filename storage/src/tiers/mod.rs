//! The tiers beside DRAM. Each implements one trait of [`crate::tier`], and owns its state and workers.

mod envelope;
pub mod file;
pub mod gpu;
pub mod object;
mod workers;

//! The tiers. Each beside DRAM implements one trait of [`crate::tier`], and owns its state and workers.
//! `dram` has the files of a DRAM tier that outlives its process.

pub mod dram;
mod envelope;
pub mod file;
pub mod gpu;
pub mod object;
pub mod private;
pub mod workers;

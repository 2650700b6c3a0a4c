//! The file tier: a disk tier with one volume for each directory of `file.paths`.
//!
//! A volume is one data file. Records that are flushed together form a *group*, which has a header with
//! their descriptions, a mark for each that says whether it is live, and then their payloads. A large
//! value is a group by itself. Deleting a record clears its mark, and a group's space is free once all
//! its marks are clear. `docs/internals/formats.md` has the bytes.
//!
//! Each volume has one writer thread and several reader threads:
//!
//! - The writer asks the store for values to write, finds space for them (`planner`), and then writes and
//!   syncs them (`volume`). It alone owns the volume's `space`, so it plans without any lock.
//! - The reader threads take the store's loads from a queue (`tier`), and read and verify them
//!   (`transfer`).
//!
//! At a start, `recovery` checks that the paths belong together. `volume` then reads the headers, from
//! the `catalog` or by a `scan`, and `restore` hands the live records to the store.

mod catalog;
mod compaction;
mod error;
#[cfg(any(test, feature = "simulation"))]
mod fake;
mod format;
#[cfg(feature = "fuzz")]
mod fuzz;
mod gds;
mod medium;
mod paths;
mod plan;
mod planner;
mod recovery;
mod registry;
mod restore;
mod scan;
mod settings;
#[cfg(test)]
mod simulation;
mod space;
#[cfg(test)]
mod tests;
mod tier;
mod transfer;
mod volume;
mod workers;

pub use catalog::is_catalog_thread;
pub use error::Error;
#[cfg(feature = "simulation")]
pub use fake::FakeDisk;
#[cfg(feature = "fuzz")]
pub use fuzz::fuzz_records;
pub use paths::restore;
#[cfg(feature = "simulation")]
pub use recovery::recover;
pub use settings::{Backend, FileSettings, MAX_PATHS, MIN_PATH_BYTES, heap_bytes};

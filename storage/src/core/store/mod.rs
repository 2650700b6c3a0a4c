//! The store and its operations.
//!
//! `state` defines [`Store`], and is the only module that adds, changes and removes entries, so it
//! alone keeps the totals and lists in step with them. The other modules each add the operations of
//! one subject, and change entries through it.

mod accesses;
mod check;
mod cleanup;
mod cluster;
mod commands;
mod disk;
mod gpu;
mod guard;
mod index_budget;
mod pins;
mod quotas;
mod room;
mod state;
mod stats;

pub use cluster::RetainedKey;
pub use commands::Command;
pub use disk::VolumeGuard;
pub use guard::StoreGuard;
pub use state::Store;

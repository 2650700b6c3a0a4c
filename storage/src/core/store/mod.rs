//! The store and its operations.
//!
//! `state` defines [`Store`], and makes every change to an entry that a total or a list depends on,
//! so it alone keeps those in step. The other modules each add the operations of one subject.

mod accesses;
mod check;
mod cleanup;
mod cluster;
mod commands;
mod disk;
mod events;
mod gpu;
mod guard;
mod holder;
mod index_budget;
mod learning;
mod namespace_leases;
mod pins;
mod quotas;
mod references;
mod restart;
mod room;
mod state;
mod stats;
mod victims;

pub use cluster::RetainedKey;
pub use commands::Command;
pub use disk::VolumeGuard;
pub use events::{CaughtUp, EventReader};
pub use guard::StoreGuard;
pub use holder::{CacheKey, Reviewed};
pub use references::UnrenewedLease;
pub use restart::{AdoptError, Adopted, Inheritance};
pub use state::Store;
pub use victims::Victim;

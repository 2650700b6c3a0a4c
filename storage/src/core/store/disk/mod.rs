//! What the store decides about its disk tier. `crate::core::disk_protocol` has the terms.

pub(super) mod loads;
mod queues;
mod restore;
mod schedule;
mod synced;
mod volume_guard;

pub use volume_guard::VolumeGuard;

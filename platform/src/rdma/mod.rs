//! Verbs, from a library that is loaded at run time: devices, regions and queue pairs.
//!
//! Without the `rdma` feature the same types exist, and no device can be listed.

#[cfg_attr(feature = "rdma", path = "verbs/mod.rs")]
#[cfg_attr(not(feature = "rdma"), path = "absent.rs")]
mod backend;
mod lock_limit;
mod types;

pub use backend::{Device, QueuePair, Region, Work, ports};
pub use lock_limit::lock_limit;
pub use types::{Direction, Endpoint, Local, MAX_MTU, Network, Port, Probe, Role, Tuning};

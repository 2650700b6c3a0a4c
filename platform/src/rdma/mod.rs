//! RDMA through libibverbs, which is loaded at run time.
//!
//! List the [`ports`], open a [`Device`] on one, and register memory as a [`Region`]. Both ends then
//! create a [`QueuePair`], exchange their [`Endpoint`]s by other means, and connect. Only the active
//! end starts reads and writes.
//!
//! Without the `rdma` feature the same types exist, and listing the ports fails.

#[cfg_attr(feature = "rdma", path = "verbs/mod.rs")]
#[cfg_attr(not(feature = "rdma"), path = "absent.rs")]
mod backend;
mod lock_limit;
mod types;

pub use backend::{Device, QueuePair, Region, Work, ports};
pub use lock_limit::lock_limit;
pub use types::{Direction, Endpoint, Local, MAX_MTU, Network, Port, Probe, Role, Tuning};

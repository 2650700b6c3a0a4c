//! The transfer agent, which moves bytes between two processes' registered memory, with no store in
//! between. Use it as `tensortier_client::agent`.
//!
//! An [`Agent`] connects to each agent that it has loaded, as a client connects to a node. The
//! accepting side checks a transfer's ranges against its registrations. The bytes then move through
//! shared memory within a host, by RDMA if both sides have it, and otherwise over TCP.

mod agent;
mod error;
mod file;
mod inbox;
mod limits;
mod options;
mod ranges;
mod remote;
mod serve;
mod shared;
#[cfg(test)]
mod tests;
mod transfer;
mod wire;

pub use agent::Agent;
pub use error::Error;
pub use inbox::Notifications;
pub use limits::{MAX_NAME_BYTES, MAX_NOTIFICATION_BYTES, MAX_RANGES, MAX_REMOTES};
pub use options::{Options, WriteObserver};
pub use ranges::Direction;
pub use ranges::Range;
pub use tensortier_transport::rdma::Stats;
pub use transfer::{Handle, Peer, Transfer};
#[cfg(feature = "fuzz")]
pub use wire::fuzz_wire;

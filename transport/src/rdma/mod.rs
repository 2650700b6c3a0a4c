//! Payloads over RDMA, beside a TCP stream that carries the frames.
//!
//! The side that opened the stream is passive: it offers ranges of its memory. The other side posts
//! READs and WRITEs against them, and its own memory need not be remotely accessible.

mod active;
mod backoff;
mod channel;
mod choice;
mod fabric;
mod local;
mod passive;

pub(crate) use channel::RdmaPeer;
pub use channel::{ATTEMPTS, Channel};
pub use choice::{Choice, MAX_DEVICES};
pub use fabric::{Fabric, Pinned, Registration, Settings, Stats, parse_mtu};
pub use tensortier_platform::rdma::Role;

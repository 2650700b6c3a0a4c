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
mod settings;

pub use channel::Channel;
pub(crate) use channel::RdmaPeer;
pub use fabric::{Fabric, Pinned, Registration, Stats};
pub use settings::{Choice, MAX_DEVICES, Settings, SettingsError, parse_mtu};
pub use tensortier_platform::rdma::Role;

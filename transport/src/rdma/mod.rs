//! The state of RDMA: devices, registered memory and queue pairs. The RDMA route in `data` uses it.
//!
//! Frames still travel on a TCP stream, and only payloads go by RDMA. The side that opened the stream
//! is *passive*: it offers ranges of its memory. The other side is *active*: it posts READs and WRITEs
//! against those ranges, so its own memory need not be remotely accessible. A *path* is a connected
//! pair of queue pairs, on one device of each side.

mod backoff;
mod channel;
mod choice;
mod fabric;
mod settings;

pub(crate) use backoff::PathBackoff;
pub use channel::Channel;
pub(crate) use channel::{Path, Paths, RdmaPeer, Side, mask};
pub(crate) use choice::pair;
pub use fabric::{Card, Fabric, Pinned, RegisteredRing, Registration, Stats};
pub use settings::{Choice, MAX_DEVICES, Settings, SettingsError, parse_mtu};
pub(crate) use settings::{DeviceSet, members, set_of};
pub use tensortier_platform::rdma::Role;

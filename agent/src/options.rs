//! The options of an agent.

use crate::ranges::Range;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use tensortier_transport::Transport;

/// Start from the default and set fields.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// Where the agent listens, for TCP, TLS and QUIC. The default is a free port on loopback.
    pub listen: SocketAddr,
    /// The address that other agents connect to, with the port of `listen` unless it has its own.
    /// It is required if `listen` is a wildcard.
    pub advertise: Option<String>,
    /// How this agent reaches others. Those on its host reach it by shared memory only if this is `Auto` or
    /// `Shm`. With `Tls` or `Quic`, it also refuses plain text from others.
    pub transport: Transport,
    /// How long a peer may stay silent.
    pub timeout: Duration,
    /// The RDMA devices to use, written as for a client.
    pub rdma_devices: Vec<String>,
    /// Two agents work together only if both have the same token, or neither has one.
    pub token: Option<String>,
    /// Called with the ranges that a peer is about to write. It must not block, but may return work that
    /// does. That runs during the transfer, and ends before the peer learns that the write has ended.
    pub on_write: Option<WriteObserver>,
}

pub type WriteObserver = Arc<dyn Fn(&[Range]) -> Option<Box<dyn FnOnce() + Send>> + Send + Sync>;

impl Default for Options {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            advertise: None,
            transport: Transport::Auto,
            timeout: Duration::from_secs(10),
            rdma_devices: Vec::new(),
            token: None,
            on_write: None,
        }
    }
}

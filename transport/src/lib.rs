//! Shared memory, RDMA, TCP and QUIC behind one interface.
//!
//! Each is a source of [`Stream`]s: ordered byte streams that carry the same frames. A client gets
//! them from a [`Link`] and a node from a [`Listener`]. Payloads follow their frames on the stream,
//! are copied by the client on shared memory (see [`mapped`]), or go by [`rdma`].

mod activity;
mod address;
pub mod agent;
mod checksums;
mod connect;
mod dma;
mod error;
mod halves;
mod handshake;
mod handshake_limiter;
mod io;
mod link;
mod listener;
pub mod mapped;
mod pool;
mod quic;
pub mod rdma;
mod stage;
pub mod staging;
mod stream;
mod tls;
mod token;
mod transfer;
mod unix;

pub use activity::Activity;
pub use address::{Address, AddressError, DEFAULT_ADDRESS, DEFAULT_PORT};
pub use checksums::{TRAILER_BYTES, trailer};
pub use connect::{AddressChoice, ConnectOptions};
pub use error::Error;
pub use halves::{StreamHalves, heartbeat};
pub use handshake::greet;
pub use handshake_limiter::{HandshakeLimiter, HandshakePermit};
pub use link::Link;
pub use listener::{
    Accepted, ListenOptions, Listener, MAX_PENDING_HANDSHAKES, PAUSE_AFTER_ACCEPT_ERROR, listen_tcp,
};
pub use pool::Pool;
pub use stage::Stage;
pub use stream::{Receiver, Sender, Stream};
pub use tls::{Identity, Roots, TlsError, Trust, read_pem};
pub use token::{Token, TokenError};
pub use transfer::Transfer;

use std::fmt;
use std::str::FromStr;
use tensortier_platform::fork::PerProcess;
use tokio::runtime::{Builder, Runtime};

/// How a client reaches a node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory if the node's socket opens, else QUIC if TLS is called for, else RDMA if
    /// it works, else TCP.
    #[default]
    Auto,
    Shm,
    Tcp,
    Quic,
    Rdma,
}

impl Transport {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Quic => "quic",
            Self::Rdma => "rdma",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Transport {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let all = [Self::Auto, Self::Shm, Self::Tcp, Self::Quic, Self::Rdma];
        let found = all.into_iter().find(|transport| transport.name() == text);
        found.ok_or_else(|| format!("transport must be auto, shm, tcp, quic or rdma, not {text:?}"))
    }
}

/// Runs what must go on between a client's calls, such as QUIC's timers and probes of a silent node.
pub fn background() -> &'static Runtime {
    static RUNTIME: PerProcess<Runtime> = PerProcess::new(|| {
        let threads =
            std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 4));
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(threads).thread_name("tt-client").enable_all();
        builder.build().expect("cannot start the client's threads")
    });
    RUNTIME.get()
}

/// An identity that no other client or node has.
pub fn random_id() -> u128 {
    let mut bytes = [0; 16];
    getrandom::getrandom(&mut bytes).expect("the kernel gives no random bytes");
    u128::from_le_bytes(bytes)
}

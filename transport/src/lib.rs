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
mod kind;
mod link;
mod listener;
pub mod mapped;
mod pool;
mod process;
mod quic;
pub mod rdma;
mod stage;
pub mod staging;
mod stream;
mod tls;
mod token;
mod transfer;
mod unix;

pub use activity::{Activity, within};
pub use address::{Address, AddressError, DEFAULT_ADDRESS, DEFAULT_PORT};
pub use checksums::{TRAILER_BYTES, trailer};
pub use connect::{AddressChoice, ConnectOptions};
pub use error::{Error, StagingError, Unusable};
pub use halves::{StreamHalves, heartbeat};
pub use handshake::greet;
pub use handshake_limiter::{HandshakeLimiter, HandshakePermit};
pub use kind::Transport;
pub use link::{Introduction, Link};
pub use listener::{
    Accepted, ListenOptions, Listener, MAX_PENDING_HANDSHAKES, PAUSE_AFTER_ACCEPT_ERROR, listen_tcp,
};
pub use pool::{Pool, RoundTrip};
pub use process::{background, random_id};
pub use stage::Stage;
pub use stream::{Receiver, Sender, Stream};
pub use tls::{Identity, Roots, TlsError, Trust, read_pem};
pub use token::{Token, TokenError};
pub use transfer::Transfer;

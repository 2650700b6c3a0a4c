//! Streams: ordered, reliable byte streams that carry frames, over a Unix socket, rings in shared
//! memory, TCP, TLS or QUIC.
//!
//! Only the opening of a stream and the reads and writes in [`io`] differ between them.

mod activity;
mod duplex;
mod half_close;
mod io;
pub(crate) mod quic;
mod receiver;
mod ring;
pub(crate) mod ring_set_up;
mod sender;
pub(crate) mod stripes;
pub(crate) mod tcp;
pub(crate) mod tls;
pub(crate) mod unix;

pub use activity::{Activity, within};
pub use duplex::Stream;
pub(crate) use duplex::take_connection;
pub(crate) use io::Connection;
pub use receiver::Receiver;
pub use sender::Sender;

//! Streams: ordered, reliable byte streams that carry frames, over a Unix socket, TCP or QUIC.
//!
//! Only the opening of a stream and the reads and writes in [`io`] differ between the three.

mod activity;
mod duplex;
mod half_close;
mod io;
pub(crate) mod quic;
mod receiver;
mod sender;
pub(crate) mod tcp;
pub(crate) mod unix;

pub use activity::{Activity, within};
pub use duplex::Stream;
pub use receiver::Receiver;
pub use sender::Sender;

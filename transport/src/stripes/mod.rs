//! Stripes are further TCP connections of one stream, which carry only its large payloads.
//!
//! Clouds cap the rate of a single flow, and one thread cannot fill a fast link. So a large payload is
//! dealt out to the stripes in turn, and several threads move them. `set_up` opens the stripes, `deal`
//! divides a payload among them, and `flows` moves the bytes.

mod deal;
mod flows;
mod set_up;

pub(crate) use deal::StripedPayload;
pub(crate) use set_up::StripeOpener;
pub use set_up::{Joined, join};

use crate::stream::Connection;
use crate::stream::tcp::is_within_host;
use set_up::{Joining, Permits};
use std::sync::Arc;
use tensortier_platform::ZeroCopy;
use tokio::sync::oneshot;
use tokio::time::Instant;

/// The stripes of one stream. Dropping this closes them.
#[derive(Debug, Default)]
pub struct Stripes {
    all: Vec<Stripe>,
    /// On the accepting side: the stripes that are joining, until the first payload takes them.
    joining: Option<Arc<Joining>>,
    /// On the connecting side.
    permits: Option<Permits>,
    last_use: Option<Instant>,
}

#[derive(Debug)]
struct Stripe {
    connection: Connection,
    sends_without_copy: bool,
    /// On the accepting side: ends the task that has accepted the connection.
    _in_use: Option<oneshot::Sender<()>>,
}

impl Stripe {
    fn new(connection: Connection, _in_use: Option<oneshot::Sender<()>>) -> Self {
        connection.socket().leave_runtime();
        let sends_without_copy = matches!(
            &connection,
            Connection::Plain(socket) if !is_within_host(socket) && ZeroCopy::enable(socket)
        );
        Self { connection, sends_without_copy, _in_use }
    }
}

impl Stripes {
    /// On the connecting side: when they were opened or have last carried a payload. `None` if the stream
    /// has none.
    pub(crate) fn last_use(&self) -> Option<Instant> {
        self.last_use
    }
}

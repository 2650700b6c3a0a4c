//! Stripes are further TCP connections of one stream, which carry only its large payloads.
//!
//! Clouds cap the rate of a single flow, and one thread cannot fill a fast link. So a large payload is
//! dealt out to the stripes in turn, and several threads move them.

use super::io::Connection;
use super::tcp::is_within_host;
use crate::{Error, Transport, random_id};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use tensortier_common::limits::{MAX_STRIPES, check_range};
use tensortier_common::wire::Reply;
use tensortier_platform::ZeroCopy;
use tensortier_platform::fork::PerProcess;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;

/// By their tickets.
static JOINING: PerProcess<Mutex<HashMap<u128, Weak<Joining>>>> = PerProcess::new(Mutex::default);

/// The link's permit, and the process's.
pub(crate) type Permits = [OwnedSemaphorePermit; 2];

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
pub(crate) struct Stripe {
    pub connection: Connection,
    pub sends_without_copy: bool,
    /// On the accepting side: ends the task that has accepted the connection.
    _in_use: Option<oneshot::Sender<()>>,
}

impl Stripe {
    pub fn new(connection: Connection, _in_use: Option<oneshot::Sender<()>>) -> Self {
        connection.socket().leave_runtime();
        let sends_without_copy = matches!(
            &connection,
            Connection::Plain(socket) if !is_within_host(socket) && ZeroCopy::enable(socket)
        );
        Self { connection, sends_without_copy, _in_use }
    }
}

/// The places for one stream's stripes.
#[derive(Debug)]
pub(crate) struct Joining {
    ticket: u128,
    /// That of the stream, so that an encrypted one gets no plain stripes.
    transport: Transport,
    places: Mutex<Vec<Option<Stripe>>>,
}

impl Joining {
    pub fn with_ticket(ticket: u128) -> Option<Arc<Self>> {
        JOINING.get().lock().get(&ticket).and_then(Weak::upgrade)
    }

    /// Makes the connection a stripe. The result resolves when that is closed.
    pub fn admit(
        &self,
        index: u8,
        transport: Transport,
        connection: Connection,
    ) -> Result<oneshot::Receiver<()>, Error> {
        let mut places = self.places.lock();
        let place = places.get_mut(usize::from(index));
        let place = place.filter(|place| place.is_none() && transport == self.transport);
        let place =
            place.ok_or_else(|| Error::unexpected("a stripe that its stream has asked for"))?;
        let (in_use, closed) = oneshot::channel();
        *place = Some(Stripe::new(connection, Some(in_use)));
        Ok(closed)
    }
}

impl Drop for Joining {
    fn drop(&mut self) {
        JOINING.get().lock().remove(&self.ticket);
    }
}

impl Stripes {
    /// On the connecting side: when they were opened or have last carried a payload. `None` if the stream
    /// has none.
    pub(crate) fn last_use(&self) -> Option<Instant> {
        self.last_use
    }

    pub(crate) fn are_on_connecting_side(&self) -> bool {
        self.permits.is_some()
    }

    /// On the connecting side: stripes that have just been opened.
    pub(crate) fn opened(all: Vec<Stripe>, permits: Permits) -> Self {
        Self { all, joining: None, permits: Some(permits), last_use: Some(Instant::now()) }
    }

    /// On the accepting side: answers a [`Request::OpenStripes`]. `has_room` says whether this side can
    /// spare the connections.
    pub fn grant(&mut self, wanted: u8, transport: Transport, has_room: bool) -> Reply {
        let may_have = has_room && matches!(transport, Transport::Tcp | Transport::Tls);
        let count = if may_have { wanted.min(MAX_STRIPES) } else { 0 };
        let ticket = random_id();
        let places = Mutex::new((0..count).map(|_| None).collect());
        let joining = Arc::new(Joining { ticket, transport, places });
        JOINING.get().lock().insert(ticket, Arc::downgrade(&joining));
        *self = Self { joining: Some(joining), ..Self::default() };
        Reply::Stripes { ticket, count }
    }

    /// The stripes, for a payload. On the accepting side, all must have joined.
    pub(crate) fn for_payload(&mut self) -> Result<&mut [Stripe], Error> {
        if let Some(joining) = self.joining.take() {
            let joined: Option<_> = joining.places.lock().drain(..).collect();
            self.all = joined.unwrap_or_default();
        }
        check_range("the number of stripes", self.all.len(), 1, MAX_STRIPES.into())?;
        self.last_use = self.are_on_connecting_side().then(Instant::now);
        Ok(&mut self.all)
    }
}

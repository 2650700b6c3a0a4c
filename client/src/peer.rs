//! A client's standing with one node: its streams, reconnection, and failing fast after silence.

use futures_util::future::select_ok;
use parking_lot::Mutex;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;
use tensortier_common::NamespaceKind;
use tensortier_common::cluster::NodeNumber;
use tensortier_common::limits::MAX_REQUEST_KEYS;
use tensortier_common::wire::{Hello, Refusal, Request, Welcome};
use tensortier_transport::{
    Address, AddressChoice, ConnectOptions, Error, Link, Stream, Transport, background,
};
use tokio::runtime::{self, Handle};
use tokio::sync::mpsc;
use tokio::time::Instant;

const PAUSE_BETWEEN_PROBES: Duration = Duration::from_millis(200);
/// Of a look for a restart. A longer one would only wait out QUIC's growing pauses between tries.
const REDIAL_TIMEOUT: Duration = Duration::from_millis(400);
/// How long a node's advertised address is tried before the one that the user gave is too.
const HEAD_START: Duration = Duration::from_millis(250);
/// A burst of calls opens many streams. Beyond these few, they close once they have gone unused.
const LASTING_STREAMS: usize = 2;
const IDLE_STREAM_LIFE: Duration = Duration::from_secs(1);

/// The streams to one incarnation of a node.
///
/// A call has a stream to itself, so a lookup never queues behind a transfer, and cancelling is just
/// closing it. One more stream, the anchor, outlives all calls and keeps pins and views alive.
#[derive(Debug)]
pub struct Connection {
    pub link: Link,
    /// The loans of views that have ended, on their way to the anchor.
    pub returns: mpsc::UnboundedSender<u64>,
    /// Each with where and when it was last used, oldest first.
    idle: Mutex<Vec<(runtime::Id, Instant, Stream)>>,
    trimming: AtomicBool,
}

impl Connection {
    fn take_idle(&self) -> Option<Stream> {
        let mut idle = self.idle.lock();
        let here = Handle::current().id();
        // Moving a stream to another runtime costs two system calls.
        let at = idle
            .iter()
            .rposition(|(runtime, ..)| *runtime == here)
            .or(idle.len().checked_sub(1))?;
        Some(idle.remove(at).2)
    }

    /// Takes back a stream whose requests have all been answered.
    pub fn put_back(self: &Arc<Self>, stream: Stream) {
        let mut idle = self.idle.lock();
        idle.push((Handle::current().id(), Instant::now(), stream));
        if idle.len() > LASTING_STREAMS && !self.trimming.swap(true, Ordering::Relaxed) {
            let connection = Arc::downgrade(self);
            background().spawn(async move {
                while connection.upgrade().is_some_and(|connection| connection.trim()) {
                    tokio::time::sleep(IDLE_STREAM_LIFE).await;
                }
            });
        }
    }

    /// Returns whether there are still streams to spare.
    fn trim(&self) -> bool {
        let mut idle = self.idle.lock();
        let spare = idle.len().saturating_sub(LASTING_STREAMS);
        let unused = idle.partition_point(|(_, used, _)| used.elapsed() >= IDLE_STREAM_LIFE);
        idle.drain(..unused.min(spare));
        self.trimming.store(unused < spare, Ordering::Relaxed);
        unused < spare
    }
}

#[derive(Debug, Clone)]
enum State {
    Connected(Arc<Connection>),
    Disconnected,
    /// Calls fail fast until a probe gets through. The connection stays, for the sake of its pins.
    Silent(Option<Arc<Connection>>),
    Closed,
}

pub struct Peer {
    /// As the user or the map gave it.
    address: Address,
    dials: Mutex<Dials>,
    hello: Hello,
    state: Mutex<State>,
    /// As of the latest connection.
    terms: Mutex<(Transport, Welcome)>,
    /// No kind was stated, so a cache may turn out to be a retained namespace.
    follows_kind: bool,
    /// Shared by all peers of a cluster: see [`Peer::is_outdated`].
    outdated: Arc<AtomicBool>,
    reconnecting: tokio::sync::Mutex<()>,
    redialling: AtomicBool,
}

/// The ways to one node.
#[derive(Clone)]
struct Dials {
    dial: ConnectOptions,
    /// For the node that was first reached, its address in the map. It comes first, since the address
    /// that the user gave may be a load balancer's.
    advertised: Option<ConnectOptions>,
}

impl Dials {
    async fn connect(self, hello: &Hello) -> Result<(Link, Stream), Error> {
        let given = Box::pin(Link::connect(&self.dial, hello));
        let Some(advertised) = &self.advertised else { return given.await };
        let mut advertised = Box::pin(Link::connect(advertised, hello));
        match tokio::time::timeout(HEAD_START, &mut advertised).await {
            Ok(Ok(connected)) => Ok(connected),
            Ok(Err(_)) => given.await,
            Err(_) => select_ok([advertised, given]).await.map(|(connected, _)| connected),
        }
    }
}

async fn within<T>(
    timeout: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    // Boxed, so that the rare handshake does not enlarge every call's future.
    tokio::time::timeout(timeout, Box::pin(work)).await.unwrap_or(Err(Error::Silent(timeout)))
}

impl Peer {
    pub async fn connect(dial: ConnectOptions, hello: Hello) -> Result<Arc<Self>, Error> {
        let (link, anchor) = within(hello.timeout, Link::connect(&dial, &hello)).await?;
        let (cluster, node) = link.welcome().member.unzip();
        let Welcome { kind, store, .. } = *link.welcome();
        // Another node would report retained keys as missing, or have other values under them.
        let store = store.filter(|_| kind == NamespaceKind::Retained && cluster.is_none());
        let peer = Arc::new(Self {
            address: dial.address.clone(),
            dials: Mutex::new(Dials { dial, advertised: None }),
            follows_kind: hello.kind.is_none(),
            // Later streams must neither revive a dropped namespace nor accept another kind or node.
            hello: Hello { kind: Some(kind), create: false, cluster, node, store, ..hello },
            state: Mutex::new(State::Disconnected),
            terms: Mutex::new((link.transport(), *link.welcome())),
            outdated: Arc::default(),
            reconnecting: tokio::sync::Mutex::default(),
            redialling: false.into(),
        });
        if cluster.is_some() {
            peer.dials.lock().dial.address_choice = AddressChoice::Only(link.address());
        }
        peer.install(link, anchor);
        Ok(peer)
    }

    /// Another node of the same cluster. It is reached over shared memory only if that works.
    pub fn sibling(&self, node: NodeNumber, address: Address) -> Arc<Self> {
        let mut dial = ConnectOptions {
            address,
            address_choice: AddressChoice::Any,
            ..self.dials.lock().dial.clone()
        };
        if dial.transport == Transport::Shm {
            dial.transport = Transport::Auto;
        }
        Arc::new(Self {
            address: dial.address.clone(),
            dials: Mutex::new(Dials { dial, advertised: None }),
            hello: Hello { node: Some(node), ..self.hello.clone() },
            state: Mutex::new(State::Disconnected),
            terms: Mutex::new(self.terms()),
            follows_kind: self.follows_kind,
            outdated: self.outdated.clone(),
            reconnecting: tokio::sync::Mutex::default(),
            redialling: false.into(),
        })
    }

    /// Gives the node that was first reached its address in the map.
    pub fn set_advertised(&self, address: Address) {
        let mut dials = self.dials.lock();
        if !matches!(dials.dial.address_choice, AddressChoice::Only(reached) if Address::from(reached) == address)
        {
            dials.advertised = Some(ConnectOptions {
                address,
                address_choice: AddressChoice::Any,
                ..dials.dial.clone()
            });
        }
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Whether the client has to connect anew: its namespace has been created as a retained one, or a
    /// node that was alone has joined a cluster.
    pub fn is_outdated(&self) -> bool {
        self.outdated.load(Ordering::Relaxed)
    }

    pub fn shm_fallback(&self) -> Option<String> {
        self.current().ok()??.link.shm_fallback().map(Into::into)
    }

    pub fn hello(&self) -> &Hello {
        &self.hello
    }

    pub fn welcome(&self) -> Welcome {
        self.terms().1
    }

    fn terms(&self) -> (Transport, Welcome) {
        *self.terms.lock()
    }

    /// As of now, since a link leaves RDMA while its paths fail.
    pub fn transport(&self) -> Transport {
        self.current().ok().flatten().map_or_else(|| self.terms().0, |it| it.link.transport())
    }

    pub fn close(&self) {
        *self.state.lock() = State::Closed;
    }

    pub fn is_closed(&self) -> bool {
        matches!(*self.state.lock(), State::Closed)
    }

    fn dials(&self) -> Dials {
        self.dials.lock().clone()
    }

    fn install(self: &Arc<Self>, link: Link, anchor: Stream) -> Arc<Connection> {
        *self.terms.lock() = (link.transport(), *link.welcome());
        if self.hello.cluster.is_none() {
            self.dials.lock().dial.address_choice = AddressChoice::Prefer(link.address());
            let has_joined = link.welcome().member.is_some() && !self.hello.management;
            self.outdated.fetch_or(has_joined, Ordering::Relaxed);
        }
        let (returns, returned) = mpsc::unbounded_channel();
        let connection =
            Arc::new(Connection { link, returns, idle: Mutex::default(), trimming: false.into() });
        let mut state = self.state.lock();
        if !matches!(*state, State::Closed) {
            *state = State::Connected(connection.clone());
        }
        let peer = Arc::downgrade(self);
        let weak = Arc::downgrade(&connection);
        background().spawn(async move {
            hold_anchor(anchor, returned).await;
            // Lets go of a dead node's arena, whose memory its successor needs.
            if let Some((peer, connection)) = peer.upgrade().zip(weak.upgrade()) {
                peer.forget(&connection);
            }
        });
        connection
    }

    fn forget(&self, connection: &Arc<Connection>) {
        let mut state = self.state.lock();
        match &*state {
            State::Connected(current) if Arc::ptr_eq(current, connection) => {
                *state = State::Disconnected
            }
            State::Silent(Some(current)) if Arc::ptr_eq(current, connection) => {
                *state = State::Silent(None)
            }
            _ => {}
        }
    }

    fn current(&self) -> Result<Option<Arc<Connection>>, Error> {
        match &*self.state.lock() {
            State::Connected(connection) => Ok(Some(connection.clone())),
            State::Disconnected => Ok(None),
            State::Silent(_) => {
                Err(io::Error::other("it fell silent and has not answered a probe since").into())
            }
            State::Closed => Err(Error::Closed),
        }
    }

    /// A stream for one call. With `checked`, one that the node has already closed is passed over,
    /// so that a write to a stopped node is known not to have happened.
    pub async fn stream(
        self: &Arc<Self>,
        checked: bool,
    ) -> Result<(Arc<Connection>, Stream), Error> {
        let old = self.current()?;
        if let Some(connection) = &old {
            let mut idle = std::iter::from_fn(|| connection.take_idle());
            if let Some(stream) = idle.find(|stream| !checked || !stream.is_closed()) {
                return Ok((connection.clone(), stream));
            }
            match self.open_stream(connection).await {
                Err(Error::Closed | Error::Io(_)) => self.forget(connection),
                opened => return Ok((connection.clone(), opened?)),
            }
        }
        // `old` lives until here, so that if the node has not restarted its pins carry over.
        let connection = self.reconnect().await?;
        let stream = self.open_stream(&connection).await?;
        Ok((connection, stream))
    }

    async fn open_stream(&self, Connection { link, .. }: &Connection) -> Result<Stream, Error> {
        let hello = Hello { session: Some(link.welcome().session), ..self.hello.clone() };
        within(self.hello.timeout, link.open_stream(&hello)).await
    }

    async fn reconnect(self: &Arc<Self>) -> Result<Arc<Connection>, Error> {
        let _alone = self.reconnecting.lock().await;
        if let Some(connection) = self.current()? {
            return Ok(connection);
        }
        let attempt = within(self.hello.timeout, self.dials().connect(&self.hello)).await;
        // Noted before the lock goes, so that those who wait for it fail fast.
        let (link, anchor) = attempt.inspect_err(|error| self.note_failure(error))?;
        Ok(self.install(link, anchor))
    }

    /// A QUIC connection to a node that has restarted only stays silent, and calls whose deadline
    /// is shorter than the timeout would never find that out.
    pub fn look_for_restart(self: &Arc<Self>) {
        let (Ok(Some(old)), Transport::Quic) = (self.current(), self.terms().0) else { return };
        if self.redialling.swap(true, Ordering::Relaxed) {
            return;
        }
        let peer = self.clone();
        background().spawn(async move {
            if let Ok((link, anchor)) =
                within(REDIAL_TIMEOUT, peer.dials().connect(&peer.hello)).await
                && link.incarnation() != old.link.incarnation()
            {
                peer.install(link, anchor);
            }
            peer.redialling.store(false, Ordering::Relaxed);
        });
    }

    /// Learns from a stream that failed.
    pub fn note_failure(self: &Arc<Self>, error: &Error) {
        if self.follows_kind
            && matches!(error, Error::Refused(Refusal::Kind(NamespaceKind::Retained)))
        {
            self.outdated.store(true, Ordering::Relaxed);
        }
        let dials = self.dials();
        let mut state = self.state.lock();
        let connection = match &*state {
            State::Connected(connection) => Some(connection.clone()),
            State::Disconnected => None,
            State::Silent(_) | State::Closed => return,
        };
        // What broke one stream has probably broken the idle ones.
        connection.iter().for_each(|connection| connection.idle.lock().clear());
        if matches!(error, Error::Silent(_)) {
            *state = State::Silent(connection);
            background().spawn(probe(Arc::downgrade(self), dials, self.hello.clone()));
        }
    }
}

async fn probe(peer: Weak<Peer>, dials: Dials, hello: Hello) {
    loop {
        let attempt = within(hello.timeout, dials.clone().connect(&hello)).await;
        let Some(peer) = peer.upgrade().filter(|peer| !peer.is_closed()) else { return };
        match attempt {
            Ok((link, anchor)) => return drop(peer.install(link, anchor)),
            Err(Error::Silent(_) | Error::Io(_) | Error::Closed) => drop(peer),
            // The node answers, so let the next call meet the refusal and report it.
            Err(_) => {
                let mut state = peer.state.lock();
                if matches!(*state, State::Silent(_)) {
                    *state = State::Disconnected;
                }
                return;
            }
        }
        tokio::time::sleep(PAUSE_BETWEEN_PROBES).await;
    }
}

/// Ends when the node closes the anchor, or the connection and all its views are gone.
async fn hold_anchor(mut anchor: Stream, mut returned: mpsc::UnboundedReceiver<u64>) {
    loop {
        let mut view_ids = Vec::new();
        let count = tokio::select! {
            count = returned.recv_many(&mut view_ids, MAX_REQUEST_KEYS) => count,
            () = anchor.receiver.closed() => 0,
        };
        if count == 0 || anchor.sender.send(&Request::Release { view_ids }).await.is_err() {
            return;
        }
    }
}

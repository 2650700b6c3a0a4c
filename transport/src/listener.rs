//! The accepting side: streams from TCP, TLS, QUIC and the Unix socket, as one sequence.

use crate::stream::quic;
use crate::stream::tcp::tune_tcp;
use crate::stream::unix::SocketFile;
use crate::{HandshakeLimiter, HandshakePermit, Identity, Roots, Stream, Transport};
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::wire::{Greeting, Tls};
use tensortier_platform::Socket;
use tensortier_platform::owner::{Connection, Protocol};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{mpsc, watch};

/// The limit on streams in their handshake, and separately on QUIC connections without a stream.
pub const MAX_PENDING_HANDSHAKES: usize = 1024;
/// Accepting fails when descriptors run out, and would fail again at once.
pub const PAUSE_AFTER_ACCEPT_ERROR: Duration = Duration::from_millis(100);
const BACKLOG: u32 = 4096;
/// With port 0, TCP may get a port that is taken for UDP.
const EPHEMERAL_ATTEMPTS: usize = 16;

#[derive(Debug)]
pub struct ListenOptions {
    /// The address of TCP, TLS and QUIC.
    pub address: SocketAddr,
    /// Without one, TLS and QUIC use a generated certificate.
    pub identity: Option<Identity>,
    /// Whether plain TCP stays open beside that identity.
    pub allows_tcp: bool,
    /// If set, clients on TLS and QUIC need a certificate from one of these authorities.
    pub clients: Option<Roots>,
    pub shared_memory: bool,
    /// Where the Unix socket goes. The default is a directory that only this user can enter.
    pub socket_dir: Option<PathBuf>,
    /// How many streams may be in their handshake at once.
    pub max_handshakes: usize,
}

/// A new stream, on which nothing has been read or sent yet.
#[derive(Debug)]
pub struct Accepted {
    pub stream: Stream,
    /// `None` on the Unix socket.
    pub addresses: Option<Connection>,
    /// Run the handshake under this permit.
    pub permit: HandshakePermit,
    /// Keep this for as long as the stream.
    pub connection: InUse,
}

/// Marks the QUIC connection under a stream as in use.
#[derive(Debug)]
pub struct InUse {
    _user: Option<watch::Receiver<()>>,
}

/// Listens on one port for TCP and QUIC, and optionally on a Unix socket. A background task accepts
/// QUIC connections until the listener is closed or dropped.
#[derive(Debug)]
pub struct Listener {
    tcp: TcpListener,
    tls: Arc<rustls::ServerConfig>,
    quic: quinn::Endpoint,
    quic_streams: mpsc::Receiver<Accepted>,
    unix: Option<SocketFile>,
    greeting: Greeting,
    limiter: HandshakeLimiter,
}

fn explain(error: io::Error, what: impl std::fmt::Display) -> io::Error {
    io::Error::new(error.kind(), format!("cannot listen on {what}: {error}"))
}

/// Listens with a backlog that is large enough for a burst of connections.
pub fn listen_tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn bind_ports(
    address: SocketAddr,
    tls: rustls::ServerConfig,
) -> io::Result<(TcpListener, quinn::Endpoint)> {
    let tcp =
        listen_tcp(address).map_err(|error| explain(error, format_args!("{address} (TCP)")))?;
    let quic = quic::listen(tcp.local_addr()?, tls)
        .map_err(|error| explain(error, format_args!("{address} (UDP)")))?;
    Ok((tcp, quic))
}

impl Listener {
    pub async fn bind(options: ListenOptions) -> io::Result<Self> {
        let tls = match options.identity {
            None => Tls::Unverifiable,
            Some(_) if options.allows_tcp => Tls::Offered,
            Some(_) => Tls::Required,
        };
        let identity = options.identity.unwrap_or_else(Identity::generate);
        let config = identity.for_streams(options.clients.as_ref());
        let bind = || bind_ports(options.address, config.clone());
        let retries = if options.address.port() == 0 { EPHEMERAL_ATTEMPTS } else { 0 };
        let (tcp, quic) = (0..retries).fold(bind(), |bound, _| bound.or_else(|_| bind()))?;

        let incarnation = crate::random_id();
        let unix = match options.shared_memory {
            true => Some(SocketFile::bind(options.socket_dir.as_deref(), incarnation).await),
            false => None,
        };
        let unix = match (unix.transpose(), options.socket_dir) {
            (Ok(file), _) => file,
            (Err(error), Some(dir)) => {
                return Err(explain(error, format_args!("a socket in {dir:?}")));
            }
            (Err(error), None) => {
                tracing::warn!(
                    "shared memory is off, since its socket has no directory; a node can be given \
                     one in node.socket_dir: {error}"
                );
                None
            }
        };
        let socket_dir = unix.as_ref().map(|file| file.dir.to_string_lossy().into_owned());
        let (streams, quic_streams) = mpsc::channel(1);
        let limiter = HandshakeLimiter::new(options.max_handshakes);
        tokio::spawn(accept_connections(quic.clone(), tcp.local_addr()?, streams, limiter.clone()));
        Ok(Self {
            tcp,
            tls: Arc::new(config),
            quic,
            quic_streams,
            unix,
            greeting: Greeting { incarnation, socket_dir, tls, challenge: None },
            limiter,
        })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }

    pub fn greeting(&self) -> &Greeting {
        &self.greeting
    }

    /// Waits for the next stream on any transport. If dropped, no stream is lost.
    pub async fn accept(&mut self) -> io::Result<Accepted> {
        // A flood of connections must not keep the streams that were just accepted from running.
        tokio::task::yield_now().await;
        let local = async {
            match &self.unix {
                Some(file) => file.listener.accept().await,
                None => std::future::pending().await,
            }
        };
        let (socket, transport, addresses) = tokio::select! {
            Some(accepted) = self.quic_streams.recv() => return Ok(accepted),
            accepted = self.limiter.throttle(local) => (Socket::adopt(accepted?.0.into_std()?.into())?, Transport::Shm, None),
            accepted = self.limiter.throttle(self.tcp.accept()) => {
                let (socket, peer) = accepted?;
                let addresses = Connection { protocol: Protocol::Tcp, own: socket.local_addr()?, peer };
                (tune_tcp(Socket::adopt(socket.into_std()?.into())?)?, Transport::Tcp, Some(addresses))
            }
        };
        let permit = self.limiter.acquire();
        let connection = InUse { _user: None };
        let mut stream = Stream::over_socket(transport, socket);
        stream.offered_tls = (transport == Transport::Tcp).then(|| self.tls.clone());
        Ok(Accepted { stream, addresses, permit, connection })
    }

    /// Stops listening and tells QUIC clients, which would otherwise learn of it only by a timeout.
    pub async fn close(self) {
        self.quic.close(0u32.into(), b"the node is stopping");
        let _ = tokio::time::timeout(Duration::from_millis(500), self.quic.wait_idle()).await;
    }
}

async fn accept_connections(
    endpoint: quinn::Endpoint,
    own: SocketAddr,
    streams: mpsc::Sender<Accepted>,
    limiter: HandshakeLimiter,
) {
    let unused = HandshakeLimiter::new(MAX_PENDING_HANDSHAKES);
    loop {
        let incoming = tokio::select! {
            incoming = endpoint.accept() => incoming,
            () = streams.closed() => None,
        };
        let Some(incoming) = incoming else { return };
        tokio::spawn(accept_streams(
            incoming,
            own,
            streams.clone(),
            limiter.clone(),
            unused.clone(),
        ));
    }
}

/// Accepts the streams of one QUIC connection. The connection holds a permit of `unused` whenever
/// it has no stream, so that idle connections are bounded as streams are.
async fn accept_streams(
    incoming: quinn::Incoming,
    own: SocketAddr,
    streams: mpsc::Sender<Accepted>,
    limiter: HandshakeLimiter,
    unused: HandshakeLimiter,
) -> Option<()> {
    let connection = unused.acquire().run(incoming.into_future()).await?.ok()?;
    let users = watch::Sender::new(());
    loop {
        let evicted = async {
            users.closed().await;
            unused.acquire().run(std::future::pending::<()>()).await
        };
        let halves = tokio::select! {
            halves = connection.accept_bi() => halves.ok()?,
            _ = evicted => return None,
        };
        let accepted = Accepted {
            stream: Stream::over_quic(&connection, halves),
            addresses: Some(Connection {
                protocol: Protocol::Udp,
                own,
                peer: connection.remote_address(),
            }),
            permit: limiter.acquire(),
            connection: InUse { _user: Some(users.subscribe()) },
        };
        streams.send(accepted).await.ok()?;
    }
}

//! Choosing an address and a transport for a node or an agent.

use crate::handshake::Greeted;
use crate::rdma::Fabric;
use crate::stream::tcp::tune_tcp;
use crate::stream::tls::{self, TlsSocket};
use crate::stream::{quic, unix};
use crate::{Address, Error, Stream, Token, Transport, Trust, Unusable};
use futures_util::FutureExt;
use futures_util::future::select_ok;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::wire::{Greeting, Refusal, Tls};
use tensortier_platform::Socket;

/// QUIC doubles the pause between its retries, so it would find a node that has just started only seconds
/// later. Beside the first attempt, a fresh one is therefore made at this interval.
const QUIC_REDIAL: Duration = Duration::from_millis(500);
/// For how long `Auto` tries one of TLS and QUIC before it gives the other a chance.
const HEAD_START: Duration = Duration::from_millis(500);

/// Which node or agent to connect to, and how.
#[derive(Debug, Clone)]
pub struct ConnectOptions {
    pub address: Address,
    pub address_choice: AddressChoice,
    pub transport: Transport,
    /// If set, nothing is sent over the network in plain text.
    pub trust: Option<Trust>,
    /// If set, the peer has to prove that it has the token too.
    pub token: Option<Token>,
    /// If set, only this incarnation (one run of the peer's process) is accepted.
    pub incarnation: Option<u128>,
    /// If set, the payloads of TCP streams go by RDMA where that works.
    pub fabric: Option<Arc<Fabric>>,
    /// Whether `Auto` takes shared memory to a peer on this host.
    pub prefers_shm: bool,
}

/// Which of a name's addresses to try.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AddressChoice {
    Any,
    /// While the name resolves to this address, no other address of the same IP version is tried,
    /// since that would be another node's.
    Prefer(SocketAddr),
    Only(SocketAddr),
}

/// What is needed to open more streams to a peer.
#[derive(Debug)]
pub(crate) enum Connector {
    Unix(PathBuf),
    Tcp(SocketAddr),
    Tls(SocketAddr, tls::Client),
    Quic(quic::Connection),
}

/// A first stream on which the peer has greeted, and the connector that opens more.
pub(crate) struct Reached {
    pub connector: Connector,
    pub greeted: Greeted,
    /// The network address at which the peer first greeted.
    pub address: SocketAddr,
    /// Why `Auto` does not use shared memory with a node on this host.
    pub shm_fallback: Option<String>,
}

impl Connector {
    /// Opens a stream, and reads the peer's greeting.
    pub async fn greet(&self) -> Result<Greeted, Error> {
        let over_tcp = async |address: SocketAddr| {
            let socket = tune_tcp(Socket::connect(&address.into()).await?)?;
            io::Result::Ok(Stream::over_socket(Transport::Tcp, socket))
        };
        let stream = match self {
            Self::Unix(path) => {
                let socket = Socket::connect(&socket2::SockAddr::unix(path)?).await?;
                Stream::over_socket(Transport::Shm, socket)
            }
            Self::Tcp(address) => over_tcp(*address).await?,
            Self::Tls(address, client) => {
                let mut stream = over_tcp(*address).await?;
                let socket = stream.socket().expect("it is a TCP stream").clone();
                stream.use_tls(TlsSocket::connect(socket, client).await?);
                return Greeted::on(stream).await.map_err(tls::explain_rejection);
            }
            Self::Quic(quic::Connection(connection)) => {
                Stream::over_quic(connection, connection.open_bi().await.map_err(io::Error::from)?)
            }
        };
        Greeted::on(stream).await
    }

    async fn reach(self, address: SocketAddr) -> Result<Reached, Error> {
        match (self.greet().await, &self) {
            (Ok(greeted), _) => {
                Ok(Reached { connector: self, greeted, address, shm_fallback: None })
            }
            (Err(error), Self::Quic(connection)) => Err(connection.rejection().unwrap_or(error)),
            (Err(error), _) => Err(error),
        }
    }
}

impl ConnectOptions {
    /// Options that accept any peer at the address, with no certificate, token or RDMA.
    pub fn new(address: Address, transport: Transport) -> Self {
        let address_choice = AddressChoice::Any;
        Self {
            address,
            address_choice,
            transport,
            trust: None,
            token: None,
            incarnation: None,
            fabric: None,
            prefers_shm: true,
        }
    }

    /// The addresses to try, of which there is at least one.
    pub(crate) async fn resolve(&self) -> Result<Vec<SocketAddr>, Error> {
        if matches!(self.transport, Transport::Tcp | Transport::Rdma) && self.trust.is_some() {
            return Err(Unusable::Unencrypted(self.transport).into());
        }
        if let AddressChoice::Only(address) = self.address_choice {
            return Ok(vec![address]);
        }
        let mut all = self.address.resolve().await?;
        if let AddressChoice::Prefer(last) = self.address_choice
            && all.contains(&last)
        {
            all.retain(|address| *address == last || address.is_ipv4() != last.is_ipv4());
        }
        Ok(all)
    }

    /// Gets a greeting over the network, which tells what else the node offers.
    pub(crate) async fn greet(
        &self,
        address: SocketAddr,
        timeout: Duration,
    ) -> Result<Reached, Error> {
        let reached = match self.transport.is_encrypted() || self.trust.is_some() {
            true => self.encrypted(address, self.trust.as_ref(), timeout).await?,
            false => Connector::Tcp(address).reach(address).await?,
        };
        if self.incarnation.is_some_and(|it| it != reached.greeted.greeting.incarnation) {
            let why = "another process than the expected one has its address";
            return Err(Refusal::NotMember(why.into()).into());
        }
        Ok(reached)
    }

    /// Unless the user has named one of the two, it prefers TLS, which is faster, and takes QUIC where
    /// only UDP gets through.
    async fn encrypted(
        &self,
        address: SocketAddr,
        trust: Option<&Trust>,
        timeout: Duration,
    ) -> Result<Reached, Error> {
        let over_quic = || self.over_quic(address, trust, timeout).boxed();
        if self.transport == Transport::Quic {
            return over_quic().await;
        }
        let client = tls::Client::new(self.address.host(), trust)?;
        let over_tls = || Connector::Tls(address, client.clone()).reach(address).boxed();
        let mut first = over_tls();
        if self.transport == Transport::Tls {
            return first.await;
        }
        let head_start = HEAD_START.min(timeout / 4);
        match tokio::time::timeout(head_start, &mut first).await {
            Err(_) => select_ok([first, over_quic()]).await.map(|(reached, _)| reached),
            Ok(Err(error @ (Error::Io(_) | Error::Closed))) => {
                let quic =
                    tokio::time::timeout(head_start, over_quic()).await.map_err(|_| error)??;
                // The node may have started just now, and TLS then works too.
                let again = tokio::time::timeout(head_start, over_tls()).await;
                Ok(again.ok().and_then(Result::ok).unwrap_or(quic))
            }
            Ok(outcome) => outcome,
        }
    }

    /// A node resets a connection that it has closed and forgotten. A client that was slow to read then
    /// sees only the reset, so it connects again to learn why the node has closed it.
    async fn over_quic(
        &self,
        address: SocketAddr,
        trust: Option<&Trust>,
        timeout: Duration,
    ) -> Result<Reached, Error> {
        match self.once_over_quic(address, trust, timeout).await {
            Err(Error::Io(_)) => self.once_over_quic(address, trust, timeout).await,
            outcome => outcome,
        }
    }

    async fn once_over_quic(
        &self,
        address: SocketAddr,
        trust: Option<&Trust>,
        timeout: Duration,
    ) -> Result<Reached, Error> {
        let connect = || quic::connect(address, self.address.host(), trust, timeout);
        let fresh_attempts = async {
            tokio::time::sleep(QUIC_REDIAL).await;
            loop {
                if let Ok(outcome) = tokio::time::timeout(QUIC_REDIAL, connect()).await {
                    return outcome;
                }
            }
        };
        let connection = tokio::select! {
            biased;
            outcome = connect() => outcome,
            outcome = Box::pin(fresh_attempts) => outcome,
        }?;
        Connector::Quic(connection).reach(address).await
    }

    /// Switches to the best transport that the greeting offers: shared memory if the node's Unix
    /// socket opens, or verified encryption if the node's certificate calls for it.
    pub(crate) async fn upgrade(
        &self,
        mut network: Reached,
        timeout: Duration,
    ) -> Result<Reached, Error> {
        let address = network.address;
        let tls = network.greeted.greeting.tls;
        let mut shm_fallback = None;
        if self.transport == Transport::Shm
            || (self.transport == Transport::Auto && self.prefers_shm)
        {
            match self.over_unix_socket(&network.greeted.greeting, address).await {
                Ok(local) => return Ok(local),
                Err(error) if self.transport == Transport::Shm => return Err(error),
                Err(error) => shm_fallback = network.is_on_this_host().then(|| error.to_string()),
            }
        }
        let must_verify = match self.transport {
            Transport::Tcp | Transport::Rdma => false,
            Transport::Tls | Transport::Quic => tls != Tls::Unverifiable,
            _ => tls == Tls::Required,
        };
        if must_verify && self.trust.is_none() {
            network = self.encrypted(address, Some(&Trust::of_system()), timeout).await?;
        }
        if tls == Tls::Required && matches!(network.connector, Connector::Tcp(_)) {
            return Err(Refusal::NeedsTls.into());
        }
        Ok(Reached { shm_fallback, ..network })
    }

    async fn over_unix_socket(
        &self,
        remote: &Greeting,
        address: SocketAddr,
    ) -> Result<Reached, Error> {
        if self.token.as_ref().is_some_and(Token::is_limited) {
            return Err(Unusable::SharedMemoryNeedsFullToken.into());
        }
        let dir = remote.socket_dir.as_ref().ok_or(Unusable::NoSharedMemory)?;
        let path = unix::socket_path(dir.as_ref(), remote.incarnation);
        Connector::Unix(path.clone()).reach(address).await.map_err(|error| {
            let remedy = "shm needs the node's host, and access to its node.socket_dir";
            io::Error::other(format!("cannot open {path:?} ({error}); {remedy}")).into()
        })
    }
}

impl Reached {
    fn is_on_this_host(&self) -> bool {
        let ip = self.address.ip().to_canonical();
        ip.is_loopback() || self.greeted.stream.local_address().is_ok_and(|own| own.ip() == ip)
    }
}

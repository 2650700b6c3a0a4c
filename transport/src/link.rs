//! The connecting side's link to one node or agent, on which it opens streams.

use crate::connect::{Connector, Reached};
use crate::handshake::Greeted;
use crate::mapped::SharedArena;
use crate::rdma::RdmaPeer;
use crate::stream::ring_set_up;
use crate::{ConnectOptions, Error, Stream, Token, Transport, Unusable};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::gpu::GpuShare;
use tensortier_common::wire::{Hello, Reply, Request, Welcome};
use tensortier_platform::cuda::Device;
use tensortier_platform::hold_lock::HoldLock;

/// The hello that the connecting side sends on each stream. Nodes and agents expect different ones.
pub trait Introduction: bincode::Encode + Send + Sync {
    type Welcome: Send + Sync;
    /// Whether the peer has an arena for the connecting side to map, if that is on its host.
    const HAS_ARENA: bool = false;

    /// How long this side lets a stream stay silent.
    fn timeout(&self) -> Duration;

    /// Reads the peer's answer to the hello. Returns `None` if it is not a welcome.
    fn welcome(reply: Reply) -> Option<Self::Welcome>;

    /// Whether the peer's arena comes with a [`HoldLock`].
    fn has_hold_lock(_welcome: &Self::Welcome) -> bool {
        false
    }
}

impl Introduction for Hello {
    type Welcome = Welcome;
    const HAS_ARENA: bool = true;

    fn timeout(&self) -> Duration {
        self.timeout
    }

    fn welcome(reply: Reply) -> Option<Welcome> {
        if let Reply::Welcome(welcome) = reply { Some(welcome) } else { None }
    }

    fn has_hold_lock(welcome: &Welcome) -> bool {
        welcome.keeps_dram
    }
}

async fn introduce<I: Introduction>(
    mut greeted: Greeted,
    hello: &I,
    token: Option<&Token>,
) -> Result<(I::Welcome, Stream), Error> {
    let welcome = I::welcome(greeted.introduce(hello, token).await?);
    Ok((welcome.ok_or_else(|| Error::unexpected("a welcome"))?, greeted.stream))
}

/// What is needed to open streams to one incarnation (one run) of a node or an agent: the transport
/// that was settled on, and the payload routes that work with it.
///
/// A link holds no stream itself, and never reconnects. Dropping a future of it closes only the
/// stream that was being opened.
pub struct Link<I: Introduction = Hello> {
    connector: Connector,
    address: SocketAddr,
    incarnation: u128,
    token: Option<Token>,
    welcome: I::Welcome,
    shm_fallback: Option<String>,
    arena: Option<Arc<SharedArena>>,
    gpu_pools: Vec<Option<GpuShare>>,
    rdma: Option<Arc<RdmaPeer>>,
    hold_lock: Option<Arc<HoldLock>>,
}

impl<I: Introduction> std::fmt::Debug for Link<I> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Link({:?})", self.connector)
    }
}

impl<I: Introduction> Link<I> {
    /// Connects, and returns the link and its first stream. It has no timeout of its own.
    ///
    /// All the name's addresses are tried at once, since a wrong one may just stay silent. Those
    /// that greet are then tried in order, until one accepts the stream.
    pub async fn connect(options: &ConnectOptions, hello: &I) -> Result<(Self, Stream), Error> {
        let timeout = hello.timeout();
        let addresses = options.resolve().await?.into_iter();
        let mut greetings: FuturesUnordered<_> =
            addresses.map(|address| Box::pin(options.greet(address, timeout))).collect();
        loop {
            let attempt = match greetings.next().await.expect("the last one returns") {
                Ok(reached) => Self::establish(options, hello, reached).await,
                Err(error) => Err(error),
            };
            match attempt {
                Err(error) if !error.is_permanent() && !greetings.is_empty() => {}
                outcome => return outcome,
            }
        }
    }

    async fn establish(
        options: &ConnectOptions,
        hello: &I,
        network: Reached,
    ) -> Result<(Self, Stream), Error> {
        let Reached { connector, greeted, address, shm_fallback } =
            options.upgrade(network, hello.timeout()).await?;
        let incarnation = greeted.greeting.incarnation;
        let token = options.token.clone();
        let (welcome, mut stream) = introduce(greeted, hello, token.as_ref()).await?;
        let mut link = Self {
            connector,
            address,
            incarnation,
            token,
            welcome,
            shm_fallback,
            arena: None,
            gpu_pools: Vec::new(),
            rdma: None,
            hold_lock: None,
        };
        let may_use_rdma = stream.transport == Transport::Tcp
            || (stream.transport == Transport::Shm && !I::HAS_ARENA);
        if let Some(fabric) = options.fabric.as_ref().filter(|_| may_use_rdma) {
            let required = options.transport == Transport::Rdma;
            match RdmaPeer::open(fabric, &mut stream, hello.timeout(), required).await? {
                Ok(peer) => link.rdma = Some(peer),
                Err(why) if required => return Err(Unusable::Rdma(why).into()),
                Err(why) => fabric.note_fallback(why),
            }
        }
        if link.transport() == Transport::Shm && I::HAS_ARENA {
            stream.sender.send(&Request::GpuPools).await?;
            let Reply::GpuPools(pools) = stream.receiver.reply().await? else {
                return Err(Error::unexpected("the pools of the GPU tier"));
            };
            link.gpu_pools = pools;
            stream.sender.send(&Request::Arena).await?;
            link.arena = Some(SharedArena::map(
                link.incarnation,
                stream.receiver.receive_fd().await?.as_fd(),
            )?);
            if I::has_hold_lock(&link.welcome) {
                link.hold_lock =
                    Some(Arc::new(HoldLock::new(stream.receiver.receive_fd().await?)?));
            }
        }
        Ok((link, stream))
    }

    /// Opens another stream. It fails with [`Error::Closed`] if the peer has restarted, and has no
    /// timeout of its own.
    pub async fn open_stream(&self, hello: &I) -> Result<Stream, Error> {
        let greeted = self.connector.greet().await?;
        if greeted.greeting.incarnation != self.incarnation {
            return Err(Error::Closed);
        }
        let (_, mut stream) = introduce(greeted, hello, self.token.as_ref()).await?;
        ring_set_up::request(&mut stream).await?;
        Ok(stream)
    }

    /// The peer, if RDMA is worth trying for a payload. Within a host, that is so only for a GPU's memory,
    /// which the ring could reach only through two staging buffers.
    pub(crate) fn rdma_for(&self, gpu: Option<Device>) -> Option<&Arc<RdmaPeer>> {
        let is_local = matches!(self.connector, Connector::Unix(_));
        self.rdma.as_ref().filter(|_| gpu.is_some() || !is_local)
    }

    pub fn transport(&self) -> Transport {
        match self.connector {
            Connector::Unix(_) => Transport::Shm,
            Connector::Tcp(_) if self.rdma.as_ref().is_some_and(|it| it.is_working()) => {
                Transport::Rdma
            }
            Connector::Tcp(_) => Transport::Tcp,
            Connector::Tls(..) => Transport::Tls,
            Connector::Quic(_) => Transport::Quic,
        }
    }

    /// Which of its name's addresses the node was found at.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Why `Auto` does not use shared memory, if the node is on this host.
    pub fn shm_fallback(&self) -> Option<&str> {
        self.shm_fallback.as_deref()
    }

    /// How many datagrams have come from the peer. `None` unless the link is QUIC.
    pub fn datagrams_received(&self) -> Option<u64> {
        let Connector::Quic(connection) = &self.connector else { return None };
        Some(connection.0.stats().udp_rx.datagrams)
    }

    /// Breaks every stream of a link whose peer has died. Only QUIC does not learn of that by itself.
    pub fn abandon(&self) {
        if let Connector::Quic(connection) = &self.connector {
            connection.0.close(0u32.into(), &[]);
        }
    }

    pub fn incarnation(&self) -> u128 {
        self.incarnation
    }

    pub fn welcome(&self) -> &I::Welcome {
        &self.welcome
    }

    /// What keeps the node's next process from the pages that this link's session may touch.
    pub fn hold_lock(&self) -> Option<&Arc<HoldLock>> {
        self.hold_lock.as_ref()
    }

    pub fn gpu_pools(&self) -> &[Option<GpuShare>] {
        &self.gpu_pools
    }

    pub fn arena(&self) -> Option<&Arc<SharedArena>> {
        self.arena.as_ref()
    }
}

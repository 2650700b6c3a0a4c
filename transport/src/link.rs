//! The dialling side's way to one node or agent, on which it opens streams.

use crate::connect::{Path, Reached};
use crate::handshake::Greeted;
use crate::mapped::SharedArena;
use crate::rdma::RdmaPeer;
use crate::{ConnectOptions, Error, Stream, Token, Transport, Unusable};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::wire::{Hello, Reply, Request, Route, Welcome};

/// The first frame that the dialling side sends on each stream.
pub trait Introduction: bincode::Encode + Sync {
    type Welcome;

    /// How much silence this side bears.
    fn timeout(&self) -> Duration;

    fn welcome(reply: Reply) -> Option<Self::Welcome>;
}

impl Introduction for Hello {
    type Welcome = Welcome;

    fn timeout(&self) -> Duration {
        self.timeout
    }

    fn welcome(reply: Reply) -> Option<Welcome> {
        if let Reply::Welcome(welcome) = reply { Some(welcome) } else { None }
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

/// A way to one incarnation of one node or agent.
pub struct Link<I: Introduction = Hello> {
    path: Path,
    address: SocketAddr,
    incarnation: u128,
    token: Option<Token>,
    welcome: I::Welcome,
    shm_fallback: Option<String>,
    arena: Option<Arc<SharedArena>>,
    crossing: Option<Arc<RdmaPeer>>,
}

impl<I: Introduction> std::fmt::Debug for Link<I> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Link({:?})", self.path)
    }
}

impl<I: Introduction> Link<I> {
    /// Returns the link and its first stream. It has no timeout of its own.
    ///
    /// All the name's addresses are tried at once, since a wrong one may only stay silent. Those that
    /// greet are then taken in turn, until one lets the stream in.
    pub async fn connect(dial: &ConnectOptions, hello: &I) -> Result<(Self, Stream), Error> {
        let timeout = hello.timeout();
        let addresses = dial.resolve().await?.into_iter();
        let mut greetings: FuturesUnordered<_> =
            addresses.map(|address| Box::pin(dial.greet(address, timeout))).collect();
        loop {
            let attempt = match greetings.next().await.expect("the last one returns") {
                Ok(reached) => Self::establish(dial, hello, reached).await,
                Err(error) => Err(error),
            };
            match attempt {
                Err(error) if !error.is_permanent() && !greetings.is_empty() => {}
                outcome => return outcome,
            }
        }
    }

    async fn establish(
        dial: &ConnectOptions,
        hello: &I,
        network: Reached,
    ) -> Result<(Self, Stream), Error> {
        let Reached { path, greeted, address, shm_fallback } =
            dial.upgrade(network, hello.timeout()).await?;
        let incarnation = greeted.greeting.incarnation;
        let token = dial.token.clone();
        let (welcome, mut stream) = introduce(greeted, hello, token.as_ref()).await?;
        let mut link = Self {
            path,
            address,
            incarnation,
            token,
            welcome,
            shm_fallback,
            arena: None,
            crossing: None,
        };
        if let (Some(fabric), Path::Tcp(_)) = (&dial.fabric, &link.path) {
            let required = dial.transport == Transport::Rdma;
            match RdmaPeer::open(fabric, &mut stream, hello.timeout(), required).await? {
                Ok(crossing) => link.crossing = Some(crossing),
                Err(why) if required => return Err(Unusable::Rdma(why).into()),
                Err(why) => fabric.note_fallback(why),
            }
        }
        if link.transport() == Transport::Shm {
            stream.sender.send(&Request::Arena).await?;
            link.arena = Some(SharedArena::map(
                link.incarnation,
                stream.receiver.receive_fd().await?.as_fd(),
            )?);
        }
        Ok((link, stream))
    }

    /// Fails if the node has restarted. It has no timeout of its own.
    pub async fn open_stream(&self, hello: &I) -> Result<Stream, Error> {
        let greeted = self.path.greet().await?;
        if greeted.greeting.incarnation != self.incarnation {
            return Err(Error::Closed);
        }
        Ok(introduce(greeted, hello, self.token.as_ref()).await?.1)
    }

    /// Prepares the stream for a large payload, and says how that moves.
    pub async fn route(&self, stream: &mut Stream) -> Result<Route, Error> {
        Ok(match &self.crossing {
            Some(crossing) if crossing.prepare(stream).await? => Route::Rdma,
            _ if self.arena.is_some() => Route::Mapped,
            _ => Route::Inline,
        })
    }

    pub fn transport(&self) -> Transport {
        match self.path {
            Path::Unix(_) => Transport::Shm,
            Path::Tcp(_) if self.crossing.as_ref().is_some_and(|it| it.is_working()) => {
                Transport::Rdma
            }
            Path::Tcp(_) => Transport::Tcp,
            Path::Quic(_) => Transport::Quic,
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

    pub fn incarnation(&self) -> u128 {
        self.incarnation
    }

    pub fn welcome(&self) -> &I::Welcome {
        &self.welcome
    }

    pub fn arena(&self) -> Option<&Arc<SharedArena>> {
        self.arena.as_ref()
    }
}

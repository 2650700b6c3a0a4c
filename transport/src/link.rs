//! The client's side: choosing a transport, and opening lanes on it.

use crate::mapped::SharedArena;
use crate::stream::tune_tcp;
use crate::{Address, Error, Lane, Roots, Transport, quic, unix};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::wire::{Greeting, Hello, Reply, Request, Welcome};
use tensortier_platform::Socket;

/// Which node to reach, and how.
#[derive(Debug, Clone)]
pub struct Dial {
    pub address: Address,
    pub transport: Transport,
    /// If set, nothing is sent over the network in plain text.
    pub roots: Option<Roots>,
}

#[derive(Debug)]
enum Path {
    Unix(PathBuf),
    Tcp(SocketAddr),
    Quic(quic::Connection),
}

/// A lane on which the node has greeted, and the way to more of them.
struct Greeted {
    path: Path,
    lane: Lane,
    greeting: Greeting,
}

impl Path {
    async fn greet(&self) -> Result<(Lane, Greeting), Error> {
        let mut lane = match self {
            Self::Unix(path) => {
                Lane::over_socket(Socket::connect(&socket2::SockAddr::unix(path)?).await?)
            }
            Self::Tcp(address) => {
                Lane::over_socket(tune_tcp(Socket::connect(&(*address).into()).await?)?)
            }
            Self::Quic(connection) => {
                Lane::over_quic(connection.0.open_bi().await.map_err(io::Error::from)?)
            }
        };
        lane.sender.flush().await?;
        lane.receiver.preamble().await?;
        match lane.receiver.reply().await? {
            Reply::Greeting(greeting) => Ok((lane, greeting)),
            _ => Err(Error::unexpected("a greeting")),
        }
    }

    async fn into_greeted(self) -> Result<Greeted, Error> {
        let (lane, greeting) = self.greet().await?;
        Ok(Greeted { path: self, lane, greeting })
    }
}

impl Dial {
    async fn pick(&self, timeout: Duration) -> Result<Greeted, Error> {
        let encrypted = self.transport == Transport::Quic || self.roots.is_some();
        let network = match self.transport {
            Transport::Rdma => {
                return Err(Error::Unusable(
                    "this build has no RDMA transport; use shm, tcp or quic".into(),
                ));
            }
            Transport::Tcp if encrypted => {
                return Err(Error::Unusable(
                    "tcp is not encrypted; with ca_file, use auto or quic".into(),
                ));
            }
            _ => self.over_network(encrypted, self.roots.as_ref(), timeout).await?,
        };
        if matches!(self.transport, Transport::Auto | Transport::Shm) {
            match over_unix_socket(&network.greeting).await {
                Ok(local) => return Ok(local),
                Err(error) if self.transport == Transport::Shm => return Err(error),
                Err(error) => tracing::debug!("not using shared memory: {error}"),
            }
        }
        if network.greeting.requires_tls && self.roots.is_none() && self.transport != Transport::Tcp
        {
            return self.over_network(true, Some(&Roots::of_system()), timeout).await;
        }
        Ok(network)
    }

    /// Tries all the host's addresses at once, since one that is wrong may only stay silent.
    async fn over_network(
        &self,
        encrypted: bool,
        roots: Option<&Roots>,
        timeout: Duration,
    ) -> Result<Greeted, Error> {
        let attempts = self.address.resolve().await?.into_iter().map(|address| {
            Box::pin(async move {
                match encrypted {
                    true => Path::Quic(
                        quic::connect(address, self.address.host(), roots, timeout).await?,
                    ),
                    false => Path::Tcp(address),
                }
                .into_greeted()
                .await
            })
        });
        let mut attempts: Vec<_> = attempts.collect();
        loop {
            match futures_util::future::select_all(attempts).await {
                (Err(Error::Io(_)), _, rest) if !rest.is_empty() => attempts = rest,
                (outcome, ..) => return outcome,
            }
        }
    }
}

async fn over_unix_socket(remote: &Greeting) -> Result<Greeted, Error> {
    let dir = remote
        .socket_dir
        .as_ref()
        .ok_or_else(|| Error::Unusable("the node offers no shared memory".into()))?;
    let path = unix::socket_path(dir.as_ref(), remote.incarnation);
    Path::Unix(path.clone()).into_greeted().await.map_err(|error| {
        let remedy = "shm needs the node's host, and access to its node.socket_dir";
        io::Error::other(format!("cannot open {path:?} ({error}); {remedy}")).into()
    })
}

async fn introduce(lane: &mut Lane, hello: &Hello) -> Result<Welcome, Error> {
    lane.sender.send(hello).await?;
    match lane.receiver.reply().await? {
        Reply::Welcome(welcome) => Ok(welcome),
        _ => Err(Error::unexpected("a welcome")),
    }
}

/// A way to one incarnation of one node.
#[derive(Debug)]
pub struct Link {
    path: Path,
    incarnation: u128,
    welcome: Welcome,
    arena: Option<Arc<SharedArena>>,
}

impl Link {
    /// Returns the link and its first lane. It has no timeout of its own.
    pub async fn connect(dial: &Dial, hello: &Hello) -> Result<(Self, Lane), Error> {
        let Greeted { path, mut lane, greeting } = dial.pick(hello.timeout).await?;
        if greeting.requires_tls && matches!(path, Path::Tcp(_)) {
            // The node would refuse too, but only after the token had gone out in plain text.
            return Err(tensortier_common::wire::Refusal::NeedsTls.into());
        }
        let welcome = introduce(&mut lane, hello).await?;
        let mut link = Self { path, incarnation: greeting.incarnation, welcome, arena: None };
        if link.transport() == Transport::Shm {
            lane.sender.send(&Request::Arena).await?;
            link.arena = Some(SharedArena::map(
                link.incarnation,
                lane.receiver.receive_fd().await?.as_fd(),
            )?);
        }
        Ok((link, lane))
    }

    /// Fails if the node has restarted. It has no timeout of its own.
    pub async fn open_lane(&self, hello: &Hello) -> Result<Lane, Error> {
        let (mut lane, greeting) = self.path.greet().await?;
        if greeting.incarnation != self.incarnation {
            return Err(Error::Closed);
        }
        introduce(&mut lane, hello).await?;
        Ok(lane)
    }

    pub fn transport(&self) -> Transport {
        match self.path {
            Path::Unix(_) => Transport::Shm,
            Path::Tcp(_) => Transport::Tcp,
            Path::Quic(_) => Transport::Quic,
        }
    }

    pub fn incarnation(&self) -> u128 {
        self.incarnation
    }

    pub fn welcome(&self) -> &Welcome {
        &self.welcome
    }

    pub fn arena(&self) -> Option<&Arc<SharedArena>> {
        self.arena.as_ref()
    }
}

//! The agent itself: its registrations, and the other agents that it has loaded.

use crate::error::Error;
use crate::inbox::{Inbox, Notifications};
use crate::limits::{MAX_NAME_BYTES, MAX_RANGES, MAX_REMOTES};
use crate::options::Options;
use crate::ranges::Range;
use crate::remote::Remote;
use crate::serve;
use crate::shared::Shared;
use crate::wire::{self, Hello, Info};
use futures_util::FutureExt;
use futures_util::future::{self, BoxFuture, join_all};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::limits::{self, check_range};
use tensortier_common::wire::RemoteError;
use tensortier_platform::Memory;
use tensortier_transport::rdma::{Fabric, Registration, Role, Settings, Stats};
use tensortier_transport::staging::StagingQuota;
use tensortier_transport::{
    Address, ConnectOptions, ListenOptions, Listener, MAX_PENDING_HANDSHAKES, Token, Transport,
    background, random_id,
};
use tokio::sync::watch;

/// One end of direct transfers. It listens for other agents in the background, from its creation
/// on.
///
/// Register memory, exchange [`Agent::connection_info`] with a peer, [`Agent::load`] the peer's,
/// and then [`Agent::submit`] transfers. Any number of tasks may use an agent at once. Dropping it
/// ends its transfers.
pub struct Agent {
    pub(crate) shared: Arc<Shared>,
    registrations: Mutex<HashMap<Range, Vec<Registration>>>,
    /// The ranges whose last registration has ended, and which a transfer may still use. It is locked
    /// after `registrations`.
    ending: Mutex<Vec<(Range, Release)>>,
    remotes: Mutex<HashMap<String, Arc<Remote>>>,
}

/// Resolves once no transfer uses a range any more.
type Release = future::Shared<BoxFuture<'static, ()>>;

fn advertised(options: &Options, bound: SocketAddr) -> Result<Address, Error> {
    match &options.advertise {
        Some(text) => Address::parse(text, bound.port())
            .map_err(|error| Error::Invalid(format!("advertise: {error}"))),
        None if bound.ip().is_unspecified() => Err(Error::Invalid(format!(
            "{bound} cannot be connected to; set advertise to an address that other agents reach"
        ))),
        None => Ok(bound.into()),
    }
}

impl Agent {
    pub async fn new(name: &str, options: Options) -> Result<Self, Error> {
        check_range("a name's length in bytes", name.len(), 1, MAX_NAME_BYTES)?;
        check_range("timeout", options.timeout, limits::MIN_TIMEOUT, limits::MAX_TIMEOUT)?;
        let token = options.token.as_deref().map(Token::parse).transpose();
        let token = token.map_err(|error| Error::Invalid(error.to_string()))?;
        let fabric = Fabric::new(
            Settings::for_devices(&options.rdma_devices)
                .map_err(|error| Error::Invalid(error.to_string()))?,
        );
        let binding = Listener::bind(ListenOptions {
            address: options.listen,
            identity: None,
            allows_tcp: true,
            clients: None,
            shared_memory: matches!(options.transport, Transport::Auto | Transport::Shm),
            socket_dir: None,
            max_handshakes: MAX_PENDING_HANDSHAKES,
        });
        let refused = |error: std::io::Error| Error::Refused(error.to_string());
        let listener = background().spawn(binding).await.expect("it runs on").map_err(refused)?;
        let address = advertised(&options, listener.address().map_err(refused)?)?;
        let open = || fabric.open(address.host().parse().unwrap_or(options.listen.ip()));
        let no_rdma = match options.transport {
            Transport::Rdma => open().map(|_| None).map_err(refused)?,
            Transport::Auto => {
                open().inspect_err(|why| fabric.note_fallback(why)).err().map(RemoteError::new)
            }
            other => Some(RemoteError(format!("its transport is {other}"))),
        };
        let info = Info {
            name: name.into(),
            address: address.to_string(),
            incarnation: listener.greeting().incarnation,
            secret: random_id(),
            is_encrypted: options.transport.is_encrypted(),
        };
        let shared = Arc::new(Shared {
            id: random_id(),
            info,
            options,
            token,
            fabric,
            no_rdma,
            own_quota: StagingQuota::default(),
            served_quota: StagingQuota::default(),
            inbox: Inbox::default(),
            next_notification: 1.into(),
            served_streams: 0.into(),
            closed: watch::Sender::new(false),
        });
        background().spawn(serve::accept(shared.clone(), listener));
        let (registrations, ending, remotes) = Default::default();
        Ok(Self { shared, registrations, ending, remotes })
    }

    pub fn name(&self) -> &str {
        &self.shared.info.name
    }

    /// The bytes to pass to another agent's [`Agent::load`]. Whoever has them can read and write
    /// all registered memory.
    pub fn connection_info(&self) -> Vec<u8> {
        self.shared.info.to_bytes()
    }

    pub fn stats(&self) -> Stats {
        *self.shared.fabric.stats()
    }

    /// Why `Auto` has taken TCP in place of RDMA, if it has.
    pub fn rdma_fallback(&self) -> Option<&str> {
        self.shared.fabric.fallback()
    }

    pub(crate) fn check_open(&self) -> Result<(), Error> {
        if *self.shared.closed.borrow() { Err(Error::Closed) } else { Ok(()) }
    }

    /// Opens the memory to transfers, by this agent and by those that have loaded it. Registrations
    /// are reference-counted.
    pub fn register(&self, memory: Memory) -> Result<Range, Error> {
        let range = Range { address: memory.address(), len: memory.size() };
        let on_host = memory.device().is_none();
        let registration = self.shared.fabric.register(memory, Role::Passive);
        match registration.pin() {
            Err(why) if !on_host => tracing::warn!("GPU memory will be staged: {why}"),
            Err(why) if self.shared.options.transport == Transport::Rdma => {
                return Err(Error::Refused(why.to_string()));
            }
            Err(why) => self.shared.fabric.note_fallback(why),
            Ok(()) => {}
        }
        let mut registrations = self.registrations.lock();
        self.check_open()?;
        registrations.entry(range).or_default().push(registration);
        Ok(range)
    }

    /// Undoes one [`Agent::register`] at once. After the last, the future resolves when the
    /// transfers that had begun on the memory have ended. Until then, it may be called again to wait.
    pub fn deregister(&self, range: Range) -> Result<impl Future<Output = ()> + use<>, Error> {
        let mut registrations = self.registrations.lock();
        let mut ending = self.ending.lock();
        ending.retain(|(_, release)| release.clone().now_or_never().is_none());
        let was_ending = ending.iter().any(|(ended, _)| *ended == range);
        match registrations.get_mut(&range) {
            Some(counts) => {
                let released = counts.pop().expect("an empty list is removed").end();
                ending.extend(released.map(|released| (range, released.boxed().shared())));
                if counts.is_empty() {
                    registrations.remove(&range);
                }
            }
            None if was_ending => {}
            None => return Err(Error::Invalid(format!("{range} is not registered"))),
        }
        let releases = ending.iter().filter(|(ended, _)| *ended == range);
        Ok(join_all(releases.map(|(_, release)| release.clone())).map(drop))
    }

    /// Connects to the agent that gave `connection_info`, and returns its name. That agent replaces
    /// any other loaded agent of the same name. If dropped, nothing has been loaded.
    pub async fn load(&self, connection_info: &[u8]) -> Result<String, Error> {
        self.check_open()?;
        let info = Info::from_bytes(connection_info)?;
        let shared = &self.shared;
        let address = info.address.parse().map_err(|_| wire::not_info())?;
        let transport = match shared.options.transport {
            Transport::Auto if info.is_encrypted => Transport::Tls,
            own if info.is_encrypted && !own.is_encrypted() => {
                return Err(Error::Refused(format!(
                    "agent {:?} refuses plain text; use the transport auto, tls or quic, not {own}",
                    info.name
                )));
            }
            own => own,
        };
        let may_use_rdma = shared.no_rdma.is_none() && !info.is_encrypted;
        let connect_options = ConnectOptions {
            token: Some(Token::combine(info.secret, shared.token.as_ref())),
            incarnation: Some(info.incarnation),
            fabric: may_use_rdma.then(|| shared.fabric.clone()),
            ..ConnectOptions::new(address, transport)
        };
        let hello = Hello {
            sender: shared.id,
            name: shared.info.name.clone(),
            timeout: shared.options.timeout,
        };
        let name = info.name.clone();
        let remote = Remote::connect(info, connect_options, hello).await?;
        let mut remotes = self.remotes.lock();
        self.check_open()?;
        match remotes.get(&name) {
            // Replacing it would end its transfers, and reorder its notifications.
            Some(known) if known.info == remote.info => return Ok(name),
            Some(known) => known.invalidate(),
            None => check_range("the number of loaded agents", remotes.len() + 1, 1, MAX_REMOTES)?,
        }
        remotes.insert(name.clone(), remote);
        Ok(name)
    }

    pub(crate) fn remote(&self, name: &str) -> Result<Arc<Remote>, Error> {
        self.check_open()?;
        self.remotes.lock().get(name).cloned().ok_or_else(|| {
            Error::Invalid(format!("agent {name:?} is not loaded, or has been invalidated"))
        })
    }

    /// Forgets a loaded agent. Transfers with it that are in progress fail.
    pub fn invalidate(&self, name: &str) -> Result<(), Error> {
        self.remote(name)?.invalidate();
        self.remotes.lock().remove(name);
        Ok(())
    }

    /// The transport to a loaded agent, which is never `Auto`.
    pub fn transport_to(&self, name: &str) -> Result<Transport, Error> {
        Ok(self.remote(name)?.transport())
    }

    /// Whether each range lies in memory that the agent has registered now.
    pub async fn is_registered(&self, name: &str, ranges: &[Range]) -> Result<bool, Error> {
        check_range("the number of ranges", ranges.len(), 0, MAX_RANGES)?;
        self.remote(name)?.check(ranges).await
    }

    /// Queues a message, which arrives after this agent's earlier ones to `name`. The future
    /// resolves once it has arrived. The message is sent even if the future is dropped.
    pub fn notify(
        &self,
        name: &str,
        message: &[u8],
    ) -> Result<impl Future<Output = Result<(), Error>> + use<>, Error> {
        Ok(self.remote(name)?.reserve_notification(&self.shared, message.into())?.send())
    }

    /// Takes the notifications that have arrived, waiting up to `timeout` if there are none.
    pub async fn notifications(&self, timeout: Duration) -> Notifications {
        tokio::select! {
            biased;
            taken = self.shared.inbox.take() => taken,
            () = tokio::time::sleep(timeout) => Notifications::new(),
            () = self.shared.until_closed() => Notifications::new(),
        }
    }

    /// Ends every transfer and registration at once. The future resolves when nothing touches the
    /// memory any more.
    pub fn close(&self) -> impl Future<Output = ()> + use<> {
        self.shared.closed.send_replace(true);
        self.shared.fabric.close();
        self.remotes.lock().drain().for_each(|(_, remote)| remote.invalidate());
        let mut registrations = self.registrations.lock();
        let mut ending = self.ending.lock();
        for (range, counts) in registrations.drain() {
            ending.extend(counts.iter().map(|it| (range, it.released().boxed().shared())));
        }
        join_all(ending.iter().map(|(_, release)| release.clone())).map(drop)
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        drop(self.close());
    }
}

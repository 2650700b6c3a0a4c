//! The addresses that the user gave, and the node or cluster that was last found there.
//!
//! A client goes back to them when no node of its map answers, since every node may have a new
//! address by then, and when a node says that what the client learned on connecting no longer holds.

use crate::call::{Caller, refusal};
use crate::peer::Peer;
use crate::router::{Router, fetch_map};
use crate::{Error, NamespaceKind, Options, Transport};
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::Duration;
use tensortier_cluster::map::Map;
use tensortier_common::limits;
use tensortier_common::wire::Hello;
use tensortier_transport::rdma::Fabric;
use tensortier_transport::{Address, ConnectOptions, background, random_id};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

const PAUSE_BETWEEN_SEARCHES: Duration = Duration::from_millis(200);
/// For this long after a search has failed, calls do not wait for the next, so that they fail fast.
const DOUBT: Duration = Duration::from_secs(2);

pub struct Seeds {
    dials: Vec<ConnectOptions>,
    hello: Hello,
    pub options: Options,
    pub fabric: Arc<Fabric>,
    router: Mutex<Arc<Router>>,
    search: Mutex<Search>,
}

#[derive(Default)]
struct Search {
    /// It closes when the search that is under way ends.
    running: Option<watch::Receiver<()>>,
    /// When the latest search ended, and whether it failed.
    ended: Option<(Instant, bool)>,
}

/// The first node that answered, and its cluster's map.
pub struct Found {
    pub seed: Arc<Caller>,
    pub map: Option<Map>,
}

impl Seeds {
    pub async fn connect(
        addresses: &[impl AsRef<str> + Sync],
        options: Options,
        hello: Hello,
    ) -> Result<Arc<Self>, Error> {
        limits::check_range("the number of addresses", addresses.len(), 1, limits::MAX_ADDRESSES)?;
        let trust = options.trust()?;
        let token = options.token()?;
        let fabric = Fabric::new(options.rdma()?);
        let tries_rdma = !matches!(options.transport, Transport::Tcp | Transport::Quic);
        let dial = |address: Address| ConnectOptions {
            trust: trust.clone(),
            token: token.clone(),
            fabric: tries_rdma.then(|| fabric.clone()),
            ..ConnectOptions::new(address, options.transport)
        };
        let dials: Result<Vec<_>, _> =
            addresses.iter().map(|text| text.as_ref().parse().map(dial)).collect();
        let dials = dials.map_err(|error| Error::Invalid(error.to_string()))?;
        let found = find(&dials, &hello, &options, &fabric).await?;
        Ok(Arc::new_cyclic(|seeds| Self {
            router: Mutex::new(Router::new(found, options.clone(), seeds.clone())),
            dials,
            hello,
            options,
            fabric,
            search: Mutex::default(),
        }))
    }

    pub fn router(&self) -> Arc<Router> {
        self.router.lock().clone()
    }

    pub fn close(&self) {
        // Under the lock, no search can put an open router in its place.
        self.router.lock().close();
        self.fabric.close();
    }

    /// Whether a search is unlikely to succeed.
    pub fn has_just_failed(&self) -> bool {
        self.search.lock().ended.is_some_and(|(at, failed)| failed && at.elapsed() < DOUBT)
    }

    /// Starts a search, unless one is under way. It goes on whether or not the future is awaited.
    pub fn search(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        let mut search = self.search.lock();
        let start = search.ended.map_or_else(Instant::now, |(at, _)| at + PAUSE_BETWEEN_SEARCHES);
        let spawn = || {
            let (running, ended) = watch::channel(());
            let seeds = self.clone();
            background().spawn(async move {
                sleep_until(start).await;
                let outcome = seeds.look_again().await;
                if let Err(error) = &outcome {
                    tracing::debug!("the client's addresses lead to no node: {error}");
                }
                let ended = Some((Instant::now(), outcome.is_err()));
                *seeds.search.lock() = Search { running: None, ended };
                drop(running);
            });
            ended
        };
        let mut ended = search.running.get_or_insert_with(spawn).clone();
        async move { drop(ended.changed().await) }
    }

    /// A cache takes whatever cluster its addresses now lead to. A client of retained values does not,
    /// since another cluster would report them missing.
    async fn look_again(self: &Arc<Self>) -> Result<(), Error> {
        let old = self.router();
        let is_retained = old.kind() == NamespaceKind::Retained;
        let hello = Hello {
            // Its writes are numbered from the start.
            client: random_id(),
            kind: is_retained.then_some(NamespaceKind::Retained).or(self.hello.kind),
            create: false,
            cluster: old.cluster().filter(|_| is_retained),
            store: old.seed.peer.hello().store,
            ..self.hello.clone()
        };
        let found = find(&self.dials, &hello, &self.options, &self.fabric).await?;
        let cluster = found.map.as_ref().map(|map| map.cluster);
        let mut router = self.router.lock();
        router.seed.check_usable()?;
        if (found.seed.peer.welcome().kind, cluster) != (old.kind(), old.cluster()) {
            *router = Router::new(found, self.options.clone(), Arc::downgrade(self));
        } else if let Some(map) = found.map {
            router.adopt(map);
        }
        Ok(())
    }
}

/// Tries the addresses in order.
async fn find(
    dials: &[ConnectOptions],
    hello: &Hello,
    options: &Options,
    fabric: &Arc<Fabric>,
) -> Result<Found, Error> {
    let mut failures = Vec::new();
    for dial in dials {
        let peer = match Peer::connect(dial.clone(), hello.clone()).await {
            Ok(peer) => peer,
            Err(error) => {
                refusal(&dial.address, &error).map_or(Ok(()), Err)?;
                failures.push(format!("{}: {error}", dial.address));
                continue;
            }
        };
        let is_member = peer.welcome().member.is_some();
        let seed = Arc::new(Caller::new(peer, options.clone(), fabric.clone(), Arc::default())?);
        if !is_member {
            return Ok(Found { seed, map: None });
        }
        match fetch_map(&seed, 0, None).await.and_then(|map| map.ok_or(Error::Closed)) {
            Ok(map) => return Ok(Found { seed, map: Some(map) }),
            Err(error) => {
                failures.push(format!("{}: cannot get the cluster's map: {error}", dial.address))
            }
        }
    }
    Err(Error::Unreachable(format!("cannot reach {}", failures.join("; "))))
}

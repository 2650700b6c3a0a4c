//! Finds the nodes that own keys, and follows the cluster's map as that changes.

use crate::call::Caller;
use crate::ops::Operation;
use crate::seeds::{Found, Seeds};
use crate::split;
use crate::turns::Turns;
use crate::{Batch, Error, NamespaceKind, Options, Status};
use foldhash::HashMap;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;
use tensortier_cluster::map::{Map, Member};
use tensortier_cluster::routing::Routes;
use tensortier_common::cluster::NodeNumber;
use tensortier_common::wire::{Reply, Request};
use tokio::time::{Instant, sleep, timeout};

/// How many nodes are asked for a later map at once, and how long the slowest may take.
const ASKED: usize = 3;
const ASK_TIMEOUT: Duration = Duration::from_millis(300);
/// While a call waits for a node, others are asked this often whether that is down.
const SUSPICION: Duration = Duration::from_millis(400);

/// A call's results, before a cache turns failures into misses.
pub struct Outcome<T> {
    pub batch: Batch<T>,
    /// Keys were left unanswered, and not because of the caller's deadline.
    pub node_failed: bool,
}

impl<T> Outcome<T> {
    pub fn has_failures(&self) -> bool {
        self.batch.results.iter().any(|result| result.as_ref().is_err_and(|it| it.is_failure()))
    }
}

/// Which nodes may answer a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Asked {
    First,
    Any,
}

/// The way to one start of a node. A QUIC connection to an earlier one would only stay silent.
struct Contact {
    incarnation: u128,
    /// Of the map that named it.
    epoch: u64,
    caller: Arc<Caller>,
}

/// It serves one cluster, or one node that is in none, and one kind of namespace.
pub struct Router {
    /// The start of a node that the client first reached.
    pub seed: Arc<Caller>,
    seed_id: Option<String>,
    seeds: Weak<Seeds>,
    pub options: Options,
    /// `None` for a node that is in no cluster.
    routes: Option<Mutex<Arc<Routes>>>,
    /// By id.
    callers: Mutex<HashMap<String, Contact>>,
    /// Numbers the replicated writes.
    pub turns: Turns,
    next_asked: AtomicUsize,
}

impl Router {
    pub fn new(Found { seed, map }: Found, options: Options, seeds: Weak<Seeds>) -> Arc<Self> {
        let mut callers = HashMap::default();
        let mut seed_id = None;
        if let Some((map, (_, number))) = map.as_ref().zip(seed.peer.welcome().member)
            && let Some(own) = map.nodes.get(&number)
        {
            own.address.parse().into_iter().for_each(|address| seed.peer.set_advertised(address));
            let caller = seed.clone();
            callers.insert(
                own.id.clone(),
                Contact { incarnation: own.incarnation, epoch: map.epoch, caller },
            );
            seed_id = Some(own.id.clone());
        }
        Arc::new(Self {
            seed,
            seed_id,
            seeds,
            options,
            routes: map.map(|map| Mutex::new(Routes::new(map))),
            callers: Mutex::new(callers),
            turns: Turns::default(),
            next_asked: 0.into(),
        })
    }

    pub fn cluster(&self) -> Option<u128> {
        self.seed.peer.hello().cluster
    }

    pub fn routes(&self) -> Option<Arc<Routes>> {
        self.routes.as_ref().map(|routes| routes.lock().clone())
    }

    pub fn kind(&self) -> NamespaceKind {
        self.seed.peer.hello().kind.expect("settled on connecting")
    }

    pub fn close(&self) {
        self.seed.peer.close();
        self.callers.lock().values().for_each(|contact| contact.caller.peer.close());
    }

    /// It connects at its first call.
    pub fn caller(&self, map: &Map, node: NodeNumber) -> Result<Arc<Caller>, Error> {
        let member = &map.nodes[&node];
        let mut callers = self.callers.lock();
        let is_current =
            |known: &&Contact| known.incarnation == member.incarnation || known.epoch > map.epoch;
        if let Some(known) = callers.get(&member.id).filter(is_current) {
            return Ok(known.caller.clone());
        }
        let address = member
            .address
            .parse()
            .map_err(|error| Error::Refused(format!("the map is damaged: {error}")))?;
        let caller = Arc::new(Caller::new(
            self.seed.peer.sibling(node, address),
            self.options.clone(),
            self.seed.fabric.clone(),
            // The contact of the node's earlier start may have reached this one already.
            callers.get(&member.id).map(|known| known.caller.turns.clone()).unwrap_or_default(),
        )?);
        let contact =
            Contact { incarnation: member.incarnation, epoch: map.epoch, caller: caller.clone() };
        callers.insert(member.id.clone(), contact);
        Ok(caller)
    }

    /// The node that the client first reached, wherever the map has it now.
    pub fn first(&self) -> Result<Arc<Caller>, Error> {
        let routes = self.routes().zip(self.seed_id.as_ref());
        match routes.and_then(|(routes, id)| Some((routes.map.number_of(id)?, routes))) {
            Some((node, routes)) => self.caller(&routes.map, node),
            None => Ok(self.seed.clone()),
        }
    }

    /// Routes by the map from now on, if it is later than the one in use.
    pub fn adopt(&self, map: Map) {
        let Some(mut routes) = self.routes.as_ref().map(Mutex::lock) else { return };
        if map.epoch > routes.map.epoch {
            self.callers.lock().retain(|id, _| map.number_of(id).is_some());
            *routes = Routes::new(map);
        }
    }

    fn epoch(&self) -> u64 {
        self.routes().map_or(0, |routes| routes.map.epoch)
    }

    /// Looks for a later map: at a node that has spoken of one, at any but the failing, and if none
    /// answers, at the addresses that the user gave. Returns whether it has heard from the cluster.
    pub async fn refresh(&self, knowing: Option<NodeNumber>, failing: &[NodeNumber]) -> bool {
        let Some(known) = self.routes() else { return false };
        // Those that this map has down may be back, and are worth asking in their turn.
        let mut others: Vec<_> =
            known.map.nodes.keys().copied().filter(|node| !failing.contains(node)).collect();
        let turn = self.next_asked.fetch_add(ASKED, Ordering::Relaxed) % others.len().max(1);
        others.rotate_left(turn);
        let asked = knowing
            .iter()
            .chain(&others)
            .filter(|node| known.map.nodes.contains_key(node))
            .take(ASKED);
        let ask = async |node| {
            fetch_map(&*self.caller(&known.map, node)?, known.map.epoch, Some(ASK_TIMEOUT)).await
        };
        let mut answers: FuturesUnordered<_> = asked.map(|&node| Box::pin(ask(node))).collect();
        let mut answered = false;
        while let Some(answer) = answers.next().await {
            answered |= answer.is_ok();
            answer.into_iter().flatten().for_each(|map| self.adopt(map));
            if self.epoch() > known.map.epoch {
                return true;
            }
        }
        if let Some(seeds) = self.seeds.upgrade().filter(|_| !answered) {
            let is_worth_waiting = !seeds.has_just_failed();
            let search = seeds.search();
            if is_worth_waiting {
                let _ = timeout(ASK_TIMEOUT, search).await;
            }
        }
        answered || self.epoch() > known.map.epoch
    }

    /// Resolves once the cluster has given up on this start of the node.
    pub async fn until_replaced(&self, map: &Map, node: NodeNumber) {
        loop {
            sleep(SUSPICION).await;
            Box::pin(self.refresh(None, &[node])).await;
            let latest = self.routes().expect("it is a cluster");
            let before = &map.nodes[&node];
            let is_replaced = |now: &Arc<Member>| {
                !now.up
                    || now.incarnation != before.incarnation
                    || (before.is_reachable() && !now.is_reachable())
            };
            if latest.map.nodes.get(&node).is_none_or(is_replaced) {
                return;
            }
        }
    }

    /// Runs a request that names no key at the node that was first reached. With `Asked::Any`, the
    /// others are tried if that cannot be reached.
    pub async fn ask(
        &self,
        asked: Asked,
        request: Request<'_>,
        deadline: Option<Duration>,
    ) -> Result<Reply, Error> {
        self.seed.check_usable()?;
        let start = Instant::now();
        let left = || deadline.map(|limit| limit.saturating_sub(start.elapsed()));
        let is_unreached =
            |answer: &_| matches!(answer, Err(Error::Failed { status: Status::Unavailable, .. }));
        loop {
            let routes = self.routes();
            let mut answer = self.first()?.ask(request.clone(), left()).await;
            let Some(map) = routes.as_ref().map(|routes| &routes.map) else { return answer };
            for (&node, member) in &map.nodes {
                if asked == Asked::Any && member.is_reachable() && is_unreached(&answer) {
                    answer = self.caller(map, node)?.ask(request.clone(), left()).await;
                }
            }
            if !is_unreached(&answer) || start.elapsed() >= self.options.timeout {
                return answer;
            }
            let _ = timeout(left().unwrap_or(Duration::MAX), self.refresh(None, &[])).await;
            if self.epoch() == map.epoch {
                return answer;
            }
        }
    }

    pub async fn run<O: Operation>(
        &self,
        operation: &O,
        deadline: Option<Duration>,
    ) -> Result<Outcome<O::Output>, Error> {
        self.seed.check_usable()?;
        match self.routes {
            None => self.seed.run_whole(operation, deadline).await,
            Some(_) => Box::pin(split::run(self, operation, deadline)).await,
        }
    }
}

/// The node's map, if it is later than `epoch`.
pub async fn fetch_map(
    caller: &Caller,
    epoch: u64,
    deadline: Option<Duration>,
) -> Result<Option<Map>, Error> {
    match caller.ask(Request::Map { after: epoch }, deadline).await? {
        Reply::Map(map) => Ok(map.and_then(|bytes| Map::from_bytes(&bytes).ok())),
        _ => unreachable!("checked on arrival"),
    }
}

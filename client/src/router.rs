//! Finds the nodes that own keys, and follows the cluster's map as that changes.

use crate::call::Caller;
use crate::ops::Operation;
use crate::peer::Peer;
use crate::split;
use crate::turns::Turns;
use crate::{Batch, Error, NamespaceKind, Options, Status};
use foldhash::HashMap;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use tensortier_cluster::map::{Map, Member};
use tensortier_cluster::routing::Routes;
use tensortier_common::cluster::NodeNumber;
use tensortier_common::wire::{Reply, Request};
use tensortier_transport::rdma::Fabric;
use tokio::time::{Instant, sleep};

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

/// The way to one start of a node. A QUIC connection to an earlier one would only stay silent.
struct Contact {
    incarnation: u128,
    /// Of the map that named it.
    epoch: u64,
    caller: Arc<Caller>,
}

pub struct Router {
    /// The node that the client first reached.
    pub seed: Arc<Caller>,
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
    pub async fn new(
        seed: Arc<Peer>,
        options: Options,
        fabric: Arc<Fabric>,
    ) -> Result<Self, Error> {
        let seed = Arc::new(Caller::new(seed, options.clone(), fabric)?);
        let (mut routes, mut callers) = (None, HashMap::default());
        if let Some((_, number)) = seed.peer.terms().1.member {
            let unreachable =
                |error: Error| Error::Unreachable(format!("cannot get the cluster's map: {error}"));
            let map = fetch_map(&seed, 0, None)
                .await
                .map_err(unreachable)?
                .ok_or(Error::Closed)
                .map_err(unreachable)?;
            callers.extend(map.nodes.get(&number).map(|own| {
                (
                    own.id.clone(),
                    Contact {
                        incarnation: own.incarnation,
                        epoch: map.epoch,
                        caller: seed.clone(),
                    },
                )
            }));
            routes = Some(Mutex::new(Routes::new(map)));
        }
        Ok(Self {
            seed,
            options,
            routes,
            callers: Mutex::new(callers),
            turns: Turns::default(),
            next_asked: 0.into(),
        })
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
        let (member, mut callers) = (&map.nodes[&node], self.callers.lock());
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
            self.seed.peer.sibling(address),
            self.options.clone(),
            self.seed.fabric.clone(),
        )?);
        let contact =
            Contact { incarnation: member.incarnation, epoch: map.epoch, caller: caller.clone() };
        callers.insert(member.id.clone(), contact);
        Ok(caller)
    }

    /// Looks for a later map: at a node that has spoken of one, and at any but the failing.
    /// Returns whether one has answered.
    pub async fn refresh(&self, knowing: Option<NodeNumber>, failing: &[NodeNumber]) -> bool {
        let Some((shared, known)) = self.routes.as_ref().zip(self.routes()) else { return false };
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
            let mut routes = shared.lock();
            if let Some(map) = answer.ok().flatten().filter(|map| map.epoch > routes.map.epoch) {
                self.callers.lock().retain(|id, _| map.number_of(id).is_some());
                *routes = Routes::new(map);
            }
            if routes.map.epoch > known.map.epoch {
                return true;
            }
        }
        answered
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

    /// Runs a request that names no key at one node: the seed, or any other if that cannot be reached.
    pub async fn ask(
        &self,
        request: Request<'_>,
        deadline: Option<Duration>,
    ) -> Result<Reply, Error> {
        let start = Instant::now();
        let mut answer = self.seed.ask(request.clone(), deadline).await;
        let routes = self.routes();
        for (map, node) in routes
            .iter()
            .flat_map(|routes| routes.map.nodes.keys().map(|&node| (&routes.map, node)))
            .collect::<Vec<_>>()
        {
            if map.nodes[&node].is_reachable()
                && matches!(answer, Err(Error::Failed { status: Status::Unavailable, .. }))
            {
                let left = deadline.map(|limit| limit.saturating_sub(start.elapsed()));
                answer = self.caller(map, node)?.ask(request.clone(), left).await;
            }
        }
        answer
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
async fn fetch_map(
    caller: &Caller,
    epoch: u64,
    deadline: Option<Duration>,
) -> Result<Option<Map>, Error> {
    match caller.ask(Request::Map { after: epoch }, deadline).await? {
        Reply::Map(map) => Ok(map.and_then(|bytes| Map::from_bytes(&bytes).ok())),
        _ => unreachable!("checked on arrival"),
    }
}

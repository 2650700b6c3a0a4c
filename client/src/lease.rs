//! Retained values that last as long as their holder does.

use crate::client::WeakClient;
use crate::{Client, Error, NamespaceKind, Status};
use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tensortier_common::wire::Request;
use tensortier_common::{LeaseId, limits};
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

const RENEWALS_PER_TTL: u32 = 4;

/// A client's leases that are being renewed.
pub(crate) type Held = Mutex<HashMap<LeaseId, Arc<State>>>;

pub(crate) struct State {
    id: LeaseId,
    ended: AtomicBool,
    /// When the last renewal that reached every serving node began.
    confirmed: Mutex<Instant>,
}

/// It is renewed in the background until it or its client is dropped. One ttl after that, the
/// values that were put with it are removed.
pub struct Lease {
    state: Arc<State>,
    client: WeakClient,
}

impl Lease {
    pub(crate) fn id(&self) -> LeaseId {
        self.state.id
    }

    pub fn ttl(&self) -> Duration {
        self.id().ttl()
    }

    /// False after [`Lease::end`], and once a node has said that a ttl passed without a renewal.
    pub fn is_alive(&self) -> bool {
        self.state.is_alive() && self.client.upgrade().is_some()
    }

    /// Removes its values now. A node that does not answer removes them within the ttl.
    pub fn end(&self) -> impl Future<Output = ()> + Send + use<> {
        self.state.end();
        let state = self.state.clone();
        let client = self.client.upgrade();
        async move {
            if let Some(client) = client {
                client.tell_nodes(&state, true).await;
            }
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.state.end();
    }
}

impl State {
    fn is_alive(&self) -> bool {
        !self.ended.load(Ordering::Relaxed)
    }

    fn end(&self) {
        self.ended.store(true, Ordering::Relaxed);
    }

    fn period(&self) -> Duration {
        self.id.ttl() / RENEWALS_PER_TTL
    }

    async fn keep_alive(self: Arc<Self>, client: WeakClient) {
        let mut ticks = interval_at(Instant::now() + self.period(), self.period());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while self.is_alive() {
            ticks.tick().await;
            let Some(client) = client.upgrade().filter(|_| self.is_alive()) else { break };
            // Nodes that have joined are given copies, and need renewals too.
            let router = client.router();
            let new_nodes = timeout(self.period(), router.refresh(None, &[]));
            let _ = tokio::join!(client.tell_nodes(&self, false), new_nodes);
        }
    }
}

impl Client {
    /// A lease for [`crate::PutOptions::lease`]. `ttl` is rounded up to whole seconds.
    pub fn lease(&self, ttl: Duration) -> Result<Lease, Error> {
        self.router().seed.check_usable()?;
        if self.kind() != NamespaceKind::Retained {
            return Err(Error::Invalid("a lease needs a retained namespace".into()));
        }
        let id = LeaseId::new(ttl, tensortier_transport::random_id() as u64)?;
        let mut held = self.leases().lock();
        held.retain(|_, state| state.is_alive());
        limits::check_range("a client's number of leases", held.len() + 1, 1, limits::MAX_LEASES)?;
        let state = Arc::new(State { id, ended: false.into(), confirmed: Instant::now().into() });
        held.insert(id, state.clone());
        tensortier_transport::background().spawn(state.clone().keep_alive(self.downgrade()));
        Ok(Lease { state, client: self.downgrade() })
    }

    /// After a stall, a put must not be acknowledged under a lease that the nodes have given up.
    pub(crate) async fn check_lease(&self, id: LeaseId) -> Result<(), Error> {
        let state = self.leases().lock().get(&id).cloned().ok_or(Error::LeaseEnded)?;
        if state.is_alive() && state.confirmed.lock().elapsed() > id.ttl() / 2 {
            Box::pin(self.tell_nodes(&state, false)).await;
        }
        if state.is_alive() { Ok(()) } else { Err(Error::LeaseEnded) }
    }

    /// Any node may have copies, and each keeps its own count.
    async fn tell_nodes(&self, state: &State, end: bool) {
        let router = self.router();
        let start = Instant::now();
        let nodes: Vec<_> = match router.routes() {
            None => vec![(Ok(router.seed.clone()), true)],
            Some(routes) => (routes.map.nodes.iter())
                .map(|(&node, member)| (router.caller(&routes.map, node), member.up))
                .collect(),
        };
        let request = &Request::Renew { lease: state.id, end };
        let limit = Some(state.period().min(self.deadline.unwrap_or(Duration::MAX)));
        let told = nodes.into_iter().map(|(caller, up)| async move {
            let answer = async { caller?.ask(request.clone(), limit).await }.await;
            // Then the other nodes must lose their copies too, so renewals stop for all.
            if matches!(answer, Err(Error::Failed { status: Status::NotFound, .. })) {
                state.end();
            }
            answer.is_ok() || !up
        });
        if !join_all(told.collect::<Vec<_>>()).await.contains(&false) {
            *state.confirmed.lock() = start;
        }
    }
}

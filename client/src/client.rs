//! The [`Client`] itself: connecting, its properties, and the entry to routing that its calls
//! share. The calls are in `calls/`.

use crate::batch::Batch;
use crate::buffer::Registered;
use crate::device::FailedWait;
use crate::error::{Error, Message};
use crate::homes::Need;
use crate::lease_table::LeaseTable;
use crate::node_client::Outcome;
use crate::ops::Operation;
use crate::options::Options;
use crate::router::{Recipient, Router, SeedSearch};
use crate::routing::{self, Destination};
use crate::seeds::Seeds;
use futures_util::TryFutureExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;
use tensortier_common::wire::{Hello, Reply, Request};
use tensortier_common::{NamespaceKind, Status};
use tensortier_platform::cuda::{self, Device, Fence};
use tensortier_platform::{Memory, Owned, memory};
use tensortier_transport::Transport;
use tensortier_transport::rdma::{Registration, Role};
use tokio::time::{Instant, timeout, timeout_at};

/// A connection to one namespace of a node or a cluster. It reconnects by itself.
///
/// Clones share the connection, its pins and its value leases, and any number of tasks may use them
/// at once. Only the deadline is a clone's own. Calls that overlap in time apply in any order. See
/// [the crate's page](crate#cancellation) for what a dropped call leaves behind.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    /// How long each call may take, from its own start.
    pub(crate) deadline: Option<Duration>,
    /// The GPUs for which [`Client::after`] has waited in vain.
    pub(crate) failed_waits: Vec<FailedWait>,
    /// Whether gets check their values. It starts as [`Options::verify`].
    pub(crate) verify: bool,
}

struct Shared {
    seeds: Arc<Seeds>,
    shm_fallback: Option<String>,
    leases: LeaseTable,
    unreachable_misses: AtomicU64,
    corrupt_misses: AtomicU64,
}

/// A reference for background tasks, which must not keep the client connected.
pub(crate) struct WeakClient(Weak<Shared>);

impl WeakClient {
    /// `None` once the client has been closed or dropped.
    pub fn upgrade(&self) -> Option<Client> {
        let shared = self.0.upgrade()?;
        let is_open = !shared.seeds.router().seed_node.peer.is_closed();
        is_open.then(|| Client::new(shared))
    }
}

/// Counts of events since the client connected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClientStats {
    /// Keys that a cache reported as misses because their node did not answer.
    pub unreachable_misses: u64,
    /// Keys that a cache reported as misses because their values failed a checksum.
    pub corrupt_misses: u64,
    pub rdma_bytes: u64,
    /// The part of `rdma_bytes` that the CPU copied, since its buffers were not registered.
    pub rdma_staged_bytes: u64,
    pub rdma_work_requests: u64,
    /// One for each range of memory on each RDMA device, the client's staging buffers included.
    pub rdma_registrations: u64,
    pub rdma_failed_paths: u64,
}

impl Client {
    /// Connects to the first of `addresses` that answers, and from there to the rest of its
    /// cluster.
    pub async fn connect(
        addresses: &[impl AsRef<str> + Sync],
        options: Options,
    ) -> Result<Self, Error> {
        let hello = options.hello()?;
        Self::connect_with(addresses, options, hello).await
    }

    pub(crate) async fn connect_with(
        addresses: &[impl AsRef<str> + Sync],
        options: Options,
        hello: Hello,
    ) -> Result<Self, Error> {
        let seeds = Seeds::connect(addresses, options, hello).await?;
        let shared = Shared {
            shm_fallback: seeds.router().seed_node.peer.shm_fallback(),
            seeds,
            leases: LeaseTable::default(),
            unreachable_misses: 0.into(),
            corrupt_misses: 0.into(),
        };
        Ok(Self::new(Arc::new(shared)))
    }

    fn new(shared: Arc<Shared>) -> Self {
        Self {
            verify: shared.seeds.options.verify,
            shared,
            deadline: None,
            failed_waits: Vec::new(),
        }
    }

    /// The same client, for gets whose bytes are checked in another way.
    pub(crate) fn without_checks(&self) -> Self {
        Self { verify: false, ..self.clone() }
    }

    /// The same client, with a limit on how long each call may take in all.
    #[must_use]
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self.clone() }
    }

    /// The same client with what is left of its deadline, for a later step of a call that began at
    /// `start`.
    pub(crate) fn with_time_left(&self, start: Instant) -> Self {
        Self { deadline: self.time_left(start), ..self.clone() }
    }

    /// The same client, for the steps of a call that keeps its own time.
    pub(crate) fn without_deadline(&self) -> Self {
        Self { deadline: None, ..self.clone() }
    }

    fn time_left(&self, start: Instant) -> Option<Duration> {
        self.deadline.map(|limit| limit.saturating_sub(start.elapsed()))
    }

    /// Waits for the work that was queued on CUDA streams before these fences, and returns the
    /// client for the one call that must follow that work. The call has the rest of the deadline,
    /// and fails the keys on any GPU for which the wait failed.
    pub async fn after(mut self, fences: &[Fence]) -> Self {
        let start = Instant::now();
        for fence in fences {
            let passed = match self.deadline.and_then(|limit| start.checked_add(limit)) {
                Some(until) => timeout_at(until, fence.passed()).await,
                None => Ok(fence.passed().await),
            };
            let (status, error) = match passed {
                Ok(Ok(())) => continue,
                Ok(Err(error)) => (Status::Unavailable, error),
                Err(_) => (
                    Status::Timeout,
                    cuda::Error::new("the caller's deadline passed while its stream was busy"),
                ),
            };
            self.failed_waits.push(FailedWait { device: fence.device(), status, error });
        }
        self.deadline = self.time_left(start);
        self
    }

    /// False if [`Client::after`] waited for this GPU in vain, so that its memory must not be
    /// touched.
    #[doc(hidden)]
    pub fn is_ready(&self, device: Device) -> bool {
        self.failed_waits.iter().all(|wait| wait.device != device)
    }

    pub(crate) fn router(&self) -> Arc<Router> {
        self.shared.seeds.router()
    }

    pub(crate) fn options(&self) -> &Options {
        &self.shared.seeds.options
    }

    pub(crate) fn leases(&self) -> &LeaseTable {
        &self.shared.leases
    }

    pub(crate) fn downgrade(&self) -> WeakClient {
        WeakClient(Arc::downgrade(&self.shared))
    }

    /// The transport to the node that was first reached, which is never `Auto`.
    pub fn transport(&self) -> Transport {
        self.router().seed_node.peer.transport()
    }

    /// The size of the largest DRAM tier. A larger value is split over nodes and tiers, if they can hold it.
    pub fn max_value_bytes(&self) -> u64 {
        let router = self.router();
        let of_cluster = (router.routes())
            .and_then(|routes| routes.map.nodes.values().map(|node| node.max_value_bytes).max());
        of_cluster.unwrap_or_else(|| router.seed_node.peer.welcome().max_value_bytes)
    }

    /// The address of the node that was first reached.
    pub fn address(&self) -> String {
        self.router().seed_node.peer.address().to_string()
    }

    pub fn namespace(&self) -> &str {
        &self.options().namespace
    }

    pub fn kind(&self) -> NamespaceKind {
        self.router().kind()
    }

    /// Why `Auto` has taken TCP in place of RDMA, if it has.
    pub fn rdma_fallback(&self) -> Option<&str> {
        self.shared.seeds.fabric.fallback()
    }

    /// Why `Auto` has not taken shared memory to a node on this host, if it has not.
    pub fn shm_fallback(&self) -> Option<&str> {
        self.shared.shm_fallback.as_deref()
    }

    /// One line for a log, if `Auto` has taken a slower transport than it might have.
    #[doc(hidden)]
    pub fn describe_fallback(&self) -> Option<String> {
        let faster = [("shared memory", self.shm_fallback()), ("RDMA", self.rdma_fallback())];
        let reasons: Vec<_> = faster
            .iter()
            .filter_map(|(name, why)| why.map(|why| format!("not {name}: {why:?}")))
            .collect();
        let used = self.transport().name().to_uppercase();
        (!reasons.is_empty()).then(|| format!("using {used}, {}", reasons.join(", and ")))
    }

    pub fn stats(&self) -> ClientStats {
        let rdma = *self.shared.seeds.fabric.stats();
        ClientStats {
            rdma_bytes: rdma.bytes,
            rdma_staged_bytes: rdma.staged_bytes,
            rdma_work_requests: rdma.work_requests,
            rdma_registrations: rdma.registrations,
            rdma_failed_paths: rdma.failed_paths,
            unreachable_misses: self.shared.unreachable_misses.load(Ordering::Relaxed),
            corrupt_misses: self.shared.corrupt_misses.load(Ordering::Relaxed),
        }
    }

    /// Refuses further calls, on every clone. Calls in progress finish, and views stay valid.
    /// Dropping the last clone does the same.
    pub fn close(&self) {
        self.shared.seeds.close();
    }

    /// Prepares memory that many calls will use. Its pages are faulted in, and RDMA moves payloads
    /// straight from it, and straight to [`Registered::segment_mut`].
    pub fn register<M: AsMut<[u8]> + Send + 'static>(
        &self,
        memory: M,
    ) -> Result<Registered<M>, Error> {
        let bytes = Owned::new(memory);
        Ok(Registered { registration: self.register_shared(bytes.memory().clone())?, bytes })
    }

    /// [`Client::register`], for memory that has other owners too. Ranges may repeat and overlap.
    /// Values and buffers in it come from a [`Claim`](crate::Claim).
    pub fn register_shared(&self, memory: Memory) -> Result<Registration, Error> {
        self.router().seed_node.check_usable()?;
        memory::fault_in(&memory);
        let on_host = memory.device().is_none();
        let registration = self.shared.seeds.fabric.register(memory, Role::Passive);
        match registration.pin() {
            Err(why) if on_host && self.options().transport == Transport::Rdma => {
                return Err(Error::Refused(Message::of(why)));
            }
            Err(why) => tracing::warn!("a buffer will be staged: {why}"),
            Ok(()) => {}
        }
        Ok(registration)
    }
}

/// The ways in which the calls in `calls/` reach the nodes.
impl Client {
    /// Runs a get, or another operation that only reads. In a cache, the keys that a failed node or a
    /// lack of staging buffers left unanswered become misses. If the caller's deadline passed, they stay
    /// failures.
    pub(crate) fn run_lookup<O: Operation>(
        &self,
        operation: &O,
    ) -> impl Future<Output = Result<Batch<O::Output>, Error>> {
        self.run_lookup_at(operation, Destination::Home(Need::default()))
    }

    pub(crate) async fn run_lookup_at<O: Operation>(
        &self,
        operation: &O,
        destination: Destination<'_>,
    ) -> Result<Batch<O::Output>, Error> {
        let Outcome { mut batch, blames_transport } = self.route(operation, destination).await?;
        if blames_transport {
            let unanswered = [Status::Unavailable, Status::Timeout];
            self.turn_into_misses(&mut batch, &unanswered, &self.shared.unreachable_misses);
        }
        Ok(batch)
    }

    /// Whether the keys are a cache's, and may be on any node of a cluster.
    pub(crate) fn is_pooled(&self) -> bool {
        let router = self.router();
        router.is_cluster() && router.kind() == NamespaceKind::Cache
    }

    /// Counts misses whose node is down or does not answer.
    pub(crate) fn count_unreachable(&self, keys: u64) {
        self.shared.unreachable_misses.fetch_add(keys, Ordering::Relaxed);
    }

    /// Runs an operation whose failures stay failures, in a cache too.
    pub(crate) fn run<O: Operation>(
        &self,
        operation: &O,
    ) -> impl Future<Output = Result<Batch<O::Output>, Error>> {
        self.run_at(operation, Destination::Home(Need::default()))
    }

    pub(crate) fn run_at<O: Operation>(
        &self,
        operation: &O,
        destination: Destination<'_>,
    ) -> impl Future<Output = Result<Batch<O::Output>, Error>> {
        self.route(operation, destination).map_ok(|outcome| outcome.batch)
    }

    /// Sends a request that names no key.
    pub(crate) async fn request(
        &self,
        recipient: Recipient,
        request: Request<'_>,
    ) -> Result<Reply, Error> {
        let request = &request;
        let send = |router: Arc<Router>, deadline| async move {
            router.request(recipient, request.clone(), deadline).await
        };
        self.with_router(send, |_| false).await
    }

    async fn route<O: Operation>(
        &self,
        operation: &O,
        destination: Destination<'_>,
    ) -> Result<Outcome<O::Output>, Error> {
        let run = |router: Arc<Router>, deadline| async move {
            routing::run(&router, operation, destination, deadline).await
        };
        match destination {
            // The nodes' numbers would mean nothing to another router.
            Destination::Each(_) => Box::pin(run(self.router(), self.deadline)).await,
            Destination::Home(_) => {
                self.with_router(run, |outcome| outcome.batch.has_failures()).await
            }
        }
    }

    /// Runs `call` with the current router and the deadline. If it fails, in whole or as
    /// `has_failures` says, and a search of the seeds has replaced the router, it runs once more
    /// with the new router and the rest of the deadline.
    pub(crate) async fn with_router<T, F: Future<Output = Result<T, Error>>>(
        &self,
        call: impl Fn(Arc<Router>, Option<Duration>) -> F,
        has_failures: impl Fn(&T) -> bool,
    ) -> Result<T, Error> {
        let start = Instant::now();
        let router = self.router();
        let outcome = call(router.clone(), self.deadline).await;
        if outcome.as_ref().is_ok_and(|output| !has_failures(output)) {
            return outcome;
        }
        let is_replaced = || !Arc::ptr_eq(&router, &self.router());
        if router.seed_node.peer.is_outdated() && !is_replaced() {
            let search = self.shared.seeds.clone().start_search();
            let _ = timeout(self.time_left(start).unwrap_or(Duration::MAX), search).await;
        }
        if is_replaced() {
            return Box::pin(call(self.router(), self.time_left(start))).await;
        }
        match (outcome, router.seed_refusal()) {
            (Err(Error::Failed { status: status @ Status::Unavailable, .. }), Some(refusal)) => {
                Err(Error::failed(status, refusal))
            }
            (outcome, _) => outcome,
        }
    }

    /// In a cache, turns the keys that are `Corrupt` into misses.
    pub(crate) fn turn_corrupt_into_misses<T>(&self, batch: &mut Batch<T>) {
        self.turn_into_misses(batch, &[Status::Corrupt], &self.shared.corrupt_misses);
    }

    /// In a cache, turns the keys that have one of these statuses into misses, and counts them.
    fn turn_into_misses<T>(&self, batch: &mut Batch<T>, failures: &[Status], counter: &AtomicU64) {
        if self.kind() != NamespaceKind::Cache {
            return;
        }
        let statuses = batch.results.iter_mut().filter_map(|result| result.as_mut().err());
        for status in statuses.filter(|status| failures.contains(status)) {
            *status = Status::NotFound;
            counter.fetch_add(1, Ordering::Relaxed);
        }
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "Client({} over {}, namespace {:?})",
            self.address(),
            self.transport(),
            self.namespace()
        )
    }
}

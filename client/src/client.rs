//! The client, and its public calls that move no values.

use crate::device::Unready;
use crate::ops::{KeyRequest, Operation, StatKeys};
use crate::router::{Outcome, Router};
use crate::seeds::Seeds;
use crate::*;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;
use tensortier_common::limits;
use tensortier_common::wire::{Edit, Hello};
use tensortier_platform::{Owned, memory};
use tensortier_transport::rdma::Role;
use tokio::time::{Instant, timeout};

/// A connection to one namespace. Clones share it, and any number of tasks may use it at once.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    pub(crate) deadline: Option<Duration>,
    pub(crate) unready: Vec<Unready>,
}

struct Shared {
    seeds: Arc<Seeds>,
    shm_fallback: Option<String>,
    leases: lease::Held,
    unreachable_misses: AtomicU64,
    corrupt_misses: AtomicU64,
}

/// Does not keep the client connected.
pub(crate) struct WeakClient(Weak<Shared>);

impl WeakClient {
    pub fn upgrade(&self) -> Option<Client> {
        let shared =
            self.0.upgrade().filter(|shared| !shared.seeds.router().seed.peer.is_closed())?;
        Some(Client { shared, deadline: None, unready: Vec::new() })
    }
}

/// Events since the client connected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClientStats {
    /// This and the next are the misses of a cache that were really failures.
    pub unreachable_misses: u64,
    pub corrupt_misses: u64,
    pub rdma_bytes: u64,
    /// Those of them that the CPU copied, since their buffers were not registered.
    pub rdma_staged_bytes: u64,
    pub rdma_work_requests: u64,
    /// One for each range on each device, the staging ring included.
    pub rdma_registrations: u64,
    pub rdma_failed_paths: u64,
}

/// What a batch's keys may be.
pub trait Key: AsRef<[u8]> + Sync {}
impl<K: AsRef<[u8]> + Sync> Key for K {}

pub(crate) fn check_keys(keys: &[impl Key]) -> Result<Vec<&[u8]>, Error> {
    limits::check_range("the number of keys in a batch", keys.len(), 0, limits::MAX_BATCH_KEYS)?;
    let keys: Vec<&[u8]> = keys.iter().map(AsRef::as_ref).collect();
    for (index, key) in keys.iter().enumerate() {
        limits::check_key(key)
            .map_err(|error| Error::Invalid(format!("key at index {index}: {error}")))?;
    }
    Ok(keys)
}

impl Client {
    /// Connects to the first of `addresses` that answers, and from there to the rest of its cluster.
    pub async fn connect(
        addresses: &[impl AsRef<str> + Sync],
        options: Options,
    ) -> Result<Self, Error> {
        let hello = options.budget().and(options.hello())?;
        Self::connect_with(addresses, options, hello).await
    }

    pub(crate) async fn connect_with(
        addresses: &[impl AsRef<str> + Sync],
        options: Options,
        hello: Hello,
    ) -> Result<Self, Error> {
        let seeds = Seeds::connect(addresses, options, hello).await?;
        let shared = Shared {
            shm_fallback: seeds.router().seed.peer.shm_fallback(),
            seeds,
            leases: lease::Held::default(),
            unreachable_misses: 0.into(),
            corrupt_misses: 0.into(),
        };
        Ok(Self { shared: Arc::new(shared), deadline: None, unready: Vec::new() })
    }

    /// The same client, with a limit on how long each call may take in all.
    #[must_use]
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self.clone() }
    }

    /// For the second step of a call that began at `start`.
    pub(crate) fn continuing(&self, start: Instant) -> Self {
        Self {
            deadline: self.deadline.map(|limit| limit.saturating_sub(start.elapsed())),
            ..self.clone()
        }
    }

    pub(crate) fn router(&self) -> Arc<Router> {
        self.shared.seeds.router()
    }

    pub(crate) fn options(&self) -> &Options {
        &self.shared.seeds.options
    }

    pub(crate) fn leases(&self) -> &lease::Held {
        &self.shared.leases
    }

    pub(crate) fn downgrade(&self) -> WeakClient {
        WeakClient(Arc::downgrade(&self.shared))
    }

    /// The transport to the node that was first reached, which is never `Auto`.
    pub fn transport(&self) -> Transport {
        self.router().seed.peer.transport()
    }

    /// The size of the largest DRAM tier. A larger value is `TooLarge`.
    pub fn max_value_bytes(&self) -> u64 {
        let of_cluster = self
            .router()
            .routes()
            .and_then(|routes| routes.map.nodes.values().map(|node| node.max_value_bytes).max());
        of_cluster.unwrap_or_else(|| self.router().seed.peer.welcome().max_value_bytes)
    }

    pub fn address(&self) -> String {
        self.router().seed.peer.address().to_string()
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
        let better = [("shared memory", self.shm_fallback()), ("RDMA", self.rdma_fallback())];
        let reasons: Vec<_> = better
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

    /// [`Client::register`], for memory that others hold too. Ranges may repeat and overlap.
    /// Values and buffers in it come from a [`Claim`].
    pub fn register_shared(&self, memory: Memory) -> Result<Registration, Error> {
        self.router().seed.check_usable()?;
        memory::fault_in(&memory);
        let on_host = memory.device().is_none();
        let registration = self.shared.seeds.fabric.register(memory, Role::Passive);
        match registration.pin() {
            Err(why) if on_host && self.options().transport == Transport::Rdma => {
                return Err(Error::Refused(why.to_string()));
            }
            Err(why) => tracing::warn!("a buffer will be staged: {why}"),
            Ok(()) => {}
        }
        Ok(registration)
    }

    /// Makes a call with the rest of the deadline. If it fails because the namespace has become a
    /// retained one, or the addresses lead to another cluster, it is made once more there.
    pub(crate) async fn call<T, F: Future<Output = Result<T, Error>>>(
        &self,
        call: impl Fn(Arc<Router>, Option<Duration>) -> F,
        has_failures: impl Fn(&T) -> bool,
    ) -> Result<T, Error> {
        let start = Instant::now();
        let left = || self.deadline.map(|limit| limit.saturating_sub(start.elapsed()));
        let router = self.router();
        let outcome = call(router.clone(), self.deadline).await;
        if outcome.as_ref().is_ok_and(|it| !has_failures(it)) {
            return outcome;
        }
        let is_replaced = || !Arc::ptr_eq(&router, &self.router());
        if router.seed.peer.is_outdated() && !is_replaced() {
            let _ = timeout(left().unwrap_or(Duration::MAX), self.shared.seeds.search()).await;
        }
        if is_replaced() { Box::pin(call(self.router(), left())).await } else { outcome }
    }

    async fn route<O: Operation>(&self, operation: &O) -> Result<Outcome<O::Output>, Error> {
        let run =
            |router: Arc<Router>, deadline| async move { router.run(operation, deadline).await };
        self.call(run, Outcome::has_failures).await
    }

    pub(crate) async fn run<O: Operation>(&self, operation: &O) -> Result<Batch<O::Output>, Error> {
        Ok(self.route(operation).await?.batch)
    }

    /// Runs a get or a lookup. In a cache, a node that fails it is a miss.
    pub(crate) async fn look_up<O: Operation>(
        &self,
        operation: &O,
    ) -> Result<Batch<O::Output>, Error> {
        let mut outcome = self.route(operation).await?;
        if outcome.node_failed {
            self.count_as_misses(
                &mut outcome.batch,
                &[Status::Unavailable, Status::Timeout],
                &self.shared.unreachable_misses,
            );
        }
        Ok(outcome.batch)
    }

    pub(crate) fn count_corrupt_as_misses<T>(&self, batch: &mut Batch<T>) {
        self.count_as_misses(batch, &[Status::Corrupt], &self.shared.corrupt_misses);
    }

    fn count_as_misses<T>(&self, batch: &mut Batch<T>, failures: &[Status], counter: &AtomicU64) {
        let is_cache = self.kind() == NamespaceKind::Cache;
        let statuses = batch.results.iter_mut().filter_map(|result| result.as_mut().err());
        for status in statuses.filter(|status| is_cache && failures.contains(status)) {
            *status = Status::NotFound;
            counter.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// It is not a use.
    pub async fn batch_exists(&self, keys: &[impl Key]) -> Result<Batch<bool>, Error> {
        let batch = self.look_up(&KeyRequest::Exists(&check_keys(keys)?)).await?;
        Ok(batch.statuses().map(|status| Ok(status? == Status::Ok)))
    }

    /// It is not a use.
    pub async fn batch_stat(&self, keys: &[impl Key]) -> Result<Batch<Option<Stat>>, Error> {
        Ok(self.look_up(&StatKeys(&check_keys(keys)?)).await?.optional(|stat| stat))
    }

    async fn edit(&self, keys: &[impl Key], edit: Edit) -> Result<Batch<Status>, Error> {
        Ok(self.run(&KeyRequest::Edit(&check_keys(keys)?, edit)).await?.statuses())
    }

    /// `Ok` or `NotFound` for each key.
    pub async fn batch_remove(&self, keys: &[impl Key]) -> Result<Batch<Status>, Error> {
        self.edit(keys, Edit::Remove).await
    }

    /// Keeps values from eviction. Pins are counted; each ends with an unpin, `ttl` or the client.
    pub async fn batch_pin(
        &self,
        keys: &[impl Key],
        ttl: Duration,
    ) -> Result<Batch<Status>, Error> {
        limits::check_ttl(ttl)?;
        self.edit(keys, Edit::Pin { ttl }).await
    }

    /// `NotFound` where this client has no pin.
    pub async fn batch_unpin(&self, keys: &[impl Key]) -> Result<Batch<Status>, Error> {
        self.edit(keys, Edit::Unpin).await
    }

    /// How many leading keys exist. With `pin_ttl`, exactly those are pinned.
    pub async fn match_prefix(
        &self,
        keys: &[impl Key],
        pin_ttl: Option<Duration>,
    ) -> Result<usize, Error> {
        let keys = check_keys(keys)?;
        let start = Instant::now();
        pin_ttl.map_or(Ok(()), limits::check_ttl)?;
        let request = pin_ttl.map_or(KeyRequest::Prefix(&keys), |ttl| {
            KeyRequest::Edit(&keys, Edit::PinPrefix { ttl })
        });
        let batch = self.look_up(&request).await?;
        let leading = batch.results.iter().take_while(|result| result.is_ok()).count();
        let failed = matches!(batch.results.get(leading), Some(Err(status)) if status.is_failure());
        // Each request stops at its own first gap, but knows nothing of an earlier one's.
        if let Some(ttl) = pin_ttl {
            let excess = keys.iter().zip(&batch.results).skip(if failed { 0 } else { leading });
            let excess: Vec<&[u8]> =
                excess.filter_map(|(key, result)| result.ok().and(Some(*key))).collect();
            // Should this fail, the pins still expire.
            let _ =
                self.continuing(start).run(&KeyRequest::Edit(&excess, Edit::Retract { ttl })).await;
        }
        batch.statuses().failure().filter(|_| failed).map_or(Ok(leading), Err)
    }

    pub async fn remove(&self, key: impl Key) -> Result<Status, Error> {
        self.batch_remove(&[key]).await?.only()
    }

    /// Empties the namespace.
    pub async fn clear(&self) -> Result<(), Error> {
        self.end_generation(false).await
    }

    /// Deletes the namespace. A later put creates it again.
    pub async fn drop_namespace(&self) -> Result<(), Error> {
        self.end_generation(true).await
    }

    /// Every key that starts with `prefix`, sorted.
    pub async fn list_keys(&self, prefix: impl Key) -> Result<Vec<KeyInfo>, Error> {
        let mut keys = Vec::new();
        let mut cursor = None;
        let start = Instant::now();
        loop {
            let page = self.continuing(start).list(&prefix, cursor).await?;
            keys.extend(page.keys);
            cursor = page.next;
            if cursor.is_none() {
                break;
            }
        }
        keys.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        // A key that was removed and put again meanwhile may have been listed twice.
        keys.dedup_by(|a, b| a.key == b.key);
        Ok(keys)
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

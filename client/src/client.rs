//! The public calls.

use crate::buffer::Heap;
use crate::call::refusal;
use crate::device::{DeviceKeys, Unready};
use crate::ops::{Get, Got, KeyRequest, Operation, Put, StatKeys, Target};
use crate::peer::Peer;
use crate::router::Router;
use crate::view::Bytes;
use crate::*;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;
use tensortier_common::limits;
use tensortier_common::wire::{Edit, Hello, PutTerms};
use tensortier_platform::{Owned, memory};
use tensortier_transport::rdma::{Fabric, Role};
use tensortier_transport::{Address, Dial};
use tokio::time::Instant;

/// A connection to one namespace. Clones share it, and any number of tasks may use it at once.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    pub(crate) deadline: Option<Duration>,
    pub(crate) unready: Vec<Unready>,
}

struct Shared {
    router: Router,
    fabric: Arc<Fabric>,
    leases: lease::Held,
    unreachable_misses: AtomicU64,
    corrupt_misses: AtomicU64,
}

/// Does not keep the client connected.
pub(crate) struct WeakClient(Weak<Shared>);

impl WeakClient {
    pub fn upgrade(&self) -> Option<Client> {
        let shared = self.0.upgrade().filter(|shared| !shared.router.seed.peer.is_closed())?;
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

fn check_keys(keys: &[impl Key]) -> Result<Vec<&[u8]>, Error> {
    limits::check_range("the number of keys in a batch", keys.len(), 0, limits::MAX_BATCH_KEYS)?;
    let keys: Vec<&[u8]> = keys.iter().map(AsRef::as_ref).collect();
    for (index, key) in keys.iter().enumerate() {
        limits::check_key(key)
            .map_err(|error| Error::Invalid(format!("key at index {index}: {error}")))?;
    }
    Ok(keys)
}

fn check_pairing(keys: usize, others: usize, what: &str) -> Result<(), Error> {
    if keys == others {
        Ok(())
    } else {
        Err(Error::Invalid(format!("got {keys} keys but {others} {what}")))
    }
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
        limits::check_range("the number of addresses", addresses.len(), 1, limits::MAX_ADDRESSES)?;
        let addresses: Result<Vec<Address>, _> =
            addresses.iter().map(|text| text.as_ref().parse()).collect();
        let trust = options.trust()?;
        let (fabric, mut failures) = (Fabric::new(options.rdma()?), Vec::new());
        let tries_rdma = !matches!(options.transport, Transport::Tcp | Transport::Quic);
        for address in addresses.map_err(|error| Error::Invalid(error.to_string()))? {
            let dial = Dial {
                address: address.clone(),
                transport: options.transport,
                trust: trust.clone(),
                fabric: tries_rdma.then(|| fabric.clone()),
            };
            match Peer::connect(dial, hello.clone()).await {
                Ok(peer) => {
                    let router = Router::new(peer, options, fabric.clone()).await?;
                    let shared = Shared {
                        router,
                        fabric,
                        leases: lease::Held::default(),
                        unreachable_misses: 0.into(),
                        corrupt_misses: 0.into(),
                    };
                    return Ok(Self {
                        shared: Arc::new(shared),
                        deadline: None,
                        unready: Vec::new(),
                    });
                }
                Err(error) => match refusal(&address, &error) {
                    Some(refused) => return Err(refused),
                    None => failures.push(format!("{address}: {error}")),
                },
            }
        }
        Err(Error::Unreachable(format!("cannot reach {}", failures.join("; "))))
    }

    /// The same client, with a limit on how long each call may take in all.
    #[must_use]
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self.clone() }
    }

    /// For the second step of a call that began at `start`.
    fn continuing(&self, start: Instant) -> Self {
        Self {
            deadline: self.deadline.map(|limit| limit.saturating_sub(start.elapsed())),
            ..self.clone()
        }
    }

    pub(crate) fn router(&self) -> &Router {
        &self.shared.router
    }

    pub(crate) fn leases(&self) -> &lease::Held {
        &self.shared.leases
    }

    pub(crate) fn downgrade(&self) -> WeakClient {
        WeakClient(Arc::downgrade(&self.shared))
    }

    fn peer(&self) -> &Peer {
        &self.router().seed.peer
    }

    /// The transport to the node that was first reached, which is never `Auto`.
    pub fn transport(&self) -> Transport {
        self.peer().terms().0
    }

    /// The size of the largest DRAM tier. A larger value is `TooLarge`.
    pub fn max_value_bytes(&self) -> u64 {
        let of_cluster = self
            .router()
            .routes()
            .and_then(|routes| routes.map.nodes.values().map(|node| node.max_value_bytes).max());
        of_cluster.unwrap_or_else(|| self.peer().terms().1.max_value_bytes)
    }

    pub fn address(&self) -> String {
        self.peer().address().to_string()
    }

    pub fn namespace(&self) -> &str {
        &self.peer().hello().namespace
    }

    pub fn kind(&self) -> NamespaceKind {
        self.router().kind()
    }

    /// Why `Auto` has taken TCP in place of RDMA, if it has.
    pub fn rdma_fallback(&self) -> Option<&str> {
        self.shared.fabric.fallback()
    }

    pub fn stats(&self) -> ClientStats {
        let rdma = *self.shared.fabric.stats();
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
        self.router().close();
        self.shared.fabric.close();
    }

    /// Prepares memory that many calls will use. Its pages are faulted in, and RDMA moves payloads
    /// straight to and from it.
    pub fn register<M: AsMut<[u8]> + Send + 'static>(
        &self,
        memory: M,
    ) -> Result<Registered<M>, Error> {
        let bytes = Owned::new(memory);
        Ok(Registered { registration: self.register_shared(bytes.memory().clone())?, bytes })
    }

    /// [`Client::register`], for memory that others hold too. Ranges may repeat and overlap.
    pub fn register_shared(&self, memory: Memory) -> Result<Registration, Error> {
        self.router().seed.check_usable()?;
        memory.segment_mut().and_then(SegmentMut::host).into_iter().for_each(memory::fault_in);
        let on_host = memory.device().is_none();
        let registration = self.shared.fabric.register(memory, Role::Passive);
        match registration.pin() {
            Err(why) if on_host && self.router().options.transport == Transport::Rdma => {
                return Err(Error::Refused(why.to_string()));
            }
            Err(why) => tracing::warn!("a buffer will be staged: {why}"),
            Ok(()) => {}
        }
        Ok(registration)
    }

    async fn run<O: Operation>(&self, operation: &O) -> Result<Batch<O::Output>, Error> {
        Ok(self.router().run(operation, self.deadline).await?.batch)
    }

    /// Runs a get or a lookup. In a cache, a node that fails it is a miss.
    async fn look_up<O: Operation>(&self, operation: &O) -> Result<Batch<O::Output>, Error> {
        let mut outcome = self.router().run(operation, self.deadline).await?;
        if outcome.node_failed {
            self.count_as_misses(
                &mut outcome.batch,
                &[Status::Unavailable, Status::Timeout],
                &self.shared.unreachable_misses,
            );
        }
        Ok(outcome.batch)
    }

    fn count_as_misses<T>(&self, batch: &mut Batch<T>, failures: &[Status], counter: &AtomicU64) {
        let statuses = batch.results.iter_mut().filter_map(|result| result.as_mut().err());
        for status in statuses
            .filter(|status| self.kind() == NamespaceKind::Cache && failures.contains(status))
        {
            *status = Status::NotFound;
            counter.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// `Ok` for each key, or `Exists` where a cache already had it, which counts as a use.
    pub async fn batch_put(
        &self,
        keys: &[impl Key],
        values: &[Value<'_>],
        options: PutOptions,
    ) -> Result<Batch<Status>, Error> {
        check_pairing(keys.len(), values.len(), "values")?;
        options.ttl.map_or(Ok(()), limits::check_ttl)?;
        let PutOptions { ttl, durable, lease } = options;
        if ttl.is_some() && lease.is_some() {
            return Err(Error::Invalid("a put takes a ttl or a lease, not both".into()));
        }
        if durable && !self.peer().terms().1.durable {
            return Err(Error::Invalid(format!(
                "a durable put needs a file tier, and node {} has no [file]",
                self.address()
            )));
        }
        let (keys, start) = (check_keys(keys)?, Instant::now());
        let on_gpu = DeviceKeys::of(values, &self.unready);
        let device = self.router().options.device.or(on_gpu.device.map(Device::ordinal));
        let terms = PutTerms { ttl, durable, device: device.unwrap_or(0), lease };
        let put = Put { keys: &keys, values, terms, on_gpu };
        let mut batch = match lease {
            None => self.run(&put).await?,
            Some(lease) => {
                self.check_lease(lease).await?;
                Box::pin(self.continuing(start).run(&put)).await?
            }
        };
        put.on_gpu.report(&mut batch);
        Ok(batch.statuses())
    }

    async fn fetch<A: Allocator>(
        &self,
        keys: &[impl Key],
        target: Target<'_, '_>,
        allocator: &A,
    ) -> Result<Batch<Got<A::Memory>>, Error> {
        let (keys, start) = (check_keys(keys)?, Instant::now());
        let on_gpu = match target {
            Target::Buffers(buffers) => DeviceKeys::of(buffers, &self.unready),
            _ => DeviceKeys::allocating(allocator.device(), keys.len(), &self.unready),
        };
        let get =
            Get { keys: &keys, target, allocator, verify: self.router().options.verify, on_gpu };
        let mut batch = self.look_up(&get).await?;
        get.on_gpu.report(&mut batch);
        let corrupt = keys
            .iter()
            .zip(&batch.results)
            .filter(|(_, result)| matches!(result, Err(Status::Corrupt)));
        let corrupt: Vec<&[u8]> = corrupt.map(|(key, _)| *key).collect();
        if !corrupt.is_empty() {
            // Otherwise a cache, being write-once, would keep the damaged copy. It is best effort.
            let _ = Box::pin(self.continuing(start).run(&KeyRequest::Scrub(&corrupt))).await;
            self.count_as_misses(&mut batch, &[Status::Corrupt], &self.shared.corrupt_misses);
        }
        Ok(batch)
    }

    /// Each value, or `None` for a miss.
    pub async fn batch_get(&self, keys: &[impl Key]) -> Result<Batch<Option<Fetched>>, Error> {
        self.batch_get_with(keys, &Heap).await
    }

    /// [`Client::batch_get`], into memory from `allocator`.
    pub async fn batch_get_with<A: Allocator>(
        &self,
        keys: &[impl Key],
        allocator: &A,
    ) -> Result<Batch<Option<Fetched<A::Memory>>>, Error> {
        Ok(self.fetch(keys, Target::Allocated, allocator).await?.optional(|got| match got {
            Got::Allocated(bytes, layout) => Fetched { bytes, layout },
            _ => unreachable!("every value was to be allocated"),
        }))
    }

    /// `Ok` or `NotFound` for each key. Only `Ok` says that a buffer holds the value: a transfer
    /// that broke off may have changed it. `Mismatch` leaves it untouched.
    pub async fn batch_get_into(
        &self,
        keys: &[impl Key],
        buffers: &mut [Buffer<'_>],
    ) -> Result<Batch<Status>, Error> {
        check_pairing(keys.len(), buffers.len(), "buffers")?;
        Ok(self.fetch(keys, Target::Buffers(buffers), &Heap).await?.statuses())
    }

    /// Each value, or `None` for a miss. On shared memory a contiguous value is not copied, as
    /// long as this client's views stay under the node's cap.
    pub async fn batch_view(&self, keys: &[impl Key]) -> Result<Batch<Option<View>>, Error> {
        Ok(self.fetch(keys, Target::Views, &Heap).await?.optional(|got| match got {
            Got::Allocated(bytes, layout) => View { bytes: Bytes::Copied(bytes), layout },
            Got::Lent(loan, layout) => View { bytes: Bytes::Lent(loan), layout },
            Got::InBuffer => unreachable!("there were no buffers"),
        }))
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
        let (keys, start) = (check_keys(keys)?, Instant::now());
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

    pub async fn put(&self, key: impl Key, value: Value<'_>) -> Result<Status, Error> {
        self.batch_put(&[key], &[value], PutOptions::default()).await?.only()
    }

    pub async fn get(&self, key: impl Key) -> Result<Option<Fetched>, Error> {
        self.batch_get(&[key]).await?.only()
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
        let (mut keys, mut cursor, start) = (Vec::new(), None, Instant::now());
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

//! The store with its memory, its disks, its object store and a clock.

mod scrub;
#[cfg(feature = "simulation")]
mod simulated;

use crate::file::{self, Medium, Volume, gds, transfer};
use crate::gpu::GpuMemory;
use crate::heap::HeapBudget;
use crate::object::ObjectTier;
use crate::store::Listed;
use crate::{
    Admission, BlockMut, FileSettings, Namespace, NamespaceError, ObjectSettings, Policy, Pool,
    Store, StoreGuard, Timestamp, WouldBlock,
};
use crate::{GpuSettings, Loading, Lookup, Value};
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, SystemTime};
use tensortier_common::gpu::GpuShare;
use tensortier_common::wire::WriteOptions;
use tensortier_common::{NamespaceInfo, NodeStats, Status};
use tensortier_platform::Arena;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

/// For each path. Some verify while others wait for the disk.
const READERS: usize = 8;
/// This much keeps a disk busy by itself.
const LARGE_READ_BYTES: u64 = 16 << 20;
/// One may copy in each direction, or sum while the other copies.
const MOVERS: usize = 2;
/// Before a mover that waits for room in DRAM looks again.
const MOVER_PAUSE: Duration = Duration::from_millis(5);

/// Transfers that hold space and do not end within this are taken to be waiting for each other.
const STALL: Duration = Duration::from_millis(250);

/// The most objects in DRAM, and the most bytes of the heap for the index.
type IndexLimits = (u32, u64);

/// Why a node's tiers cannot start.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct OpenError(pub(crate) String);

pub struct Storage {
    gpu: Option<Arc<GpuMemory>>,
    pool: Arc<Pool>,
    store: Mutex<Store>,
    movers: Condvar,
    writers: Condvar,
    /// By volume.
    readers: Vec<Condvar>,
    /// Wakes the tasks that stand in for the disk threads in a simulation.
    disk_tasks: Option<Notify>,
    media: Vec<Arc<dyn Medium>>,
    writing_note: Mutex<()>,
    pub(crate) object: Option<ObjectTier>,
    started: (Instant, Timestamp),
}

impl Storage {
    /// Blocks while the file tier is recovered. It needs a tokio runtime for the object tier.
    pub fn open(
        arena: Arena,
        max_objects: u32,
        gpu: Option<&GpuSettings>,
        file: Option<&FileSettings>,
        object: Option<&ObjectSettings>,
    ) -> Result<Arc<Self>, OpenError> {
        let gpu = gpu.map(GpuMemory::allocate).transpose()?;
        let budget = HeapBudget::measure(file, object.is_some());
        let object = object.map(|it| ObjectTier::new(it, budget.object_bytes)).transpose()?;
        let media = file
            .map(|settings| Ok((settings, file::open_paths(settings, gpu.as_ref())?)))
            .transpose()?;
        let storage = Self::on_media(arena, (max_objects, budget.index_bytes), gpu, media, object)?;
        tracing::debug!(bytes = budget.index_bytes, "the index's budget");
        Ok(storage)
    }

    /// Recovers the file tier, and starts no thread.
    fn recover(
        arena: Arena,
        (max_objects, index_bytes): IndexLimits,
        gpu: Option<Arc<GpuMemory>>,
        media: Option<(&FileSettings, file::Media)>,
        since_epoch: Duration,
    ) -> Result<(Self, Vec<Volume>), OpenError> {
        let started = (Instant::now(), Timestamp::default().after(since_epoch));
        let pool = Pool::on_arena(arena);
        let mut store = Store::new(pool.clone(), max_objects);
        store.set_index_budget(index_bytes);
        gpu.iter().for_each(|gpu| store.add_gpu(gpu.pool.clone(), gpu.max_objects));
        let volumes = media.map_or(Ok(Vec::new()), |(settings, media)| {
            file::recover(&mut store, settings, media, started.1)
        })?;
        let readers = volumes.iter().map(|_| Condvar::new()).collect();
        let storage = Self {
            gpu,
            pool,
            store: Mutex::new(store),
            movers: Condvar::new(),
            writers: Condvar::new(),
            readers,
            disk_tasks: None,
            media: volumes.iter().map(|volume| volume.medium.clone()).collect(),
            writing_note: Mutex::new(()),
            object: None,
            started,
        };
        Ok((storage, volumes))
    }

    pub(crate) fn on_media(
        arena: Arena,
        limits: IndexLimits,
        gpu: Option<Arc<GpuMemory>>,
        media: Option<(&FileSettings, file::Media)>,
        object: Option<ObjectTier>,
    ) -> Result<Arc<Self>, OpenError> {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (storage, volumes) = Self::recover(arena, limits, gpu, media, since_epoch)?;
        let storage = Arc::new(Self { object, ..storage });
        if let Some(gpu) = &storage.gpu {
            gpu.attach(storage.arena());
            for gpu in std::iter::repeat_n(gpu.clone(), MOVERS) {
                storage.spawn("tt-gpu", move |storage| storage.move_forever(&gpu))?;
            }
        }
        for (at, volume) in volumes.into_iter().enumerate() {
            tracing::info!(path = ?volume.medium, method = volume.medium.method(), "file tier");
            let large_turn = Arc::new(Mutex::new(()));
            for _ in 0..READERS {
                let medium = volume.medium.clone();
                let large_turn = large_turn.clone();
                storage.spawn("tt-read", move |storage| {
                    storage.read_forever(at, &*medium, &large_turn)
                })?;
            }
            storage.spawn("tt-write", move |storage| storage.write_forever(at, volume))?;
        }
        storage.start_uploads();
        Ok(storage)
    }

    fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Self) + Send + 'static,
    ) -> Result<(), OpenError> {
        let storage = self.clone();
        let spawned = std::thread::Builder::new().name(name.into()).spawn(move || work(&storage));
        spawned.map(drop).map_err(|error| OpenError(format!("cannot start a thread: {error}")))
    }

    fn write_forever(&self, at: usize, mut volume: Volume) {
        let mut store = self.store.lock();
        let mut last = io::Result::Ok(());
        loop {
            let planned = store.plan_round(at, self.now());
            self.wake_threads(&store);
            let mut plan = match planned {
                Ok(plan) => plan,
                Err(until) => {
                    // A flush waits for the writers to fall asleep.
                    self.pool.announce_change();
                    self.writers.wait_for(&mut store, until.since(self.now()));
                    continue;
                }
            };
            let result = MutexGuard::unlocked(&mut store, || volume.run(&mut plan));
            match (&last, &result) {
                (Ok(()), Err(error)) => {
                    tracing::error!(path = ?volume.medium, "cannot write, and will try again each second: {error}")
                }
                (Err(_), Ok(())) => tracing::info!(path = ?volume.medium, "writes work again"),
                _ => {}
            }
            store.finish_round(at, plan, result.is_ok(), self.now());
            last = result;
        }
    }

    fn read_forever(&self, at: usize, medium: &dyn Medium, large_turn: &Mutex<()>) {
        let mut store = self.store.lock();
        loop {
            let mut reads = store.take_reads(at);
            self.wake_threads(&store);
            if reads.is_empty() {
                self.readers[at].wait(&mut store);
                continue;
            }
            let results = MutexGuard::unlocked(&mut store, || {
                // One after the other, each is verified and delivered while the next is read.
                let bytes: u64 = reads.iter().map(|read| read.block.size()).sum();
                let turn = (bytes >= LARGE_READ_BYTES).then(|| large_turn.lock());

                let disk_done = || drop(turn);
                match &self.gpu {
                    Some(gpu) => gds::read(medium, gpu, &mut reads, disk_done),
                    None => transfer::read(medium, &mut reads, disk_done),
                }
            });
            store.finish_reads(reads, results, self.now());
        }
    }

    fn move_forever(&self, gpu: &GpuMemory) {
        let mut store = self.store.lock();
        loop {
            let mut moves = store.take_moves(self.now());
            if moves.is_empty() {
                self.wake_disk_threads(&store);
                let pause = if store.has_moves() { MOVER_PAUSE } else { Duration::MAX };
                self.movers.wait_for(&mut store, pause);
                continue;
            }
            self.wake_threads(&store);
            let results = MutexGuard::unlocked(&mut store, || gpu.run(&mut moves));
            store.finish_moves(moves, results, self.now());
        }
    }

    fn wake_threads(&self, store: &Store) {
        if store.has_moves() {
            self.movers.notify_one();
        }
        self.wake_disk_threads(store);
    }

    fn wake_disk_threads(&self, store: &Store) {
        if let Some(tasks) = &self.disk_tasks
            && (store.needs_writer() || (0..self.readers.len()).any(|at| store.has_reads(at)))
        {
            tasks.notify_waiters();
        }
        if store.needs_writer() {
            self.writers.notify_all();
        }
        for (_, readers) in self.readers.iter().enumerate().filter(|(at, _)| store.has_reads(*at)) {
            readers.notify_one();
        }
    }

    pub fn now(&self) -> Timestamp {
        self.started.1.after(self.started.0.elapsed())
    }

    pub fn arena(&self) -> &Arena {
        self.pool.arena().expect("the pool is on the arena")
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    pub fn has_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    pub fn gpu_share(&self) -> Option<GpuShare> {
        self.gpu.as_ref()?.share.clone().ok()
    }

    pub fn has_files(&self) -> bool {
        !self.readers.is_empty()
    }

    pub fn with_store<R>(&self, work: impl FnOnce(&mut Store) -> R) -> R {
        let mut store = self.store.lock();
        let result = work(&mut store);
        self.wake_threads(&store);
        result
    }

    /// Replaces all quotas: bytes on this node, by namespace name. A cache that is over its new
    /// quota shrinks in the next turns, or at [`Storage::tidy`].
    pub fn set_quotas(&self, quotas: &BTreeMap<String, u64>) {
        self.with_store(|store| store.set_quotas(quotas));
    }

    /// Every entry stays.
    pub fn set_policy(&self, policy: Policy) {
        self.with_store(|store| store.set_policy(policy));
    }

    /// In the order of their names.
    pub fn namespaces(&self) -> Vec<NamespaceInfo> {
        let mut namespaces = self.store.lock().namespaces();
        namespaces.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        namespaces
    }

    pub fn with_turn<R>(
        &self,
        namespace: Namespace<'_>,
        work: impl FnOnce(&mut StoreGuard<'_>) -> R,
    ) -> Result<R, NamespaceError> {
        let now = self.now();
        self.with_store(|store| Ok(work(&mut store.turn(namespace, now)?)))
    }

    /// Repeats `attempt` for as long as it is put off. `None` means that it was for all of `limit`.
    pub async fn persist<R>(
        &self,
        namespace: Namespace<'_>,
        limit: Duration,
        mut attempt: impl FnMut(&mut StoreGuard<'_>) -> Result<R, WouldBlock>,
    ) -> Result<Option<R>, NamespaceError> {
        let mut patience = StallTimeout::new(limit);
        while !patience.is_spent() {
            let change = self.pool.change();
            match self.with_turn(namespace, &mut attempt)? {
                Ok(result) => return Ok(Some(result)),
                Err(delay) => patience.wait(delay, change).await,
            }
        }
        Ok(None)
    }

    /// Pages for a value, or the status of a put that gets none. It does not ask the quota.
    pub async fn reserve(
        &self,
        namespace: Namespace<'_>,
        key: &[u8],
        len: u64,
        limit: Duration,
    ) -> Result<BlockMut, Status> {
        match self.persist(namespace, limit, |turn| turn.reserve(key, len)).await {
            Ok(Some(Admission::Reserved(block))) => Ok(block),
            Ok(Some(Admission::Settled(status))) => Err(status),
            Ok(None) => Err(Status::Timeout),
            // Not `Timeout`, which callers retry: this comes without a wait, so they would spin.
            Err(_) => Err(Status::Unavailable),
        }
    }

    /// [`Storage::reserve`], for a copy of another node's write. It is `Full` once the space is held
    /// by transfers that do not move, since two full nodes may each hold a write for the other.
    pub async fn reserve_for_copy(
        &self,
        namespace: Namespace<'_>,
        key: &[u8],
        len: u64,
        limit: Duration,
    ) -> Result<BlockMut, Status> {
        let start = Instant::now();
        loop {
            let used_bytes = self.pool.used_bytes();
            match self.reserve(namespace, key, len, STALL.min(limit)).await {
                Err(Status::Timeout) => {}
                outcome => return outcome,
            }
            let moving = self.pool.used_bytes() != used_bytes || self.store.lock().is_writing();
            if !moving || start.elapsed() >= limit {
                return Err(Status::Full);
            }
        }
    }

    /// Copies values from DRAM to the GPU tier, as far as that works within `limit`.
    pub async fn raise(&self, namespace: Namespace<'_>, mut keys: &[&[u8]], limit: Duration) {
        if keys.is_empty() {
            return;
        }
        let mut rising = Vec::new();
        let start = |turn: &mut StoreGuard<'_>| {
            while let [key, rest @ ..] = keys {
                rising.extend(turn.raise(key)?);
                keys = rest;
            }
            Ok(())
        };
        let _ = self.persist(namespace, limit, start).await;
        let risen = futures_util::future::join_all(rising.iter_mut().map(Loading::finished));
        let _ = tokio::time::timeout(limit, risen).await;
    }

    /// A value from DRAM or a file, and the terms that would store it again. It is not a use.
    pub async fn borrow(
        &self,
        namespace: Namespace<'_>,
        key: &[u8],
        limit: Duration,
    ) -> Result<Option<(Value, WriteOptions)>, Status> {
        let found = self.persist(namespace, limit, |turn| turn.borrow(key)).await;
        let (lookup, terms) = found.ok().flatten().ok_or(Status::Timeout)?;
        let value = match lookup {
            Lookup::Ready(value) => value,
            Lookup::Cold(mut loading) => {
                let _ = tokio::time::timeout(limit, loading.finished()).await;
                loading.outcome().ok_or(Status::Timeout)?
            }
        };
        match value {
            Err(Status::NotFound) => Ok(None),
            value => Ok(Some((value?, terms))),
        }
    }

    /// Makes the namespaces, in every tier, those of a cluster.
    pub fn follow(&self, listed: &Listed, salt: u64) {
        self.with_store(|store| {
            store.follow(listed, salt);
            self.object.iter().for_each(|tier| tier.follow(listed, salt));
        });
    }

    /// What [`Storage::write_note`] last left on each path.
    pub fn read_notes(&self) -> Vec<Vec<u8>> {
        file::read_notes(&self.media)
    }

    /// Leaves a few bytes on every path, durably.
    pub fn write_note(&self, note: &[u8]) -> io::Result<()> {
        let _alone = self.writing_note.lock();
        file::write_note(&self.media, note)
    }

    /// Waits until a crash would leave each key as its writes have promised, and says for which
    /// that is so. It gives up when no disk has finished anything for `limit`.
    pub async fn wait_durable(
        &self,
        namespace: Namespace<'_>,
        keys: &[&[u8]],
        limit: Duration,
    ) -> Vec<bool> {
        let mut settled = Vec::with_capacity(keys.len());
        let mut patience = StallTimeout::new(limit);
        let mut rounds = 0;
        loop {
            let change = self.pool.change();
            let spent = patience.is_spent();
            let decide = |turn: &mut StoreGuard<'_>, key| match turn.durability(key) {
                Poll::Ready(safe) => Some(safe),
                Poll::Pending => spent.then_some(false),
            };
            let rest = &keys[settled.len()..];
            match self.with_turn(namespace, |turn| {
                rest.iter().map_while(|key| decide(turn, key)).collect::<Vec<_>>()
            }) {
                Ok(decided) => settled.extend(decided),
                Err(_) => settled.resize(keys.len(), false),
            }
            if settled.len() == keys.len() {
                return settled;
            }
            let latest = self.store.lock().rounds();
            if std::mem::replace(&mut rounds, latest) != latest {
                patience.renew();
            }
            patience.wait(WouldBlock::Transfers, change).await;
        }
    }

    /// Frees all that has expired or been cleared, letting other requests in between turns.
    pub async fn tidy(&self) {
        while !self.with_store(|store| store.tidy(self.now())) {
            tokio::task::yield_now().await;
        }
    }

    pub async fn stats(&self) -> NodeStats {
        self.tidy().await;
        let (mut stats, hits) = self.with_store(|store| (store.stats(), store.hits()));
        stats.tiers.extend(self.object.as_ref().map(ObjectTier::stats));
        hits.report(&mut stats);
        stats.counters.object_errors = self.object.as_ref().map_or(0, ObjectTier::errors);
        stats
    }

    /// Ends all service, and writes DRAM to the file tier for up to `limit`. Returns how many
    /// retained values have not reached it.
    pub async fn flush(&self, limit: Duration) -> usize {
        self.with_store(Store::close);
        let mut patience = StallTimeout::new(limit);
        loop {
            let change = self.pool.change();
            if self.store.lock().is_flushed() || patience.is_spent() {
                return self.store.lock().unsaved_retained();
            }
            patience.wait(WouldBlock::Transfers, change).await;
        }
    }
}

/// How long a request waits for space or a disk, counted from its first wait.
#[derive(Debug)]
pub struct StallTimeout {
    limit: Duration,
    until: Option<Instant>,
}

impl StallTimeout {
    pub fn new(limit: Duration) -> Self {
        Self { limit, until: None }
    }

    pub fn is_spent(&self) -> bool {
        self.until.is_some_and(|until| Instant::now() >= until)
    }

    /// After progress, the count starts again.
    pub fn renew(&mut self) {
        self.until = None;
    }

    /// `change` is what ends the delay.
    pub async fn wait(&mut self, delay: WouldBlock, change: impl Future<Output = ()>) {
        let longest = match delay {
            WouldBlock::Yield => return tokio::task::yield_now().await,
            WouldBlock::Transfers => self.limit,
            WouldBlock::Disk(longest) => longest,
        };
        let until = *self.until.get_or_insert_with(|| Instant::now() + self.limit);
        let _ = timeout_at(until.min(Instant::now() + longest), change).await;
    }
}

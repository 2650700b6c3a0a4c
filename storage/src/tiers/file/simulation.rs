//! The file tier on disks that fail, hang and lose power, against a model.
//!
//! A seed takes the place of the threads. It also lets clients act between any two store calls of a
//! writer, as they can in a node.

use super::fake::FakeDisk;
use super::plan::FlushBatch;
use super::recovery::recover;
use super::settings::FileSettings;
use super::workers::{Reader, Writer};
use crate::ports::{DiskPort, VolumePort};
use crate::{
    Admission, Clock, Lookup, Namespace, Owner, Policy, Pool, Storage, StoreGuard, Timestamp,
    Value, VolumeGuard, WouldBlock,
};
use fastrand::Rng;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::Duration;
use tensortier_common::wire::{GetItem, WriteOptions};
use tensortier_common::{Layout, NamespaceKind, Status, Tier};
use tensortier_platform::pages::footprint;
use tensortier_platform::{Arena, Piece, checksum, copy};

const CACHE: Namespace = Namespace { name: "cache", kind: NamespaceKind::Cache };
const RETAINED: Namespace = Namespace { name: "retained", kind: NamespaceKind::Retained };
const DRAM_BYTES: usize = 1 << 20;
/// How often a client repeats a call that would block, before the test takes the store for stuck.
const ATTEMPTS: usize = 5000;

/// Bytes that begin with their write's number, and depend on nothing else.
fn content(write: u32, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(write.into()).fill(&mut bytes);
    bytes[..4].copy_from_slice(&write.to_le_bytes());
    bytes
}

/// The writes that a key may hold. `None` stands for no value.
#[derive(Debug, Default, Clone)]
struct Expectation {
    now: Option<u32>,
    /// After a crash, given the writes that have been acknowledged.
    after_crash: BTreeSet<Option<u32>>,
    /// What `after_crash` becomes once the latest write has been acknowledged too.
    once_acknowledged: Option<BTreeSet<Option<u32>>>,
    durable: bool,
}

impl Expectation {
    fn remove(&mut self) {
        self.after_crash.insert(None);
        self.now = None;
        self.durable = false;
        self.once_acknowledged = Some([None].into());
    }
}

/// One run of the node, from a start to a crash.
struct Node {
    storage: Arc<Storage>,
    port: DiskPort,
    readers: Vec<Reader>,
    /// Each with the flush that it has planned. A writer is taken out while it runs.
    writers: Vec<Option<(Writer, Option<FlushBatch>)>>,
}

struct World {
    rng: Rng,
    disks: Vec<Arc<FakeDisk>>,
    /// What the disks write whole or not at all.
    sector_bytes: usize,
    node: Option<Node>,
    clock_millis: Arc<AtomicU64>,
    /// By whether the key is retained, and the key.
    model: BTreeMap<(bool, u8), Expectation>,
    writes: u32,
    /// Values that were found after a crash.
    survivors: u32,
    /// Writes of clients that came between two calls of a writer.
    interleaved_writes: u32,
    /// Whether a client is in the middle of a call. Others leave the keys alone meanwhile, so that the
    /// model need not order concurrent calls.
    client_is_waiting: bool,
}

/// A writer's port, on which clients get in between the calls.
struct Interleaving<'a> {
    world: &'a mut World,
    volume: usize,
}

impl VolumePort for Interleaving<'_> {
    fn call<R>(&mut self, work: impl FnOnce(&mut VolumeGuard<'_>) -> R) -> R {
        while self.world.rng.u8(..4) == 0 {
            self.world.interleave();
        }
        let result = self.world.node().port.volume(self.volume).call(work);
        self.world.acknowledge();
        result
    }
}

fn files_under(dir: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let paths = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths.filter_map(|path| Some((path.clone(), std::fs::read(path).ok()?))).collect()
}

fn namespace(retained: bool) -> Namespace<'static> {
    if retained { RETAINED } else { CACHE }
}

impl World {
    fn new(seed: u64, scratch: &Path) -> Self {
        fastrand::seed(seed);
        let mut rng = Rng::with_seed(seed);
        let disk = |number| FakeDisk {
            catalog_dir: seed.is_multiple_of(4).then(|| scratch.join(format!("{seed}-{number}"))),
            ..FakeDisk::default()
        };
        let disks = (0..rng.usize(1..=3)).map(disk).map(Arc::new).collect();
        let blank = Expectation { after_crash: [None].into(), ..Expectation::default() };
        Self {
            rng,
            disks,
            sector_bytes: if seed.is_multiple_of(3) { 512 } else { 1 },
            node: None,
            clock_millis: Arc::new(AtomicU64::new(1)),
            model: (0..80).map(|key| ((key < 50, key), blank.clone())).collect(),
            writes: 0,
            survivors: 0,
            interleaved_writes: 0,
            client_is_waiting: false,
        }
    }

    fn node(&mut self) -> &mut Node {
        self.node.as_mut().unwrap()
    }

    fn storage(&self) -> &Storage {
        &self.node.as_ref().unwrap().storage
    }

    fn call<R>(&self, retained: bool, work: impl FnOnce(&mut StoreGuard<'_>) -> R) -> R {
        self.storage().with_guard(namespace(retained), work).unwrap()
    }

    fn start(&mut self) {
        self.rng.shuffle(&mut self.disks);
        let settings = FileSettings {
            paths: vec![PathBuf::new(); self.disks.len()],
            capacity_bytes: self.rng.u64(900..2000) << 10,
            max_objects: self.rng.u32(40..200),
            ..FileSettings::default()
        };
        let millis = self.clock_millis.clone();
        let now =
            move || Timestamp::EPOCH.after(Duration::from_millis(millis.load(Ordering::Relaxed)));
        let pool = Pool::on_arena(Arena::new(DRAM_BYTES).unwrap());
        let storage = Storage::new(pool, self.rng.u32(5..40), Clock::new(now));
        // The smaller budgets evict, refuse, compact groups and read headers twice.
        let budget = self.rng.choice([8 << 10, 32 << 10, u64::MAX]).unwrap();
        storage.with_store(|store| store.set_index_budget(budget));
        let media = self.disks.iter().map(|disk| Ok(disk.clone() as _)).collect();
        let tier = recover(&storage, &settings, media).unwrap();
        assert_eq!(tier.writers.len(), self.disks.len());
        let readers = (0..self.disks.len()).map(|number| tier.reader(number, None)).collect();
        let writers = tier.writers.into_iter().map(|writer| Some((writer, None))).collect();
        self.node = Some(Node { storage, port: tier.port, readers, writers });
        self.change_settings();
        self.check_accounts();
    }

    fn change_settings(&mut self) {
        let quota = |name: &str| self.rng.bool().then(|| (name.into(), self.rng.u64(..2 << 20)));
        let quotas = [CACHE.name, RETAINED.name].into_iter().filter_map(quota).collect();
        let policy = self.rng.choice(Policy::ALL).unwrap();
        self.storage().set_quotas(&quotas);
        self.storage().set_policy(policy);
    }

    /// Each value counts once, wherever it is. A cache is within its quota. The store and the volumes agree
    /// on the records that exist.
    fn check_accounts(&mut self) {
        let storage = self.node().storage.clone();
        while !storage.with_store(|store| store.clean_up(storage.now())) {}
        storage.with_store(|store| store.check());
        let mut is_pinned = false;
        for info in storage.namespaces() {
            let keys = self.call(info.kind == RETAINED.kind, |guard| guard.list(b"", 0).keys);
            is_pinned |= keys.iter().any(|key| key.pins > 0);
            assert_eq!(info.bytes, keys.iter().map(|key| footprint(key.stat.size)).sum::<u64>());
            assert!(
                info.kind == RETAINED.kind
                    || is_pinned
                    || info.bytes <= info.quota_bytes.unwrap_or(u64::MAX)
            );
        }
        let Node { port, writers, .. } = self.node();
        let mut live_records = 0;
        for (number, (writer, flush)) in writers.iter_mut().flatten().enumerate() {
            if flush.is_some() {
                return;
            }
            writer.planner.space.apply(port.volume(number).call(|store| store.take_changes()));
            live_records += writer.planner.space.check() as u64;
        }
        assert_eq!(
            live_records,
            storage.with_store(|store| store.stats().tiers[&Tier::File].objects)
        );
    }

    /// Lets one thread take one step.
    fn step(&mut self) {
        self.clock_millis.fetch_add(self.rng.u64(..60), Ordering::Relaxed);
        let volume = self.rng.usize(..self.disks.len());
        if self.rng.bool() {
            self.read(volume);
        } else if let Some((mut writer, planned)) = self.node().writers[volume].take() {
            let mut port = Interleaving { world: self, volume };
            let planned = match planned {
                Some(mut flush) => {
                    let succeeded = writer.volume.flush(&mut flush).is_ok();
                    writer.planner.finish(&mut port, flush, succeeded);
                    None
                }
                None => writer.planner.plan(&mut port).ok(),
            };
            self.node().writers[volume] = Some((writer, planned));
        }
        self.acknowledge();
    }

    fn read(&mut self, volume: usize) {
        let failures =
            |storage: &Storage| storage.with_store(|store| store.counters().checksum_failures);
        let before = failures(self.storage());
        self.node().readers[volume].read_batch(false);
        assert_eq!(failures(self.storage()), before, "a read has got other bytes");
    }

    /// What other threads may do between two calls of a writer.
    fn interleave(&mut self) {
        let (retained, key) = *self.rng.choice(self.model.keys()).unwrap();
        let writes = self.writes;
        match self.rng.u8(..100) {
            0..15 => self.step(),
            15..20 => self.storage().with_store(|store| store.check()),
            20..35 => drop(self.call(retained, |guard| guard.get(&GetItem::any(&[key]), |_| true))),
            _ if self.client_is_waiting => {}
            35..75 => self.put(retained, key, 1),
            75..99 => self.remove(retained, key),
            _ => self.clear(retained),
        }
        self.interleaved_writes += self.writes - writes;
        self.acknowledge();
    }

    /// Narrows what a crash may leave, for the keys whose writes have become safe.
    fn acknowledge(&mut self) {
        let storage = &self.node.as_ref().unwrap().storage;
        let waiting = self.model.iter_mut().filter(|(_, it)| it.once_acknowledged.is_some());
        for (&(retained, key), expected) in waiting {
            if storage.with_guard(namespace(retained), |it| it.poll_synced(&[key]))
                == Ok(Poll::Ready(true))
            {
                expected.after_crash = expected.once_acknowledged.take().unwrap();
            }
        }
    }

    /// Makes a call up to `attempts` times, and lets the threads work in between. A client that may wait
    /// must get its answer.
    fn retry<R>(
        &mut self,
        retained: bool,
        attempts: usize,
        mut attempt: impl FnMut(&mut StoreGuard<'_>) -> Result<R, WouldBlock>,
    ) -> Option<R> {
        if attempts == 1 {
            return self.call(retained, attempt).ok();
        }
        self.client_is_waiting = true;
        let result = (0..attempts)
            .find_map(|_| self.call(retained, &mut attempt).inspect_err(|_| self.step()).ok());
        self.client_is_waiting = false;
        assert!(
            result.is_some(),
            "a call has blocked for ever: {:?}",
            self.storage().with_store(|it| it.stats())
        );
        result
    }

    fn put(&mut self, retained: bool, key: u8, attempts: usize) {
        let len =
            [4..100, 4..3000, 4000..40_000, 120_000..200_000][self.rng.usize(..7) / 2].clone();
        self.writes += 1;
        let bytes = content(self.writes, self.rng.usize(len));
        let write = Some(self.writes);
        let admission =
            self.retry(retained, attempts, |guard| guard.admit(&[key], bytes.len() as u64));
        let Some(Admission::Reserved(mut block)) = admission else { return };
        let mut rest = &bytes[..];
        block
            .spans_mut()
            .for_each(|span| copy::copy(rest.split_off(..span.len()).unwrap().into(), span));
        let checksum = checksum::of([&bytes[..]]);
        let value = Value { block: block.freeze(), layout: Layout::default(), checksum };
        let options =
            WriteOptions { durable: self.rng.bool() && retained, ..WriteOptions::default() };
        if self.retry(retained, attempts, |guard| guard.commit(&[key], value.clone(), options))
            == Some(Status::Ok)
        {
            let expected = self.model.get_mut(&(retained, key)).unwrap();
            expected.now = write;
            expected.durable |= options.durable;
            let possible =
                BTreeSet::from_iter([write].into_iter().chain((!expected.durable).then_some(None)));
            expected.after_crash.extend(&possible);
            expected.once_acknowledged = Some(possible);
        }
    }

    fn remove(&mut self, retained: bool, key: u8) {
        if !self.call(retained, |guard| guard.remove(&[key])).is_failure() {
            self.model.get_mut(&(retained, key)).unwrap().remove();
        }
    }

    fn clear(&mut self, retained: bool) {
        let delete = self.rng.bool();
        self.call(retained, |guard| guard.clear(delete));
        let keys = self.model.iter_mut().filter(|((kind, _), _)| *kind == retained);
        keys.for_each(|(_, expected)| expected.remove());
    }

    /// The write whose bytes the key has.
    fn get(&mut self, retained: bool, key: u8) -> Result<Option<u32>, Status> {
        let item = GetItem::any(std::slice::from_ref(&key));
        let value = match self
            .retry(retained, ATTEMPTS, |guard| guard.get(&item, |_| true))
            .flatten()
            .unwrap()
        {
            Lookup::Ready(value) => value,
            Lookup::Loading(loading) => self
                .retry(retained, ATTEMPTS, |_| loading.outcome().ok_or(WouldBlock::Transfers))
                .unwrap(),
        };
        let value = match value {
            Err(Status::NotFound) => return Ok(None),
            value => value?,
        };
        let bytes: Vec<u8> =
            value.block.spans().flat_map(|span| span.with_slice(<[u8]>::to_vec)).collect();
        let write = u32::from_le_bytes(*bytes.first_chunk().unwrap());
        assert!(bytes == content(write, bytes.len()), "wrong bytes");
        Ok(Some(write))
    }

    fn act(&mut self) {
        let (retained, key) = *self.rng.choice(self.model.keys()).unwrap();
        match self.rng.u16(..400) {
            0..130 => self.put(retained, key, ATTEMPTS),
            130..170 => self.remove(retained, key),
            170..220 => {
                let found = self.get(retained, key);
                let expected = self.model[&(retained, key)].now;
                assert!(
                    found == Ok(expected) || (found == Ok(None) && !retained),
                    "{found:?} for {expected:?}"
                );
            }
            220 => self.clear(retained),
            221..225 => {
                let disk = &self.disks[self.rng.usize(..self.disks.len())];
                disk.fail_after(self.rng.bool().then(|| self.rng.usize(..20)));
            }
            225 => self.change_settings(),
            226..236 => self.check_accounts(),
            236..240 => drop(
                self.call(retained, |guard| guard.pin(&[key], Owner(1), Duration::from_secs(1))),
            ),
            _ => self.step(),
        }
        self.acknowledge();
    }

    /// Stops every disk at some point of its next flush, and starts again.
    fn crash(&mut self) {
        for disk in &self.disks {
            disk.state.lock().changes_left.get_or_insert(self.rng.usize(..12));
        }
        let Node { port, writers, .. } = self.node.take().unwrap();
        let mut earlier_files = Vec::new();
        for (number, (mut writer, planned)) in writers.into_iter().flatten().enumerate() {
            if let Some(mut flush) =
                planned.or_else(|| writer.planner.plan(&mut port.volume(number)).ok())
            {
                // The crash may come before the catalog has this flush.
                let catalog = writer.volume.medium.catalog_dir().filter(|_| self.rng.bool());
                earlier_files.extend(catalog.iter().flat_map(|dir| files_under(dir)));
                let _ = writer.volume.flush(&mut flush);
            }
        }
        for (path, bytes) in earlier_files {
            std::fs::write(path, bytes).unwrap();
        }
        let power_cut = self.rng.bool();
        for disk in &self.disks {
            disk.fail_after(None);
            if power_cut {
                disk.cut_power(&mut self.rng, self.sector_bytes);
            }
        }
        self.start();
        self.compare_after_crash();
    }

    fn compare_after_crash(&mut self) {
        let flags = self.storage().with_store(|store| store.crash_flags());
        self.storage().with_store(|store| store.acknowledge_crash_flags());
        // A superblock that is torn within its sector looks just like a damaged one.
        assert!(!flags.damaged || self.sector_bytes == 1, "a crash is taken for damage");
        for ((retained, key), before) in self.model.clone() {
            let found = self.get(retained, key).unwrap();
            assert!(
                before.after_crash.contains(&found) || (found.is_none() && !retained),
                "key {key} has {found:?}: {before:?}"
            );
            let is_acknowledged = before.once_acknowledged.is_none();
            let was_promised = retained && is_acknowledged && before.now.is_some();
            assert!(
                found.is_some() || !was_promised || flags.unwritten,
                "key {key} is lost unnoticed"
            );
            self.survivors += u32::from(found.is_some());
            let durable = before.durable && is_acknowledged;
            // Two records of the key may be on disk until the older one has been deleted.
            let once_acknowledged =
                Some([found].into_iter().chain((!durable).then_some(None)).collect());
            self.model.insert(
                (retained, key),
                Expectation { now: found, durable, once_acknowledged, ..before },
            );
        }
    }
}

#[test]
fn crashes_give_no_wrong_byte_revive_nothing_and_lose_no_durable_put() {
    let scratch = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    let seeds = std::env::var("TENSORTIER_TEST_SEEDS").map_or(100, |count| count.parse().unwrap());
    let mut survivors = 0;
    let mut interleaved_writes = 0;
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut world = World::new(seed, scratch.path());
        world.start();
        for _ in 0..6 {
            (0..world.rng.usize(..600)).for_each(|_| world.act());
            world.crash();
        }
        survivors += u64::from(world.survivors);
        interleaved_writes += u64::from(world.interleaved_writes);
    }
    assert!(survivors > 50 * seeds, "too little reached the disks for this to prove anything");
    assert!(interleaved_writes > 50 * seeds, "too few writes came between a writer's calls");
}

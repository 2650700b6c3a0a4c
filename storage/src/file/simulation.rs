//! The file tier on disks that fail, hang and lose power, against a model.

use super::fake::FakeDisk;
use super::*;
use crate::store::Plan;
use crate::{Admission, Lookup, Namespace, Policy, Pool, Storage, StoreGuard, Value};
use fastrand::Rng;
use std::collections::{BTreeMap, BTreeSet};
use std::task::Poll;
use tensortier_common::wire::{GetItem, WriteOptions};
use tensortier_common::{Layout, NamespaceKind, Status};
use tensortier_platform::pages::footprint;
use tensortier_platform::{Arena, Piece, checksum, copy};

const CACHE: Namespace = Namespace { name: "cache", kind: NamespaceKind::Cache };
const RETAINED: Namespace = Namespace { name: "retained", kind: NamespaceKind::Retained };
const DRAM_BYTES: usize = 1 << 20;

/// Bytes that begin with their write's number, and depend on nothing else.
fn content(write: u32, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(write.into()).fill(&mut bytes);
    bytes[..4].copy_from_slice(&write.to_le_bytes());
    bytes
}

/// What a key may hold. `None` stands for no value.
#[derive(Debug, Default, Clone)]
struct Expectation {
    now: Option<u32>,
    /// After a crash, given the writes that have been acknowledged.
    after_crash: BTreeSet<Option<u32>>,
    /// The same, once the latest write has been.
    once_settled: Option<BTreeSet<Option<u32>>>,
    durable: bool,
}

/// A node whose threads are replaced by the seed's choices.
struct World {
    rng: Rng,

    disks: Vec<Arc<FakeDisk>>,
    /// What the disks write whole or not at all.
    sector_bytes: usize,
    store: Store,
    volumes: Vec<(Volume, Option<Plan>)>,
    now: Timestamp,
    /// By namespace, retained or not, and key.
    model: BTreeMap<(bool, u8), Expectation>,
    writes: u32,
    /// Values that were found after a crash.
    survivors: u32,
}

fn files_under(dir: &std::path::Path) -> Vec<(PathBuf, Vec<u8>)> {
    let paths = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths.filter_map(|path| Some((path.clone(), std::fs::read(path).ok()?))).collect()
}

fn namespace(retained: bool) -> Namespace<'static> {
    if retained { RETAINED } else { CACHE }
}

impl World {
    fn new(seed: u64, scratch: &std::path::Path) -> Self {
        fastrand::seed(seed);
        let mut rng = Rng::with_seed(seed);
        let disk = |number| FakeDisk {
            index: seed.is_multiple_of(4).then(|| scratch.join(format!("{seed}-{number}"))),
            ..FakeDisk::default()
        };
        let disks = (0..rng.usize(1..=3)).map(disk).map(Arc::new).collect();
        let blank = Expectation { after_crash: [None].into(), ..Expectation::default() };
        let model = (0..80).map(|key| ((key < 50, key), blank.clone())).collect();

        let store = Store::new(Pool::new(0), 1);
        Self {
            rng,
            disks,
            sector_bytes: if seed.is_multiple_of(3) { 512 } else { 1 },
            store,
            volumes: Vec::new(),
            now: Timestamp(1),
            model,
            writes: 0,
            survivors: 0,
        }
    }

    fn start(&mut self) {
        self.volumes.clear();
        self.rng.shuffle(&mut self.disks);
        let paths = vec![PathBuf::new(); self.disks.len()];
        let capacity_bytes = self.rng.u64(900..2000) << 10;
        let settings = FileSettings {
            paths,
            capacity_bytes,
            max_objects: self.rng.u32(40..200),
            ..FileSettings::default()
        };
        self.store =
            Store::new(Pool::on_arena(Arena::new(DRAM_BYTES).unwrap()), self.rng.u32(5..40));
        // The smaller budgets evict, refuse, merge groups and read headers twice.
        self.store.set_index_budget(self.rng.choice([8 << 10, 32 << 10, u64::MAX]).unwrap());
        let media = self.disks.iter().map(|disk| Ok(disk.clone() as _)).collect();
        self.volumes = recover(&mut self.store, &settings, media, self.now)
            .unwrap()
            .into_iter()
            .map(|volume| (volume, None))
            .collect();
        assert_eq!(self.volumes.len(), self.disks.len());
        self.change_settings();
    }

    fn change_settings(&mut self) {
        let mut quota =
            |name: &str| self.rng.bool().then(|| (name.into(), self.rng.u64(..2 << 20)));
        self.store
            .set_quotas(&[CACHE.name, RETAINED.name].into_iter().filter_map(&mut quota).collect());
        self.store.set_policy(self.rng.choice(Policy::ALL).unwrap());
    }

    /// Each value counts once, wherever it is, and a cache is within its quota.
    fn check_accounts(&mut self) {
        while !self.store.tidy(self.now) {}
        for info in self.store.namespaces() {
            let turn = self.store.turn(namespace(info.kind == RETAINED.kind), self.now).unwrap();
            let sizes = turn.list(b"", 0).keys.into_iter().map(|key| footprint(key.stat.size));
            assert_eq!(info.bytes, sizes.sum::<u64>());
            assert!(
                info.kind == RETAINED.kind || info.bytes <= info.quota_bytes.unwrap_or(u64::MAX)
            );
        }
    }

    /// Lets one thread take one step, and acknowledges what that has made safe.
    fn step(&mut self) {
        self.now = self.now.after(Duration::from_millis(self.rng.u64(..60)));
        let at = self.rng.usize(..self.volumes.len());
        let (volume, plan) = &mut self.volumes[at];
        if self.rng.bool() {
            let mut reads = self.store.take_reads(at);
            let results = transfer::read(&*volume.medium, &mut reads, || {});
            assert!(results.iter().all(Result::is_ok), "{results:?}");
            self.store.finish_reads(reads, results, self.now);
        } else if let Some(mut plan) = plan.take() {
            let succeeded = volume.run(&mut plan).is_ok();
            self.store.finish_round(at, plan, succeeded, self.now);
        } else {
            *plan = self.store.plan_round(at, self.now).ok();
        }
        self.acknowledge();
    }

    fn acknowledge(&mut self) {
        for (&(retained, key), expected) in
            self.model.iter_mut().filter(|(_, expected)| expected.once_settled.is_some())
        {
            let Ok(mut turn) = self.store.turn(namespace(retained), self.now) else { return };
            if turn.durability(&[key]) == Poll::Ready(true) {
                expected.after_crash = expected.once_settled.take().unwrap();
            }
        }
    }

    fn persist<R, E>(
        &mut self,
        retained: bool,
        mut attempt: impl FnMut(&mut StoreGuard<'_>) -> Result<R, E>,
    ) -> R {
        for _ in 0..5000 {
            let outcome = attempt(&mut self.store.turn(namespace(retained), self.now).unwrap());
            match outcome {
                Ok(result) => return result,
                Err(_) => self.step(),
            }
        }
        panic!("a call was put off for ever: {:?}", self.store.stats());
    }

    fn put(&mut self, retained: bool, key: u8) {
        let len =
            [4..100, 4..3000, 4000..40_000, 120_000..200_000][self.rng.usize(..7) / 2].clone();
        self.writes += 1;
        let bytes = content(self.writes, self.rng.usize(len));
        let write = Some(self.writes);
        let Admission::Reserved(mut block) =
            self.persist(retained, |turn| turn.admit(&[key], bytes.len() as u64))
        else {
            return;
        };
        let mut rest = &bytes[..];
        block
            .spans_mut()
            .for_each(|span| copy::copy(rest.split_off(..span.len()).unwrap().into(), span));
        let value = Value {
            block: block.freeze(),
            layout: Layout::default(),
            checksum: checksum::of([&bytes[..]]),
        };
        let terms =
            WriteOptions { durable: self.rng.bool() && retained, ..WriteOptions::default() };
        if self.persist(retained, |turn| turn.commit(&[key], value.clone(), terms)) == Status::Ok {
            let expected = self.model.get_mut(&(retained, key)).unwrap();
            expected.now = write;
            expected.durable = expected.durable || terms.durable;
            let possible =
                BTreeSet::from_iter([write].into_iter().chain((!expected.durable).then_some(None)));
            expected.after_crash.extend(&possible);
            expected.once_settled = Some(possible);
        }
    }

    fn expect_gone(expected: &mut Expectation) {
        expected.after_crash.insert(None);
        expected.now = None;
        expected.durable = false;
        expected.once_settled = Some([None].into());
    }

    /// The write whose bytes the key has.
    fn get(&mut self, retained: bool, key: u8) -> Result<Option<u32>, Status> {
        let item = GetItem::any(std::slice::from_ref(&key));
        let value = match self.persist(retained, |turn| turn.get(&item, |_| true)).unwrap() {
            Lookup::Ready(value) => value,
            Lookup::Cold(loading) => self.persist(retained, |_| loading.outcome().ok_or(())),
        };
        let Some(value) = value
            .map(Some)
            .or_else(|status| if status == Status::NotFound { Ok(None) } else { Err(status) })?
        else {
            return Ok(None);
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
            0..130 => self.put(retained, key),
            130..170 => {
                if !self
                    .store
                    .turn(namespace(retained), self.now)
                    .unwrap()
                    .remove(&[key])
                    .is_failure()
                {
                    Self::expect_gone(self.model.get_mut(&(retained, key)).unwrap());
                }
            }
            170..220 => {
                let found = self.get(retained, key);
                let expected = self.model[&(retained, key)].now;
                assert!(
                    found == Ok(expected) || (found == Ok(None) && !retained),
                    "{found:?} for {expected:?}"
                );
            }
            220 => {
                self.store.turn(namespace(retained), self.now).unwrap().clear(self.rng.bool());
                self.model
                    .iter_mut()
                    .filter(|((kind, _), _)| *kind == retained)
                    .for_each(|(_, expected)| Self::expect_gone(expected));
            }
            221..225 => {
                let disk = &self.disks[self.rng.usize(..self.disks.len())];
                disk.fail_after(self.rng.bool().then(|| self.rng.usize(..20)));
            }
            225 => self.change_settings(),
            226..230 => self.check_accounts(),
            _ => self.step(),
        }
        self.acknowledge();
    }

    /// Stops every disk at some point of its next round, and starts again.
    fn crash(&mut self) {
        for disk in &self.disks {
            disk.platter.lock().fuse.get_or_insert(self.rng.usize(..12));
        }
        let mut earlier_files = Vec::new();
        for (at, (volume, plan)) in self.volumes.iter_mut().enumerate() {
            if let Some(mut plan) = plan.take().or_else(|| self.store.plan_round(at, self.now).ok())
            {
                // The crash may come before the index has this round.
                let index = volume.medium.index_dir().filter(|_| self.rng.bool());
                earlier_files.extend(index.iter().flat_map(|dir| files_under(dir)));
                let _ = volume.run(&mut plan);
            }
        }
        self.volumes.clear();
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
        let flags = self.store.crash_flags();
        self.store.acknowledge_crash_flags();
        // A superblock that is torn within its sector looks just like a damaged one.
        assert!(!flags.damaged || self.sector_bytes == 1, "a crash is taken for damage");
        for ((retained, key), before) in self.model.clone() {
            let found = self.get(retained, key).unwrap();
            assert!(
                before.after_crash.contains(&found) || (found.is_none() && !retained),
                "key {key} has {found:?}: {before:?}"
            );
            let acknowledged = retained && before.once_settled.is_none() && before.now.is_some();
            assert!(
                found.is_some() || !acknowledged || flags.unwritten,
                "key {key} is lost unnoticed"
            );
            self.survivors += u32::from(found.is_some());
            let durable = before.durable && before.once_settled.is_none();
            // Two records of the key may be on disk until the loser has been killed.
            let once_settled =
                Some([found].into_iter().chain((!durable).then_some(None)).collect());
            self.model.insert(
                (retained, key),
                Expectation { now: found, durable, once_settled, ..before },
            );
        }
    }
}

#[test]
fn crashes_give_no_wrong_byte_revive_nothing_and_lose_no_durable_put() {
    let scratch = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    let seeds = std::env::var("TENSORTIER_TEST_SEEDS").map_or(100, |count| count.parse().unwrap());
    let mut survivors = 0;
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut world = World::new(seed, scratch.path());
        world.start();
        for _ in 0..6 {
            (0..world.rng.usize(..600)).for_each(|_| world.act());
            world.crash();
        }
        survivors += u64::from(world.survivors);
    }
    assert!(survivors > 50 * seeds, "too little reached the disks for this to prove anything");
}

/// A store whose disk hangs for good.
fn on_hanging_disk() -> Arc<Storage> {
    let disk = Arc::new(FakeDisk::default());
    let settings = FileSettings {
        paths: vec![PathBuf::new()],
        capacity_bytes: 8 << 20,
        ..FileSettings::default()
    };
    let media = Some((&settings, vec![Ok(disk.clone() as _)]));
    let storage =
        Storage::on_media(Arena::new(DRAM_BYTES).unwrap(), (1000, u64::MAX), None, media, None)
            .unwrap();
    std::mem::forget(disk.gate.write());
    storage
}

async fn put(storage: &Storage, namespace: Namespace<'_>, key: &[u8], durable: bool) {
    let minute = Duration::from_secs(60);
    let block = storage.reserve(namespace, key, 128 << 10, minute).await.unwrap();
    let value = Value { block: block.freeze(), layout: Layout::default(), checksum: 0 };
    let terms = WriteOptions { durable, ..WriteOptions::default() };
    let commit = storage.persist(namespace, minute, |turn| turn.commit(key, value.clone(), terms));
    assert_eq!(commit.await, Ok(Some(Status::Ok)));
}

#[tokio::test]
async fn a_store_that_flushes_refuses_a_copy_without_waiting_for_the_disk() {
    let storage = on_hanging_disk();
    put(&storage, RETAINED, b"unwritten", false).await;
    assert_eq!(storage.flush(Duration::ZERO).await, 1);
    let reserved = storage.reserve_for_copy(RETAINED, b"late", 100, Duration::from_secs(1)).await;
    assert_eq!(reserved.err(), Some(Status::Unavailable));
}

#[tokio::test]
async fn cache_puts_go_on_while_the_disk_hangs() {
    let storage = on_hanging_disk();
    for key in 0..2000u32 {
        put(&storage, CACHE, &key.to_le_bytes(), false).await;
    }
    put(&storage, CACHE, b"durable", true).await;
    assert_eq!(
        storage.wait_durable(CACHE, &[b"durable"], Duration::from_millis(10)).await,
        [false]
    );
    let counters = storage.stats().await.counters;
    assert!(counters.file_writes == 0 && counters.spill_drops > 1990, "{counters:?}");
}

#[test]
fn an_index_may_lack_only_an_unsettled_round_whose_intent_is_known() {
    use catalog::{Catalog, Edits};
    let dir = tempfile::tempdir().unwrap();
    Catalog::create(dir.path(), 7).unwrap().commit(4, &[], Edits::default(), 0).unwrap();
    for (round, settled, known, usable) in
        [(5, 4, true, true), (5, 4, false, false), (5, 5, true, false), (6, 4, true, false)]
    {
        let state = format::Superblock { volume: 7, round, settled, ..Default::default() };
        let page = state.with_intent(Default::default(), [8192].into_iter()).unwrap();
        let intent = format::Intent::after_superblock(&page).filter(|_| known);
        let _ = std::fs::remove_file(dir.path().join("opening"));
        // sled's threads may hold its lock for a moment after it is dropped.
        std::fs::File::open(dir.path().join("db")).unwrap().lock().unwrap();
        let doubtful = Catalog::load(dir.path(), &state, intent, 0).ok().map(|(_, it)| it.doubtful);
        assert_eq!(doubtful, usable.then(|| [8192].into()));
    }
}

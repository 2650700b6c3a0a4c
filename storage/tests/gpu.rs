//! The store's decisions about the GPU tier, with the test as its mover and its memory.

use std::collections::HashMap;
use std::time::Duration;
use tensortier_common::gpu::Placement;
use tensortier_common::wire::{Extent, GetItem, WriteOptions};
use tensortier_common::{Layout, NamespaceKind, Status, Tier};
use tensortier_storage::*;

const CACHE: Namespace = Namespace { name: "cache", kind: NamespaceKind::Cache };
const RETAINED: Namespace = Namespace { name: "retained", kind: NamespaceKind::Retained };
const ME: Owner = Owner(1);
const PAGE: u64 = PAGE_BYTES;

/// A value's content is one number, which is its checksum too.
struct Bench {
    store: Store,
    namespace: Namespace<'static>,
    /// By the offset of each 256 bytes.
    memory: HashMap<u64, u32>,
    failing: bool,
}

fn slots(extents: impl Iterator<Item = Extent>) -> impl Iterator<Item = u64> {
    extents.flat_map(|extent| (extent.offset..extent.offset + extent.len).step_by(256))
}

impl Bench {
    fn new(gpu_pages: u64, dram_pages: u64, max_objects: u32) -> Self {
        let mut store = Store::new(Pool::new(dram_pages * PAGE), max_objects);
        store.add_gpu(Pool::on_simulated_gpu(gpu_pages * PAGE), max_objects);
        Self { store, namespace: CACHE, memory: HashMap::new(), failing: false }
    }

    fn turn(&mut self) -> StoreGuard<'_> {
        self.store.turn(self.namespace, Timestamp::default()).unwrap()
    }

    fn fill(&mut self, extents: impl Iterator<Item = Extent>, content: u32) {
        self.memory.extend(slots(extents).map(|slot| (slot, content)));
    }

    fn content(&self, block: &Block) -> u32 {
        let content = self.memory[&slots(block.shared_extents()).next().unwrap()];
        assert!(slots(block.shared_extents()).all(|slot| self.memory[&slot] == content));
        content
    }

    fn run(&mut self, moves: Vec<Move>) {
        let copy = |next: &Move| {
            let content = Some(self.content(&next.from.block)).filter(|_| !self.failing);
            self.fill(next.to.shared_extents(), content.unwrap_or(0));
            content
        };
        let results = moves.iter().map(copy).collect();
        self.store.finish_moves(moves, results, Timestamp::default());
    }

    fn settle(&mut self) {
        while self.store.has_moves() {
            let moves = self.store.take_moves(Timestamp::default());
            self.run(moves);
        }
    }

    fn try_put(&mut self, key: &str, len: u64, content: u32) -> Result<Status, WouldBlock> {
        let block = match self.turn().admit_to_gpu(key.as_bytes(), len, false)? {
            Admission::Reserved(block) => block,
            Admission::Settled(status) => return Ok(status),
        };
        self.fill(block.shared_extents(), content);
        let checksum = if block.is_on_gpu() { 0 } else { content };
        let value = Value { block: block.freeze(), layout: Layout::default(), checksum };
        self.turn().commit(key.as_bytes(), value, WriteOptions::default())
    }

    fn try_get(&mut self, key: &str, placement: Placement) -> Result<Lookup, WouldBlock> {
        let item = GetItem { placement, ..GetItem::any(key.as_bytes()) };
        let lookup = self.turn().get(&item, |_| true)?.unwrap();
        if placement != Placement::Host {
            self.turn().raise(key.as_bytes())?;
        }
        Ok(lookup)
    }

    /// Only the node's own copies may put a call off.
    fn persist<R>(&mut self, mut attempt: impl FnMut(&mut Self) -> Result<R, WouldBlock>) -> R {
        (0..100).find_map(|_| attempt(self).inspect_err(|_| self.settle()).ok()).unwrap()
    }

    fn put(&mut self, keys: &str, pages: u64) {
        for key in keys.chars() {
            let status =
                self.persist(|bench| bench.try_put(&key.to_string(), pages * PAGE, key.into()));
            assert_eq!(status, Status::Ok);
        }
    }

    fn get(&mut self, key: &str, placement: Placement) -> Option<Value> {
        let lookup = self.persist(|bench| bench.try_get(key, placement));
        self.settle();
        outcome(&lookup).unwrap().ok()
    }

    /// For each key, the first letter of its tier.
    fn tiers(&mut self, keys: &str) -> String {
        let tier = |key: char| self.turn().stat(key.to_string().as_bytes()).map(|stat| stat.tier);
        keys.chars().map(tier).map(|tier| tier.map_or("-", |tier| &tier.name()[..1])).collect()
    }
}

fn outcome(lookup: &Lookup) -> Option<Result<Value, Status>> {
    match lookup {
        Lookup::Ready(value) => Some(value.clone()),
        Lookup::Cold(loading) => loading.outcome(),
    }
}

#[test]
fn the_oldest_unpinned_value_is_demoted_and_a_device_get_promotes() {
    let mut bench = Bench::new(3, 3, 100);
    bench.put("abc", 1);
    assert_eq!(bench.store.stats().tiers[&Tier::Dram].used_bytes, 0);
    bench.turn().pin(b"a", ME, Duration::from_secs(1));
    assert!(bench.get("b", Placement::Ipc).unwrap().block.is_on_gpu());
    bench.put("d", 1);
    assert_eq!(bench.tiers("abcd"), "ggdg");
    assert_eq!(bench.get("c", Placement::Host).unwrap().checksum, u32::from('c'));
    assert_eq!(bench.tiers("abcd"), "ggdg");
    assert!(!bench.get("c", Placement::Ipc).unwrap().block.is_on_gpu());
    assert_eq!(bench.tiers("abcd"), "gdgg");
    bench.turn().unpin(b"a", ME);
    bench.put("ef", 1);
    assert_eq!(bench.tiers("abcdef"), "ddgdgg", "DRAM gives up its spare copy of c first");
}

#[test]
fn pins_hold_at_most_half_of_the_gpu_and_lose_no_value() {
    let mut bench = Bench::new(4, 12, 100);
    bench.put("abcd", 1);
    for key in [b"a", b"b", b"c", b"d"] {
        assert_eq!(bench.turn().pin(key, ME, Duration::from_secs(1)), Status::Ok);
    }
    bench.put("efghijklmnopqrstuvwxyz", 1);
    assert_eq!(bench.tiers("abcdyz"), "ddgggg");
}

#[test]
fn a_get_is_a_miss_of_each_tier_above_its_value() {
    let mut bench = Bench::new(1, 3, 100);
    bench.put("ab", 1);
    for key in ["a", "a", "a", "b", "b", "absent"] {
        bench.get(key, if key == "b" { Placement::Ipc } else { Placement::Host });
    }
    let tiers = bench.store.stats().tiers;
    assert_eq!(Vec::from_iter(tiers.values().map(|it| (it.hits, it.misses))), [(2, 4), (3, 1)]);
}

#[test]
fn a_quota_counts_a_value_once_and_evicts_from_every_tier() {
    let mut bench = Bench::new(2, 10, 100);
    bench.store.set_quotas(&[(CACHE.name.into(), 3 * PAGE)].into());
    bench.put("abc", 1);
    bench.get("a", Placement::Ipc).unwrap();
    assert_eq!(bench.tiers("abc"), "gdg");
    bench.put("de", 1);
    assert_eq!(bench.tiers("abcde"), "d--gg");
}

#[test]
fn what_the_tier_cannot_take_goes_to_dram_and_evicts_nothing() {
    let mut bench = Bench::new(3, 100, 100);
    bench.put("ab", 1);
    bench.put("c", 4);
    bench.turn().pin(b"a", ME, Duration::from_secs(1));
    bench.put("d", 3);
    assert!(!bench.get("c", Placement::Ipc).unwrap().block.is_on_gpu());
    assert_eq!(bench.tiers("abcd"), "ggdd");
}

#[test]
fn a_retained_value_keeps_its_place_in_dram() {
    let mut bench = Bench::new(2, 2, 100);
    bench.namespace = RETAINED;
    bench.put("ab", 1);
    bench.get("a", Placement::Ipc).unwrap();
    assert_eq!(bench.try_put("c", PAGE, 1), Ok(Status::Full));
    bench.failing = true;
    assert!(bench.get("a", Placement::Host).is_some() && bench.get("b", Placement::Ipc).is_some());
    assert_eq!(bench.tiers("ab"), "gd");
}

#[test]
fn a_copy_that_fails_or_has_changed_is_a_miss() {
    let mut bench = Bench::new(3, 1, 100);
    bench.put("abc", 1);
    bench.get("a", Placement::Host).unwrap();
    bench.get("b", Placement::Host).unwrap();
    let damaged = bench.get("a", Placement::Ipc).unwrap().block;
    bench.fill(damaged.shared_extents(), 7);
    assert!(bench.get("a", Placement::Host).is_none());
    bench.failing = true;
    assert!(bench.get("c", Placement::Device).is_none());
    let counters = bench.store.stats().counters;
    assert_eq!((counters.checksum_failures, counters.gpu_errors), (1, 1));
    assert_eq!(bench.tiers("abc"), "-g-");
}

#[test]
fn no_order_of_calls_and_copies_gives_a_wrong_value_or_leaks() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut bench = Bench::new(rng.u64(1..40), rng.u64(4..40), rng.u32(2..20));
        let mut model = HashMap::new();
        let mut lookups = Vec::new();
        let mut batches = Vec::new();
        for content in 1..400 {
            bench.namespace = if rng.u8(..4) == 0 { RETAINED } else { CACHE };
            bench.failing = rng.u8(..20) == 0;
            let key = rng.u8(..16).to_string();
            let name = (bench.namespace.name, key.clone());
            match rng.u8(..20) {
                0..5 if bench.try_put(&key, rng.u64(1..4 * PAGE), content) == Ok(Status::Ok) => {
                    model.insert(name, content);
                }
                5..10 => {
                    let placement =
                        rng.choice([Placement::Host, Placement::Device, Placement::Ipc]).unwrap();
                    let must_hit = name.0 == RETAINED.name && model.contains_key(&name);
                    let lookup = bench.try_get(&key, placement);
                    lookups
                        .extend(lookup.map(|lookup| {
                            (lookup, model.get(&name).copied(), must_hit, placement)
                        }));
                }
                10 => _ = (bench.turn().remove(key.as_bytes()), model.remove(&name)),
                11 => _ = bench.turn().pin(key.as_bytes(), ME, Duration::from_secs(1)),
                12 | 13 => _ = bench.turn().unpin(key.as_bytes(), ME),
                14..16 => batches.push(bench.store.take_moves(Timestamp::default())),
                16..19 if !batches.is_empty() => {
                    bench.run(batches.swap_remove(rng.usize(..batches.len())))
                }
                19 => {
                    let quota = rng.bool().then(|| (CACHE.name.into(), rng.u64(PAGE..30 * PAGE)));
                    bench.store.set_quotas(&quota.into_iter().collect());
                    bench.store.set_policy(rng.choice(Policy::ALL).unwrap());
                }
                _ => {}
            }
            lookups.retain(|(lookup, expected, must_hit, placement)| {
                match outcome(lookup) {
                    None => return true,
                    Some(Err(status)) => assert!(status == Status::NotFound && !must_hit, "{seed}"),
                    Some(Ok(Value { block, checksum, .. })) => {
                        assert_eq!(Some(bench.content(&block)), *expected, "{seed}");
                        let sound = if block.is_on_gpu() {
                            *placement == Placement::Ipc
                        } else {
                            Some(checksum) == *expected
                        };
                        assert!(sound, "{seed}");
                    }
                }
                // A reader may hold its pages for a while.
                rng.bool()
            });
        }
        batches.into_iter().for_each(|moves| bench.run(moves));
        bench.settle();
        assert!(lookups.drain(..).all(|(lookup, ..)| outcome(&lookup).is_some()), "{seed}");
        for namespace in [RETAINED, CACHE] {
            bench.namespace = namespace;
            bench.turn().clear(false);
        }
        while !bench.store.tidy(Timestamp::default()) {}
        let stats = bench.store.stats();
        assert!(stats.tiers.values().all(|tier| tier.used_bytes + tier.objects == 0), "{seed}");
        bench.put("a", 1);
        assert_eq!(bench.tiers("a"), "g", "{seed}");
    }
}

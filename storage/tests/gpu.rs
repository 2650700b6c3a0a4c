//! The store's decisions about the GPU tier, with the test as its mover and its memory.

use std::collections::HashMap;
use std::time::Duration;
use tensortier_common::gpu::{Locality, Placement, find_pool};
use tensortier_common::wire::{Extent, GetItem, PutItem, WriteOptions};
use tensortier_common::{Layout, NamespaceKind, Status, Tier};
use tensortier_storage::*;

const CACHE: Namespace = Namespace { name: "cache", kind: NamespaceKind::Cache };
const RETAINED: Namespace = Namespace { name: "retained", kind: NamespaceKind::Retained };
const ME: Owner = Owner(1);
const PAGE: u64 = PAGE_BYTES;

/// A value's content is one number, which is its checksum too.
struct Fixture {
    store: Store,
    namespace: Namespace<'static>,
    /// By the offset of each 256 bytes.
    memory: HashMap<u64, u32>,
    failing: bool,
    locality: Locality,
}

fn slots(extents: impl Iterator<Item = Extent>) -> impl Iterator<Item = u64> {
    extents.flat_map(|extent| (extent.offset..extent.offset + extent.len).step_by(256))
}

impl Fixture {
    fn new(gpu_pages: u64, dram_pages: u64, max_objects: u32) -> Self {
        Self::with_gpus(1, gpu_pages, dram_pages, max_objects)
    }

    fn with_gpus(count: u8, gpu_pages: u64, dram_pages: u64, max_objects: u32) -> Self {
        let mut store = Store::new(Pool::new(dram_pages * PAGE), max_objects);
        let pools = (0..count).map(|number| Pool::on_simulated_gpu(number, gpu_pages * PAGE));
        store.add_gpu(pools.collect(), max_objects);
        let locality = Locality::default();
        Self { store, namespace: CACHE, locality, memory: HashMap::new(), failing: false }
    }

    fn guard(&mut self) -> StoreGuard<'_> {
        let mut guard = self.store.guard(self.namespace, Timestamp::default()).unwrap();
        guard.set_locality(self.locality);
        guard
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
        let item = PutItem {
            key: key.as_bytes(),
            len,
            layout: Layout::default(),
            placement: Placement::Ipc,
        };
        let block = match self.guard().admit_item(&item, false, false)? {
            Admission::Reserved(block) => block,
            Admission::Decided(status) => return Ok(status),
        };
        self.fill(block.shared_extents(), content);
        let checksum = if block.is_on_gpu() { 0 } else { content };
        let value = Value { block: block.freeze(), layout: Layout::default(), checksum };
        self.guard().commit(key.as_bytes(), value, WriteOptions::default())
    }

    fn try_get(&mut self, key: &str, placement: Placement) -> Result<Lookup, WouldBlock> {
        let item = GetItem { placement, ..GetItem::any(key.as_bytes()) };
        let lookup = self.guard().get(&item, |_| true)?.unwrap();
        if placement != Placement::Host {
            self.guard().promote(key.as_bytes())?;
        }
        Ok(lookup)
    }

    /// Only the node's own copies may put a call off.
    fn retry<R>(&mut self, mut attempt: impl FnMut(&mut Self) -> Result<R, WouldBlock>) -> R {
        (0..100).find_map(|_| attempt(self).inspect_err(|_| self.settle()).ok()).unwrap()
    }

    fn put(&mut self, keys: &str, pages: u64) {
        for key in keys.chars() {
            let status =
                self.retry(|fixture| fixture.try_put(&key.to_string(), pages * PAGE, key.into()));
            assert_eq!(status, Status::Ok);
        }
    }

    fn get(&mut self, key: &str, placement: Placement) -> Option<Value> {
        let lookup = self.retry(|fixture| fixture.try_get(key, placement));
        self.settle();
        outcome(&lookup).unwrap().ok()
    }

    /// For each key, the first letter of its tier.
    fn tiers(&mut self, keys: &str) -> String {
        let tier = |key: char| self.guard().stat(key.to_string().as_bytes()).map(|stat| stat.tier);
        keys.chars().map(tier).map(|tier| tier.map_or("-", |tier| &tier.name()[..1])).collect()
    }
}

fn outcome(lookup: &Lookup) -> Option<Result<Value, Status>> {
    match lookup {
        Lookup::Ready(value) => Some(value.clone()),
        Lookup::Loading(loading) => loading.outcome(),
    }
}

#[test]
fn each_gpu_has_its_own_pool_and_a_client_that_cannot_open_one_reads_from_dram() {
    let mut node = Fixture::with_gpus(2, 2, 16, 100);
    let pool_of = |node: &mut Fixture, key: &str| {
        let value = node.get(key, Placement::Ipc).unwrap();
        assert_eq!(node.content(&value.block), u32::from(key.as_bytes()[0]));
        find_pool(value.block.shared_extents().next().unwrap().offset).map(|(pool, _)| pool)
    };
    node.put("ab", 1);
    node.locality.gpu_pool = 1;
    node.put("cde", 1);
    assert_eq!(node.tiers("abcde"), "ggdgg", "a full pool makes room in itself");
    assert_eq!(["a", "e"].map(|key| pool_of(&mut node, key)), [Some(0), Some(1)]);
    node.locality.unopened_pools = 0b01;
    assert_eq!(["a", "e"].map(|key| pool_of(&mut node, key)), [None, Some(1)]);
    node.store.check();
}

#[test]
fn the_oldest_unpinned_value_is_demoted_and_a_device_get_promotes() {
    let mut fixture = Fixture::new(3, 3, 100);
    fixture.put("abc", 1);
    assert_eq!(fixture.store.stats().tiers[&Tier::Dram].used_bytes, 0);
    fixture.guard().pin(b"a", ME, Duration::from_secs(1));
    assert!(fixture.get("b", Placement::Ipc).unwrap().block.is_on_gpu());
    fixture.put("d", 1);
    assert_eq!(fixture.tiers("abcd"), "ggdg");
    assert_eq!(fixture.get("c", Placement::Host).unwrap().checksum, u32::from('c'));
    assert_eq!(fixture.tiers("abcd"), "ggdg");
    assert!(!fixture.get("c", Placement::Ipc).unwrap().block.is_on_gpu());
    assert_eq!(fixture.tiers("abcd"), "gdgg");
    fixture.guard().unpin(b"a", ME);
    fixture.put("ef", 1);
    assert_eq!(fixture.tiers("abcdef"), "ddgdgg", "DRAM gives up its spare copy of c first");
}

#[test]
fn a_prompt_leaves_the_gpu_and_then_dram_from_its_tail() {
    for policy in Policy::ALL {
        let mut fixture = Fixture::new(4, 2, 100);
        fixture.store.set_policy(policy);
        fixture.guard().create_namespace().unwrap();
        fixture.guard().use_prefix(&[b"a", b"b", b"c", b"d"], &[]);
        fixture.put("abcdx", 1);
        assert_eq!(fixture.tiers("abcd"), "gggd");
        fixture.put("yz", 1);
        assert_eq!(fixture.tiers("abcd"), "gdd-");
    }
}

#[test]
fn pins_hold_at_most_half_of_the_gpu_and_lose_no_value() {
    let mut fixture = Fixture::new(4, 12, 100);
    fixture.put("abcd", 1);
    for key in [b"a", b"b", b"c", b"d"] {
        assert_eq!(fixture.guard().pin(key, ME, Duration::from_secs(1)), Status::Ok);
    }
    fixture.put("efghijklmnopqrstuvwxyz", 1);
    assert_eq!(fixture.tiers("abcdyz"), "ddgggg");
}

#[test]
fn a_get_is_a_miss_of_each_tier_above_its_value() {
    let mut fixture = Fixture::new(1, 3, 100);
    fixture.put("ab", 1);
    for key in ["a", "a", "a", "b", "b", "absent"] {
        fixture.get(key, if key == "b" { Placement::Ipc } else { Placement::Host });
    }
    let tiers = fixture.store.stats().tiers;
    assert_eq!(Vec::from_iter(tiers.values().map(|it| (it.hits, it.misses))), [(2, 4), (3, 1)]);
}

#[test]
fn a_quota_counts_a_value_once_and_evicts_from_every_tier() {
    let mut fixture = Fixture::new(2, 10, 100);
    fixture.store.set_quotas(&[(CACHE.name.into(), 3 * PAGE)].into());
    fixture.put("abc", 1);
    fixture.get("a", Placement::Ipc).unwrap();
    assert_eq!(fixture.tiers("abc"), "gdg");
    fixture.put("de", 1);
    assert_eq!(fixture.tiers("abcde"), "d--gg");
}

#[test]
fn what_the_tier_cannot_take_goes_to_dram_and_evicts_nothing() {
    let mut fixture = Fixture::new(3, 100, 100);
    fixture.put("ab", 1);
    fixture.put("c", 4);
    fixture.guard().pin(b"a", ME, Duration::from_secs(1));
    fixture.put("d", 3);
    assert!(!fixture.get("c", Placement::Ipc).unwrap().block.is_on_gpu());
    assert_eq!(fixture.tiers("abcd"), "ggdd");
}

#[test]
fn a_retained_value_keeps_its_place_in_dram() {
    let mut fixture = Fixture::new(2, 2, 100);
    fixture.namespace = RETAINED;
    fixture.put("ab", 1);
    fixture.get("a", Placement::Ipc).unwrap();
    assert_eq!(fixture.try_put("c", PAGE, 1), Ok(Status::Full));
    fixture.failing = true;
    assert!(
        fixture.get("a", Placement::Host).is_some() && fixture.get("b", Placement::Ipc).is_some()
    );
    assert_eq!(fixture.tiers("ab"), "gd");
}

#[test]
fn a_copy_that_fails_or_has_changed_is_a_miss() {
    let mut fixture = Fixture::new(3, 1, 100);
    fixture.put("abc", 1);
    fixture.get("a", Placement::Host).unwrap();
    fixture.get("b", Placement::Host).unwrap();
    let damaged = fixture.get("a", Placement::Ipc).unwrap().block;
    fixture.fill(damaged.shared_extents(), 7);
    assert!(fixture.get("a", Placement::Host).is_none());
    fixture.failing = true;
    assert!(fixture.get("c", Placement::Device).is_none());
    let counters = fixture.store.stats().counters;
    assert_eq!((counters.checksum_failures, counters.gpu_errors), (1, 1));
    assert_eq!(fixture.tiers("abc"), "-g-");
}

#[test]
fn no_order_of_calls_and_copies_gives_a_wrong_value_or_leaks() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut fixture = Fixture::new(rng.u64(1..40), rng.u64(4..40), rng.u32(2..20));
        let mut model = HashMap::new();
        let mut lookups = Vec::new();
        let mut batches = Vec::new();
        for content in 1..400 {
            fixture.namespace = if rng.u8(..4) == 0 { RETAINED } else { CACHE };
            fixture.failing = rng.u8(..20) == 0;
            let key = rng.u8(..16).to_string();
            let name = (fixture.namespace.name, key.clone());
            match rng.u8(..20) {
                0..5 if fixture.try_put(&key, rng.u64(1..4 * PAGE), content) == Ok(Status::Ok) => {
                    model.insert(name, content);
                }
                5..10 => {
                    let placement =
                        rng.choice([Placement::Host, Placement::Device, Placement::Ipc]).unwrap();
                    let must_hit = name.0 == RETAINED.name && model.contains_key(&name);
                    let lookup = fixture.try_get(&key, placement);
                    lookups
                        .extend(lookup.map(|lookup| {
                            (lookup, model.get(&name).copied(), must_hit, placement)
                        }));
                }
                10 => _ = (fixture.guard().remove(key.as_bytes()), model.remove(&name)),
                11 => _ = fixture.guard().pin(key.as_bytes(), ME, Duration::from_secs(1)),
                12 | 13 => _ = fixture.guard().unpin(key.as_bytes(), ME),
                14..16 => batches.push(fixture.store.take_moves(Timestamp::default())),
                16..19 if !batches.is_empty() => {
                    fixture.run(batches.swap_remove(rng.usize(..batches.len())))
                }
                19 => {
                    let quota = rng.bool().then(|| (CACHE.name.into(), rng.u64(PAGE..30 * PAGE)));
                    fixture.store.set_quotas(&quota.into_iter().collect());
                    fixture.store.set_policy(rng.choice(Policy::ALL).unwrap());
                }
                _ => {}
            }
            fixture.store.check();
            lookups.retain(|(lookup, expected, must_hit, placement)| {
                match outcome(lookup) {
                    None => return true,
                    Some(Err(status)) => assert!(status == Status::NotFound && !must_hit, "{seed}"),
                    Some(Ok(Value { block, checksum, .. })) => {
                        assert_eq!(Some(fixture.content(&block)), *expected, "{seed}");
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
        batches.into_iter().for_each(|moves| fixture.run(moves));
        fixture.settle();
        assert!(lookups.drain(..).all(|(lookup, ..)| outcome(&lookup).is_some()), "{seed}");
        for namespace in [RETAINED, CACHE] {
            fixture.namespace = namespace;
            fixture.guard().clear(false);
        }
        while !fixture.store.clean_up(Timestamp::default()) {}
        let stats = fixture.store.stats();
        assert!(stats.tiers.values().all(|tier| tier.used_bytes + tier.objects == 0), "{seed}");
        fixture.put("a", 1);
        assert_eq!(fixture.tiers("a"), "g", "{seed}");
    }
}

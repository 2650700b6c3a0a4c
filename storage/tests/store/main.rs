//! The store's decisions, under virtual time.

mod holds;
mod policies;
mod quotas;
mod workloads;

use std::time::Duration;
use tensortier_common::wire::{GetItem, WriteOptions};
use tensortier_common::{Layout, LeaseId, NamespaceKind, Status, Tier};
use tensortier_storage::*;

const CACHE: Namespace = Namespace { name: "cache", kind: NamespaceKind::Cache };
const RETAINED: Namespace = Namespace { name: "retained", kind: NamespaceKind::Retained };
const ME: Owner = Owner(1);
const MINUTE: Duration = Duration::from_secs(60);
const PAGE: u64 = PAGE_BYTES;

struct Bench {
    store: Store,
    now: Timestamp,
    namespace: Namespace<'static>,
}

fn reserved(admission: Admission) -> tensortier_storage::Block {
    let Admission::Reserved(block) = admission else { panic!("no pages: {admission:?}") };
    block.freeze()
}

impl Bench {
    fn new(capacity: u64, max_objects: u32) -> Self {
        Self {
            store: Store::new(Pool::new(capacity), max_objects),
            now: Timestamp::default(),
            namespace: CACHE,
        }
    }

    fn turn(&mut self) -> StoreGuard<'_> {
        self.store.turn(self.namespace, self.now).unwrap()
    }

    fn try_put(
        &mut self,
        key: &str,
        len: u64,
        ttl: Option<Duration>,
    ) -> Result<Status, WouldBlock> {
        let mut turn = self.turn();
        match turn.admit(key.as_bytes(), len)? {
            Admission::Settled(status) => Ok(status),
            Admission::Reserved(block) => turn.commit(
                key.as_bytes(),
                Value { block: block.freeze(), layout: Layout::default(), checksum: 0 },
                WriteOptions { ttl, ..WriteOptions::default() },
            ),
        }
    }

    fn put(&mut self, key: &str, len: u64) -> Status {
        let attempts = std::iter::repeat_with(|| self.try_put(key, len, None));
        attempts.take(1000).find(|result| *result != Err(WouldBlock::Yield)).unwrap().unwrap()
    }

    fn get(&mut self, key: &str) -> Option<Value> {
        match self.turn().get(&GetItem::any(key.as_bytes()), |_| true) {
            Ok(Some(Lookup::Ready(value))) => value.ok(),
            other => panic!("{other:?}"),
        }
    }

    fn keys(&mut self) -> Vec<String> {
        let mut keys = Vec::new();
        let mut cursor = Some(0);
        while let Some(page) = cursor.map(|cursor| self.turn().list_up_to(b"", cursor, 5)) {
            assert!(page.keys.len() <= 5);
            keys.extend(page.keys.into_iter().map(|info| String::from_utf8(info.key).unwrap()));
            cursor = page.next;
        }
        keys.sort();
        keys
    }

    fn used_bytes(&mut self) -> u64 {
        while !self.store.tidy(self.now) {}
        self.store.stats().tiers[&Tier::Dram].used_bytes
    }
}

#[test]
fn evicts_the_least_recently_used_unpinned_entry() {
    for mut bench in [Bench::new(100 * PAGE, 2), Bench::new(2 * PAGE, 100)] {
        bench.put("a", PAGE);
        bench.put("b", PAGE);
        bench.get("a");
        bench.put("c", PAGE);
        assert_eq!(bench.keys(), ["a", "c"]);

        bench.turn().pin(b"c", ME, MINUTE);
        bench.get("a");
        bench.put("b", PAGE);
        assert_eq!(bench.keys(), ["b", "c"]);

        bench.turn().unpin(b"c", ME);
        bench.get("b");
        bench.put("a", PAGE);
        assert_eq!(bench.keys(), ["a", "b"]);
    }
}

#[test]
fn follows_a_plain_list_under_random_use_and_pins() {
    for seed in 0..50 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut bench = Bench::new(100 * PAGE, 6);
        let mut oldest_first: Vec<(String, u32)> = Vec::new();
        for _ in 0..1000 {
            let key = rng.u8(..12).to_string();
            let at = oldest_first.iter().position(|(held, _)| *held == key);
            let found = if at.is_some() { Status::Ok } else { Status::NotFound };
            match (rng.u8(..10), at) {
                (0..=3, Some(at)) => {
                    assert_eq!(bench.put(&key, 10), Status::Exists);
                    oldest_first[at..].rotate_left(1);
                }
                (0..=3, None) => {
                    let victim = oldest_first.iter().position(|(_, pins)| *pins == 0);
                    if let Some(victim) = victim.filter(|_| oldest_first.len() == 6) {
                        oldest_first.remove(victim);
                    }
                    let fits = oldest_first.len() < 6;
                    assert_eq!(bench.put(&key, 10), if fits { Status::Ok } else { Status::Full });
                    oldest_first.extend(fits.then_some((key, 0)));
                }
                (4, _) => {
                    assert_eq!(bench.get(&key).is_some(), at.is_some());
                    at.into_iter().for_each(|at| oldest_first[at..].rotate_left(1));
                }
                (5 | 6, _) => {
                    let pinned = oldest_first.iter().filter(|(_, pins)| *pins > 0).count();
                    let refused = pinned == 3 && at.is_some_and(|at| oldest_first[at].1 == 0);
                    let expected = if refused { Status::Full } else { found };
                    assert_eq!(bench.turn().pin(key.as_bytes(), ME, MINUTE), expected);
                    at.filter(|_| !refused).into_iter().for_each(|at| oldest_first[at].1 += 1);
                }
                (7 | 8, _) => {
                    let pinned = at.filter(|&at| oldest_first[at].1 > 0);
                    assert_eq!(
                        bench.turn().unpin(key.as_bytes(), ME) == Status::Ok,
                        pinned.is_some()
                    );
                    pinned.into_iter().for_each(|at| oldest_first[at].1 -= 1);
                }
                _ => {
                    assert_eq!(bench.turn().remove(key.as_bytes()), found);
                    at.map(|at| oldest_first.remove(at));
                }
            }
            let mut expected: Vec<_> = oldest_first.iter().map(|(key, _)| key.clone()).collect();
            expected.sort();
            assert_eq!(bench.keys(), expected, "seed {seed}");
        }
    }
}

#[test]
fn a_put_that_cannot_fit_is_refused_and_evicts_nothing() {
    let mut bench = Bench::new(4 * PAGE, 100);
    bench.namespace = RETAINED;
    bench.put("kept", 2 * PAGE);
    bench.namespace = CACHE;
    bench.put("pinned", PAGE);
    bench.put("loose", PAGE);
    bench.turn().pin(b"pinned", ME, MINUTE);
    assert_eq!(bench.put("wide", PAGE + 1), Status::Full);
    assert_eq!(bench.put("huge", 4 * PAGE + 1), Status::TooLarge);
    assert_eq!(bench.keys(), ["loose", "pinned"]);
    assert_eq!(bench.used_bytes(), 4 * PAGE);
}

#[test]
fn pins_end_with_their_time_or_their_owner() {
    let mut bench = Bench::new(2 * PAGE, 100);
    bench.put("a", PAGE);
    bench.turn().pin(b"a", ME, MINUTE);
    bench.turn().pin(b"a", ME, 3 * MINUTE);
    assert_eq!(bench.turn().unpin(b"a", Owner(2)), Status::NotFound);
    assert_eq!(bench.turn().unpin(b"a", ME), Status::Ok);
    bench.now = bench.now.after(2 * MINUTE);
    assert_eq!(bench.put("b", 2 * PAGE), Status::Full);
    let stats = bench.store.stats();
    assert_eq!((stats.pinned_bytes, stats.pins), (PAGE, 1));
    bench.now = bench.now.after(MINUTE);
    assert_eq!(bench.put("b", 2 * PAGE), Status::Ok);

    bench.put("c", PAGE);
    assert_eq!(bench.turn().pin(b"c", ME, MINUTE), Status::Ok);
    bench.store.depart(ME);
    assert_eq!(bench.put("d", 2 * PAGE), Status::Ok);
    assert_eq!(bench.store.stats().pinned_bytes, 0);
}

#[test]
fn values_expire_and_an_overwrite_sets_a_new_ttl() {
    let mut bench = Bench::new(1 << 30, 100_000);
    bench.namespace = RETAINED;
    for key in 0..10_000 {
        bench.try_put(&key.to_string(), 1, Some(MINUTE)).unwrap();
    }
    bench.put("0", 1);
    bench.now = bench.now.after(MINUTE);
    // More are due than one turn removes.
    assert!(bench.get("9999").is_none());
    assert_eq!(bench.keys(), ["0"]);
    assert_eq!(bench.used_bytes(), 256);
}

#[test]
fn readers_keep_pages_but_not_keys_and_puts_wait_for_them() {
    let mut bench = Bench::new(3 * PAGE, 100);
    bench.put("read", 2 * PAGE);
    bench.put("other", PAGE);
    let reader = bench.get("read").unwrap();
    assert_eq!(bench.turn().remove(b"read"), Status::Ok);
    bench.now = bench.now.after(1000 * MINUTE);
    assert_eq!(bench.try_put("new", 2 * PAGE, None), Err(WouldBlock::Transfers));
    assert_eq!(bench.keys(), ["other"]);
    drop(reader);
    assert_eq!(bench.put("new", 2 * PAGE), Status::Ok);
    assert_eq!(bench.keys(), ["new", "other"]);
}

#[test]
fn reports_the_longest_free_run() {
    let mut bench = Bench::new(7 * PAGE, 100);
    for key in ["a", "b", "c"] {
        bench.put(key, 2 * PAGE);
    }
    bench.turn().remove(b"a");
    assert_eq!(bench.store.stats().tiers[&Tier::Dram].largest_free_bytes, 2 * PAGE);
}

#[test]
fn one_turn_evicts_a_bounded_number() {
    let mut bench = Bench::new(10_000 * PAGE, 100_000);
    for key in 0..10_000 {
        bench.put(&key.to_string(), PAGE);
    }
    assert_eq!(bench.try_put("all", 10_000 * PAGE, None), Err(WouldBlock::Yield));
    assert!(bench.keys().len() > 7000);
    assert_eq!(bench.put("all", 10_000 * PAGE), Status::Ok);
}

#[test]
fn clearing_hides_at_once_and_frees_before_anything_is_evicted() {
    let mut bench = Bench::new(5001 * PAGE, 100_000);
    bench.put("bystander", PAGE);
    bench.namespace = RETAINED;
    for key in 0..5000 {
        bench.put(&key.to_string(), PAGE);
    }
    bench.turn().pin(b"7", ME, MINUTE);
    bench.turn().clear(false);
    assert!(bench.keys().is_empty());
    assert_eq!(bench.put("7", 5000 * PAGE), Status::Ok);

    let as_cache = Namespace { kind: NamespaceKind::Cache, ..RETAINED };
    let conflict = bench.store.turn(as_cache, bench.now).unwrap_err();
    assert_eq!(conflict, NamespaceError::Kind(NamespaceKind::Retained));
    bench.turn().clear(true);
    assert!(bench.store.turn(as_cache, bench.now).is_ok());
    bench.namespace = CACHE;
    assert_eq!((bench.keys(), bench.used_bytes()), (vec!["bystander".into()], PAGE));
}

#[test]
fn mixed_sizes_are_not_refused_below_95_percent() {
    let capacity = 1 << 30;
    let mut rng = fastrand::Rng::with_seed(12);
    let mut bench = Bench::new(capacity, 1_000_000);
    bench.namespace = RETAINED;
    let mut live = Vec::new();
    let mut stored = 0;
    let mut refusals = 0;
    for key in (0..100_000).map(|key| key.to_string()) {
        let len =
            if rng.u8(..100) < 91 { rng.u64(1..16 << 10) } else { rng.u64(10 << 20..12 << 20) };
        while bench.put(&key, len) == Status::Full {
            assert!(stored as f64 >= 0.95 * capacity as f64, "refused with {stored} bytes stored");
            let (victim, len): (String, u64) = live.swap_remove(rng.usize(..live.len()));
            bench.turn().remove(victim.as_bytes());
            stored -= len;
            refusals += 1;
        }
        live.push((key, len));
        stored += len;
    }
    assert!(refusals > 1000);
}

#[test]
fn a_slab_with_a_retained_value_is_no_room_for_a_large_one() {
    let mut bench = Bench::new(10 * PAGE, 100);
    for key in 0..8 {
        bench.namespace = RETAINED;
        bench.put(&key.to_string(), 100);
        bench.namespace = CACHE;
        bench.put(&key.to_string(), 3800);
    }
    assert_eq!((bench.put("large", 3 * PAGE), bench.keys().len()), (Status::Full, 8));
    assert_eq!(bench.put("large", 2 * PAGE), Status::Ok);
}

#[test]
fn a_lease_takes_its_values_with_it_a_ttl_after_its_last_renewal() {
    let mut bench = Bench::new(4000 * PAGE, 10_000);
    bench.namespace = RETAINED;
    let [short, long] = [MINUTE, 2 * MINUTE].map(|ttl| LeaseId::new(ttl, 7).unwrap());
    let put = |bench: &mut Bench, key: &str, lease| {
        let mut turn = bench.turn();
        let block = reserved(turn.admit(key.as_bytes(), PAGE).unwrap());
        let value = Value { block, layout: Layout::default(), checksum: 0 };
        let terms = WriteOptions { lease, ..WriteOptions::default() };
        assert_eq!(turn.commit(key.as_bytes(), value, terms), Ok(Status::Ok));
    };
    // More than one turn removes.
    (0..3000).for_each(|index| put(&mut bench, &index.to_string(), Some(short)));
    put(&mut bench, "0", None);
    put(&mut bench, "1", Some(long));
    bench.now = bench.now.after(100 * MINUTE);
    bench.store.age_leases(MINUTE);
    assert_eq!(bench.used_bytes(), 3000 * PAGE);
    assert_eq!(bench.store.renew_lease(short), Status::Ok);
    bench.store.age_leases(MINUTE);
    assert_eq!(bench.used_bytes(), 3000 * PAGE);
    assert_eq!(bench.store.renew_lease(long), Status::Ok);
    bench.store.age_leases(MINUTE);
    assert_eq!((bench.used_bytes(), bench.keys()), (2 * PAGE, vec!["0".into(), "1".into()]));
    assert_eq!(bench.store.renew_lease(short), Status::NotFound);
    put(&mut bench, "late", Some(short));
    bench.store.end_lease(long);
    assert_eq!((bench.used_bytes(), bench.keys()), (PAGE, vec!["0".into()]));
    assert!(!bench.store.age_leases(MINUTE), "nothing is left to keep a timer for");
}

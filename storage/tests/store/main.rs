//! The store's decisions, under virtual time.

mod engines;
mod numa;
mod pins;
mod policies;
mod prefixes;
mod quotas;
mod reserves;
mod workloads;

use std::collections::VecDeque;
use std::time::Duration;
use tensortier_common::wire::{GetItem, WriteOptions};
use tensortier_common::{Layout, LeaseId, NamespaceKind, Status, Tier};
use tensortier_storage::*;

const CACHE: Namespace = Namespace { name: "cache", kind: NamespaceKind::Cache };
const RETAINED: Namespace = Namespace { name: "retained", kind: NamespaceKind::Retained };
const ME: Owner = Owner(1);
const MINUTE: Duration = Duration::from_secs(60);
const PAGE: u64 = PAGE_BYTES;

struct Fixture {
    store: Store,
    now: Timestamp,
    namespace: Namespace<'static>,
}

fn reserved(admission: Admission) -> tensortier_storage::Block {
    let Admission::Reserved(block) = admission else { panic!("no pages: {admission:?}") };
    block.freeze()
}

impl Fixture {
    fn new(capacity: u64, max_objects: u32) -> Self {
        Self {
            store: Store::new(Pool::new(capacity), max_objects),
            now: Timestamp::default(),
            namespace: CACHE,
        }
    }

    fn guard(&mut self) -> StoreGuard<'_> {
        self.store.guard(self.namespace, self.now).unwrap()
    }

    fn try_put(
        &mut self,
        key: &str,
        len: u64,
        ttl: Option<Duration>,
    ) -> Result<Status, WouldBlock> {
        let mut guard = self.guard();
        match guard.admit(key.as_bytes(), len)? {
            Admission::Decided(status) => Ok(status),
            Admission::Reserved(block) => guard.commit(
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

    /// Gets as the engine does: through a reader, and under the store's lock if that cannot answer.
    fn get(&mut self, key: &str) -> Option<Value> {
        let item = GetItem::any(key.as_bytes());
        let mut lookups = VecDeque::new();
        let items = std::slice::from_ref(&item);
        let read = self.store.reader().get(
            self.namespace,
            items,
            self.now,
            |_| Ok(()),
            |_| true,
            &mut lookups,
        );
        self.store.finish_reading(&read.unwrap().0);
        let lookup = match lookups.pop_front() {
            Some(lookup) => Ok(Some(lookup)),
            None => self.guard().get(&item, |_| true),
        };
        match lookup {
            Ok(Some(Lookup::Ready(value))) => value.ok(),
            other => panic!("{other:?}"),
        }
    }

    /// Every test that looks at the keys also checks the store's totals.
    fn keys(&mut self) -> Vec<String> {
        self.store.check();
        let mut keys = Vec::new();
        let mut cursor = Some(0);
        while let Some(page) = cursor.map(|cursor| self.guard().list_up_to(b"", cursor, 5)) {
            assert!(page.keys.len() <= 5);
            keys.extend(page.keys.into_iter().map(|info| String::from_utf8(info.key).unwrap()));
            cursor = page.next;
        }
        keys.sort();
        keys
    }

    fn used_bytes(&mut self) -> u64 {
        while !self.store.clean_up(self.now) {}
        self.store.check();
        self.store.stats().tiers[&Tier::Dram].used_bytes
    }
}

#[test]
fn a_get_alone_frees_the_values_that_have_expired() {
    let pool = Pool::new(100 * PAGE);
    let mut fixture = Fixture { store: Store::new(pool.clone(), 100), ..Fixture::new(PAGE, 1) };
    fixture.try_put("brief", PAGE, Some(MINUTE)).unwrap();
    assert!(fixture.get("brief").is_some());
    fixture.now = fixture.now.after(2 * MINUTE);
    assert!(fixture.get("brief").is_none());
    assert_eq!(pool.used_bytes(), 0);
}

#[test]
fn a_namespace_lease_expires_a_tick_after_its_ttl_and_ends_with_its_namespace() {
    let mut fixture = Fixture::new(100 * PAGE, 100);
    fixture.store.renew_namespace_lease(CACHE.name, MINUTE);
    assert_eq!(fixture.store.age_namespace_leases(MINUTE), None, "there is no such namespace");
    fixture.put("a", PAGE);
    fixture.store.renew_namespace_lease(CACHE.name, MINUTE);
    assert_eq!(fixture.store.age_namespace_leases(MINUTE), Some(vec![]));
    assert_eq!(fixture.store.age_namespace_leases(MINUTE), Some(vec![CACHE.name.into()]));

    fixture.guard().clear(true);
    fixture.put("b", PAGE);
    assert_eq!(fixture.store.age_namespace_leases(MINUTE), None);
}

#[test]
fn evicts_the_least_recently_used_unpinned_entry() {
    for mut fixture in [Fixture::new(100 * PAGE, 2), Fixture::new(2 * PAGE, 100)] {
        fixture.put("a", PAGE);
        fixture.put("b", PAGE);
        fixture.get("a");
        fixture.put("c", PAGE);
        assert_eq!(fixture.keys(), ["a", "c"]);

        fixture.guard().pin(b"c", ME, MINUTE);
        fixture.get("a");
        fixture.put("b", PAGE);
        assert_eq!(fixture.keys(), ["b", "c"]);

        fixture.guard().unpin(b"c", ME);
        fixture.get("b");
        fixture.put("a", PAGE);
        assert_eq!(fixture.keys(), ["a", "b"]);
    }
}

#[test]
fn follows_a_plain_list_under_random_use_and_pins() {
    for seed in 0..50 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut fixture = Fixture::new(100 * PAGE, 6);
        let mut oldest_first: Vec<(String, u32)> = Vec::new();
        for _ in 0..1000 {
            let key = rng.u8(..12).to_string();
            let at = oldest_first.iter().position(|(held, _)| *held == key);
            let found = if at.is_some() { Status::Ok } else { Status::NotFound };
            match (rng.u8(..10), at) {
                (0..=3, Some(at)) => {
                    assert_eq!(fixture.put(&key, 10), Status::Exists);
                    oldest_first[at..].rotate_left(1);
                }
                (0..=3, None) => {
                    let victim = oldest_first.iter().position(|(_, pins)| *pins == 0);
                    if let Some(victim) = victim.filter(|_| oldest_first.len() == 6) {
                        oldest_first.remove(victim);
                    }
                    let fits = oldest_first.len() < 6;
                    assert_eq!(fixture.put(&key, 10), if fits { Status::Ok } else { Status::Full });
                    oldest_first.extend(fits.then_some((key, 0)));
                }
                (4, _) => {
                    assert_eq!(fixture.get(&key).is_some(), at.is_some());
                    at.into_iter().for_each(|at| oldest_first[at..].rotate_left(1));
                }
                (5 | 6, _) => {
                    let pinned = oldest_first.iter().filter(|(_, pins)| *pins > 0).count();
                    let refused = pinned == 3 && at.is_some_and(|at| oldest_first[at].1 == 0);
                    let expected = if refused { Status::Full } else { found };
                    assert_eq!(fixture.guard().pin(key.as_bytes(), ME, MINUTE), expected);
                    at.filter(|_| !refused).into_iter().for_each(|at| oldest_first[at].1 += 1);
                }
                (7 | 8, _) => {
                    let pinned = at.filter(|&at| oldest_first[at].1 > 0);
                    assert_eq!(
                        fixture.guard().unpin(key.as_bytes(), ME) == Status::Ok,
                        pinned.is_some()
                    );
                    pinned.into_iter().for_each(|at| oldest_first[at].1 -= 1);
                }
                _ => {
                    assert_eq!(fixture.guard().remove(key.as_bytes()), found);
                    at.map(|at| oldest_first.remove(at));
                }
            }
            let mut expected: Vec<_> = oldest_first.iter().map(|(key, _)| key.clone()).collect();
            expected.sort();
            assert_eq!(fixture.keys(), expected, "seed {seed}");
        }
    }
}

#[test]
fn a_put_that_cannot_fit_is_refused_and_evicts_nothing() {
    let mut fixture = Fixture::new(4 * PAGE, 100);
    fixture.namespace = RETAINED;
    fixture.put("kept", 2 * PAGE);
    fixture.namespace = CACHE;
    fixture.put("pinned", PAGE);
    fixture.put("loose", PAGE);
    fixture.guard().pin(b"pinned", ME, MINUTE);
    assert_eq!(fixture.put("wide", PAGE + 1), Status::Full);
    assert_eq!(fixture.put("huge", 4 * PAGE + 1), Status::TooLarge);
    assert_eq!(fixture.keys(), ["loose", "pinned"]);
    assert_eq!(fixture.used_bytes(), 4 * PAGE);
}

#[test]
fn pins_end_with_their_time_or_their_owner() {
    let mut fixture = Fixture::new(2 * PAGE, 100);
    fixture.put("a", PAGE);
    fixture.guard().pin(b"a", ME, MINUTE);
    fixture.guard().pin(b"a", ME, 3 * MINUTE);
    assert_eq!(fixture.guard().unpin(b"a", Owner(2)), Status::NotFound);
    assert_eq!(fixture.guard().unpin(b"a", ME), Status::Ok);
    fixture.now = fixture.now.after(2 * MINUTE);
    assert_eq!(fixture.put("b", 2 * PAGE), Status::Full);
    let stats = fixture.store.stats();
    assert_eq!((stats.pinned_bytes, stats.pins), (PAGE, 1));
    fixture.now = fixture.now.after(MINUTE);
    assert_eq!(fixture.put("b", 2 * PAGE), Status::Ok);

    fixture.put("c", PAGE);
    assert_eq!(fixture.guard().pin(b"c", ME, MINUTE), Status::Ok);
    fixture.store.end_pins(ME);
    assert_eq!(fixture.put("d", 2 * PAGE), Status::Ok);
    assert_eq!(fixture.store.stats().pinned_bytes, 0);
}

#[test]
fn values_expire_and_an_overwrite_sets_a_new_ttl() {
    let mut fixture = Fixture::new(1 << 30, 100_000);
    fixture.namespace = RETAINED;
    for key in 0..10_000 {
        fixture.try_put(&key.to_string(), 1, Some(MINUTE)).unwrap();
    }
    fixture.put("0", 1);
    fixture.now = fixture.now.after(MINUTE);
    // More are due than one call removes.
    assert!(fixture.get("9999").is_none());
    assert_eq!(fixture.keys(), ["0"]);
    assert_eq!(fixture.used_bytes(), 256);
}

#[test]
fn readers_keep_pages_but_not_keys_and_puts_wait_for_them() {
    let mut fixture = Fixture::new(3 * PAGE, 100);
    fixture.put("read", 2 * PAGE);
    fixture.put("other", PAGE);
    let reader = fixture.get("read").unwrap();
    assert_eq!(fixture.guard().remove(b"read"), Status::Ok);
    fixture.now = fixture.now.after(1000 * MINUTE);
    assert_eq!(fixture.try_put("new", 2 * PAGE, None), Err(WouldBlock::Transfers));
    assert_eq!(fixture.keys(), ["other"]);
    drop(reader);
    assert_eq!(fixture.put("new", 2 * PAGE), Status::Ok);
    assert_eq!(fixture.keys(), ["new", "other"]);
}

#[test]
fn reports_the_longest_free_run() {
    let mut fixture = Fixture::new(7 * PAGE, 100);
    for key in ["a", "b", "c"] {
        fixture.put(key, 2 * PAGE);
    }
    fixture.guard().remove(b"a");
    assert_eq!(fixture.store.stats().tiers[&Tier::Dram].largest_free_bytes, 2 * PAGE);
}

#[test]
fn one_call_evicts_a_bounded_number() {
    let mut fixture = Fixture::new(10_000 * PAGE, 100_000);
    for key in 0..10_000 {
        fixture.put(&key.to_string(), PAGE);
    }
    assert_eq!(fixture.try_put("all", 10_000 * PAGE, None), Err(WouldBlock::Yield));
    assert!(fixture.keys().len() > 7000);
    assert_eq!(fixture.put("all", 10_000 * PAGE), Status::Ok);
}

#[test]
fn clearing_hides_at_once_and_frees_before_anything_is_evicted() {
    let mut fixture = Fixture::new(5001 * PAGE, 100_000);
    fixture.put("bystander", PAGE);
    fixture.namespace = RETAINED;
    for key in 0..5000 {
        fixture.put(&key.to_string(), PAGE);
    }
    fixture.guard().pin(b"7", ME, MINUTE);
    fixture.guard().clear(false);
    assert!(fixture.keys().is_empty());
    assert_eq!(fixture.put("7", 5000 * PAGE), Status::Ok);

    let as_cache = Namespace { kind: NamespaceKind::Cache, ..RETAINED };
    let conflict = fixture.store.guard(as_cache, fixture.now).unwrap_err();
    assert_eq!(conflict, NamespaceError::Kind(NamespaceKind::Retained));
    fixture.guard().clear(true);
    assert!(fixture.store.guard(as_cache, fixture.now).is_ok());
    fixture.namespace = CACHE;
    assert_eq!((fixture.keys(), fixture.used_bytes()), (vec!["bystander".into()], PAGE));
}

#[test]
fn mixed_sizes_are_not_refused_below_95_percent() {
    let capacity = 1 << 30;
    let mut rng = fastrand::Rng::with_seed(12);
    let mut fixture = Fixture::new(capacity, 1_000_000);
    fixture.namespace = RETAINED;
    let mut live = Vec::new();
    let mut stored = 0;
    let mut refusals = 0;
    for key in (0..100_000).map(|key| key.to_string()) {
        let len =
            if rng.u8(..100) < 91 { rng.u64(1..16 << 10) } else { rng.u64(10 << 20..12 << 20) };
        while fixture.put(&key, len) == Status::Full {
            assert!(stored as f64 >= 0.95 * capacity as f64, "refused with {stored} bytes stored");
            let (victim, len): (String, u64) = live.swap_remove(rng.usize(..live.len()));
            fixture.guard().remove(victim.as_bytes());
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
    let mut fixture = Fixture::new(10 * PAGE, 100);
    for key in 0..8 {
        fixture.namespace = RETAINED;
        fixture.put(&key.to_string(), 100);
        fixture.namespace = CACHE;
        fixture.put(&key.to_string(), 3800);
    }
    assert_eq!((fixture.put("large", 3 * PAGE), fixture.keys().len()), (Status::Full, 8));
    assert_eq!(fixture.put("large", 2 * PAGE), Status::Ok);
}

#[test]
fn a_lease_takes_its_values_with_it_a_ttl_after_its_last_renewal() {
    let mut fixture = Fixture::new(4000 * PAGE, 10_000);
    fixture.namespace = RETAINED;
    let [short, long] = [MINUTE, 2 * MINUTE].map(|ttl| LeaseId::new(ttl, 7).unwrap());
    let put = |fixture: &mut Fixture, key: &str, lease| {
        let mut guard = fixture.guard();
        let block = reserved(guard.admit(key.as_bytes(), PAGE).unwrap());
        let value = Value { block, layout: Layout::default(), checksum: 0 };
        let options = WriteOptions { lease, ..WriteOptions::default() };
        assert_eq!(guard.commit(key.as_bytes(), value, options), Ok(Status::Ok));
    };
    // More than one call removes.
    (0..3000).for_each(|index| put(&mut fixture, &index.to_string(), Some(short)));
    put(&mut fixture, "0", None);
    put(&mut fixture, "1", Some(long));
    fixture.now = fixture.now.after(100 * MINUTE);
    fixture.store.age_leases(MINUTE);
    assert_eq!(fixture.used_bytes(), 3000 * PAGE);
    assert_eq!(fixture.store.renew_lease(short), Status::Ok);
    fixture.store.age_leases(MINUTE);
    assert_eq!(fixture.used_bytes(), 3000 * PAGE);
    assert_eq!(fixture.store.renew_lease(long), Status::Ok);
    fixture.store.age_leases(MINUTE);
    assert_eq!((fixture.used_bytes(), fixture.keys()), (2 * PAGE, vec!["0".into(), "1".into()]));
    assert_eq!(fixture.store.renew_lease(short), Status::NotFound);
    put(&mut fixture, "late", Some(short));
    fixture.store.end_lease(long);
    assert_eq!((fixture.used_bytes(), fixture.keys()), (PAGE, vec!["0".into()]));
    assert!(!fixture.store.age_leases(MINUTE), "nothing is left to keep a timer for");
}

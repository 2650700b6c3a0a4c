//! The caps on pins, and the index's budget.

use super::*;
use tensortier_common::limits::MAX_PINS_PER_KEY;

const OTHER: Namespace = Namespace { name: "other", kind: NamespaceKind::Cache };

impl Fixture {
    /// Returns how many of the keys were stored.
    fn put_many(&mut self, prefix: &str, count: usize, len: u64) -> usize {
        (0..count)
            .filter(|number| self.put(&format!("{prefix}{number}"), len) == Status::Ok)
            .count()
    }

    /// Returns how many keys of the namespace the owner could pin.
    fn pin_all(&mut self, owner: u64) -> usize {
        let keys = self.keys();
        let mut pin = |key: &&String| self.guard().pin(key.as_bytes(), Owner(owner), MINUTE);
        keys.iter().filter(|key| pin(key) == Status::Ok).count()
    }
}

#[test]
fn pins_take_a_share_of_whatever_bounds_the_cache() {
    let by_bytes = Fixture::new(120 * PAGE, 1000);
    let by_objects = Fixture::new(1000 * PAGE, 120);
    let mut by_quota = Fixture::new(1000 * PAGE, 1000);
    by_quota.set_quotas(&[(CACHE, 120 * PAGE)]);
    let beside_retained = [(900 * PAGE, 10_000), (10_000 * PAGE, 900)].map(|(bytes, objects)| {
        let mut fixture = Fixture::new(bytes, objects);
        fixture.namespace = RETAINED;
        fixture.put_many("kept", 780, PAGE);
        assert_eq!(fixture.pin_all(9), 780, "a pin of a retained value holds nothing");
        fixture.namespace = CACHE;
        fixture
    });
    for mut fixture in [by_bytes, by_objects, by_quota].into_iter().chain(beside_retained) {
        for round in 0..2 {
            fixture.put_many(&format!("z{round}-"), 120, PAGE);
            assert_eq!(fixture.pin_all(1), 60);
            // Each owner finds its own new keys first.
            for owner in 2..8 {
                assert_eq!(fixture.put_many(&format!("{}{round}-", 9 - owner), 120, PAGE), 120);
                fixture.pin_all(owner);
            }
            let pinned =
                fixture.guard().list(b"", 0).keys.iter().filter(|key| key.pins > 0).count();
            assert!((75..=80).contains(&pinned), "{pinned}");
            // All shares come back, whether the pins end or their values do.
            (1..4).for_each(|owner| fixture.store.end_pins(Owner(owner)));
            fixture.guard().clear(false);
            fixture.used_bytes();
        }
    }
}

#[test]
fn empty_values_cannot_take_the_index_from_under_a_quota() {
    let mut fixture = Fixture::new(100 * PAGE, 100);
    fixture.set_quotas(&[(RETAINED, PAGE)]);
    fixture.namespace = RETAINED;
    assert_eq!(fixture.put_many("empty", 100, 0), 16);
    fixture.namespace = CACHE;
    assert_eq!(fixture.put("k", PAGE), Status::Ok);
}

#[test]
fn scattered_pins_of_small_values_leave_pages_to_puts_and_to_other_pins() {
    let mut fixture = Fixture::new(120 * PAGE, 10_000);
    assert_eq!(fixture.put_many("small", 120 * 16, 256), 120 * 16);
    let mut pin = |number| fixture.guard().pin(format!("small{number}").as_bytes(), ME, MINUTE);
    assert_eq!((0..120).filter(|page| pin(16 * page) == Status::Ok).count(), 60);
    assert_eq!(pin(1), Status::Ok, "its page is held already");
    assert_eq!(fixture.put_many("large", 200, 2 * PAGE), 200);
    assert_eq!(fixture.guard().pin(b"large199", Owner(99), MINUTE), Status::Ok);
}

#[test]
fn retained_keys_leave_caches_a_share_of_objects() {
    let mut fixture = Fixture::new(100 * PAGE, 80);
    fixture.put_many("old", 80, 0);
    fixture.namespace = RETAINED;
    assert_eq!(fixture.put_many("empty", 100, 0), 80);
    assert!(fixture.store.stats().warnings[0].contains("dram.max_objects"));
    fixture.namespace = CACHE;
    assert!((9..=10).contains(&fixture.keys().len()), "a refused put evicts nothing");
    assert_eq!(fixture.put_many("new", 50, PAGE), 50);
    assert_eq!(fixture.keys().len(), 10);
}

#[test]
fn one_owner_cannot_take_all_pins_of_a_key() {
    let mut fixture = Fixture::new(10 * PAGE, 10);
    fixture.put("shared", PAGE);
    let mut count = |owner| {
        let pins = std::iter::repeat_with(|| fixture.guard().pin(b"shared", Owner(owner), MINUTE));
        pins.take(100_000).take_while(|status| *status == Status::Ok).count()
    };
    assert_eq!([count(1), count(2)], [MAX_PINS_PER_KEY as usize, 256]);
}

#[test]
fn a_flood_of_keys_or_pins_stays_within_the_budget_and_displaces_its_own() {
    const BUDGET: u64 = 1 << 20;
    let mut fixture = Fixture::new(1 << 30, 1_000_000);
    fixture.store.set_index_budget(BUDGET);
    fixture.namespace = OTHER;
    fixture.put_many("old", 100, 0);
    fixture.namespace = CACHE;
    let long = "k".repeat(1000);
    for round in 0..30 {
        assert_eq!(fixture.put_many(&format!("{long}{round}-"), 100, 0), 100);
        assert!(fixture.get(&format!("{long}0-0")).is_some(), "what is in use stays");
    }
    assert!((700..1000).contains(&fixture.keys().len()));

    let newest = format!("{long}29-99");
    let pins = std::iter::repeat_with(|| fixture.guard().pin(newest.as_bytes(), ME, MINUTE));
    assert!((2000..3000).contains(&pins.take_while(|status| *status == Status::Ok).count()));
    assert_eq!(fixture.put_many("more", 3000, 0), 3000);
    assert!(fixture.store.index_bytes() <= BUDGET && fixture.keys().contains(&newest));
    fixture.store.end_pins(ME);
    fixture.namespace = OTHER;
    assert_eq!(fixture.keys().len(), 100);

    fixture.namespace = RETAINED;
    assert!((400..800).contains(&fixture.put_many(&long, 3000, 0)));
    fixture.namespace = CACHE;
    assert_eq!(fixture.put_many("last", 3000, 0), 3000);
    assert!(fixture.store.index_bytes() <= BUDGET && fixture.keys().len() > 300);
}

//! A cache's reserve, against each limit for which other namespaces evict.

use super::*;

const FLOOD: Namespace = Namespace { name: "flood", kind: NamespaceKind::Cache };

/// Stores for about 100 pages, under each policy and each limit.
fn stores() -> Vec<Fixture> {
    let under = |policy| {
        let by_bytes = Fixture::with_policy(policy, 100 * PAGE, u32::MAX);
        let by_objects = Fixture::with_policy(policy, 1 << 30, 100);
        let mut by_index = Fixture::with_policy(policy, 1 << 30, u32::MAX);
        by_index.store.set_index_budget(21_000);
        [by_bytes, by_objects, by_index]
    };
    Policy::ALL.into_iter().flat_map(under).collect()
}

impl Fixture {
    fn reserve_pages(&mut self, pages: u64) {
        self.store.set_reserves(&[(CACHE.name.into(), pages * PAGE)].into());
    }

    /// Returns the status of the last put.
    fn fill(&mut self, namespace: Namespace<'static>, keys: std::ops::Range<u32>) -> Status {
        self.namespace = namespace;
        keys.map(|key| self.put(&format!("{key:04}"), PAGE)).last().unwrap()
    }

    fn cached(&mut self) -> usize {
        self.namespace = CACHE;
        self.keys().len()
    }
}

#[test]
fn a_cache_keeps_its_reserve_and_no_more() {
    for fixture in &mut stores() {
        fixture.reserve_pages(70);
        fixture.fill(FLOOD, 0..200);
        fixture.fill(CACHE, 0..80);
        assert!(fixture.cached() >= 70, "it has grown to its reserve in a full store");
        assert_eq!(fixture.fill(FLOOD, 200..600), Status::Ok);
        assert_eq!(fixture.cached(), 70);
        let coldest = fixture.store.coldest(Room { bytes: 0, objects: 1000 });
        assert!(!coldest.is_empty() && coldest.iter().all(|it| it.namespace == FLOOD.name));

        fixture.reserve_pages(60);
        fixture.fill(FLOOD, 600..1000);
        assert_eq!(fixture.cached(), 60);
        assert_eq!(fixture.keys()[0], "0020", "its oldest entries have gone");
    }
}

#[test]
fn a_put_that_finds_only_reserved_entries_is_refused_unless_they_are_its_own() {
    for fixture in &mut stores() {
        fixture.reserve_pages(1000);
        assert_eq!(fixture.fill(CACHE, 0..300), Status::Ok);
        let cached = fixture.cached();
        for namespace in [FLOOD, RETAINED] {
            assert_eq!(fixture.fill(namespace, 0..3), Status::Full);
        }
        assert_eq!(fixture.cached(), cached);
        fixture.guard().clear(false);
        assert_eq!(fixture.fill(FLOOD, 0..50), Status::Ok);
    }
}

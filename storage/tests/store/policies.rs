//! The adaptive policy, beside LRU.

use super::workloads::{self, Request};
use super::*;
use fastrand::Rng;

const SCALE: u64 = 1000;

/// What holds a cache to its size.
#[derive(Debug, Clone, Copy)]
enum Limit {
    Objects,
    /// With values of 1 to 15 pages.
    Bytes,
    Quota,
}

struct Cluster {
    nodes: Vec<Fixture>,
    limit: Limit,
}

fn scramble(key: u64) -> u64 {
    Rng::with_seed(key).u64(..)
}

impl Cluster {
    fn new(policy: Policy, limit: Limit, nodes: u64, entries: u64) -> Self {
        let each = entries / nodes;
        let node = |_| {
            let mut fixture = match limit {
                Limit::Objects => Fixture::new(2 * entries * PAGE, each as u32),
                Limit::Bytes => Fixture::new(8 * each * PAGE, u32::MAX),
                Limit::Quota => Fixture::new(2 * entries * PAGE, u32::MAX),
            };
            if let Limit::Quota = limit {
                fixture.set_quotas(&[(CACHE, each * PAGE)]);
            }
            fixture.store.set_policy(policy);
            fixture
        };
        Self { nodes: (0..nodes).map(node).collect(), limit }
    }

    /// Gets each request's leading keys and puts the rest, in a batch for each node.
    fn hits(&mut self, requests: &[Request]) -> f64 {
        let count = self.nodes.len();
        let limit = self.limit;
        let mut hits = 0;
        let owner = |key: u64| (scramble(key) >> 32) as usize % count;
        let pages = |key| if let Limit::Bytes = limit { 1 + scramble(key) % 15 } else { 1 };
        for request in requests {
            let mut stored = |key: u64| self.nodes[owner(key)].guard().contains(&key.to_le_bytes());
            let found = request.iter().take_while(|&&key| stored(key)).count();
            hits += found;
            for (at, node) in self.nodes.iter_mut().enumerate() {
                let own = |key: &&u64| owner(**key) == at;
                node.get_batch(request[..found].iter().filter(own));
                let rest = request[found..].iter().filter(own);
                node.put_batch(&Vec::from_iter(rest.map(|&key| (key, pages(key) * PAGE))));
            }
        }
        hits as f64
    }
}

impl Fixture {
    fn get_batch<'a>(&mut self, keys: impl Iterator<Item = &'a u64>) {
        let mut guard = self.guard();
        for key in keys.map(|key| key.to_le_bytes()) {
            let item = GetItem::any(&key);
            assert!(matches!(guard.get(&item, |_| true), Ok(Some(Lookup::Ready(Ok(_))))));
        }
    }

    /// As a node does: all are admitted in one call, and committed in the next.
    fn put_batch(&mut self, values: &[(u64, u64)]) {
        let mut guard = self.guard();
        let admit = |(key, len): &(u64, u64)| guard.admit(&key.to_le_bytes(), *len).unwrap();
        let admissions = Vec::from_iter(values.iter().map(admit));
        let options = WriteOptions::default();
        let mut guard = self.guard();
        for (key, admission) in values.iter().map(|(key, _)| key.to_le_bytes()).zip(admissions) {
            let status = match admission {
                Admission::Decided(status) => guard.finish_without_payload(&key, status, options),
                Admission::Reserved(block) => {
                    let value =
                        Value { block: block.freeze(), layout: Layout::default(), checksum: 0 };
                    guard.commit(&key, value, options).unwrap()
                }
            };
            assert!(!status.is_failure());
        }
    }
}

/// The adaptive policy's hits over those of LRU, with room for this percentage of the scale.
fn gain(workload: &str, limit: Limit, nodes: u64, percent: u64) -> f64 {
    let (_, make) = workloads::ALL.iter().find(|(name, _)| *name == workload).unwrap();
    let requests = make(&mut Rng::with_seed(percent), nodes * SCALE);
    let entries = nodes * SCALE * percent / 100;
    let [lru, adaptive] =
        Policy::ALL.map(|policy| Cluster::new(policy, limit, nodes, entries).hits(&requests));
    println!("{workload}, {limit:?}, {nodes} nodes, {percent}%: {lru} hits, adaptive {adaptive}");
    adaptive.max(1.0) / lru.max(1.0)
}

fn assert_keeps_up(limit: Limit, nodes: u64, percents: &[u64]) {
    let cases =
        workloads::ALL.iter().flat_map(|(name, _)| percents.iter().map(move |at| (name, at)));
    let gains = cases.map(|(name, &percent)| (name, percent, gain(name, limit, nodes, percent)));
    let behind: Vec<_> = gains.filter(|(_, _, gain)| *gain < 0.99).collect();
    assert!(behind.is_empty(), "{behind:?}");
}

#[test]
fn keeps_up_with_lru_at_any_capacity() {
    assert_keeps_up(Limit::Objects, 1, &[25, 50, 90, 110, 200]);
}

#[test]
fn keeps_up_with_lru_on_mixed_sizes_and_on_three_nodes() {
    assert_keeps_up(Limit::Bytes, 1, &[40, 100]);
    assert_keeps_up(Limit::Objects, 3, &[50]);
}

#[test]
fn beats_lru_where_some_keys_are_worth_more() {
    for (limit, nodes) in
        [(Limit::Objects, 1), (Limit::Bytes, 1), (Limit::Quota, 1), (Limit::Objects, 3)]
    {
        assert!(gain("zipf", limit, nodes, 50) > 1.08);
        assert!(gain("agent loops", limit, nodes, 60) > 1.2);
    }
}

/// A full cache that has learned to keep the lowest keys, and to let new ones go at once.
fn trained() -> Cluster {
    let mut cluster = Cluster::new(Policy::Adaptive, Limit::Objects, 1, 800);
    let key = |at: u64| vec![if at.is_multiple_of(4) { at / 4 % 600 } else { 10_000 + at }];
    assert!(cluster.hits(&Vec::from_iter((0..160_000).map(key))) > 20_000.0);
    cluster
}

fn present(fixture: &mut Fixture, keys: std::ops::Range<u64>) -> usize {
    keys.filter(|key| fixture.guard().contains(&key.to_le_bytes())).count()
}

#[test]
fn keeps_what_is_pinned_or_is_being_put_again() {
    let fixture = &mut trained().nodes[0];
    (1000..1003).for_each(|key| fixture.put_batch(&[(key, PAGE)]));
    fixture.guard().pin(&1000u64.to_le_bytes(), ME, MINUTE);
    fixture.guard().admit(&1001u64.to_le_bytes(), PAGE).unwrap();
    (2000..2400).for_each(|key| fixture.put_batch(&[(key, PAGE)]));
    assert_eq!((present(fixture, 1000..1002), present(fixture, 1002..1003)), (2, 0));
    assert_eq!(present(fixture, 0..600), 600);
    fixture.guard().unpin(&1000u64.to_le_bytes(), ME);
    (3000..4200).for_each(|key| fixture.put_batch(&[(key, PAGE)]));
    assert_eq!(present(fixture, 1000..1002), 0);
}

#[test]
fn a_change_of_policy_keeps_the_entries_and_their_order() {
    let fixture = &mut trained().nodes[0];
    for (round, policy) in (1..).zip([Policy::Lru, Policy::Adaptive, Policy::Lru]) {
        fixture.get_batch(Vec::from_iter(0..50).iter());
        fixture.store.set_policy(policy);
        assert_eq!(fixture.store.stats().tiers[&Tier::Dram].objects, 800);
        let new = (round << 32)..(round << 32) + 700;
        new.clone().for_each(|key| fixture.put_batch(&[(key, PAGE)]));
        assert_eq!((present(fixture, 0..50), present(fixture, new)), (50, 700), "{policy}");
    }
}

//! The hits of the policies, beside those of an LRU that knows nothing of prefixes.

use super::engines::{Key, keys_of, slices};
use super::workloads::{self, Request};
use super::*;
use fastrand::Rng;
use std::collections::{BTreeMap, HashMap};
use tensortier_common::cache::HitEstimate;

const SCALE: u64 = 1000;

/// What holds a cache to its size.
#[derive(Debug, Clone, Copy)]
enum Limit {
    Objects,
    /// With values of 1 to 15 pages.
    Bytes,
    Quota,
}

fn mixed_len(key: &Key) -> u64 {
    PAGE * Rng::with_seed(u64::from_le_bytes(*key)).u64(1..=15)
}

/// The hits of a cache that touches each request's keys from the first to the last.
fn plain_lru(requests: &[Request], capacity: u64, len: fn(&Key) -> u64) -> usize {
    let mut times = HashMap::new();
    let mut by_time = BTreeMap::new();
    let mut clock = 0..;
    let mut used = 0;
    let mut hits = 0;
    for request in requests {
        hits += request.iter().take_while(|&key| times.contains_key(key)).count();
        for (&key, now) in request.iter().zip(&mut clock) {
            match times.insert(key, now) {
                Some(before) => drop(by_time.remove(&before)),
                None => used += len(&key.to_le_bytes()),
            }
            by_time.insert(now, key);
            while used > capacity {
                let (_, evicted) = by_time.pop_first().unwrap();
                times.remove(&evicted);
                used -= len(&evicted.to_le_bytes());
            }
        }
    }
    hits
}

fn workload(name: &str, seed: u64, scale: u64) -> Vec<Request> {
    let (_, make) = workloads::ALL.iter().find(|(own, _)| *own == name).unwrap();
    make(&mut Rng::with_seed(seed), scale)
}

/// The default policy's hits over those of the plain LRU, with room for this percentage of the scale.
fn gain(name: &str, limit: Limit, matches: bool, percent: u64) -> f64 {
    let requests = workload(name, percent, SCALE);
    let entries = SCALE * percent / 100;
    let policy = Policy::default();
    let (mut fixture, capacity, len): (_, _, fn(&Key) -> u64) = match limit {
        Limit::Objects => {
            (Fixture::with_policy(policy, 1 << 30, entries as u32), entries * PAGE, |_| PAGE)
        }
        Limit::Bytes => (
            Fixture::with_policy(policy, 8 * entries * PAGE, u32::MAX),
            8 * entries * PAGE,
            mixed_len,
        ),
        Limit::Quota => (Fixture::with_policy(policy, 1 << 30, u32::MAX), entries * PAGE, |_| PAGE),
    };
    if let Limit::Quota = limit {
        fixture.set_quotas(&[(CACHE, capacity)]);
    }
    let hits = fixture.serve(&requests, matches, len);
    fixture.store.check();
    let lru = match limit {
        // Fragmentation costs any policy some room, so the store itself is the measure here.
        Limit::Bytes => {
            Fixture::with_policy(Policy::Lru, capacity, u32::MAX).serve(&requests, matches, len)
        }
        _ => plain_lru(&requests, capacity, len),
    };
    hits.max(1) as f64 / lru.max(1) as f64
}

fn assert_keeps_up(limit: Limit, matches: bool, percents: &[u64]) {
    let mut behind = Vec::new();
    for (name, _) in workloads::ALL {
        let gains = Vec::from_iter(percents.iter().map(|&at| gain(name, limit, matches, at)));
        println!("{name:12} {gains:.3?}");
        behind.extend(gains.iter().any(|&gain| gain < 0.99).then_some((name, gains)));
    }
    assert!(behind.is_empty(), "{behind:.3?} at {percents:?}");
}

#[test]
fn keeps_up_with_lru_at_any_capacity() {
    assert_keeps_up(Limit::Objects, true, &[25, 50, 90, 110, 200]);
}

#[test]
fn keeps_up_with_lru_without_matches() {
    assert_keeps_up(Limit::Objects, false, &[25, 50, 90, 110, 200]);
}

#[test]
fn keeps_up_with_lru_on_mixed_sizes() {
    assert_keeps_up(Limit::Bytes, true, &[40, 100]);
}

#[test]
fn beats_lru_where_some_keys_are_worth_more() {
    for limit in [Limit::Objects, Limit::Bytes, Limit::Quota] {
        for matches in [true, false] {
            let gains = [gain("zipf", limit, matches, 50), gain("agent loops", limit, matches, 60)];
            println!("{limit:?}, matches {matches}: {gains:.3?}");
            assert!(gains[0] > 1.08 && gains[1] > 1.2);
        }
    }
}

/// The hits and the live estimate, with engines at the first `homes` nodes.
fn replay(mut cache: CacheModel, requests: &[Request], homes: usize) -> (f64, HitEstimate) {
    let serve = |(number, request): (usize, &Request)| {
        cache.serve(&slices(&keys_of(request.iter().copied())), number % homes)
    };
    (requests.iter().enumerate().map(serve).sum::<usize>() as f64, cache.hit_estimate())
}

#[test]
fn four_stores_that_hand_over_their_coldest_entries_hit_like_one() {
    // A strict cycle is the worst case, since the hits depend on keeping the same runs every time.
    for (name, least) in [("long chats", 0.97), ("agent loops", 0.9)] {
        let requests = workload(name, 1, 4 * SCALE);
        for policy in Policy::ALL {
            let hits =
                |nodes, homes| replay(CacheModel::new(policy, 3000, nodes), &requests, homes).0;
            let ratios = [1, 4].map(|homes| hits(4, homes) / hits(1, 1));
            println!("{name}, {policy}: {ratios:.3?}");
            assert!(ratios.iter().all(|&ratio| ratio >= least));
        }
    }
}

#[test]
fn estimates_the_hits_with_other_amounts_of_memory() {
    for (name, policy) in [("chat", Policy::Lru), ("long chats", Policy::Adaptive)] {
        let requests = workload(name, 1, 4 * SCALE);
        let blocks = requests.iter().map(Vec::len).sum::<usize>() as u64;
        let replay = |entries, nodes| replay(CacheModel::new(policy, entries, nodes), &requests, 3);
        let hits = [600, 2400, 4800].map(|entries| replay(entries, 1).0);
        for nodes in [1, 3] {
            let (_, estimate) = replay(1200, nodes);
            assert_eq!(estimate.blocks, blocks);
            let estimates = [estimate.at_half, estimate.at_twice, estimate.at_four_times];
            let is_close = |(estimate, hits): (u64, f64)| {
                (estimate as f64 - hits).abs() < 0.03 * blocks as f64
            };
            assert!(
                estimates.into_iter().zip(hits).all(is_close),
                "{name}: {estimate:?}, {hits:?}"
            );
        }
    }
}

#[test]
fn the_same_requests_get_the_same_hits() {
    let requests = workload("agent loops", 1, SCALE);
    for nodes in [1, 2] {
        let [first, second] =
            [(); 2].map(|()| replay(CacheModel::new(Policy::Adaptive, 600, nodes), &requests, 2));
        assert_eq!(first, second);
    }
}

/// A full cache that has learned to keep the lowest keys, and to let new ones go soon.
fn trained() -> Fixture {
    let mut fixture = Fixture::with_policy(Policy::Adaptive, 0, 800);
    let key = |at: u64| vec![if at.is_multiple_of(4) { at / 4 % 600 } else { 10_000 + at }];
    assert!(fixture.serve(&Vec::from_iter((0..60_000).map(key)), false, |_| 0) > 7500);
    fixture
}

fn present(fixture: &mut Fixture, keys: std::ops::Range<u64>) -> usize {
    keys.filter(|key| fixture.guard().contains(&key.to_le_bytes())).count()
}

fn put_each(fixture: &mut Fixture, keys: std::ops::Range<u64>) {
    keys.for_each(|key| fixture.put_batch(&keys_of([key]), |_| 0));
}

#[test]
fn keeps_what_is_pinned() {
    let fixture = &mut trained();
    put_each(fixture, 1000..1002);
    fixture.guard().pin(&1000u64.to_le_bytes(), ME, MINUTE);
    put_each(fixture, 2000..2400);
    assert_eq!((present(fixture, 1000..1001), present(fixture, 1001..1002)), (1, 0));
    assert!(present(fixture, 0..600) > 550);
    fixture.guard().unpin(&1000u64.to_le_bytes(), ME);
    put_each(fixture, 3000..9000);
    assert_eq!(present(fixture, 1000..1001), 0);
}

#[test]
fn a_new_value_stays_for_a_get_although_its_like_are_never_read() {
    let fixture = &mut trained();
    put_each(fixture, 1000..1020);
    assert_eq!(present(fixture, 1000..1020), 20);
    // Each of these is more than the share of the cache that is always protected.
    let prompts = [2000, 3000, 4000].map(|first| keys_of(first..first + 100));
    prompts.iter().for_each(|prompt| fixture.put_batch(prompt, |_| 0));
    assert_eq!(prompts.map(|prompt| fixture.leading(&prompt)), [100; 3]);

    // The stay begins at the put, however many requests have come since the match.
    let fixture = &mut trained();
    let late = keys_of(5000..5008);
    fixture.match_prefix(&late);
    put_each(fixture, 6000..6250);
    fixture.put_batch(&late, |_| 0);
    put_each(fixture, 7000..7012);
    assert_eq!(fixture.leading(&late), 8);
}

#[test]
fn a_change_of_policy_keeps_the_entries_and_their_order() {
    let fixture = &mut trained();
    fixture.get_batch(&keys_of(0..50));
    fixture.store.set_policy(Policy::Lru);
    assert_eq!(fixture.store.stats().tiers[&Tier::Dram].objects, 800);
    put_each(fixture, 1000..1700);
    assert_eq!((present(fixture, 0..50), present(fixture, 1000..1700)), (50, 700));
}

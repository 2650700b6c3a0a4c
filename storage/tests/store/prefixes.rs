//! What runs and matches mean for eviction, under both policies.

use super::engines::{keys_of, slices};
use super::*;
use tensortier_common::cache::{KeyId, MissCause, Usage};

/// Caches of `entries` pages, under each policy and each limit that evicts.
fn caches(entries: u64) -> Vec<Fixture> {
    let under = |policy| {
        let by_bytes = Fixture::with_policy(policy, entries * PAGE, u32::MAX);
        let by_objects = Fixture::with_policy(policy, 1 << 30, entries as u32);
        let mut by_quota = Fixture::with_policy(policy, 1 << 30, u32::MAX);
        by_quota.set_quotas(&[(CACHE, entries * PAGE)]);
        [by_bytes, by_objects, by_quota]
    };
    Policy::ALL.into_iter().flat_map(under).collect()
}

fn put(fixture: &mut Fixture, keys: std::ops::Range<u64>) {
    fixture.put_batch(&keys_of(keys), |_| PAGE);
    fixture.store.check();
}

#[test]
fn a_prompt_is_evicted_from_its_tail() {
    // The longer one takes several requests, and is deeper than a usage can say.
    for (len, matches) in [(400, false), (400, true), (5000, false), (5000, true)] {
        for fixture in &mut caches(len) {
            let prompt = keys_of(0..len);
            if matches {
                fixture.match_prefix(&prompt);
            }
            put(fixture, 0..len);
            put(fixture, 10_000..10_000 + len / 10);
            assert_eq!(fixture.leading(&prompt) as u64, len - len / 10);
        }
    }
}

#[test]
fn the_gets_and_puts_after_a_match_continue_its_run_in_any_number_of_calls() {
    for fixture in &mut caches(100) {
        let prompt = keys_of(0..60);
        put(fixture, 0..20);
        put(fixture, 100..130);
        assert_eq!(fixture.match_prefix(&prompt), 20);
        let clock = fixture.store.clock();
        for _rank in 0..2 {
            prompt[..20].chunks(7).for_each(|keys| fixture.get_batch(keys));
        }
        prompt[20..].chunks(7).for_each(|keys| fixture.put_batch(keys, |_| PAGE));
        assert_eq!(fixture.store.clock(), clock, "none of them is a request of its own");
        put(fixture, 200..245);
        assert_eq!((fixture.leading(&prompt), fixture.leading(&keys_of([100]))), (55, 0));
    }
}

#[test]
fn a_match_is_a_use_and_so_is_a_later_get() {
    for fixture in &mut caches(30) {
        put(fixture, 0..10);
        put(fixture, 100..110);
        fixture.match_prefix(&keys_of(0..10));
        fixture.get_batch(&keys_of(0..10));
        (200..220).for_each(|key| put(fixture, key..key + 1));
        assert_eq!((fixture.leading(&keys_of(0..10)), fixture.leading(&keys_of([100]))), (10, 0));
        fixture.get_batch(&keys_of(0..10));
        put(fixture, 300..320);
        assert_eq!(fixture.leading(&keys_of(0..10)), 10);
    }
}

#[test]
fn a_put_long_after_its_match_is_a_new_use() {
    for fixture in &mut caches(100) {
        fixture.match_prefix(&keys_of(0..10));
        (1000..1500).for_each(|key| fixture.put_batch(&keys_of([key]), |_| PAGE));
        put(fixture, 0..10);
        put(fixture, 2000..2050);
        assert_eq!(fixture.leading(&keys_of(0..10)), 10);
    }
}

#[test]
fn a_miss_has_the_cause_of_the_keys_loss() {
    let mut fixture = Fixture::new(100 * PAGE, 2);
    for key in ["evicted", "removed"] {
        fixture.put(key, PAGE);
    }
    fixture.try_put("expired", PAGE, Some(MINUTE)).unwrap();
    fixture.guard().remove(b"removed");
    fixture.now = fixture.now.after(MINUTE);
    let keys = ["evicted", "expired", "removed", "unknown"].map(str::as_bytes);
    let mut guard = fixture.guard();
    guard.use_prefix(&keys, &[]);
    use MissCause::*;
    assert_eq!(keys.map(|key| guard.miss_cause(key)), [Evicted, Expired, NeverStored, NeverStored]);
    guard.clear(false);
    assert_eq!(guard.miss_cause(b"evicted"), NeverStored);
}

#[test]
fn a_shared_history_learns_only_what_it_is_told_in_whatever_order() {
    let mut fixture = Fixture::with_policy(Policy::Adaptive, 1 << 30, 100);
    fixture.store.share_history();
    let keys = keys_of(0..3);
    let hash = KeyId::new(fixture.guard().generation().unwrap(), &keys[0]).short();
    fixture.match_prefix(&keys);
    put(&mut fixture, 0..3);
    let usages = fixture.guard().use_prefix(&slices(&keys), &[]);
    fixture.get_batch(&keys);
    let mut uses = fixture.store.take_uses();
    assert_eq!((uses.len(), fixture.store.recall(hash)), (6, None));
    uses.reverse();
    fixture.store.learn(&uses);
    assert_eq!(fixture.store.recall(hash), Some((usages[0], MissCause::NeverStored)));
    fixture.store.note_stored(hash);
    assert_eq!(fixture.store.recall(hash), Some((usages[0], MissCause::Evicted)));
    fixture.store.note_loss(hash, MissCause::NodeAway);
    assert_eq!(fixture.store.recall(hash), Some((usages[0], MissCause::NodeAway)));
}

fn coldest(fixture: &mut Fixture, wanted: Room) -> Vec<u8> {
    fixture.store.coldest(wanted).iter().map(|victim| victim.key[0]).collect()
}

#[test]
fn the_coldest_entries_are_those_that_would_be_evicted_and_keep_their_age_elsewhere() {
    let [mut first, mut second] =
        [(); 2].map(|()| Fixture::with_policy(Policy::Lru, 6 * PAGE, 100));
    put(&mut first, 0..3);
    put(&mut first, 10..12);
    first.guard().pin(&1u64.to_le_bytes(), ME, MINUTE);
    assert_eq!(first.store.room(), Room { bytes: PAGE, objects: 95 });
    assert_eq!(coldest(&mut first, Room { bytes: 2 * PAGE + 1, objects: 1 }), [2, 0, 11]);
    assert_eq!(coldest(&mut first, Room { bytes: 0, objects: 9 }), [2, 0, 11, 10]);

    second.store.advance_clock(first.store.clock());
    put(&mut second, 20..22);
    for Victim { key, usage, .. } in first.store.coldest(Room { bytes: 0, objects: 3 }) {
        let mut guard = second.guard();
        let block = reserved(guard.admit(&key, PAGE).unwrap());
        let value = Value { block, layout: Layout::default(), checksum: 0 };
        guard.commit_with_usage(&key, value, WriteOptions::default(), usage).unwrap();
    }
    assert_eq!(second.store.stats().counters.puts, 2);
    assert_eq!(coldest(&mut second, Room { bytes: 0, objects: 9 }), [2, 0, 11, 21, 20]);

    first.store.advance_clock(second.store.clock());
    let key = 0u64.to_le_bytes();
    let usage = first.guard().use_prefix(&[&key], &[])[0];
    assert!(second.guard().use_as(&key, usage) && !second.guard().use_as(b"absent", usage));
    second.get_batch(&[key]);
    assert_eq!(second.guard().usage(&key), Some(usage));
    assert!(second.store.is_clearly_worth_more(usage, Usage::default()));
    assert!(!second.store.is_clearly_worth_more(usage, usage));
}

#[test]
fn usages_and_ranks_of_any_bits_do_no_harm() {
    let mut rng = fastrand::Rng::with_seed(5);
    let mut fixture = Fixture::with_policy(Policy::Adaptive, 1 << 30, 200);
    fixture.store.share_history();
    for round in 0..2000 {
        let keys = keys_of((0..4).map(|_| rng.u64(..500)));
        let elsewhere = [Some(Usage(rng.u64(..))), None, Some(Usage(rng.u64(..)))];
        fixture.guard().use_prefix(&slices(&keys), &elsewhere);
        fixture.guard().use_as(&keys[3], Usage(rng.u64(..)));
        fixture.put_batch(&keys, |_| 0);
        let mut uses = fixture.store.take_uses();
        uses[0].usage = Usage(rng.u64(..));
        uses.iter().for_each(|used| fixture.store.note_stored(used.hash));
        fixture.store.learn(&uses);
        if round % 50 == 0 {
            let mut floats =
                || (0..rng.usize(..20_000)).map(|_| f32::from_bits(rng.u32(..))).collect();
            let counts =
                tensortier_common::cache::ReuseCounts { reused: floats(), at_risk: floats() };
            let mut ranks = fixture.store.merge_ranks(&counts);
            ranks.densities = floats();
            ranks.ages = [rng.u64(..) >> rng.u8(..64), rng.u64(..) >> rng.u8(..64)];
            fixture.store.adopt_ranks(&ranks);
            fixture.store.merge_ranks(&counts);
            assert_eq!(
                fixture.store.coldest(Room { bytes: 0, objects: 1000 }).len() as u64,
                fixture.store.namespaces()[0].objects
            );
        }
    }
    fixture.store.check();
}

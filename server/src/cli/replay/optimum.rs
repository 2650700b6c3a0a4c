//! An upper bound on the hits of any prefix cache, from Belady's policy. That knows the future, and
//! evicts the key whose next hit is the furthest away.
//!
//! An access can be a hit only if earlier requests have named its key and all the keys before it. If
//! each id stands for its whole prefix, Belady's policy keeps the prefix of every key but the latest,
//! so a cache of one more block reaches the bound. On other traces it may count any key whose prefix
//! it has evicted, so the bound is sure to be reached only by a cache that holds everything.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

pub struct Optimum {
    /// For each access, the position of the next access to the same key if that can be a hit. Any other
    /// access gets a unique position past the end.
    next_hits: Vec<usize>,
    distinct: usize,
}

impl Optimum {
    pub fn of<K: Hash + Eq>(requests: &[Vec<K>]) -> Self {
        let count = requests.iter().map(Vec::len).sum();
        let mut next_hits = Vec::from_iter(count..2 * count);
        let mut latest = HashMap::new();
        let mut positions = 0..;
        for request in requests {
            let known = request.iter().take_while(|key| latest.contains_key(key)).count();
            for ((depth, key), at) in request.iter().enumerate().zip(&mut positions) {
                if let Some(before) = latest.insert(key, at).filter(|_| depth < known) {
                    next_hits[before] = at;
                }
            }
        }
        Self { next_hits, distinct: latest.len() }
    }

    pub fn distinct(&self) -> usize {
        self.distinct
    }

    pub fn hits(&self, capacity: usize) -> usize {
        // Each cached key is represented by the position of its next hit.
        let mut cached = BTreeSet::new();
        let mut hits = 0;
        for (at, &next) in self.next_hits.iter().enumerate() {
            hits += usize::from(cached.remove(&at));
            if cached.len() == capacity {
                cached.pop_last();
            }
            cached.insert(next);
        }
        hits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Finds the most leading hits by trying every order of evictions. `unput` is what the previous
    /// request has yet to put.
    fn most_hits(unput: &[u8], requests: &[Vec<u8>], cached: &[u8], capacity: usize) -> usize {
        let [key, rest @ ..] = unput else {
            let [request, later @ ..] = requests else { return 0 };
            let hits = request.iter().take_while(|key| cached.contains(key)).count();
            return hits + most_hits(&request[hits..], later, cached, capacity);
        };
        if cached.contains(key) {
            return most_hits(rest, requests, cached, capacity);
        }
        let with_key = [cached, &[*key]].concat();
        let without = |at: usize| [&with_key[..at], &with_key[at + 1..]].concat();
        let go_on = |cached: Vec<u8>| most_hits(rest, requests, &cached, capacity);
        match cached.len() < capacity {
            true => go_on(with_key.clone()),
            false => (0..capacity).map(|at| go_on(without(at))).max().unwrap(),
        }
    }

    #[test]
    fn no_order_of_evictions_gets_more_hits() {
        let mut rng = fastrand::Rng::with_seed(9);
        for capacity in (0..300).map(|round| 1 + round % 3) {
            let mut request = |_| Vec::from_iter((0..rng.usize(1..3)).map(|_| rng.u8(..5)));
            let requests = Vec::from_iter((0..7).map(&mut request));
            let optimum = Optimum::of(&requests);
            let most = |capacity| most_hits(&[], &requests, &[], capacity);
            assert!(optimum.hits(capacity) >= most(capacity), "{requests:?}");
            assert_eq!(optimum.hits(5), most(5), "{requests:?}");
            assert_eq!(optimum.distinct(), BTreeSet::from_iter(requests.iter().flatten()).len());
        }
    }

    #[test]
    fn one_more_block_reaches_the_bound_if_ids_stand_for_prefixes() {
        let mut rng = fastrand::Rng::with_seed(9);
        for capacity in (0..300).map(|round| 2 + round % 3) {
            let request = |_| {
                let head = rng.u8(1..4);
                [head, 10 * head + rng.u8(..2)][..rng.usize(1..3)].to_vec()
            };
            let requests = Vec::from_iter((0..7).map(request));
            let most = |capacity| most_hits(&[], &requests, &[], capacity);
            let bound = Optimum::of(&requests).hits(capacity);
            assert!((most(capacity)..=most(capacity + 1)).contains(&bound), "{requests:?}");
        }
    }

    #[test]
    fn blocks_after_a_new_one_are_no_hits() {
        let requests = Vec::from_iter((10..20).map(|first| vec![first, 1, 2, 3]));
        assert_eq!(Optimum::of(&requests).hits(100), 0);
    }
}

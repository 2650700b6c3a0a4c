//! Belady's optimal policy, which knows the future and evicts the key whose next access is the
//! furthest away. It counts a hit for every cached key, even after a miss in the same request, so
//! its result is an upper bound for any cache of the same size.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

pub struct Optimum {
    /// For each access, the position of the next access to the same key. A key's last access gets a
    /// unique position past the end.
    next_accesses: Vec<usize>,
}

impl Optimum {
    pub fn of<K: Hash + Eq>(accesses: impl Iterator<Item = K> + Clone) -> Self {
        let count = accesses.clone().count();
        let mut next_accesses = Vec::from_iter(count..2 * count);
        let mut latest = HashMap::new();
        for (at, key) in accesses.enumerate() {
            if let Some(before) = latest.insert(key, at) {
                next_accesses[before] = at;
            }
        }
        Self { next_accesses }
    }

    pub fn distinct(&self) -> usize {
        self.next_accesses.iter().filter(|&&next| next >= self.next_accesses.len()).count()
    }

    pub fn hits(&self, capacity: usize) -> usize {
        // Each cached key is represented by the position of its next access.
        let mut cached = BTreeSet::new();
        let mut hits = 0;
        for (at, &next) in self.next_accesses.iter().enumerate() {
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

    /// Finds the most hits by trying every order of evictions.
    fn most_hits(accesses: &[u8], cached: &[u8], capacity: usize) -> usize {
        let [key, rest @ ..] = accesses else { return 0 };
        if cached.contains(key) {
            return 1 + most_hits(rest, cached, capacity);
        }
        let with_key = [cached, &[*key]].concat();
        let without = |at: usize| [&with_key[..at], &with_key[at + 1..]].concat();
        match cached.len() < capacity {
            true => most_hits(rest, &with_key, capacity),
            false => (0..capacity).map(|at| most_hits(rest, &without(at), capacity)).max().unwrap(),
        }
    }

    #[test]
    fn no_order_of_evictions_gets_more_hits() {
        let mut rng = fastrand::Rng::with_seed(9);
        for capacity in (0..200).map(|round| 1 + round % 3) {
            let accesses: Vec<u8> = (0..12).map(|_| rng.u8(..5)).collect();
            let optimum = Optimum::of(accesses.iter());
            assert_eq!(optimum.hits(capacity), most_hits(&accesses, &[], capacity), "{accesses:?}");
            assert_eq!(optimum.distinct(), BTreeSet::from_iter(&accesses).len());
        }
    }
}

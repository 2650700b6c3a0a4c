//! Belady's policy, which knows the future and evicts the key whose next use is the latest. It
//! counts every key that it has, leading or not, so no cache of its size gets more hits.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

pub struct Optimum {
    /// For each use, the place of its key's next. A last use has one of its own past the end.
    next_uses: Vec<usize>,
}

impl Optimum {
    pub fn of<K: Hash + Eq>(uses: impl Iterator<Item = K> + Clone) -> Self {
        let count = uses.clone().count();
        let mut next_uses = Vec::from_iter(count..2 * count);
        let mut latest = HashMap::new();
        for (at, key) in uses.enumerate() {
            latest.insert(key, at).inspect(|&before| next_uses[before] = at);
        }
        Self { next_uses }
    }

    pub fn distinct(&self) -> usize {
        self.next_uses.iter().filter(|&&next| next >= self.next_uses.len()).count()
    }

    pub fn hits(&self, capacity: usize) -> usize {
        let mut held = BTreeSet::new();
        let mut hits = 0;
        for (at, &next) in self.next_uses.iter().enumerate() {
            hits += usize::from(held.remove(&at));
            if held.len() == capacity {
                held.pop_last();
            }
            held.insert(next);
        }
        hits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// By trying every choice.
    fn most_hits(uses: &[u8], held: &[u8], capacity: usize) -> usize {
        let [key, rest @ ..] = uses else { return 0 };
        if held.contains(key) {
            return 1 + most_hits(rest, held, capacity);
        }
        let with_key = [held, &[*key]].concat();
        let without = |at: usize| [&with_key[..at], &with_key[at + 1..]].concat();
        match held.len() < capacity {
            true => most_hits(rest, &with_key, capacity),
            false => (0..capacity).map(|at| most_hits(rest, &without(at), capacity)).max().unwrap(),
        }
    }

    #[test]
    fn no_order_of_evictions_gets_more_hits() {
        let mut rng = fastrand::Rng::with_seed(9);
        for capacity in (0..200).map(|round| 1 + round % 3) {
            let uses: Vec<u8> = (0..12).map(|_| rng.u8(..5)).collect();
            let optimum = Optimum::of(uses.iter());
            assert_eq!(optimum.hits(capacity), most_hits(&uses, &[], capacity), "{uses:?}");
            assert_eq!(optimum.distinct(), BTreeSet::from_iter(&uses).len());
        }
    }
}

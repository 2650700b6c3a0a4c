//! The marks of keys that have been evicted, in a table of bounded size that forgets the earliest.

use crate::core::eviction::policy::Mark;

const WAYS: usize = 8;
/// Slots for each entry of the cache: the most, and the fewest once there are `AMPLE_SLOTS`.
const DEPTH: u64 = 64;
const LEAST_DEPTH: u64 = 2;
/// 8 MiB.
const AMPLE_SLOTS: u64 = 1 << 20;

#[derive(Debug, Default)]
pub struct History {
    /// The upper half of a key's hash and its mark, or 0. In each set, the latest comes first.
    slots: Vec<u64>,
}

impl History {
    /// Starts afresh if the table is far from the size for a cache of `len` entries.
    fn fit(&mut self, len: u64) {
        let wanted = (len * DEPTH).min(AMPLE_SLOTS).max(len * LEAST_DEPTH).max(DEPTH) as usize;
        if !(wanted / 2..=4 * wanted).contains(&self.slots.len()) {
            // Its pages are faulted in as they are used.
            self.slots = vec![0; wanted.next_multiple_of(WAYS)];
        }
    }

    fn set(&mut self, key: u64) -> &mut [u64] {
        let sets = (self.slots.len() / WAYS) as u64;
        let first = ((u64::from(key as u32) * sets) >> 32) as usize * WAYS;
        self.slots.get_mut(first..first + WAYS).unwrap_or_default()
    }

    pub fn record(&mut self, key: u64, mark: Mark, len: u64) {
        self.fit(len);
        let set = self.set(key);
        let last = set.iter().position(|&slot| slot == 0).unwrap_or(WAYS - 1);
        set.copy_within(..last, 1);
        set[0] = key >> 32 << 32 | u64::from(mark.bits());
    }

    pub fn take(&mut self, key: u64) -> Option<Mark> {
        let mut set = self.set(key).iter_mut();
        let slot = set.find(|slot| **slot != 0 && **slot >> 32 == key >> 32)?;
        Some(Mark::from_bits(std::mem::take(slot) as u32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stays_bounded_and_keeps_the_latest() {
        let mut history = History::default();
        let mut rng = fastrand::Rng::with_seed(1);
        let keys: Vec<u64> = (0..100_000).map(|_| rng.u64(..)).collect();
        let mark = |key| Mark::new(3, key);
        keys.iter().for_each(|&key| history.record(key, mark(key), 100));
        assert_eq!(history.slots.len(), 100 * DEPTH as usize);
        assert!(keys[..50_000].iter().all(|&key| history.take(key).is_none()));
        assert!(keys[99_500..].iter().all(|&key| history.take(key) == Some(mark(key))));
        assert_eq!(history.take(keys[99_999]), None);
        history.fit(400_000);
        assert_eq!(history.slots.len() as u64, AMPLE_SLOTS);
    }
}

//! Remembers the marks of evicted keys, in a set-associative table of bounded size.
//!
//! A key's hash picks a *set* of cells. A full set forgets its earliest key.

use crate::core::eviction::policy::Mark;

const CELLS_PER_SET: usize = 8;
/// The table has this many cells for each entry of the cache, until it reaches [`TARGET_CELLS`].
const MAX_CELLS_PER_ENTRY: u64 = 64;
/// The table grows past [`TARGET_CELLS`] only to keep this many cells for each entry.
const MIN_CELLS_PER_ENTRY: u64 = 2;
/// This many cells take 8 MiB.
const TARGET_CELLS: u64 = 1 << 20;

#[derive(Debug, Default)]
pub struct History {
    /// A cell holds the upper half of a key's hash and its mark, or 0 if it is empty. In each set,
    /// the latest key comes first.
    cells: Vec<u64>,
}

impl History {
    /// Replaces the table with an empty one if its size is far from right for a cache of `len`
    /// entries.
    fn resize_for(&mut self, len: u64) {
        let wanted = (len * MAX_CELLS_PER_ENTRY)
            .min(TARGET_CELLS)
            .max(len * MIN_CELLS_PER_ENTRY)
            .max(MAX_CELLS_PER_ENTRY) as usize;
        if !(wanted / 2..=4 * wanted).contains(&self.cells.len()) {
            // Zeroed memory takes no pages until it is written.
            self.cells = vec![0; wanted.next_multiple_of(CELLS_PER_SET)];
        }
    }

    fn set(&mut self, key: u64) -> &mut [u64] {
        let sets = (self.cells.len() / CELLS_PER_SET) as u64;
        let first = ((u64::from(key as u32) * sets) >> 32) as usize * CELLS_PER_SET;
        self.cells.get_mut(first..first + CELLS_PER_SET).unwrap_or_default()
    }

    /// Remembers the mark of the key with the hash `key`. `len` is the number of entries in the
    /// cache.
    pub fn record(&mut self, key: u64, mark: Mark, len: u64) {
        self.resize_for(len);
        let set = self.set(key);
        let last = set.iter().position(|&cell| cell == 0).unwrap_or(CELLS_PER_SET - 1);
        set.copy_within(..last, 1);
        set[0] = key >> 32 << 32 | u64::from(mark.bits());
    }

    /// Removes and returns the mark of the key with the hash `key`.
    pub fn take(&mut self, key: u64) -> Option<Mark> {
        let mut set = self.set(key).iter_mut();
        let cell = set.find(|cell| **cell != 0 && **cell >> 32 == key >> 32)?;
        Some(Mark::from_bits(std::mem::take(cell) as u32))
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
        assert_eq!(history.cells.len(), 100 * MAX_CELLS_PER_ENTRY as usize);
        assert!(keys[..50_000].iter().all(|&key| history.take(key).is_none()));
        assert!(keys[99_500..].iter().all(|&key| history.take(key) == Some(mark(key))));
        assert_eq!(history.take(keys[99_999]), None);
        history.resize_for(400_000);
        assert_eq!(history.cells.len() as u64, TARGET_CELLS);
    }
}

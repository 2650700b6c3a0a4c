//! Simulates what the cache would hold if it always evicted by hit density.
//!
//! It stores no keys. It only counts them by *cohort*: the keys of one class that were last
//! accessed in one epoch. The counts are fractional, since it does not know which keys of a cohort
//! it holds.

use super::class::{ByClass, LEARNED};
use super::reuse::{EPOCHS, Reuse, ring_index};

/// An excess of up to this many keys is put down to rounding, and evicts nothing.
const ROUNDING_ERROR: f64 = 0.01;

#[derive(Debug)]
pub struct DensitySimulation {
    /// How many keys of each cohort it holds, in a ring of epochs.
    held: Vec<ByClass>,
    /// For each class, an epoch before which it holds no key.
    oldest: ByClass<u64>,
    total: f64,
}

impl DensitySimulation {
    pub fn new(epoch: u64) -> Self {
        let held = vec![[0.0; LEARNED.end]; EPOCHS as usize];
        Self { held, oldest: [epoch; LEARNED.end], total: 0.0 }
    }

    /// Drops the cohorts whose place in the ring the new epoch takes.
    pub fn start_epoch(&mut self, epoch: u64) {
        let expired = std::mem::take(&mut self.held[ring_index(epoch)]);
        self.total -= f64::from(expired.iter().sum::<f32>());
        self.oldest = self.oldest.map(|oldest| oldest.max(epoch + 1 - EPOCHS));
    }

    /// Adds a key that is accessed now, and evicts until `len` keys remain.
    pub fn begin(&mut self, class: usize, len: u64, reuse: &Reuse) {
        self.held[ring_index(reuse.epoch())][class] += 1.0;
        self.total += 1.0;
        while self.total > len as f64 + ROUNDING_ERROR {
            let candidates = LEARNED.filter_map(|class| {
                let epoch = self.oldest_epoch(class, reuse.epoch())?;
                Some((reuse.density(class, epoch).to_bits(), epoch, class))
            });
            let Some((_, epoch, class)) = candidates.min() else { return self.total = 0.0 };
            let cohort = &mut self.held[ring_index(epoch)][class];
            let evicted = cohort.min((self.total - len as f64) as f32);
            *cohort -= evicted;
            self.total -= f64::from(evicted);
        }
    }

    /// Takes out one key of a cohort that has `waiting` keys, held or not. Returns the probability
    /// that it was held.
    pub fn end(&mut self, class: usize, epoch: u64, waiting: u32) -> f32 {
        let cohort = &mut self.held[ring_index(epoch)][class];
        let chance = if waiting == 0 { 0.0 } else { *cohort / waiting as f32 };
        *cohort -= chance;
        self.total -= f64::from(chance);
        chance
    }

    /// The epoch of the oldest cohort of `class` of which it holds any key.
    fn oldest_epoch(&mut self, class: usize, now: u64) -> Option<u64> {
        let found =
            (self.oldest[class]..=now).find(|&epoch| self.held[ring_index(epoch)][class] > 0.0);
        self.oldest[class] = found.unwrap_or(now);
        found
    }
}

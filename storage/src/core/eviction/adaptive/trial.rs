//! What the cache would hold if it always went by hit density. It only counts keys, by class and
//! by the epoch of their last use.

use super::class::{ByClass, LEARNED};
use super::reuse::{EPOCHS, Reuse, slot};

/// Less than this is left by rounding.
const SLACK: f64 = 0.01;

#[derive(Debug)]
pub struct Trial {
    held: Vec<ByClass>,
    /// No key of the class is from an earlier epoch.
    oldest: ByClass<u64>,
    total: f64,
}

impl Trial {
    pub fn new(epoch: u64) -> Self {
        let held = vec![[0.0; LEARNED.end]; EPOCHS as usize];
        Self { held, oldest: [epoch; LEARNED.end], total: 0.0 }
    }

    pub fn start_epoch(&mut self, epoch: u64) {
        let expired = std::mem::take(&mut self.held[slot(epoch)]);
        self.total -= f64::from(expired.iter().sum::<f32>());
        self.oldest = self.oldest.map(|oldest| oldest.max(epoch + 1 - EPOCHS));
    }

    /// Adds a key, and evicts down to `len`.
    pub fn begin(&mut self, class: usize, len: u64, reuse: &Reuse) {
        self.held[slot(reuse.epoch())][class] += 1.0;
        self.total += 1.0;
        while self.total > len as f64 + SLACK {
            let heads = LEARNED.filter_map(|class| {
                let epoch = self.head(class, reuse.epoch())?;
                Some((reuse.density(class, epoch).to_bits(), epoch, class))
            });
            let Some((_, epoch, class)) = heads.min() else { return self.total = 0.0 };
            let cohort = &mut self.held[slot(epoch)][class];
            let evicted = cohort.min((self.total - len as f64) as f32);
            *cohort -= evicted;
            self.total -= f64::from(evicted);
        }
    }

    /// Takes out one of `waiting` keys that were last used in `epoch`. Returns the chance that it
    /// was held.
    pub fn end(&mut self, class: usize, epoch: u64, waiting: u32) -> f32 {
        let cohort = &mut self.held[slot(epoch)][class];
        let chance = if waiting == 0 { 0.0 } else { *cohort / waiting as f32 };
        *cohort -= chance;
        self.total -= f64::from(chance);
        chance
    }

    fn head(&mut self, class: usize, now: u64) -> Option<u64> {
        let found = (self.oldest[class]..=now).find(|&epoch| self.held[slot(epoch)][class] > 0.0);
        self.oldest[class] = found.unwrap_or(now);
        found
    }
}

//! Counts gets by the tier that had their value.

use tensortier_common::{NodeStats, Tier};

/// From the fastest to the slowest.
const TIERS: [Tier; 4] = [Tier::Gpu, Tier::Dram, Tier::File, Tier::Object];

#[derive(Debug, Clone, Copy, Default)]
pub struct Hits([u64; TIERS.len()]);

impl Hits {
    pub fn add(&mut self, tier: Tier, gets: u64) {
        self.0[tier as usize] += gets;
    }

    /// Fills in the tiers that `stats` has. A get is a miss of every tier above the one that had it.
    pub fn report(self, stats: &mut NodeStats) {
        let mut misses = stats.counters.misses;
        for tier in TIERS.into_iter().rev() {
            let hits = self.0[tier as usize];
            if let Some(own) = stats.tiers.get_mut(&tier) {
                own.hits = hits;
                own.misses = misses;
            }
            misses += hits;
        }
    }
}

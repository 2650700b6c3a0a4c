//! Estimates each namespace's hits with other amounts of memory.

use super::cohorts::Cohorts;
use super::fallback::short_stay;
use super::policy::{Policy, Ranking};
use super::simulation::Simulation;
use foldhash::HashMap;
use tensortier_common::cache::HitEstimate;
use tensortier_common::limits::MAX_NAMESPACES;

const SCALES: [f64; 3] = [0.5, 2.0, 4.0];
/// All counts are halved after so many blocks, so that an estimate follows the traffic.
const BLOCKS_PER_HALVING: u64 = 1 << 22;

#[derive(Debug, Clone, Copy, Default)]
struct Counts {
    blocks: f64,
    hits: [f64; SCALES.len()],
}

#[derive(Debug, Default)]
pub struct Estimates {
    simulations: [Simulation; SCALES.len()],
    /// By the hash of the namespace's name.
    counts: HashMap<u64, Counts>,
    blocks_since_halving: u64,
}

impl Estimates {
    /// Counts a block that a match has asked for. `before` is the class and the time of its last use,
    /// if a cache without a limit would have it.
    pub fn count(&mut self, namespace: u64, before: Option<(usize, u64)>) {
        self.blocks_since_halving += 1;
        if self.blocks_since_halving == BLOCKS_PER_HALVING {
            self.halve();
        }
        if self.counts.len() == MAX_NAMESPACES && !self.counts.contains_key(&namespace) {
            return;
        }
        let counts = self.counts.entry(namespace).or_default();
        counts.blocks += 1.0;
        if let Some((class, time)) = before {
            for (hits, simulation) in counts.hits.iter_mut().zip(&self.simulations) {
                *hits += simulation.holds(class, time);
            }
        }
    }

    fn halve(&mut self) {
        self.blocks_since_halving = 0;
        self.counts.retain(|_, counts| {
            *counts = Counts { blocks: counts.blocks / 2.0, hits: counts.hits.map(|it| it / 2.0) };
            counts.blocks >= 1.0
        });
    }

    /// Ends an epoch of a cache of `capacity` keys.
    pub fn update(
        &mut self,
        capacity: f64,
        policy: Policy,
        cohorts: &Cohorts,
        ranking: Ranking<'_>,
    ) {
        // Nobody has asked for a block, so the work would be in vain.
        if self.counts.is_empty() {
            return;
        }
        for (simulation, scale) in self.simulations.iter_mut().zip(SCALES) {
            let protected_age = match policy {
                Policy::Lru => u64::MAX,
                Policy::Adaptive => short_stay(scale * capacity, cohorts, ranking.now),
            };
            simulation.evict(scale * capacity, cohorts, &Ranking { protected_age, ..ranking });
        }
    }

    pub fn of(&self, namespace: u64) -> Option<HitEstimate> {
        let counts = self.counts.get(&namespace)?;
        let mut estimate = HitEstimate::default();
        estimate.blocks = counts.blocks.round() as u64;
        [estimate.at_half, estimate.at_twice, estimate.at_four_times] =
            counts.hits.map(|hits| hits.round() as u64);
        Some(estimate)
    }
}

//! Simulates what a cache of some capacity would hold.
//!
//! It stores no keys. Each cohort has, for each simulation and class, the share of its keys that the
//! simulation has evicted.

use super::cohorts::Cohorts;
use super::policy::Ranking;
use super::usage::UsageFields;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use tensortier_common::cache::Usage;

/// Evicts from the simulation with this number, until `capacity` keys are left.
pub fn evict(simulation: usize, capacity: f64, cohorts: &mut Cohorts, ranking: &Ranking<'_>) {
    let mut excess = -capacity;
    let mut held = Vec::new();
    for (position, cohort) in cohorts.all().iter().enumerate() {
        let time = cohorts.middle(position, ranking.now);
        for class in cohort.held_classes(simulation) {
            excess += f64::from(cohort.held_keys(simulation, class));
            // The youngest cohorts are often one run each.
            let depth = cohort.by_class[class].waiting;
            held.push(Reverse((ranking.worth(Usage::new(time, depth, 0, class)), position, class)));
        }
    }
    let mut held = BinaryHeap::from(held);
    while excess > 0.0
        && let Some(Reverse((_, position, class))) = held.pop()
    {
        excess -= f64::from(cohorts.evict(simulation, position, class, excess as f32));
    }
}

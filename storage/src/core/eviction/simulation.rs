//! Simulates what a cache of some capacity would hold.
//!
//! It stores no keys. Each class is evicted oldest first, so it holds exactly the keys of a class
//! that were last used after some time, and the cohorts say how many those are.

use super::cohorts::{ByClass, Cohorts};
use super::policy::{Ranking, Worth};
use super::usage::{CLASSES, UsageFields};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use tensortier_common::cache::Usage;

#[derive(Debug)]
pub struct Simulation {
    /// For each class, the time before which its keys have been evicted. The uses at a time `t` are
    /// taken to be spread from `t` to `t + 1`.
    cutoffs: ByClass<f64>,
}

impl Default for Simulation {
    fn default() -> Self {
        Self { cutoffs: [0.0; CLASSES] }
    }
}

impl Simulation {
    /// The chance that it holds a key that was last used at `time`.
    #[inline]
    pub fn holds(&self, class: usize, time: u64) -> f64 {
        ((time + 1) as f64 - self.cutoffs[class]).clamp(0.0, 1.0)
    }

    fn len(&self, cohorts: &Cohorts, classes: &[usize], now: u64) -> f64 {
        let earliest = classes.iter().map(|&class| self.cutoffs[class]).fold(f64::MAX, f64::min);
        let mut len = 0.0;
        for (cohort, end) in cohorts.newest_first(now).take_while(|it| it.1 as f64 > earliest) {
            let span = (end - cohort.start) as f64;
            let held = |&class: &usize| {
                (end as f64 - self.cutoffs[class]).clamp(0.0, span)
                    * f64::from(cohort.waiting[class])
            };
            len += classes.iter().map(held).sum::<f64>() / span;
        }
        len
    }

    /// Evicts until `capacity` keys are left.
    pub fn evict(&mut self, capacity: f64, cohorts: &Cohorts, ranking: &Ranking<'_>) {
        let now = ranking.now;
        let classes = cohorts.classes();
        let mut excess = self.len(cohorts, &classes, now) - capacity;
        let ranked = |class: usize, cutoff: f64| -> Reverse<(Worth, usize)> {
            Reverse((ranking.worth(Usage::new(cutoff as u64, 0, 0, class)), class))
        };
        let mut next: BinaryHeap<_> =
            classes.iter().map(|&class| ranked(class, self.cutoffs[class])).collect();
        while excess > 0.0
            && let Some(Reverse((_, class))) = next.pop()
        {
            let cutoff = &mut self.cutoffs[class];
            let (cohort, end) = cohorts.containing(*cutoff as u64, now);
            if *cutoff >= end as f64 {
                continue;
            }
            let keys_per_tick = f64::from(cohort.waiting[class]) / (end - cohort.start) as f64;
            let keys = keys_per_tick * (end as f64 - *cutoff);
            *cutoff = if keys > excess { *cutoff + excess / keys_per_tick } else { end as f64 };
            excess -= keys;
            next.push(ranked(class, *cutoff));
        }
    }
}

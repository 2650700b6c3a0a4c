//! Decides how far a cache may differ from LRU.
//!
//! It simulates the cache under LRU and under hit density, which costs no real hit. The further the
//! second is ahead, the fewer of the entries that LRU would hold are protected from eviction.

use super::cohorts::Cohorts;
use super::policy::Ranking;
use super::simulation::Simulation;
use std::ops::Range;

/// The simulation is approximate, so it must beat LRU by this share of LRU's hits.
const MARGIN: f64 = 0.03;
/// The bounds of the gain, as shares of the capacity. They limit how much the past counts: a gain is
/// soon lost, and a loss takes longer to make up.
const GAIN: Range<f64> = -0.25..0.125;
/// A gain of up to this many hits may come from one lucky request, and is ignored. A cache of up to
/// 256 entries never has more, so it stays with LRU.
const NOISE_HITS: f64 = 32.0;
/// How many entries lose their protection for each hit of the gain.
const ENTRIES_PER_HIT: f64 = 16.0;
/// The latest uses are always protected, up to this share of the capacity.
const SHORT_STAY: f64 = 1.0 / 16.0;
/// So are those of the current request, and of so many before it.
pub const SHORT_STAY_REQUESTS: u64 = 2;

#[derive(Debug)]
pub struct Fallback {
    capacity: f64,
    /// The time before which LRU would have evicted all keys.
    lru_cutoff: f64,
    by_density: Simulation,
    /// The hits of `by_density` minus those of LRU.
    gain: f64,
    /// The age at which LRU evicts. It is `u64::MAX` if the cache is not full.
    pub lru_age: u64,
    /// Uses up to this age are protected.
    pub protected_age: u64,
}

impl Default for Fallback {
    fn default() -> Self {
        Self {
            capacity: 0.0,
            lru_cutoff: 0.0,
            by_density: Simulation::default(),
            gain: 0.0,
            lru_age: u64::MAX,
            protected_age: u64::MAX,
        }
    }
}

/// The age up to which `keys` keys have been used.
fn age_holding(keys: f64, cohorts: &Cohorts, now: u64) -> u64 {
    let age = |time: f64| now.saturating_sub(time as u64).max(SHORT_STAY_REQUESTS);
    cohorts.time_holding(keys, now).map_or(u64::MAX, age)
}

/// The age up to which uses are always protected in a cache of `capacity` keys.
pub fn short_stay(capacity: f64, cohorts: &Cohorts, now: u64) -> u64 {
    age_holding(SHORT_STAY * capacity, cohorts, now)
}

impl Fallback {
    /// Counts the reuse of a key that was last used at `time`.
    #[inline]
    pub fn score(&mut self, class: usize, time: u64) {
        let lru = ((time + 1) as f64 - self.lru_cutoff).clamp(0.0, 1.0);
        let gain = self.gain + self.by_density.holds(class, time) - lru * (1.0 + MARGIN);
        self.gain = gain.clamp(GAIN.start * self.capacity, GAIN.end * self.capacity);
    }

    /// Ends an epoch. `ranking` is by hit density.
    pub fn update(&mut self, capacity: f64, cohorts: &Cohorts, ranking: Ranking<'_>) {
        let now = ranking.now;
        self.capacity = capacity;
        self.lru_cutoff = cohorts.time_holding(capacity, now).unwrap_or(0.0);
        self.lru_age = age_holding(capacity, cohorts, now);
        let protected_age = short_stay(capacity, cohorts, now);
        self.by_density.evict(capacity, cohorts, &Ranking { protected_age, ..ranking });
        let unprotected = ENTRIES_PER_HIT * (self.gain - NOISE_HITS);
        self.protected_age = match unprotected > 0.0 {
            true => age_holding((capacity - unprotected).max(0.0), cohorts, now).max(protected_age),
            false => u64::MAX,
        };
    }
}

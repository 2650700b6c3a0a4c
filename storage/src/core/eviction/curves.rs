//! Learns how likely a key of each class is to be used again at each age, and from that its *hit
//! density*: the most hits for each unit of time that keeping it for a while longer can earn.
//!
//! As in a life table, the chance at an age is the number of keys that were reused at that age, over
//! the number that have reached it. Ages are grouped in *bands*, three for each doubling.

use super::class::{self, UNKNOWN};
use super::cohorts::{ByClass, Cohorts};
use super::usage::CLASSES;
use bincode::{Decode, Encode};
use tensortier_common::cache::ReuseCounts;

/// Ages from about 2 to the power of 32 on share the last band.
const BANDS: usize = 96;
/// A class is taken to have the average chance at an age until about so many keys have reached it.
const PRIOR_KEYS: f32 = 32.0;
const ZEROS: ByClass = [0.0; CLASSES];

#[inline]
fn band(age: u64) -> usize {
    let age = age.saturating_add(1).min(u32::MAX.into());
    let doublings = age.ilog2();
    if age < 4 {
        age as usize - 1
    } else {
        (3 * doublings as u64 + ((3 * age) >> doublings) - 6) as usize
    }
}

/// The lowest age of a band.
pub fn band_start(band: usize) -> u64 {
    if band < 3 { band as u64 } else { (((3 + band as u64 % 3) << (band / 3 + 1)).div_ceil(3)) - 1 }
}

#[derive(Debug, Default, Encode, Decode)]
pub struct Curves {
    /// By band, the weights of the keys that were reused at that age.
    reused: Vec<ByClass>,
    counts: ReuseCounts,
    /// By band.
    density: Vec<ByClass>,
}

impl Curves {
    #[inline]
    pub fn density(&self, class: usize, age: u64) -> f32 {
        self.density.get(band(age)).map_or(0.0, |density| density[class])
    }

    /// Curves that only rank, from what [`Curves::densities`] has returned on another node.
    pub fn from_densities(densities: &[f32]) -> Self {
        let rows = densities.as_chunks::<CLASSES>().0.iter().take(BANDS);
        Self { density: rows.map(|row| row.map(|it| it.max(0.0))).collect(), ..Self::default() }
    }

    /// Curves that only rank, from the counts of a `sample` of all keys.
    pub fn from_counts(counts: &ReuseCounts, sample: f32) -> Self {
        Self { density: densities(counts, sample), ..Self::default() }
    }

    /// What the densities were last computed from.
    pub fn counts(&self) -> &ReuseCounts {
        &self.counts
    }

    pub fn densities(&self) -> Vec<f32> {
        self.density.concat()
    }

    #[inline]
    pub fn count_reuse(&mut self, class: usize, age: u64, weight: f32) {
        let band = band(age);
        if band >= self.reused.len() {
            self.reused.resize(band + 1, ZEROS);
        }
        self.reused[band][class] += weight;
    }

    /// Recomputes the densities, and then multiplies the weights of past reuse by `fade`. The cohorts
    /// have a `sample` of all keys.
    pub fn update(&mut self, cohorts: &Cohorts, now: u64, fade: f32, sample: f32) {
        let classes = cohorts.classes();
        let bands = self.reused.len().min(BANDS);
        let waiting = waiting_by_band(cohorts, now, bands);
        let mut at_risk = vec![ZEROS; bands];
        let mut reached = waiting[bands];
        self.counts.reused = self.reused[..bands].concat();
        for band in (0..bands).rev() {
            let reused = &mut self.reused[band];
            for &class in &classes {
                // A key that still waits within the band has been through half of it, on average.
                at_risk[band][class] = reached[class] + reused[class] + waiting[band][class] / 2.0;
                reached[class] += reused[class] + waiting[band][class];
                reused[class] = if reused[class] < 1e-9 { 0.0 } else { reused[class] * fade };
            }
        }
        self.counts.at_risk = at_risk.concat();
        self.density = densities(&self.counts, sample);
    }
}

/// Moves each of the `average`'s counts by this share of the way to that of `other`.
pub fn approach(average: &mut ReuseCounts, other: &ReuseCounts, share: f32) {
    for (own, other) in
        [(&mut average.reused, &other.reused), (&mut average.at_risk, &other.at_risk)]
    {
        own.resize(own.len().max(other.len()).min(BANDS * CLASSES), 0.0);
        for (own, other) in own.iter_mut().zip(other.iter().chain(std::iter::repeat(&0.0))) {
            // Subnormal numbers are slow.
            *own = Some(*own + share * (other.max(0.0) - *own))
                .filter(|it| it.is_normal())
                .unwrap_or(0.0);
        }
    }
}

/// Each class's density in each band.
fn densities(counts: &ReuseCounts, sample: f32) -> Vec<ByClass> {
    let prior_keys = PRIOR_KEYS * sample;
    let reused = counts.reused.as_chunks::<CLASSES>().0;
    let at_risk = counts.at_risk.as_chunks::<CLASSES>().0;
    let is_seen = |&class: &usize| at_risk.first().is_some_and(|youngest| youngest[class] > 0.0);
    let classes: Vec<_> = (0..CLASSES).filter(is_seen).collect();
    let chances_in = |(reused, at_risk): (&ByClass, &ByClass)| {
        let sum = |of: &ByClass| classes.iter().map(|&class| of[class]).sum::<f32>();
        let average = sum(reused) / (sum(at_risk) + 1.0);
        let mut chances = [average; CLASSES];
        for &class in &classes {
            chances[class] = (reused[class] + prior_keys * average) / (at_risk[class] + prior_keys);
        }
        chances
    };
    let chances: Vec<_> = reused.iter().zip(at_risk).take(BANDS).map(chances_in).collect();
    let average = best_densities(&chances, UNKNOWN).into_iter().take(chances.len());
    let mut density: Vec<_> = average.map(|density| [density; CLASSES]).collect();
    for &class in &classes {
        for (row, density) in density.iter_mut().zip(best_densities(&chances, class)) {
            row[class] = density;
        }
    }
    density.iter_mut().for_each(class::rank_heads_higher);
    density
}

/// The weights of the waiting keys. One more row than `bands` has all that are older.
fn waiting_by_band(cohorts: &Cohorts, now: u64, bands: usize) -> Vec<ByClass> {
    let mut waiting = vec![ZEROS; bands + 1];
    for (position, cohort) in cohorts.all().iter().enumerate() {
        let end = cohorts.end(position, now);
        let youngest = (now + 1).saturating_sub(end);
        let past_oldest = youngest + (end - cohort.start);
        let mut from = youngest;
        while from < past_oldest {
            let band = band(from).min(bands);
            let next = if band < bands { band_start(band + 1) } else { u64::MAX };
            let to = if next > from { next.min(past_oldest) } else { past_oldest };
            let share = cohort.weight * (to - from) as f32 / (past_oldest - youngest) as f32;
            for class in cohort.classes() {
                waiting[band][class] += share * cohort.by_class[class].waiting as f32;
            }
            from = to;
        }
    }
    waiting
}

/// Keeping a key through some consecutive bands.
#[derive(Debug, Clone, Copy)]
struct Stay {
    /// The chance of a hit.
    hits: f32,
    /// The expected time until the hit, or else the end of the stay.
    time: f32,
}

/// For each band, the density of the best stay that begins there.
fn best_densities(chances: &[ByClass], class: usize) -> [f32; BANDS] {
    let mut densities = [0.0; BANDS];
    // The stays that follow the current band, each less dense than the one above it.
    let mut later = [Stay { hits: 0.0, time: 0.0 }; BANDS];
    let mut count = 0;
    for band in (0..chances.len()).rev() {
        let hits = chances[band][class];
        let width = (band_start(band + 1) - band_start(band)) as f32;
        let mut stay = Stay { hits, time: (1.0 - hits / 2.0) * width };
        while count > 0 && later[count - 1].hits * stay.time > stay.hits * later[count - 1].time {
            count -= 1;
            let unused = (1.0 - stay.hits).max(0.0);
            stay.hits += unused * later[count].hits;
            stay.time += unused * later[count].time;
        }
        later[count] = stay;
        count += 1;
        densities[band] = stay.hits / stay.time;
    }
    densities
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bands_follow_each_other_without_a_gap() {
        for number in 1..=band(u64::MAX) {
            let start = band_start(number);
            assert_eq!((band(start - 1), band(start)), (number - 1, number));
        }
        assert!(band(u64::MAX) < BANDS);
    }
}

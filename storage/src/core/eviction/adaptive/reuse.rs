//! Learns how likely a key of each class is to be used again at each age, as a life table does:
//! the uses at an age, over the time that unused keys have spent at it.

use super::class::{self, ByClass, LEARNED};

/// The ages that are followed. What has been learned fades over as long.
pub const EPOCHS: u64 = 256;
const FADE: f32 = 1.0 - 1.0 / EPOCHS as f32;
/// A class is taken to be like the others until it has had about this many uses at an age.
const PRIOR_USES: f32 = 8.0;
const BANDS: usize = band(EPOCHS - 1) + 1;
const NONE: ByClass = [0.0; LEARNED.end];

/// Ages are pooled in two bands for each doubling.
const fn band(age: u64) -> usize {
    match age {
        0 | 1 => age as usize,
        _ => 2 * age.ilog2() as usize + (age >> (age.ilog2() - 1)) as usize % 2,
    }
}

/// Where a ring of epochs has this one.
pub fn slot(epoch: u64) -> usize {
    (epoch % EPOCHS) as usize
}

#[derive(Debug)]
pub struct Reuse {
    epoch: u64,
    /// Keys that were last used before this epoch teach nothing.
    since: u64,
    /// Keys that have not been used again, by the epoch of their last use.
    waiting: Vec<ByClass<u32>>,
    uses: [ByClass; BANDS],
    exposure: [ByClass; BANDS],
    density: [ByClass; BANDS],
}

impl Reuse {
    pub fn new(epoch: u64) -> Self {
        let waiting = vec![[0; LEARNED.end]; EPOCHS as usize];
        let none = [NONE; BANDS];
        Self { epoch, since: u64::MAX, waiting, uses: none, exposure: none, density: none }
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn start_learning(&mut self) {
        self.since = self.since.min(self.epoch + 1);
    }

    pub fn is_learning(&self) -> bool {
        self.since <= self.epoch
    }

    pub fn begin(&mut self, class: usize) {
        self.waiting[slot(self.epoch)][class] += 1;
    }

    /// Ends the wait of a key that was last used in `epoch`. Returns how many such were waiting.
    pub fn end(&mut self, class: usize, epoch: u64, used: bool) -> u32 {
        let age = self.epoch - epoch;
        let cohort = &mut self.waiting[slot(epoch)][class];
        if age >= EPOCHS || *cohort == 0 {
            return 0;
        }
        if epoch >= self.since {
            self.uses[band(age)][class] += f32::from(used);
            self.exposure[band(age)][class] += 0.5;
        }
        std::mem::replace(cohort, *cohort - 1)
    }

    /// The hits for each epoch that such a key stays, if it stays for the best length of time.
    pub fn density(&self, class: usize, epoch: u64) -> f32 {
        let age = self.epoch - epoch;
        if age < EPOCHS { self.density[band(age)][class] } else { 0.0 }
    }

    pub fn next_epoch(&mut self) {
        let mut widths = [0.0; BANDS];
        for age in 0..EPOCHS {
            widths[band(age)] += 1.0;
            if self.epoch - age >= self.since {
                let waiting = self.waiting[slot(self.epoch - age)];
                let sums = self.exposure[band(age)].iter_mut().zip(waiting);
                sums.for_each(|(sum, keys)| *sum += keys as f32);
            }
        }
        self.epoch += 1;
        self.waiting[slot(self.epoch)].fill(0);
        for sum in self.uses.iter_mut().chain(&mut self.exposure).flatten() {
            // Subnormal numbers are slow.
            *sum = if *sum < f32::EPSILON { 0.0 } else { *sum * FADE };
        }
        let rates: [ByClass; BANDS] = std::array::from_fn(|band| self.rates(band));
        self.density = std::array::from_fn(|band| best_density(&rates[band..], &widths[band..]));
    }

    /// Uses for each key and epoch.
    fn rates(&self, band: usize) -> ByClass {
        let uses = self.uses[band];
        let exposure = self.exposure[band];
        let pooled = uses.iter().sum::<f32>() / (exposure.iter().sum::<f32>() + 1.0);
        std::array::from_fn(|class| {
            pooled * (uses[class] + PRIOR_USES) / (pooled * exposure[class] + PRIOR_USES)
        })
    }
}

/// Of a key that is about to go through bands with these rates and widths.
fn best_density(rates: &[ByClass], widths: &[f32]) -> ByClass {
    let mut hits = NONE;
    let mut time = NONE;
    let mut best = NONE;
    for (rates, width) in rates.iter().zip(widths) {
        for class in LEARNED {
            let stay = (1.0 - hits[class]) * width / (1.0 + rates[class] * width);
            time[class] += stay;
            hits[class] += stay * rates[class];
            best[class] = best[class].max(hits[class] / time[class]);
        }
    }
    class::keep_prefixes(&mut best);
    best
}

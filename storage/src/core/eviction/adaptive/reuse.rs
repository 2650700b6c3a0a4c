//! Learns how likely a key of each class is to be accessed again at each age, and from that its hit
//! density.
//!
//! As in a life table, the rate at an age is the number of accesses at that age, divided by the
//! *exposure*: the total time that keys have spent waiting at that age. Ages are in epochs.

use super::class::{self, ByClass, LEARNED};

/// Ages below this are tracked. What has been learned fades over the same number of epochs.
pub const EPOCHS: u64 = 256;
const FADE: f32 = 1.0 - 1.0 / EPOCHS as f32;
/// A class is assumed to have the average rate until it has had about this many accesses at an age.
const PRIOR_ACCESSES: f32 = 8.0;
const BANDS: usize = band(EPOCHS - 1) + 1;
const ZEROS: ByClass = [0.0; LEARNED.end];

/// Ages are grouped in *bands*, two for each doubling. This is the band of an age.
const fn band(age: u64) -> usize {
    match age {
        0 | 1 => age as usize,
        _ => 2 * age.ilog2() as usize + (age >> (age.ilog2() - 1)) as usize % 2,
    }
}

/// The position of an epoch in a ring of [`EPOCHS`] items.
pub fn ring_index(epoch: u64) -> usize {
    (epoch % EPOCHS) as usize
}

#[derive(Debug)]
pub struct Reuse {
    epoch: u64,
    /// Nothing is learned from keys that were last accessed before this epoch.
    learning_since: u64,
    /// How many keys have not been accessed again, in a ring by the epoch of their last access.
    waiting: Vec<ByClass<u32>>,
    accesses: [ByClass; BANDS],
    exposure: [ByClass; BANDS],
    density: [ByClass; BANDS],
}

impl Reuse {
    pub fn new(epoch: u64) -> Self {
        let waiting = vec![[0; LEARNED.end]; EPOCHS as usize];
        let zeros = [ZEROS; BANDS];
        Self {
            epoch,
            learning_since: u64::MAX,
            waiting,
            accesses: zeros,
            exposure: zeros,
            density: zeros,
        }
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn start_learning(&mut self) {
        self.learning_since = self.learning_since.min(self.epoch + 1);
    }

    pub fn is_learning(&self) -> bool {
        self.learning_since <= self.epoch
    }

    /// Starts the wait of a key that is accessed now.
    pub fn begin(&mut self, class: usize) {
        self.waiting[ring_index(self.epoch)][class] += 1;
    }

    /// Ends the wait of a key that was last accessed in `epoch`, because it is `accessed` again or
    /// else removed. Returns how many keys of that class and epoch were waiting, including this
    /// one.
    pub fn end(&mut self, class: usize, epoch: u64, accessed: bool) -> u32 {
        let age = self.epoch - epoch;
        let cohort = &mut self.waiting[ring_index(epoch)][class];
        if age >= EPOCHS || *cohort == 0 {
            return 0;
        }
        if epoch >= self.learning_since {
            self.accesses[band(age)][class] += f32::from(accessed);
            // On average, the key has waited for half of the current epoch.
            self.exposure[band(age)][class] += 0.5;
        }
        std::mem::replace(cohort, *cohort - 1)
    }

    /// The hit density of a key that was last accessed in `epoch`: its expected hits for each epoch
    /// that it stays, if it stays for the length of time that makes this highest.
    pub fn density(&self, class: usize, epoch: u64) -> f32 {
        let age = self.epoch - epoch;
        if age < EPOCHS { self.density[band(age)][class] } else { 0.0 }
    }

    /// Adds the ending epoch to the exposure, fades what has been learned, and recomputes the
    /// densities.
    pub fn next_epoch(&mut self) {
        let mut widths = [0.0; BANDS];
        for age in 0..EPOCHS {
            widths[band(age)] += 1.0;
            if self.epoch - age >= self.learning_since {
                let waiting = self.waiting[ring_index(self.epoch - age)];
                let sums = self.exposure[band(age)].iter_mut().zip(waiting);
                sums.for_each(|(sum, keys)| *sum += keys as f32);
            }
        }
        self.epoch += 1;
        self.waiting[ring_index(self.epoch)].fill(0);
        for sum in self.accesses.iter_mut().chain(&mut self.exposure).flatten() {
            // Subnormal numbers are slow.
            *sum = if *sum < f32::EPSILON { 0.0 } else { *sum * FADE };
        }
        let rates: [ByClass; BANDS] = std::array::from_fn(|band| self.rates(band));
        self.density = std::array::from_fn(|band| best_density(&rates[band..], &widths[band..]));
    }

    /// The accesses per key and epoch in one band, each drawn towards the average of all classes.
    fn rates(&self, band: usize) -> ByClass {
        let accesses = self.accesses[band];
        let exposure = self.exposure[band];
        let pooled = accesses.iter().sum::<f32>() / (exposure.iter().sum::<f32>() + 1.0);
        std::array::from_fn(|class| {
            pooled * (accesses[class] + PRIOR_ACCESSES)
                / (pooled * exposure[class] + PRIOR_ACCESSES)
        })
    }
}

/// The highest hit density over all lengths of stay, for a key that is about to pass through bands
/// with these rates and these widths in epochs.
fn best_density(rates: &[ByClass], widths: &[f32]) -> ByClass {
    let mut hits = ZEROS;
    let mut time = ZEROS;
    let mut best = ZEROS;
    for (rates, width) in rates.iter().zip(widths) {
        for class in LEARNED {
            let stay = (1.0 - hits[class]) * width / (1.0 + rates[class] * width);
            time[class] += stay;
            hits[class] += stay * rates[class];
            best[class] = best[class].max(hits[class] / time[class]);
        }
    }
    class::rank_prefixes_higher(&mut best);
    best
}

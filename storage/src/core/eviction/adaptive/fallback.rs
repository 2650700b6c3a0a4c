//! Decides how far the cache may differ from LRU.
//!
//! An *early eviction* is that of a key which LRU would still hold. The cache is allowed some only
//! while the simulation of hit density gets more hits than the simulation of LRU, which costs no
//! real hit to find out. It is allowed fewer again if the real cache then gets fewer hits than LRU
//! would.
//!
//! A *gain* is a number of hits minus those of LRU. Its bounds are fractions of the number of
//! entries.

use crate::core::eviction::policy::Access;
use std::ops::Range;

/// The simulation of hit density is approximate, so it must beat LRU by this share of LRU's hits.
const MARGIN: f64 = 0.03;
/// The bounds limit how much the past counts. A gain is soon lost, and a loss takes longer to make
/// up.
const SIMULATED_GAIN: Range<f64> = -0.25..0.125;
/// A simulated gain of up to this many hits may come from one lucky request, and is ignored. A
/// cache of up to 256 entries never has more, so it stays with LRU.
const NOISE_HITS: f64 = 32.0;
/// The early evictions that each hit of the simulated gain allows.
const EVICTIONS_PER_HIT: f64 = 16.0;
/// At the lower bound, no early eviction is allowed. It is below zero because evicting early loses
/// hits at once, while keeping other entries longer gains them only later.
const REAL_GAIN: Range<f64> = -1.0 / 3.0..1.0;
/// The real cache may lose this share of LRU's hits for free, so that any loss is made up in time.
const TOLERANCE: f64 = 0.003;

/// Whether each simulated cache had a key when it was accessed.
#[derive(Debug, Clone, Copy)]
pub struct SimulatedHit {
    pub lru: bool,
    /// A probability, since this simulation only counts keys.
    pub density: f32,
}

impl SimulatedHit {
    pub const NOWHERE: Self = Self { lru: false, density: 0.0 };
    const EVERYWHERE: Self = Self { lru: true, density: 1.0 };
}

#[derive(Debug)]
pub struct Fallback {
    /// Whether each simulation has had every key of the current request so far. A request is a
    /// batch of gets and the puts that follow it. An inference engine can use only the blocks
    /// before the first miss, so later hits do not count.
    prefix: SimulatedHit,
    /// Whether the latest access was a put.
    is_putting: bool,
    /// The gain of the simulation of hit density.
    simulated_gain: f64,
    /// The gain of the real cache.
    real_gain: f64,
}

impl Fallback {
    pub fn new() -> Self {
        Self {
            prefix: SimulatedHit::EVERYWHERE,
            is_putting: false,
            simulated_gain: 0.0,
            real_gain: 0.0,
        }
    }

    /// Adds one access to the gains. `resident` says whether the real cache had the key, and
    /// `differs_from_lru` whether it lacks any key that LRU would hold. `len` is its number of
    /// entries.
    pub fn score(
        &mut self,
        access: Access,
        simulated: SimulatedHit,
        resident: bool,
        differs_from_lru: bool,
        len: u64,
    ) {
        // A new request begins.
        if access == Access::Get(0) || (access == Access::Put(0) && self.is_putting) {
            self.prefix = SimulatedHit::EVERYWHERE;
        }
        self.is_putting = matches!(access, Access::Put(_));
        self.prefix.lru &= simulated.lru;
        self.prefix.density = self.prefix.density.min(simulated.density);
        // If a key is put although the cache has it, a block before it was missing, perhaps on
        // another node.
        let has_lost_prefix = resident && self.is_putting && differs_from_lru;
        let density = if has_lost_prefix { 0.0 } else { self.prefix.density.into() };
        let real =
            f64::from((resident && !self.is_putting) || (self.prefix.lru && !differs_from_lru));
        let lru = f64::from(self.prefix.lru);
        let len = len as f64;
        self.simulated_gain = (self.simulated_gain + density - lru * (1.0 + MARGIN))
            .clamp(SIMULATED_GAIN.start * len, SIMULATED_GAIN.end * len);
        self.real_gain = (self.real_gain + real - lru * (1.0 - TOLERANCE)).min(REAL_GAIN.end * len);
    }

    /// How many of the keys that LRU would hold may be missing from the cache. Zero or less means
    /// that the cache follows LRU.
    pub fn max_early_evictions(&self, len: u64) -> f64 {
        (EVICTIONS_PER_HIT * (self.simulated_gain - NOISE_HITS))
            .min(len as f64 - self.real_gain / REAL_GAIN.start)
    }
}

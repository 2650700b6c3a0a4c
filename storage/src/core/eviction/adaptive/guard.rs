//! Decides how far the cache may depart from LRU. Hit density has to earn that in the trial, which
//! costs no hit, and loses it again if the real cache then falls behind.
//!
//! Amounts are in hits, and their bounds are shares of the cache's entries.

use crate::core::eviction::policy::Access;
use std::ops::Range;

/// The trial is approximate, so it must beat LRU by this share of LRU's hits.
const MARGIN: f64 = 0.03;
/// How much of the trial's past counts. A lead is soon lost, and a deficit takes longer to repay.
const LEAD: Range<f64> = -0.25..0.125;
/// A lead of so few hits may be one lucky request. A cache of up to 256 entries never has more.
const LUCK: f64 = 32.0;
/// Entries that may be evicted before LRU would, for each hit of the lead.
const LEVERAGE: f64 = 16.0;
/// The same bounds for the real cache, which may owe some hits: evicting early costs at once, and
/// keeping longer pays later.
const BALANCE: Range<f64> = -1.0 / 3.0..1.0;
/// This share of LRU's hits is forgiven, so that no debt is for ever.
const ALLOWANCE: f64 = 0.003;

/// Which caches had a key that is used.
#[derive(Debug, Clone, Copy)]
pub struct Held {
    pub lru: bool,
    /// As a chance.
    pub trial: f32,
}

impl Held {
    pub const NOWHERE: Self = Self { lru: false, trial: 0.0 };
    const EVERYWHERE: Self = Self { lru: true, trial: 1.0 };
}

#[derive(Debug)]
pub struct Guard {
    /// Which had every key so far of the request: a batch of gets, and the puts that follow it.
    /// An engine uses only the leading blocks that it finds.
    prefix: Held,
    putting: bool,
    /// The hits of the trial and of the real cache, less those of LRU.
    lead: f64,
    balance: f64,
}

impl Guard {
    pub fn new() -> Self {
        Self { prefix: Held::EVERYWHERE, putting: false, lead: 0.0, balance: 0.0 }
    }

    /// Scores a use of a key, which is `resident` if the real cache had it. `departed` says whether
    /// that lacks any key that LRU would have.
    pub fn score(&mut self, access: Access, held: Held, resident: bool, departed: bool, len: u64) {
        if access == Access::Get(0) || (access == Access::Put(0) && self.putting) {
            self.prefix = Held::EVERYWHERE;
        }
        self.putting = matches!(access, Access::Put(_));
        self.prefix.lru &= held.lru;
        self.prefix.trial = self.prefix.trial.min(held.trial);
        // A key that is put although it is here has lost its prefix, perhaps on another node.
        let orphaned = resident && self.putting && departed;
        let trial = if orphaned { 0.0 } else { self.prefix.trial.into() };
        let real = f64::from((resident && !self.putting) || (self.prefix.lru && !departed));
        let lru = f64::from(self.prefix.lru);
        let len = len as f64;
        self.lead =
            (self.lead + trial - lru * (1.0 + MARGIN)).clamp(LEAD.start * len, LEAD.end * len);
        self.balance = (self.balance + real - lru * (1.0 - ALLOWANCE)).min(BALANCE.end * len);
    }

    /// How many of the keys that LRU would have may be missing.
    pub fn stake(&self, len: u64) -> f64 {
        (LEVERAGE * (self.lead - LUCK)).min(len as f64 - self.balance / BALANCE.start)
    }
}

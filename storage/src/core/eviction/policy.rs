//! The policies, and how they rank entries.

use super::curves::Curves;
use super::usage::UsageFields;
use std::fmt;
use std::str::FromStr;
use tensortier_common::cache::Usage;

/// The policies that a node can be set to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Policy {
    /// Evicts the tail of the least recently used run.
    Lru,
    /// Evicts the entry that promises the fewest hits for the time that it would stay.
    #[default]
    Adaptive,
}

impl Policy {
    pub const ALL: [Self; 2] = [Self::Lru, Self::Adaptive];

    pub fn name(self) -> &'static str {
        match self {
            Self::Lru => "lru",
            Self::Adaptive => "adaptive",
        }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the policy must be \"lru\" or \"adaptive\", not {0:?}")]
pub struct UnknownPolicy(String);

impl FromStr for Policy {
    type Err = UnknownPolicy;

    fn from_str(text: &str) -> Result<Self, UnknownPolicy> {
        let found = Self::ALL.into_iter().find(|policy| policy.name() == text);
        found.ok_or_else(|| UnknownPolicy(text.into()))
    }
}

/// The entry of the lowest worth is evicted first. Only worths from one store call are comparable.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Worth {
    /// The bits of a float that is not negative, which sort like the float.
    density: u32,
    /// It is negative, and lower for an earlier use.
    recency: i64,
}

impl Worth {
    pub(super) fn new(density: f32, recency: i64) -> Self {
        Self { density: density.to_bits(), recency }
    }
}

/// Ranks usages at one moment.
#[derive(Debug, Clone, Copy)]
pub struct Ranking<'a> {
    pub(super) now: u64,
    /// Uses up to this age rank above all others, and among themselves by recency. Under LRU, all do.
    pub(super) protected_age: u64,
    pub(super) curves: &'a Curves,
}

/// By how much an entry must be denser, or else younger, to be clearly worth more than another.
const MARGIN: f32 = 1.0 + 1.0 / 16.0;

impl Ranking<'_> {
    /// Ranks by recency alone.
    pub fn by_recency(self) -> Self {
        Self { protected_age: u64::MAX, ..self }
    }

    #[inline]
    fn density(&self, usage: Usage) -> f32 {
        match usage.age(self.now) {
            age if age <= self.protected_age => f32::INFINITY,
            age => self.curves.density(usage.class(), age),
        }
    }

    #[inline]
    pub fn worth(&self, usage: Usage) -> Worth {
        let next = Usage::new(self.now + 1, 0, 0, 0);
        Worth::new(self.density(usage), usage.recency().wrapping_sub(next.recency()) as i64)
    }

    pub fn is_clearly_worth_more(&self, usage: Usage, other: Usage) -> bool {
        let density = self.density(usage);
        let other_density = self.density(other);
        let is_younger = MARGIN * (usage.age(self.now) as f32) < other.age(self.now) as f32;
        density > MARGIN * other_density || (density >= other_density && is_younger)
    }
}

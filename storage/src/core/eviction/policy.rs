//! The policies, and how they rank entries.

use super::class;
use super::curves::Curves;
use super::usage::UsageFields;
use bincode::{Decode, Encode};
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
    pub(super) fn is_as_dense_as(self, other: Self) -> bool {
        self.density == other.density
    }

    pub(super) fn new(density: f32, recency: i64) -> Self {
        Self { density: density.to_bits(), recency }
    }
}

/// Which uses rank above all others, and among themselves by recency.
#[derive(Debug, Clone, Copy, Encode, Decode)]
pub struct Protection {
    /// Those up to this age do.
    pub age: u64,
    /// Of the keys that a prompt shares with earlier ones, only those up to this age and depth do.
    pub known_age: u64,
    pub known_depth: u32,
}

impl Protection {
    /// It makes the order that of LRU.
    pub const ALL: Self = Self { age: u64::MAX, known_age: u64::MAX, known_depth: u32::MAX };
}

/// Ranks usages at one moment.
#[derive(Debug, Clone, Copy)]
pub struct Ranking<'a> {
    pub(super) now: u64,
    pub(super) protection: Protection,
    pub(super) curves: &'a Curves,
}

/// By how much an entry must be denser, or else younger, to be clearly worth more than another.
const DENSITY_MARGIN: f32 = 1.0 + 1.0 / 64.0;
const AGE_MARGIN: f32 = 1.0 + 1.0 / 16.0;

impl Ranking<'_> {
    /// Ranks by recency alone.
    pub fn by_recency(self) -> Self {
        Self { protection: Protection::ALL, ..self }
    }

    #[inline]
    fn density(&self, usage: Usage) -> f32 {
        let age = usage.age(self.now);
        let is_protected = match class::is_known_part(usage.class()) {
            true => {
                age <= self.protection.known_age && usage.depth() <= self.protection.known_depth
            }
            false => age <= self.protection.age,
        };
        if is_protected { f32::INFINITY } else { self.curves.density(usage.class(), age) }
    }

    #[inline]
    pub fn worth(&self, usage: Usage) -> Worth {
        let next = Usage::new(self.now + 1, 0, 0, 0);
        // Past the greatest depth, only the classes tell a run's tail from its head.
        let recency = usage.recency().wrapping_sub(next.recency() + usage.class() as u64);
        Worth::new(self.density(usage), recency as i64)
    }

    #[inline]
    pub(super) fn has_unprotected(&self) -> bool {
        self.protection.known_age != u64::MAX
    }

    /// The latest times at which a run's tail of the class may be unprotected, if that would be less
    /// dense than an entry of this worth.
    #[inline]
    pub(super) fn young_rivals(&self, class: usize, worth: Worth) -> impl Iterator<Item = u64> {
        let Protection { age, known_age, .. } = self.protection;
        let ages = match class::is_known_part(class) {
            true => [Some(0), known_age.checked_add(1)],
            false => [None, age.checked_add(1)],
        };
        let is_rival = move |&age: &u64| self.curves.density(class, age).to_bits() < worth.density;
        ages.into_iter().flatten().filter(is_rival).filter_map(|age| self.now.checked_sub(age))
    }

    pub fn is_clearly_worth_more(&self, usage: Usage, other: Usage) -> bool {
        let density = self.density(usage);
        let other_density = self.density(other);
        let is_younger = AGE_MARGIN * (usage.age(self.now) as f32) < other.age(self.now) as f32;
        // The tail of a run is of no use without its head.
        let is_nearer_head =
            usage.age(self.now) == other.age(self.now) && usage.depth() < other.depth();
        density > DENSITY_MARGIN * other_density
            || (density >= other_density && (is_younger || is_nearer_head))
    }
}

//! What an eviction policy is told, and what it decides.

use crate::core::index::EntryId;
use std::fmt;
use std::str::FromStr;

const CLASS_BITS: u32 = 4;
const TIME_BITS: u32 = 20;
pub const CLASSES: usize = 1 << CLASS_BITS;

/// The policies that a node can be set to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Policy {
    /// Evicts the least recently used entry.
    #[default]
    Lru,
    /// Evicts the entry that promises the fewest hits for the time that it would stay.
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

/// All that a policy keeps with an entry: its class, and the low bits of the time of its last access.
/// That time is by the policy's own clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mark([u8; 3]);

impl Mark {
    /// The mark of class 0, which has no times. An entry with it takes no memory for a mark.
    pub const PLAIN: Self = Self([0; 3]);

    pub fn new(class: usize, time: u64) -> Self {
        Self::from_bits((time as u32) << CLASS_BITS | class as u32)
    }

    pub fn from_bits(bits: u32) -> Self {
        let [low, middle, high, _] = bits.to_le_bytes();
        Self([low, middle, high])
    }

    pub fn bits(self) -> u32 {
        let [low, middle, high] = self.0;
        u32::from_le_bytes([low, middle, high, 0])
    }

    pub fn class(self) -> usize {
        self.bits() as usize % CLASSES
    }

    pub fn age(self, now: u64) -> u64 {
        now.wrapping_sub((self.bits() >> CLASS_BITS).into()) % (1 << TIME_BITS)
    }
}

/// An access to an entry. A get or a put comes with the key's position in its batch, since a KV block
/// is of use only with the blocks before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Get(u32),
    Put(u32),
    /// A get or a put is about to come. The entry should stay until then, but only that later access
    /// counts towards how often the entry is wanted.
    Announced,
}

impl Access {
    /// A get that depends on no other key.
    pub const SINGLE: Self = Self::Get(0);
}

/// Computes the hash of an entry's key, which not every policy needs.
pub type KeyHash<'a> = &'a dyn Fn() -> u64;

/// A policy sorts entries into classes, each of which is kept in the order of last access. It then
/// ranks the oldest entries of the classes against each other.
///
/// The policy of a running node can change, so a policy may be shown marks that another has given.
pub trait EvictionPolicy: fmt::Debug + Send {
    /// `len` counts the entries, including the new one.
    fn add(&mut self, key: KeyHash<'_>, access: Access, len: u64) -> Mark;
    fn touch(&mut self, id: EntryId, mark: Mark, access: Access) -> Mark;
    /// `evicted` is given if the entry leaves for want of room, and so may be asked for again.
    /// Removing an entry whose mark is plain must have no effect.
    fn remove(&mut self, id: EntryId, mark: Mark, evicted: Option<KeyHash<'_>>);
    /// The lowest rank is evicted first. Of equal ranks, that of the lowest class is.
    fn rank(&self, mark: Mark) -> (u32, u32);
    /// The policy's clock. No mark that it has given is later.
    fn now(&self) -> u64;
}

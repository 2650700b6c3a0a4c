//! What nodes tell each other about cache entries, and what they report about a cache's lookups.

use crate::Tier;
use bincode::{Decode, Encode};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use xxhash_rust::xxh3::xxh3_128_with_seed;

/// Stands for a cache key, in one generation of its namespace, on every node. It is long enough that
/// two keys never share one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub struct KeyId([u64; 2]);

impl KeyId {
    pub fn new(generation: u64, key: &[u8]) -> Self {
        let hash = xxh3_128_with_seed(key, generation);
        Self([hash as u64, (hash >> 64) as u64])
    }

    /// Half of the id, for tables in which a rare collision is harmless.
    pub fn short(self) -> u64 {
        self.0[0]
    }
}

/// What the eviction policy knows of a key's latest use. It means the same on every node of a
/// cluster, and only the policy looks inside.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Encode, Decode)]
pub struct Usage(pub u64);

/// One use of a cache key, for the node that keeps the key's history to learn from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct Use {
    /// The [`KeyId::short`] of the key.
    pub hash: u64,
    pub usage: Usage,
    /// A hash of the namespace's name, if a match has asked for the key. Only such uses count in a
    /// [`HitEstimate`].
    pub asked_in: Option<u64>,
}

/// An amount of room for cache entries. Each needs both its bytes and one object.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Encode, Decode)]
pub struct Room {
    pub bytes: u64,
    pub objects: u64,
}

impl Room {
    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_add(other.bytes),
            objects: self.objects.saturating_add(other.objects),
        }
    }

    /// Neither part goes below zero.
    #[must_use]
    pub fn minus(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_sub(other.bytes),
            objects: self.objects.saturating_sub(other.objects),
        }
    }

    pub fn covers(self, other: Self) -> bool {
        self.bytes >= other.bytes && self.objects >= other.objects
    }
}

/// What the eviction policy has learned. The nodes of a cluster exchange it, so that all rank their
/// entries alike. Only the policy looks inside.
#[derive(Debug, Clone, PartialEq, Encode, Decode)]
pub struct Ranks {
    pub densities: Vec<f32>,
    pub ages: [u64; 2],
    pub depth: u32,
}

/// What one node's eviction policy has seen of its sample of the keys, by age and then by class.
#[derive(Debug, Clone, Default, PartialEq, Encode, Decode)]
pub struct ReuseCounts {
    pub reused: Vec<f32>,
    /// The keys that have reached the age.
    pub at_risk: Vec<f32>,
}

/// Why a node no longer has an entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum Loss {
    Evicted,
    Expired,
    /// A client has removed the key, or the node has learned of another value for it.
    Removed,
    /// Its namespace has been cleared or dropped.
    Cleared,
    /// Its bytes could not be read, or failed their checksum.
    Damaged,
    /// Another node has it now.
    Moved,
}

/// Why a lookup could not use a block.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Encode, Decode, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum MissCause {
    /// As far as the nodes remember, nobody has put the key since it was last removed.
    NeverStored,
    Evicted,
    Expired,
    /// The node that has the block, or that knows where it is, is down or does not answer.
    NodeAway,
}

impl MissCause {
    pub const ALL: [Self; 4] = [Self::NeverStored, Self::Evicted, Self::Expired, Self::NodeAway];

    pub fn name(self) -> &'static str {
        match self {
            Self::NeverStored => "never_stored",
            Self::Evicted => "evicted",
            Self::Expired => "expired",
            Self::NodeAway => "node_away",
        }
    }
}

impl From<Loss> for MissCause {
    fn from(loss: Loss) -> Self {
        match loss {
            Loss::Evicted | Loss::Damaged | Loss::Moved => Self::Evicted,
            Loss::Expired => Self::Expired,
            Loss::Removed | Loss::Cleared => Self::NeverStored,
        }
    }
}

/// The blocks of a cache that clients have looked up at one node. Each is either usable or a miss. The
/// counts of several nodes add up to those of their cluster.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct LookupCounts {
    pub asked: u64,
    /// The blocks before their prompt's first miss that the node which was asked had, by tier.
    pub local: BTreeMap<Tier, u64>,
    /// Those that another node had.
    pub remote: BTreeMap<Tier, u64>,
    /// A block that is stored, but comes after a miss, counts under the cause of that miss.
    pub misses: BTreeMap<MissCause, u64>,
}

/// How many of the recent `blocks` would have been usable with other amounts of memory. The estimates
/// of several nodes add up to that of their cluster.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct HitEstimate {
    pub blocks: u64,
    pub at_half: u64,
    pub at_twice: u64,
    pub at_four_times: u64,
}

/// What an operator has set for a namespace, for all nodes together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Encode, Decode, Serialize, Deserialize)]
#[serde(default)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct NamespaceLimits {
    /// The most that the namespace may hold.
    pub quota_bytes: Option<u64>,
    /// Other namespaces cannot evict this one below so many bytes.
    pub reserve_bytes: Option<u64>,
}

//! What a node reports about its values and itself.

use crate::cache::{HitEstimate, LookupCounts, NamespaceLimits};
use crate::{Layout, NamespaceKind};
use bincode::de::Decoder;
use bincode::enc::Encoder;
use bincode::error::{DecodeError, EncodeError};
use bincode::{Decode, Encode};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ops::AddAssign;

/// Where a value is stored. The tiers are ordered from the fastest to the slowest.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Encode, Decode, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum Tier {
    Gpu,
    Dram,
    File,
    Object,
}

impl Tier {
    pub const ALL: [Self; 4] = [Self::Gpu, Self::Dram, Self::File, Self::Object];

    pub fn name(self) -> &'static str {
        match self {
            Self::Gpu => "gpu",
            Self::Dram => "dram",
            Self::File => "file",
            Self::Object => "object",
        }
    }
}

/// One value's description.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stat {
    pub size: u64,
    pub layout: Layout,
    pub tier: Tier,
    /// The ids of the nodes that have the value. It is empty in a listing, and for a value that is only
    /// in the object tier. The client fills it in, so it is not encoded.
    pub nodes: Vec<String>,
}

impl Encode for Stat {
    fn encode<E: Encoder>(&self, encoder: &mut E) -> Result<(), EncodeError> {
        (self.size, &self.layout, self.tier).encode(encoder)
    }
}

impl<C> Decode<C> for Stat {
    fn decode<D: Decoder<Context = C>>(decoder: &mut D) -> Result<Self, DecodeError> {
        let (size, layout, tier) = Decode::decode(decoder)?;
        Ok(Self::new(size, layout, tier))
    }
}

bincode::impl_borrow_decode!(Stat);

impl Stat {
    #[doc(hidden)]
    pub fn new(size: u64, layout: Layout, tier: Tier) -> Self {
        Self { size, layout, tier, nodes: Vec::new() }
    }
}

/// One key of a listing.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub struct KeyInfo {
    pub key: Vec<u8>,
    pub stat: Stat,
    pub pins: u32,
}

impl KeyInfo {
    #[doc(hidden)]
    pub fn new(key: Vec<u8>, stat: Stat, pins: u32) -> Self {
        Self { key, stat, pins }
    }
}

/// Part of a listing. More pages may follow an empty one.
#[derive(Debug, Clone, Default, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub struct KeyPage {
    pub keys: Vec<KeyInfo>,
    /// The cursor of the next page.
    pub next: Option<u64>,
}

/// What one node holds of a namespace.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamespaceInfo {
    pub name: String,
    pub kind: NamespaceKind,
    pub objects: u64,
    /// What counts against the quota: each value once, rounded up to its alignment.
    pub bytes: u64,
    pub quota_bytes: Option<u64>,
}

/// How clients have read a cache at one node. The counts of several nodes add up to those of their
/// cluster.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct CacheCounts {
    pub lookups: LookupCounts,
    /// The keys that gets found before the cache's first lookup.
    pub gets_found: u64,
    /// The keys that those gets missed.
    pub gets_missed: u64,
}

impl CacheCounts {
    /// The blocks that came before the first miss of their lookup.
    pub fn usable_blocks(&self) -> u64 {
        self.lookups.local.values().chain(self.lookups.remote.values()).sum()
    }

    /// The usable blocks over the blocks asked for. A cache that has had no lookups has the ratio of
    /// its gets, and one that has not been read has none.
    pub fn hit_ratio(&self) -> Option<f64> {
        let (hits, all) = match self.lookups.asked {
            0 => (self.gets_found, self.gets_found + self.gets_missed),
            asked => (self.usable_blocks(), asked),
        };
        (all > 0).then(|| hits as f64 / all as f64)
    }
}

impl AddAssign<&Self> for CacheCounts {
    fn add_assign(&mut self, other: &Self) {
        fn add_each<K: Ord + Copy>(sums: &mut BTreeMap<K, u64>, more: &BTreeMap<K, u64>) {
            for (&key, count) in more {
                *sums.entry(key).or_default() += count;
            }
        }
        self.lookups.asked += other.lookups.asked;
        add_each(&mut self.lookups.local, &other.lookups.local);
        add_each(&mut self.lookups.remote, &other.lookups.remote);
        add_each(&mut self.lookups.misses, &other.lookups.misses);
        self.gets_found += other.gets_found;
        self.gets_missed += other.gets_missed;
    }
}

impl AddAssign<&Self> for HitEstimate {
    fn add_assign(&mut self, other: &Self) {
        self.blocks += other.blocks;
        self.at_half += other.at_half;
        self.at_twice += other.at_twice;
        self.at_four_times += other.at_four_times;
    }
}

/// A namespace's size, limits and hits, at one node or summed over a cluster.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct NamespaceReport {
    pub name: String,
    /// It is missing for a name that has limits and no namespace.
    pub kind: Option<NamespaceKind>,
    pub objects: u64,
    /// What counts against a quota: each value once, rounded up to its alignment.
    pub bytes: u64,
    /// The node's own `quotas` setting.
    pub quota_bytes: Option<u64>,
    pub limits: NamespaceLimits,
    pub counts: CacheCounts,
    /// The usable blocks over the blocks asked for, or without lookups the share of keys that gets
    /// have found.
    pub hit_ratio: Option<f64>,
    pub estimate: Option<HitEstimate>,
}

/// Adds another node's report of the same namespace.
impl AddAssign<&Self> for NamespaceReport {
    fn add_assign(&mut self, other: &Self) {
        self.kind = self.kind.or(other.kind);
        self.objects += other.objects;
        self.bytes += other.bytes;
        self.quota_bytes =
            self.quota_bytes.zip(other.quota_bytes).map(|(own, more)| own.saturating_add(more));
        self.counts += &other.counts;
        self.hit_ratio = self.counts.hit_ratio();
        if let Some(estimate) = &other.estimate {
            *self.estimate.get_or_insert_default() += estimate;
        }
    }
}

/// The namespaces of a cluster, each summed over the nodes that answered.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct NamespaceListing {
    /// In the order of their names. A retained value counts once, however many replicas it has.
    pub namespaces: Vec<NamespaceReport>,
    /// The ids of the nodes that are down or did not answer.
    pub silent_nodes: Vec<String>,
    /// Further namespaces did not fit a node's answer.
    pub is_truncated: bool,
}

/// The namespaces that a node adds to its [`NodeStats`] on the data port, in the order of their names.
#[doc(hidden)]
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NamespacePage {
    pub namespaces: Vec<NamespaceReport>,
    /// The first name that did not fit the frame.
    pub first_omitted: Option<String>,
}

/// How much a retained namespace has with each value counted once. `total` is the sum over some nodes,
/// which have `copies` copies of slots among them, in a cluster of `slots` slots. The result is exact
/// if every slot has equally many of those copies, and else an estimate.
pub fn without_replicas(total: u64, copies: u64, slots: u64) -> u64 {
    let scaled = (u128::from(total) * u128::from(slots)).checked_div(copies.into());
    scaled.map_or(total, |scaled| scaled.try_into().unwrap_or(u64::MAX))
}

/// The body of `GET /v1/stats`. It travels as JSON on the data port too, so that fields can be
/// added.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct NodeStats {
    pub id: String,
    pub version: String,
    pub uptime_seconds: u64,
    pub clients: u64,
    pub connections: u64,
    pub tiers: BTreeMap<Tier, TierStats>,
    /// The number of pins. A key may have several.
    pub pins: u64,
    pub pinned_bytes: u64,
    /// Space that only transfers in progress and views keep allocated.
    pub in_flight_bytes: u64,
    pub counters: Counters,
    /// The node is in a cluster and has no membership lease from etcd, so it serves no retained
    /// keys.
    pub lacks_lease: bool,
    /// What an operator should know about the node, in whole sentences.
    pub warnings: Vec<String>,
}

impl NodeStats {
    /// The capacity of the node's largest tier. Capacities do not add up, because a cache keeps
    /// what is in DRAM on file too.
    pub fn capacity_bytes(&self) -> u64 {
        self.tiers.values().map(|tier| tier.capacity_bytes).max().unwrap_or(0)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct TierStats {
    pub capacity_bytes: u64,
    /// Allocated space, with each value rounded up to its alignment.
    pub used_bytes: u64,
    pub objects: u64,
    /// Values that are not yet written to this tier.
    pub pending_objects: u64,
    /// The longest run of free pages. A larger value is stored in pieces.
    pub largest_free_bytes: u64,
    /// Gets that this tier served.
    pub hits: u64,
    /// Gets that had to look in a lower tier, whether or not they found a value there.
    pub misses: u64,
}

/// Events since the node started.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Counters {
    pub puts: u64,
    pub put_bytes: u64,
    pub hits: u64,
    pub hit_bytes: u64,
    pub misses: u64,
    pub removals: u64,
    /// Cache entries that were removed from the node to make room.
    pub evictions: u64,
    /// Evictions that made room under a namespace's quota.
    pub quota_evictions: u64,
    /// Evictions of entries that left DRAM before they were written to the file tier.
    pub spill_drops: u64,
    /// Values that left DRAM, and are still on file.
    pub demotions: u64,
    /// Gets that a client copied from the GPU tier, device to device.
    pub gpu_hits: u64,
    pub gpu_promotions: u64,
    /// Values that left the GPU tier, and are still in DRAM or on file.
    pub gpu_demotions: u64,
    /// Copies between DRAM and the GPU that failed.
    pub gpu_errors: u64,
    pub file_hits: u64,
    pub file_reads: u64,
    pub file_writes: u64,
    pub file_written_bytes: u64,
    pub file_errors: u64,
    pub object_reads: u64,
    pub object_writes: u64,
    /// Cache entries that were not uploaded.
    pub object_drops: u64,
    pub object_errors: u64,
    /// Bytes moved over RDMA, with clients and with other nodes.
    pub rdma_bytes: u64,
    pub rdma_work_requests: u64,
    pub rdma_failed_paths: u64,
    pub expirations: u64,
    /// Puts answered with `FULL`.
    pub refusals: u64,
    pub checksum_failures: u64,
    /// Bytes of retained values that the background scrub has verified.
    pub scrubbed_bytes: u64,
    /// Damaged values that were replaced with a good copy.
    pub mended_values: u64,
    /// Values that this node has sent to bring another node's copy up to date.
    pub repair_values: u64,
    pub repair_bytes: u64,
    /// 1 if the previous run ended with retained values that were not on file, or if this start
    /// found some missing from the files.
    pub lossy_restarts: u64,
    /// Retained values that the previous run could not write before it stopped. After a crash,
    /// their number is unknown.
    pub lost_values: u64,
    pub protocol_errors: u64,
}

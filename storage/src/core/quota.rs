//! What a namespace takes of this node, and its quota.

use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct NamespaceTotals {
    /// Each value counts once with its footprint, however many tiers have a copy of it.
    pub bytes: u64,
    pub pinned_bytes: u64,
    /// What the entries of a cache take of the heap. It is zero in a retained namespace.
    pub index_bytes: u64,
    /// The part of `index_bytes` whose entries may not be evicted.
    pub held_index_bytes: u64,
}

#[derive(Debug)]
pub struct NamespaceUsage {
    pub totals: NamespaceTotals,
    /// The part of `totals.bytes` that is surplus copies of other nodes' entries.
    pub surplus_bytes: u64,
    pub quota: Option<u64>,
    /// Other namespaces cannot evict this one below so many bytes.
    pub reserve: u64,
    /// The sum of the live [`QuotaClaim`]s, which may be dropped without the store's lock.
    claimed_bytes: Arc<AtomicU64>,
}

impl NamespaceUsage {
    pub fn new(quota: Option<u64>, reserve: u64) -> Self {
        Self {
            totals: NamespaceTotals::default(),
            surplus_bytes: 0,
            quota,
            reserve,
            claimed_bytes: Arc::default(),
        }
    }

    /// What counts against the quota and the reserve. Surplus copies do not, since reading a value from
    /// another node would then evict the only copy of another.
    pub fn counted_bytes(&self) -> u64 {
        self.totals.bytes - self.surplus_bytes
    }

    /// Whether the quota has room for `bytes` more.
    pub fn has_room(&self, bytes: u64) -> bool {
        let taken = || self.counted_bytes() + self.claimed_bytes.load(Ordering::Relaxed);
        self.quota.is_none_or(|quota| taken() + bytes <= quota)
    }

    /// Whether it would have room once every unpinned value had been evicted.
    pub fn could_have_room(&self, bytes: u64) -> bool {
        self.quota.is_none_or(|quota| self.totals.pinned_bytes + bytes <= quota)
    }

    pub fn evictable_index_bytes(&self) -> u64 {
        self.totals.index_bytes - self.totals.held_index_bytes
    }

    pub fn claim(&self, bytes: u64, claim: &QuotaClaim) {
        self.claimed_bytes.fetch_add(bytes, Ordering::Relaxed);
        *claim.0.lock() = Some(Claimed { bytes, total: self.claimed_bytes.clone() });
    }
}

/// Keeps room under a quota for a replicated write that has been prepared and is not yet applied. The
/// room is given back when the write is applied, or when the last clone is dropped.
#[derive(Debug, Clone, Default)]
pub struct QuotaClaim(Arc<Mutex<Option<Claimed>>>);

impl QuotaClaim {
    pub(super) fn release(&self) {
        *self.0.lock() = None;
    }
}

#[derive(Debug)]
struct Claimed {
    bytes: u64,
    total: Arc<AtomicU64>,
}

impl Drop for Claimed {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

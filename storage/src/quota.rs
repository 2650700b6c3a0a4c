//! A namespace's bytes on this node, and the limit on them.

use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Each value counts with its footprint, once, whichever of the node's tiers have it.
#[derive(Debug, Default)]
pub struct Share {
    pub bytes: u64,
    pub pinned_bytes: u64,
    /// What a cache's entries take of the heap, and those of them that may not be evicted.
    pub index_bytes: u64,
    pub held_index_bytes: u64,
    pub quota: Option<u64>,
    claimed_bytes: Arc<AtomicU64>,
}

impl Share {
    /// Whether the quota has room for `bytes` more.
    pub fn takes(&self, bytes: u64) -> bool {
        let taken = || self.bytes + self.claimed_bytes.load(Ordering::Relaxed);
        self.quota.is_none_or(|quota| taken() + bytes <= quota)
    }

    /// Whether it would have, with only the pinned values left.
    pub fn could_take(&self, bytes: u64) -> bool {
        self.quota.is_none_or(|quota| self.pinned_bytes + bytes <= quota)
    }

    pub fn evictable_index_bytes(&self) -> u64 {
        self.index_bytes - self.held_index_bytes
    }

    pub fn set_aside(&self, bytes: u64, claim: &Claim) {
        self.claimed_bytes.fetch_add(bytes, Ordering::Relaxed);
        *claim.0.lock() = Some(Claimed { bytes, total: self.claimed_bytes.clone() });
    }
}

/// Keeps room under a quota for a write that has been vetted and is not yet visible. The room
/// comes back when the write is forced, or with the last clone.
#[derive(Debug, Clone, Default)]
pub struct Claim(Arc<Mutex<Option<Claimed>>>);

impl Claim {
    pub(crate) fn release(&self) {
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

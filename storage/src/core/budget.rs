//! The figures by which the store estimates what its index takes of the heap.
//!
//! They are upper bounds that include the allocator's rounding. A test of the node compares them
//! with what it really takes.

use super::index::GenerationId;

/// An id's place in the segments, side tables and hash tables, which stay when its entry goes.
pub const ID_BYTES: u64 = 120;
/// What a disk tier adds to that.
pub const DISK_ID_BYTES: u64 = 72;
/// The allocations of an entry's label and of its block, without the label's own bytes.
pub const ENTRY_BYTES: u64 = 80;
/// A place in the set of expiries, or in that of retained keys by position.
pub const TREE_BYTES: u64 = 32;
pub const GPU_ENTRY_BYTES: u64 = 128;
pub const LEASE_BYTES: u64 = 128;
/// Retained keys leave 1/8 of the budget, and 1/8 of `max_objects`, to caches.
pub const CACHE_SHARE: u64 = 8;

#[derive(Debug)]
pub struct IndexBudget {
    pub limit_bytes: u64,
    pub cache_bytes: u64,
    pub retained_bytes: u64,
    /// The cache that is being evicted from. Choosing it takes a look at every namespace, so it is
    /// chosen once for each hold of the store's lock.
    pub largest_cache: Option<GenerationId>,
    /// Whether the log has said that the budget is full.
    pub has_warned: bool,
}

impl Default for IndexBudget {
    fn default() -> Self {
        Self {
            limit_bytes: u64::MAX,
            cache_bytes: 0,
            retained_bytes: 0,
            largest_cache: None,
            has_warned: false,
        }
    }
}

impl IndexBudget {
    /// What caches have yet to use of their share. Retained keys may not take it.
    pub fn reserved_for_caches(&self) -> u64 {
        (self.limit_bytes / CACHE_SHARE).saturating_sub(self.cache_bytes)
    }

    /// The bytes that retained keys leave, of which pins may hold a part.
    pub fn room_for_pins(&self) -> u64 {
        self.limit_bytes.saturating_sub(self.retained_bytes).max(self.limit_bytes / CACHE_SHARE)
    }
}

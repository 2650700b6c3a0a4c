//! The copies in DRAM. The blocks themselves are in the index's entries, where readers find them.

use crate::core::budget::CACHE_SHARE;
use crate::core::eviction::{Order, Scope};
use crate::core::held_pages::HeldPages;
use std::sync::Arc;
use tensortier_platform::pages::Pool;

/// The group of [`DramCopies::order`] that is evicted from first.
pub const DRAM: Scope = Scope::of(0);
/// The entries whose turn has come while they were waiting to be written to disk.
pub const UNWRITTEN: Scope = Scope::of(1);

/// Whether eviction may free an entry's copy in DRAM.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Residence {
    Absent,
    Evictable,
    /// The value may not be lost, and has no copy on disk yet.
    Kept,
    /// A write to disk holds the pages, so evicting the entry would free nothing.
    BeingWritten,
}

/// Bytes are footprints, which are sizes rounded up as the allocator rounds them.
#[derive(Debug, PartialEq, Eq)]
pub struct DramTotals {
    pub objects: u64,
    pub evictable_bytes: u64,
    pub kept_bytes: u64,
    pub kept_objects: u64,
    pub kept_pages: HeldPages,
    /// The pinned cache entries among those that are kept.
    pub objects_kept_by_pins: u64,
    pub pages_kept_by_pins: HeldPages,
}

impl DramTotals {
    pub fn new(capacity_bytes: u64) -> Self {
        Self {
            objects: 0,
            evictable_bytes: 0,
            kept_bytes: 0,
            kept_objects: 0,
            kept_pages: HeldPages::new(capacity_bytes),
            objects_kept_by_pins: 0,
            pages_kept_by_pins: HeldPages::new(capacity_bytes),
        }
    }
}

#[derive(Debug)]
pub struct DramCopies {
    pub pool: Arc<Pool>,
    pub max_objects: u64,
    /// It has every cache entry in DRAM. With a disk tier, it has the retained ones too. It also
    /// keeps the usages of the entries that are not in DRAM.
    pub order: Order,
    pub totals: DramTotals,
}

impl DramCopies {
    pub fn new(pool: Arc<Pool>, max_objects: u32) -> Self {
        let totals = DramTotals::new(pool.capacity_bytes());
        Self { pool, max_objects: max_objects.into(), order: Order::default(), totals }
    }

    /// What cache entries can take without an eviction. If DRAM has zones, a full cache keeps some room spare,
    /// so that a put finds room in its own zone whichever zone the last victim was in.
    pub fn free_bytes(&self) -> u64 {
        const SPARE_SHARE: u64 = 64;
        let spare = if self.pool.has_zones() { self.capacity_bytes() / SPARE_SHARE } else { 0 };
        (self.capacity_bytes() - self.pool.used_bytes()).saturating_sub(spare)
    }

    #[inline]
    pub fn capacity_bytes(&self) -> u64 {
        self.pool.capacity_bytes()
    }

    /// The space of uncommitted puts, of transfers between tiers, and of values that are gone but
    /// still have readers. It comes free without any eviction.
    pub fn in_flight_bytes(&self) -> u64 {
        self.pool.used_bytes() - self.totals.evictable_bytes - self.totals.kept_bytes
    }

    /// The values that only their removal or a write to disk can take out of DRAM.
    pub fn retained_objects(&self) -> u64 {
        self.totals.kept_objects - self.totals.objects_kept_by_pins
    }

    /// Retained values may take all of `max_objects`, so caches always get a share on top of them.
    pub fn object_limit(&self) -> u64 {
        self.max_objects.max(self.retained_objects() + self.max_objects / CACHE_SHARE)
    }

    /// Whether values that cannot be evicted take more than half of the bytes or of the objects.
    pub fn is_crowded(&self) -> bool {
        2 * self.totals.kept_bytes > self.capacity_bytes()
            || 2 * self.totals.kept_objects > self.max_objects
    }
}

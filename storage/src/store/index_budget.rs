//! What the store takes of the heap, and keeping that within a budget.
//!
//! The figures are upper bounds with malloc's rounding. A test of the node holds them to what it
//! really takes.

use super::room::Need;
use super::{Change, Store, WouldBlock};
use crate::index::EntryId;
use crate::namespaces::GenerationId;
use crate::pins::PIN_BYTES;
use tensortier_common::{ByteSize, NamespaceKind};

/// An entry's places in the vectors and hash tables, which keep their size when it goes.
const ID_BYTES: u64 = 112;
const ID_BYTES_FOR_FILES: u64 = 56;
/// The allocations of an entry's label and of its block.
const ENTRY_BYTES: u64 = 80;
/// A place in the order of expiries, or in that of retained keys.
const TREE_BYTES: u64 = 32;
const GPU_ENTRY_BYTES: u64 = 128;
const LEASE_BYTES: u64 = 128;
/// Retained keys leave this part of the budget to caches.
pub(super) const CACHE_SHARE: u64 = 8;

#[derive(Debug)]
pub(super) struct IndexBudget {
    limit: u64,
    cache_bytes: u64,
    retained_bytes: u64,
    /// The namespace that this turn evicts from. Finding it takes a look at each.
    victim: Option<GenerationId>,
    has_refused: bool,
}

impl Default for IndexBudget {
    fn default() -> Self {
        Self {
            limit: u64::MAX,
            cache_bytes: 0,
            retained_bytes: 0,
            victim: None,
            has_refused: false,
        }
    }
}

impl IndexBudget {
    pub fn begin_turn(&mut self) {
        self.victim = None;
    }
}

impl Store {
    /// Bounds the heap that entries, pins and groups of records take. It never drops a retained value.
    pub fn set_index_budget(&mut self, bytes: u64) {
        self.budget.limit = bytes;
    }

    pub(crate) fn index_budget(&self) -> u64 {
        self.budget.limit
    }

    fn id_bytes(&self) -> u64 {
        ID_BYTES + if self.filer.is_on() { ID_BYTES_FOR_FILES } else { 0 }
    }

    /// `label_len` counts the key and the layout.
    pub(super) fn index_bytes_for(&self, label_len: usize, cached: bool, expires: bool) -> u64 {
        let trees = u64::from(!cached) + u64::from(expires);
        self.id_bytes() + ENTRY_BYTES + label_len as u64 + trees * TREE_BYTES
    }

    pub(super) fn index_bytes_of(&self, id: EntryId) -> u64 {
        let entry = &self.index[id];
        self.index_bytes_for(entry.label_len(), self.is_cached(id), entry.expiry.stored().is_some())
    }

    pub(super) fn count_index_bytes(&mut self, id: EntryId, change: Change) {
        let bytes = self.index_bytes_of(id);
        if self.is_cached(id) {
            self.budget.cache_bytes = change(self.budget.cache_bytes, bytes);
            let share = self.namespaces.share_mut(self.index[id].generation);
            share.index_bytes = change(share.index_bytes, bytes);
        } else {
            self.budget.retained_bytes = change(self.budget.retained_bytes, bytes);
        }
    }

    /// What counts against the budget.
    pub fn index_bytes(&self) -> u64 {
        let budget = &self.budget;
        // Only a start over the budget leaves more unused ids, and they must not refuse every key.
        let unused_ids = (self.index.unused_ids() * self.id_bytes()).min(budget.limit / 2);
        budget.cache_bytes
            + budget.retained_bytes
            + unused_ids
            + self.pins.count() as u64 * PIN_BYTES
            + self.leases.count() * LEASE_BYTES
            + self.gpu.objects() * GPU_ENTRY_BYTES
            + self.filer.index_bytes()
    }

    pub(super) fn index_room_for_pins(&self) -> u64 {
        let floor = self.budget.limit / CACHE_SHARE;
        self.budget.limit.saturating_sub(self.budget.retained_bytes).max(floor)
    }

    /// What caches have yet to use of their part.
    fn kept_for_caches(&self) -> u64 {
        (self.budget.limit / CACHE_SHARE).saturating_sub(self.budget.cache_bytes)
    }

    /// Whether the largest key of a retained namespace would be refused.
    pub(super) fn is_index_full(&self) -> bool {
        const LARGEST_ENTRY_BYTES: u64 = 2048;
        let kept = self.kept_for_caches();
        kept > 0 && self.index_bytes() + LARGEST_ENTRY_BYTES + kept > self.budget.limit
    }

    pub(super) fn index_warning(&self) -> Option<String> {
        (self.budget.retained_bytes > 0 && self.is_index_full()).then(|| {
            format!(
                "the index has filled its budget of {}, so new retained keys get FULL; remove keys, \
                 or start the node with more memory beside dram.capacity",
                ByteSize(self.budget.limit)
            )
        })
    }

    /// Whether the index may grow by `bytes`, after evicting cache entries for them.
    pub(super) fn find_index_bytes(&mut self, bytes: u64, need: Need) -> Result<bool, WouldBlock> {
        loop {
            let kept = if need == Need::RetainedPut { self.kept_for_caches() } else { 0 };
            if bytes == 0 || self.index_bytes() + bytes + kept <= self.budget.limit {
                return Ok(true);
            }
            self.spend_step()?;
            if self.reclaim_one() || (kept == 0 && self.evict_for_index()) {
                continue;
            }
            if !self.budget.has_refused
                && let Some(warning) = self.index_warning()
            {
                tracing::warn!("{warning}");
                self.budget.has_refused = true;
            }
            return Ok(false);
        }
    }

    /// One step of clean-up, since pins and groups of records come without asking for room.
    pub(super) fn trim_index(&mut self) -> bool {
        self.index_bytes() > self.budget.limit && self.evict_for_index()
    }

    /// Evicts from the cache with the largest index, so that a flood of keys displaces its own.
    fn evict_for_index(&mut self) -> bool {
        let namespaces = &self.namespaces;
        let evictable = |&id: &GenerationId| match namespaces.kind(id) {
            NamespaceKind::Cache => namespaces.share(id).evictable_index_bytes(),
            _ => 0,
        };
        let can_evict = |id: &GenerationId| namespaces.is_current(*id) && evictable(id) > 0;
        let largest = || namespaces.current().max_by_key(evictable).filter(can_evict);
        self.budget.victim = self.budget.victim.filter(can_evict).or_else(largest);
        self.budget.victim.is_some_and(|generation| self.evict_from_namespace(generation).is_some())
    }
}

//! What a get or a put means for the eviction orders and for the counts of hits.

use super::state::Store;
use crate::core::copies::dram::DRAM;
use crate::core::eviction::Access;
use crate::core::index::EntryId;
use crate::core::reader::Accesses;
use tensortier_common::Tier;

impl Store {
    /// A call that only records the gets of a reader. It ends what is due, as every call does, so a node
    /// that is only read from still frees expired values and pins.
    pub fn finish_reading(&mut self, accesses: &Accesses) {
        self.record_accesses(accesses);
        self.begin_call(accesses.now);
    }

    /// Records the gets that a [`crate::core::StoreReader`] has answered.
    pub fn record_accesses(&mut self, accesses: &Accesses) {
        self.call.now = self.call.now.max(accesses.now);
        self.stats.counters.misses += accesses.misses;
        self.count_hits(Tier::Dram, accesses.hits.len() as u64, accesses.hit_bytes);
        for (position, &id) in (0..).zip(&accesses.hits) {
            // The entry may have gone since the get. If another key of the namespace has its id by
            // now, that key stays a little longer than it has earned, which is harmless.
            if self.index.get(id).is_some_and(|entry| entry.generation == accesses.generation) {
                self.touch(id, Access::Get(position));
            }
        }
    }

    pub(super) fn count_hits(&mut self, tier: Tier, gets: u64, bytes: u64) {
        self.stats.hits.add(tier, gets);
        self.stats.counters.hits += gets;
        self.stats.counters.hit_bytes += bytes;
    }

    /// Counts an access in every eviction order that has the entry.
    #[inline]
    pub(super) fn touch(&mut self, id: EntryId, access: Access) {
        let is_cache_entry = self.is_cache_entry(id);
        self.touch_outside_dram(id, access);
        if self.is_in_dram_order(&self.index[id], is_cache_entry) {
            let access = match access {
                Access::Announced => access,
                // Retained keys do not form prefixes.
                _ if !is_cache_entry => Access::SINGLE,
                // With a disk below, a block that has left DRAM does not end its prefix.
                Access::Get(_) if self.disk.is_enabled() => Access::SINGLE,
                _ => access,
            };
            self.dram.order.touch(DRAM, id, access);
        }
    }

    /// Counts an access that is served from the GPU. A second copy in DRAM is left to age.
    #[inline]
    pub(super) fn touch_outside_dram(&mut self, id: EntryId, access: Access) {
        self.gpu.touch(id);
        if !self.is_cache_entry(id) {
            return;
        }
        let entry = &self.index[id];
        // A cache without a quota seldom evicts by its own order, so the access is only noted there.
        // That spares every get the update of a second list.
        let has_quota = self.namespaces.usage(entry.generation).quota.is_some();
        entry.set_accessed(!has_quota);
        if has_quota {
            self.caches.order.touch(entry.generation as usize, id, access);
        }
        if self.disk.is_enabled() {
            match self.disk.copy(id).list(true) {
                Some(list) => self.disk.lists.make_newest(list.number(), id),
                None => self.queue_if_absent_from_disk(id),
            }
        }
    }
}

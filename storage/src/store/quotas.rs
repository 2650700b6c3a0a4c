//! Keeping namespaces within their quotas. `docs/eviction.md` gives the rules.

use super::{Store, WouldBlock};
use crate::Policy;
use crate::eviction::Use;
use crate::index::EntryId;
use crate::namespaces::GenerationId;
use std::collections::BTreeMap;
use tensortier_common::{NamespaceInfo, NamespaceKind};

impl Store {
    /// Replaces all quotas. A cache that is over its new one shrinks in the next turns.
    pub fn set_quotas(&mut self, quotas: &BTreeMap<String, u64>) {
        self.namespaces.set_quotas(quotas);
        self.review_namespaces();
        self.pool.announce_change();
    }

    pub(super) fn review_namespaces(&mut self) {
        for generation in self.namespaces.current().collect::<Vec<_>>() {
            self.choose_policy(generation);
            self.note_excess(generation);
        }
    }

    /// A cache that has no quota keeps the cheapest order, in case it gets one.
    pub(super) fn choose_policy(&mut self, generation: GenerationId) {
        let evicts = self.namespaces.kind(generation) == NamespaceKind::Cache
            && self.namespaces.share(generation).quota.is_some();
        let policy = if evicts { self.policy } else { Policy::Lru };
        self.by_namespace.set_policy(generation as usize, policy);
    }

    pub fn namespaces(&self) -> Vec<NamespaceInfo> {
        self.namespaces.report()
    }

    /// Without a quota the use is only noted, which spares every get a second list.
    pub(super) fn touch_in_namespace(&mut self, id: EntryId, cause: Use) {
        let entry = &mut self.index[id];
        entry.used = self.namespaces.share(entry.generation).quota.is_none();
        if !entry.used {
            self.by_namespace.touch(entry.generation as usize, id, cause);
        }
    }

    fn has_excess(&self, generation: GenerationId) -> bool {
        self.namespaces.is_current(generation)
            && self.namespaces.kind(generation) == NamespaceKind::Cache
            && !self.namespaces.share(generation).takes(0)
    }

    pub(super) fn note_excess(&mut self, generation: GenerationId) {
        if self.has_excess(generation) {
            self.overfull.insert(generation);
        }
    }

    /// One step of clean-up. Returns false if there is none to take.
    pub(super) fn trim_one(&mut self) -> bool {
        let Some(&generation) = self.overfull.first() else { return false };
        if !(self.has_excess(generation) && self.evict_own(generation)) {
            self.overfull.remove(&generation);
        }
        true
    }

    /// Whether the namespace may grow by `bytes`. If not, nothing has been evicted for them.
    pub(super) fn find_quota_room(
        &mut self,
        generation: GenerationId,
        bytes: u64,
    ) -> Result<bool, WouldBlock> {
        while bytes > 0 && !self.namespaces.share(generation).takes(bytes) {
            self.spend_step()?;
            if self.end_one_due() {
                continue;
            }
            if self.namespaces.kind(generation) != NamespaceKind::Cache
                || !self.namespaces.share(generation).could_take(bytes)
            {
                return Ok(false);
            }
            if !self.evict_own(generation) {
                // What is left and not pinned is on its way to a file, for a durable put.
                return Err(WouldBlock::Transfers);
            }
        }
        Ok(true)
    }

    /// Takes one step of eviction for a quota. Returns false if there is none to take.
    fn evict_own(&mut self, generation: GenerationId) -> bool {
        let evicted = self.evict_from_namespace(generation);
        self.counters.quota_evictions += u64::from(evicted == Some(true));
        evicted.is_some()
    }

    /// Evicts the cache's next entry from every tier, or passes over it, and says whether it evicted.
    /// `None` if the cache has no next entry.
    pub(super) fn evict_from_namespace(&mut self, generation: GenerationId) -> Option<bool> {
        let id = self.by_namespace.candidate(generation as usize, |_| false)?;
        if std::mem::take(&mut self.index[id].used) {
            self.by_namespace.touch(generation as usize, id, Use::ALONE);
        } else if self.standing(id).held {
            self.by_namespace.pass_over(generation as usize, id);
        } else {
            self.by_namespace.condemn(id);
            self.discard(id);
            self.counters.evictions += 1;
            return Some(true);
        }
        Some(false)
    }
}

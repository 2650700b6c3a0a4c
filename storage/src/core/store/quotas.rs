//! Keeping namespaces within their quotas. `docs/eviction.md` gives the rules.

use super::state::Store;
use crate::core::copies::dram::DRAM;
use crate::core::eviction::{Access, Policy};
use crate::core::index::GenerationId;
use crate::core::value::WouldBlock;
use std::collections::BTreeMap;
use tensortier_common::NamespaceKind;
use tensortier_common::cache::Loss;

/// The outcome of one step of eviction within a cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Evicted,
    /// The next entry had to stay, and a further step will look at another.
    Skipped,
    NothingLeft,
}

impl Store {
    /// Replaces all quotas. A cache that is over its new quota shrinks in the next store calls.
    pub fn set_quotas(&mut self, quotas: &BTreeMap<String, u64>) {
        self.namespaces.set_quotas(quotas);
        self.review_namespaces();
        self.dram.pool.announce_change();
    }

    pub fn policy(&self) -> Policy {
        self.caches.policy
    }

    /// No entry is evicted by the change.
    pub fn set_policy(&mut self, policy: Policy) {
        self.caches.policy = policy;
        self.dram.order.set_policy(DRAM, policy);
        self.review_namespaces();
    }

    fn review_namespaces(&mut self) {
        for generation in self.namespaces.current().collect::<Vec<_>>() {
            self.choose_policy(generation);
            self.note_if_over_quota(generation);
        }
    }

    /// A cache without a quota keeps its own order under LRU, which is the cheapest.
    pub(super) fn choose_policy(&mut self, generation: GenerationId) {
        let has_quota = self.namespaces.kind(generation) == NamespaceKind::Cache
            && self.namespaces.usage(generation).quota.is_some();
        let policy = if has_quota { self.caches.policy } else { Policy::Lru };
        self.caches.order.set_policy(generation as usize, policy);
    }

    fn is_over_quota(&self, generation: GenerationId) -> bool {
        self.namespaces.is_current(generation)
            && self.namespaces.kind(generation) == NamespaceKind::Cache
            && !self.namespaces.usage(generation).has_room(0)
    }

    pub(super) fn note_if_over_quota(&mut self, generation: GenerationId) {
        if self.is_over_quota(generation) {
            self.caches.over_quota.insert(generation);
        }
    }

    /// Takes one step of shrinking a cache that is over its quota. Returns false if there is none.
    pub(super) fn trim_to_quota(&mut self) -> bool {
        let Some(&generation) = self.caches.over_quota.first() else { return false };
        if !self.is_over_quota(generation) || self.evict_for_quota(generation) == Step::NothingLeft
        {
            self.caches.over_quota.remove(&generation);
        }
        true
    }

    /// Evicts until the namespace may grow by `bytes`. If it returns false, that is impossible and
    /// nothing has been evicted.
    pub(super) fn make_quota_room(
        &mut self,
        generation: GenerationId,
        bytes: u64,
    ) -> Result<bool, WouldBlock> {
        while bytes > 0 && !self.namespaces.usage(generation).has_room(bytes) {
            self.spend_step()?;
            if self.end_one_due() {
                continue;
            }
            if self.namespaces.kind(generation) != NamespaceKind::Cache
                || !self.namespaces.usage(generation).could_have_room(bytes)
            {
                return Ok(false);
            }
            if self.evict_for_quota(generation) == Step::NothingLeft {
                // The unpinned entries that are left are durable puts, which are being written.
                return Err(WouldBlock::Transfers);
            }
        }
        Ok(true)
    }

    fn evict_for_quota(&mut self, generation: GenerationId) -> Step {
        let step = self.evict_from_cache(generation);
        self.stats.counters.quota_evictions += u64::from(step == Step::Evicted);
        step
    }

    /// Evicts the cache's next entry from every tier, unless that has to stay.
    pub(super) fn evict_from_cache(&mut self, generation: GenerationId) -> Step {
        let scope = generation as usize;
        let Some(id) = self.caches.order.candidate(scope, |_| false) else {
            return Step::NothingLeft;
        };
        if self.index[id].was_accessed() {
            self.index[id].set_accessed(false);
            self.caches.order.touch(scope, id, Access::SINGLE);
            return Step::Skipped;
        }
        if self.eviction_state(id).held {
            self.caches.order.pass_over(scope, id);
            return Step::Skipped;
        }
        self.caches.order.note_eviction(scope, id, &|| self.index.hash_of(id));
        self.discard(id, Loss::Evicted);
        self.stats.counters.evictions += 1;
        Step::Evicted
    }
}

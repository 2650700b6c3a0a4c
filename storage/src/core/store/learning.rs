//! How the store keeps its history, alone or as a node of a cluster.
//!
//! A lone store learns from each use at once. The last use of a key that it has is with the entry,
//! and the history's table has only the other keys.
//!
//! In a cluster, a key's history is at the node that its hash picks, wherever the key is stored. So
//! after [`Store::share_history`], the store only queues its uses. The node sends them to their keys'
//! owners, and reports what its directory learns through [`Store::note_stored`] and
//! [`Store::note_loss`]. A hash is `KeyId::new(uid of the generation, key).short()`.
//!
//! Each node so learns from a sample of the keys, and their curves differ a little. If each ranked by its
//! own, one would evict the head of a prompt while another kept its tail. So one node averages them.
//! Whenever [`Store::needs_ranks`] says so, a node gives its [`Store::reuse_counts`] to that one's
//! [`Store::merge_ranks`], and the result to its own [`Store::adopt_ranks`].

use super::state::{Learning, Store};
use crate::core::eviction::{Capacity, Ranking, Run, Table, Worth};
use crate::core::index::{EntryId, GenerationId};
use tensortier_common::Tier;
use tensortier_common::cache::{
    HitEstimate, KeyId, Loss, MissCause, Ranks, ReuseCounts, Usage, Use,
};
use tensortier_common::cluster::key_hash;

/// Further uses are dropped until [`Store::take_uses`].
const MAX_QUEUED_USES: usize = 1 << 16;
/// The history may remember this many keys for each entry of the cache, up to [`AMPLE_CELLS`].
const MAX_CELLS_PER_ENTRY: u64 = 128;
/// These take 16 MiB. Past them, the history gets only what the estimates need.
const AMPLE_CELLS: u64 = 5 << 18;
const MIN_CELLS_PER_ENTRY: u64 = 8;
/// Until a lone store has had a match, its history gets these 256 KiB, and beyond them one cell for
/// so many bytes of values. A cache of tiny values that are no prefixes then pays little for it.
const CELLS_WITHOUT_MATCHES: u64 = 5 << 12;
const BYTES_PER_CELL_WITHOUT_MATCHES: u64 = 4096;
/// The history takes no more than 1/8 of what the index may, beside that.
const BUDGET_SHARE: u64 = 8;
/// In each epoch, about so many nodes ask for the ranks that all share.
const ASKERS_PER_EPOCH: usize = 8;
/// With more nodes than this, each needs no less evidence before it departs from LRU.
const MAX_SAMPLE_SCALING: usize = 4;
/// For this many epochs after an eviction, the cache is taken to be as large as it can get.
const EPOCHS_FULL: u32 = 32;

/// Stands for a namespace in a [`Use`].
pub(super) fn namespace_hash(name: &str) -> u64 {
    key_hash(name, &[])
}

impl Store {
    /// From now on, uses are queued for [`Store::take_uses`] and not learned here. A cluster's node
    /// calls it once, before it serves.
    pub fn share_history(&mut self) {
        if !self.learning.has_matches {
            // Entries that were adopted without a history have begun to wait here, and not at their owners.
            let now = std::mem::take(&mut self.learning.history).now();
            self.learning.history.advance_to(now);
        }
        self.learning.queued.get_or_insert_default();
        self.learning.has_matches = true;
    }

    /// The uses since the last call, by matches and by the gets and puts that no match has preceded.
    pub fn take_uses(&mut self) -> Vec<Use> {
        self.learning.queued.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub(super) fn has_uses(&self) -> bool {
        self.learning.queued.as_ref().is_some_and(|queued| !queued.is_empty())
    }

    /// Learns from uses of keys that hash to this node. They may be late, out of order or incomplete.
    /// The work is in proportion to their number.
    pub fn learn(&mut self, uses: &[Use]) {
        for used in uses {
            self.learning.history.catch_up_with(used.usage);
            self.learning.history.learn(used);
            self.end_epoch_if_over();
        }
    }

    /// A key's last use, and what to report if no node has the key. A lone store recalls only the keys
    /// that it lacks.
    pub fn recall(&self, hash: u64) -> Option<(Usage, MissCause)> {
        self.learning.history.recall(hash)
    }

    /// Tells the history that some node has the key, and wakes those who wait for that.
    pub fn note_stored(&mut self, hash: u64) {
        self.watchers.wake(hash);
        self.learning.history.set_cause(hash, MissCause::Evicted);
    }

    /// Tells the history that no node has the key any more.
    pub fn note_loss(&mut self, hash: u64, cause: MissCause) {
        self.learning.history.set_cause(hash, cause);
    }

    /// What this node has learned from the keys that hash to it. It takes at most 96 KiB.
    pub fn reuse_counts(&self) -> ReuseCounts {
        self.learning.history.counts()
    }

    /// Adds a node's counts to the average that this node keeps, and returns the ranks that follow from it.
    pub fn merge_ranks(&mut self, counts: &ReuseCounts) -> Ranks {
        let sample = self.capacity().sample;
        self.learning.history.merge(counts, sample)
    }

    /// Ranks entries by what all nodes have learned.
    pub fn adopt_ranks(&mut self, ranks: &Ranks) {
        self.learning.history.adopt(ranks);
    }

    /// Returns true whenever it is time to adopt newer ranks. That is less often in a larger cluster.
    pub fn needs_ranks(&mut self, nodes: usize) -> bool {
        self.learning.nodes = nodes;
        self.learning.history.is_due_to_ask(nodes.div_ceil(ASKERS_PER_EPOCH) as u32)
    }

    /// The logical clock by which uses are timed. Each request that uses a key advances it by one.
    pub fn clock(&self) -> u64 {
        self.learning.history.now()
    }

    /// Takes on another node's clock if that is ahead.
    pub fn advance_clock(&mut self, time: u64) {
        self.learning.history.advance_to(time);
    }

    #[inline]
    pub(super) fn ranking(&self, tier: Tier) -> Ranking<'_> {
        self.learning.history.ranking(self.caches.policy, tier)
    }

    /// The node loses the entry of the lowest worth first.
    pub fn worth(&self, usage: Usage) -> Worth {
        self.ranking(Tier::File).worth(usage)
    }

    /// Whether replacing an entry that has `other` by one that has `usage` is worth a transfer.
    pub fn is_clearly_worth_more(&self, usage: Usage, other: Usage) -> bool {
        self.ranking(Tier::File).is_clearly_worth_more(usage, other)
    }

    /// What the namespace's recent matches would have found with other amounts of memory. In a
    /// cluster, it covers the keys that hash to this node. `None` if there has been no match.
    pub fn hit_estimate(&self, namespace: &str) -> Option<HitEstimate> {
        self.learning.history.estimate(namespace_hash(namespace))
    }

    #[inline]
    pub(super) fn history_hash(&self, generation: GenerationId, key: &[u8]) -> u64 {
        KeyId::new(self.namespaces.uid(generation), key).short()
    }

    fn history_hash_of(&self, id: EntryId) -> u64 {
        self.history_hash(self.index[id].generation, self.index[id].key())
    }

    pub(super) fn is_history_shared(&self) -> bool {
        self.learning.queued.is_some()
    }

    /// Counts a use of a key that the store lacks.
    pub(super) fn use_absent(&mut self, used: Use) {
        match &mut self.learning.queued {
            Some(queued) => queued.extend((queued.len() < MAX_QUEUED_USES).then_some(used)),
            None => self.learning.history.learn(&used),
        }
    }

    /// Counts a use of a cache entry. `asked_in` is as in a [`Use`].
    #[inline]
    pub(super) fn use_entry(
        &mut self,
        id: EntryId,
        usage: Usage,
        asked_in: Option<u64>,
        tier: Tier,
    ) {
        if self.is_history_shared() {
            self.use_absent(Use { hash: self.history_hash_of(id), usage, asked_in });
        } else {
            self.learning.history.count(Some(self.usage(id)), usage, asked_in);
            self.learning.history.begin(usage);
        }
        self.set_usage(id, usage, tier);
        self.end_epoch_if_over();
    }

    /// Changes a cache entry's last use, without counting another.
    pub(super) fn move_use(&mut self, id: EntryId, usage: Usage, tier: Tier) {
        if !self.is_history_shared() {
            self.learning.history.end(self.usage(id));
            self.learning.history.begin(usage);
        }
        self.set_usage(id, usage, tier);
    }

    /// The usage that a recent match has planned for the put of a key.
    #[inline]
    pub(super) fn plan(&self, hash: u64) -> Option<Usage> {
        let Learning { history, plans, .. } = &self.learning;
        let (usage, _) = plans.get(hash)?;
        history.is_recent(history.time_of(usage)).then_some(usage)
    }

    /// Counts the put of a new cache entry, and returns its usage.
    #[inline]
    pub(super) fn use_new(&mut self, hash: u64, run: &mut Run) -> Usage {
        if let Some(usage) = self.plan(hash) {
            *run = Run::after(usage, self.clock());
            self.learning.history.protect(usage);
            self.adopt(hash, usage);
            return usage;
        }
        self.end_epoch_if_over();
        let usage = if self.is_history_shared() {
            let usage = self.next_usage(run, None);
            self.use_absent(Use { hash, usage, asked_in: None });
            usage
        } else {
            let before = self.learning.history.take(hash);
            let usage = self.next_usage(run, before);
            self.learning.history.count(before, usage, None);
            self.learning.history.begin(usage);
            usage
        };
        self.learning.history.protect(usage);
        usage
    }

    /// Prepares for a new cache entry whose last use has been counted already.
    pub(super) fn adopt(&mut self, hash: u64, usage: Usage) {
        self.learning.plans.remove(hash);
        if !self.is_history_shared() {
            let history = &mut self.learning.history;
            history.take(hash).and_then(|before| history.end(before));
            history.begin(usage);
        }
    }

    /// An entry has been adopted from the previous process, with its last use but without the history.
    #[inline]
    pub(super) fn resume_wait(&mut self, id: EntryId) {
        if self.is_cache_entry(id) {
            self.learning.history.begin(self.usage(id));
        }
    }

    /// A cache entry is about to be discarded.
    #[inline]
    pub(super) fn remember_loss(&mut self, id: EntryId, loss: Loss) {
        if loss == Loss::Evicted
            && std::mem::replace(&mut self.learning.epochs_full, EPOCHS_FULL) == 0
        {
            // A quota may have made the cache much smaller than the history takes it to be.
            self.learning.history.shorten_epoch();
        }
        if !self.is_history_shared() {
            self.learning.history.put_back(self.history_hash_of(id), self.usage(id), loss.into());
        }
    }

    #[inline]
    pub(super) fn end_epoch_if_over(&mut self) {
        self.record_history();
        if self.learning.history.is_epoch_over() {
            self.learning.history.end_epoch(self.capacity(), self.caches.policy);
            self.learning.epochs_full = self.learning.epochs_full.saturating_sub(1);
        }
    }

    /// The history counts keys and not bytes, so it takes all entries to be of the average size.
    fn capacity(&self) -> Capacity {
        let objects = self.caches.objects;
        let average_bytes = self.caches.bytes / objects.max(1);
        let room = self.room();
        let more = room.bytes.checked_div(average_bytes).unwrap_or(u64::MAX).min(room.objects);
        let entries = objects + if self.learning.epochs_full > 0 { 0 } else { more };
        let in_dram = self.dram.capacity_bytes().checked_div(average_bytes).unwrap_or(u64::MAX);
        let in_dram = in_dram.min(self.dram.max_objects);
        let most = match self.learning.has_matches {
            true => AMPLE_CELLS.max(MIN_CELLS_PER_ENTRY * objects),
            false => (self.caches.bytes / BYTES_PER_CELL_WITHOUT_MATCHES)
                .clamp(CELLS_WITHOUT_MATCHES, AMPLE_CELLS),
        };
        let affordable = self.budget.limit_bytes / BUDGET_SHARE / Table::CELL_BYTES;
        Capacity {
            entries,
            sample: 1.0 / self.learning.nodes.clamp(1, MAX_SAMPLE_SCALING) as f32,
            dram_entries: self.is_disk_larger().then_some(in_dram),
            history_cells: entries.saturating_mul(MAX_CELLS_PER_ENTRY).min(most).min(affordable),
        }
    }
}

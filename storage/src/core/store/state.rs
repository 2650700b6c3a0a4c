//! The store's state, and the three ways in which an entry changes: insert, update and discard.

use crate::core::budget::{DISK_ID_BYTES, ENTRY_BYTES, ID_BYTES, IndexBudget, TREE_BYTES};
use crate::core::copies::disk::{Counted, DiskCopies, DiskCopy, DiskState, List, RecordPlace};
use crate::core::copies::dram::{DRAM, DramCopies, Residence};
use crate::core::copies::gpu::{GpuCopies, GpuCopy, scope_of};
use crate::core::disk_protocol::RecordChange;
use crate::core::eviction::{History, Order, Policy, Scope, Table, UsageFields};
use crate::core::hits::Hits;
use crate::core::holder::Holder;
use crate::core::index::{Entry, EntryId, GenerationId, Index};
use crate::core::journal::Journal;
use crate::core::leases::Leases;
use crate::core::namespaces::Namespaces;
use crate::core::pins::Pins;
use crate::core::reader::StoreReader;
use crate::core::restart::Recorder;
use crate::core::totals::{ADD, Adjust, SUBTRACT};
use crate::core::value::DepartedHead;
use crate::core::views::Views;
use crate::core::watchers::Watchers;
use crate::time::{Expiry, Timestamp};
use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use tensortier_common::cache::{Loss, Usage, Use};
use tensortier_common::cluster::{key_hash, key_position};
use tensortier_common::gpu::Locality;
use tensortier_common::{Counters, NamespaceKind};
use tensortier_platform::pages::{Block, Pool, footprint};

/// The index of one node, with all that decides which values stay.
///
/// A store is used in short *store calls*. Each is one hold of the store's lock, at one moment of time,
/// and has nothing to do with a client's call. The rest of this crate says "call" for short. A call
/// first ends what has expired, and then evicts a bounded number of entries at most. One that cannot
/// finish returns [`crate::WouldBlock`] and is repeated. No call waits, so there is none to cancel.
///
/// After each call, whoever owns the store passes its [`Store::take_commands`] on to the tiers.
///
/// The store holds a reference to the block of each copy in memory, as do readers and transfers. So
/// removing an entry never takes pages away from anyone: they are freed with the last reference.
#[derive(Debug)]
pub struct Store {
    pub(super) index: Index,
    pub(super) namespaces: Namespaces,
    pub(super) dram: DramCopies,
    pub(super) gpu: GpuCopies,
    pub(super) disk: DiskCopies,
    pub(super) caches: Caches,
    pub(super) learning: Learning,
    pub(super) retained: Retained,
    pub(super) pins: Pins,
    pub(super) views: Views,
    /// The values that have a ttl or a lease. Those of one lease are next to each other.
    pub(super) expiries: BTreeSet<(Expiry, EntryId)>,
    pub(super) leases: Leases,
    pub(super) departed_heads: Vec<DepartedHead>,
    pub(super) watchers: Watchers,
    pub(super) budget: IndexBudget,
    pub(super) journal: Journal,
    pub(super) holder: Holder,
    /// `None` unless DRAM outlives the process.
    pub(super) recorder: Option<Box<Recorder>>,
    pub(super) stats: Statistics,
    pub(super) call: Call,
}

/// The cache entries of all tiers.
#[derive(Debug, Default)]
pub(super) struct Caches {
    pub policy: Policy,
    pub objects: u64,
    /// Their footprints.
    pub bytes: u64,
    /// The order within each cache, by which quotas and the index's budget evict. Its groups are the
    /// generations. It costs memory and time, so it is built only once it is needed.
    pub order: Order,
    /// The order has the cache entries with ids below this.
    pub ordered_below: EntryId,
    /// Whether the order is being built, or has been.
    pub needs_order: bool,
    /// Caches that may be over their quota and have something to evict.
    pub over_quota: BTreeSet<GenerationId>,
}

impl Caches {
    #[inline]
    pub fn is_ordered(&self, id: EntryId) -> bool {
        id < self.ordered_below
    }
}

/// What the store knows of the uses of keys.
#[derive(Debug, Default)]
pub(super) struct Learning {
    pub history: History,
    /// The usages that matches have planned for the keys which they missed.
    pub plans: Table,
    /// The uses that other nodes are to learn from. A lone store has `None`.
    pub queued: Option<Vec<Use>>,
    /// For how many more epochs the cache is taken to be full.
    pub epochs_full: u32,
    /// How many nodes share the keys. A lone store has 0.
    pub nodes: usize,
    pub has_matches: bool,
    /// How many parts of the history have been saved in DRAM, and when the next is due.
    pub saves: usize,
    pub next_save: Timestamp,
}

#[derive(Debug)]
pub(super) struct Retained {
    /// The entries by the position of their key among the cluster's slots. A lone node has none.
    pub by_position: Option<BTreeSet<(u64, EntryId)>>,
    /// The version of the next value that does not come with one from a cluster's primary.
    pub next_version: u64,
}

#[derive(Debug, Default)]
pub(super) struct Statistics {
    pub counters: Counters,
    pub hits: Hits,
    /// The highest `hit_bytes` so far reported. A counter must not fall, though that one is corrected.
    pub reported_hit_bytes: Cell<u64>,
    /// The footprints of pinned values, in whichever tier.
    pub pinned_bytes: u64,
}

/// The progress of the current call, and of the clean-up that calls take turns at.
#[derive(Debug, Default)]
pub(super) struct Call {
    /// It never goes back, even if callers read the clock in one order and lock in another.
    pub now: Timestamp,
    /// How many more evictions and clean-ups the call may make.
    pub steps_left: u32,
    /// The next id at which to look for entries of cleared generations.
    pub sweep_cursor: EntryId,
    /// The namespace for which the call is made, if any.
    pub namespace: Option<GenerationId>,
    /// Where the caller runs, which decides where its new pages lie.
    pub locality: Locality,
}

/// The lists that an entry belongs in, and whether each may evict it. It is derived from the entry,
/// and comparing it before and after a change tells how the lists must change.
#[derive(Debug, Clone, Copy)]
pub(super) struct EvictionState {
    pub residence: Residence,
    pub in_dram_order: bool,
    pub disk_list: Option<List>,
    /// It is queued for a disk, or is being written.
    pub is_pending: bool,
    /// The volume in whose eviction order it is.
    pub volume_scope: Option<Scope>,
    /// The entry belongs to a cache namespace, and not to a retained one.
    pub is_cache_entry: bool,
    /// The entry is retained or pinned, so its record may not be evicted.
    pub protected: bool,
    /// It is protected, or its write is urgent, so the entry as a whole may not be evicted.
    pub held: bool,
}

impl EvictionState {
    /// The state of an entry before its insertion and after its removal.
    const OUTSIDE: Self = Self {
        residence: Residence::Absent,
        in_dram_order: false,
        disk_list: None,
        is_pending: false,
        volume_scope: None,
        is_cache_entry: false,
        protected: false,
        held: false,
    };
}

/// Where the entry's key lies among a cluster's slots.
pub(super) fn position(namespaces: &Namespaces, entry: &Entry) -> u64 {
    key_position(key_hash(namespaces.name(entry.generation), entry.key()))
}

impl Store {
    /// A store with DRAM as its only tier.
    pub fn new(pool: Arc<Pool>, max_objects: u32) -> Self {
        Self {
            index: Index::default(),
            namespaces: Namespaces::default(),
            dram: DramCopies::new(pool, max_objects),
            gpu: GpuCopies::new(Vec::new(), 0),
            disk: DiskCopies::default(),
            caches: Caches::default(),
            learning: Learning::default(),
            retained: Retained { by_position: None, next_version: 1 },
            pins: Pins::default(),
            views: Views::default(),
            expiries: BTreeSet::new(),
            leases: Leases::default(),
            departed_heads: Vec::new(),
            watchers: Watchers::default(),
            budget: IndexBudget::default(),
            journal: Journal::default(),
            holder: Holder::default(),
            recorder: None,
            stats: Statistics::default(),
            call: Call::default(),
        }
    }

    /// A handle through which other threads look keys up while this store changes.
    pub fn reader(&self) -> StoreReader {
        StoreReader { names: self.namespaces.reader(), index: self.index.reader() }
    }

    pub fn namespace_kind(&self, name: &str) -> Option<NamespaceKind> {
        self.namespaces.kind_of(name)
    }

    #[inline]
    pub(super) fn is_cache_entry(&self, id: EntryId) -> bool {
        self.namespaces.kind(self.index[id].generation) == NamespaceKind::Cache
    }

    /// A cache needs versions only to tell its records on disk apart.
    #[inline]
    pub(super) fn has_version(&self, id: EntryId) -> bool {
        self.disk.is_enabled() || !self.is_cache_entry(id)
    }

    /// Whether the entry is visible in a retained namespace.
    pub(super) fn is_live_retained(&self, entry: &Entry) -> bool {
        self.namespaces.kind(entry.generation) == NamespaceKind::Retained
            && self.namespaces.is_current(entry.generation)
            && !entry.expiry.has_passed(self.call.now)
    }

    /// The value's length in bytes.
    #[inline]
    pub(super) fn size(&self, id: EntryId) -> u64 {
        let block = self.index[id].block.as_ref().or_else(|| self.gpu.block(id));
        block.map_or_else(|| self.disk.copy(id).size, Block::size)
    }

    pub(super) fn id_bytes(&self) -> u64 {
        ID_BYTES + if self.disk.is_enabled() { DISK_ID_BYTES } else { 0 }
    }

    /// What an entry takes of the heap. `label_len` counts its key and its layout.
    pub(super) fn index_bytes_for(
        &self,
        label_len: usize,
        is_cache_entry: bool,
        expires: bool,
    ) -> u64 {
        let trees = u64::from(!is_cache_entry) + u64::from(expires);
        self.id_bytes() + ENTRY_BYTES + label_len as u64 + trees * TREE_BYTES
    }

    pub(super) fn index_bytes_of(&self, id: EntryId) -> u64 {
        let entry = &self.index[id];
        self.index_bytes_for(
            entry.label_len(),
            self.is_cache_entry(id),
            entry.expiry != Expiry::NEVER,
        )
    }

    #[inline]
    pub(super) fn is_in_dram_order(&self, entry: &Entry, is_cache_entry: bool) -> bool {
        entry.block.is_some() && (is_cache_entry || self.disk.is_enabled())
    }

    #[inline]
    pub(super) fn eviction_state(&self, id: EntryId) -> EvictionState {
        let entry = &self.index[id];
        let copy = self.disk.copy(id);
        let is_cache_entry = self.namespaces.kind(entry.generation) == NamespaceKind::Cache;
        let protected = !is_cache_entry || entry.pins > 0;
        let held = protected || copy.urgent;
        let residence = match copy.state {
            _ if entry.block.is_none() => Residence::Absent,
            DiskState::Written => Residence::Evictable,
            _ if held => Residence::Kept,
            DiskState::Writing => Residence::BeingWritten,
            _ => Residence::Evictable,
        };
        let in_dram_order = self.is_in_dram_order(entry, is_cache_entry);
        let disk_list = copy.list(is_cache_entry);
        let is_written = is_cache_entry && copy.state == DiskState::Written;
        let volume_scope = is_written.then(|| Scope::of(copy.volume.into()));
        EvictionState {
            residence,
            in_dram_order,
            disk_list,
            is_pending: copy.is_pending(),
            volume_scope,
            is_cache_entry,
            protected,
            held,
        }
    }

    /// Adjusts every total that the entry counts in, and returns its state.
    #[inline(always)]
    fn count(&mut self, id: EntryId, adjust: Adjust) -> EvictionState {
        let apply = |total: &mut u64, amount: u64| *total = adjust(*total, amount);
        let state = self.eviction_state(id);
        let size = self.size(id);
        let bytes = footprint(size);
        let entry = &self.index[id];
        let is_pinned = entry.pins > 0;
        let expires = entry.expiry != Expiry::NEVER;
        let index_bytes = self.index_bytes_for(entry.label_len(), state.is_cache_entry, expires);

        let namespace = &mut self.namespaces.usage_mut(entry.generation).totals;
        apply(&mut namespace.bytes, bytes);
        if is_pinned {
            apply(&mut namespace.pinned_bytes, bytes);
            apply(&mut self.stats.pinned_bytes, bytes);
        }
        if state.is_cache_entry {
            apply(&mut self.caches.objects, 1);
            apply(&mut self.caches.bytes, bytes);
            apply(&mut self.budget.cache_bytes, index_bytes);
            apply(&mut namespace.index_bytes, index_bytes);
            apply(&mut namespace.held_index_bytes, if state.held { index_bytes } else { 0 });
        } else {
            apply(&mut self.budget.retained_bytes, index_bytes);
        }
        if self.disk.is_enabled() {
            let counted = Counted {
                is_cache_entry: state.is_cache_entry,
                is_pinned,
                is_in_dram: entry.block.is_some(),
                record_bytes: self.disk.record_bytes(entry.label_len(), size),
            };
            let copy = self.disk.copy(id);
            self.disk.totals.count(&copy, counted, adjust);
        }
        if self.gpu.is_enabled() {
            self.gpu.count(id, is_pinned, adjust);
        }
        let Some(block) = &entry.block else { return state };
        let dram = &mut self.dram.totals;
        apply(&mut dram.objects, 1);
        if state.residence == Residence::Evictable {
            apply(&mut dram.evictable_bytes, bytes);
        } else if state.residence == Residence::Kept {
            apply(&mut dram.kept_bytes, bytes);
            apply(&mut dram.kept_objects, 1);
            dram.kept_pages.count(block, adjust);
            if is_pinned && state.is_cache_entry {
                apply(&mut dram.objects_kept_by_pins, 1);
                dram.pages_kept_by_pins.count(block, adjust);
            }
        }
        state
    }

    /// Moves an entry to the DRAM and disk lists that its new state calls for.
    #[inline(always)]
    fn relist(&mut self, id: EntryId, before: EvictionState, after: EvictionState) {
        match (before.in_dram_order, after.in_dram_order) {
            (false, true) => self.dram.order.insert(DRAM, id, self.usage(id)),
            (true, false) => self.dram.order.remove(id),
            _ => {}
        }
        if after.residence == Residence::Evictable && before.residence != after.residence {
            self.dram.order.release(DRAM, id);
            self.dram.pool.announce_change();
        }
        // The entry may have been set aside, since evicting it would have lost it.
        if before.is_pending && !after.is_pending && after.in_dram_order {
            self.dram.order.bring_back(DRAM, id);
        }
        if before.held && !after.held {
            self.dram.pool.announce_change();
        }
        if before.disk_list != after.disk_list {
            self.disk.relist(id, before.disk_list, after.disk_list, self.call.now);
        }
        if before.volume_scope != after.volume_scope {
            before.volume_scope.inspect(|_| self.disk.order.remove(id));
            if let Some(scope) = after.volume_scope {
                self.disk.order.insert(scope, id, self.usage(id));
            }
        } else if let Some(scope) =
            after.volume_scope.filter(|_| before.protected && !after.protected)
        {
            self.disk.order.release(scope, id);
            self.disk.retry.wanted = true;
        }
    }

    /// Adds a new key, with a copy in DRAM if the entry has a block. Otherwise the caller must give
    /// it a copy in another tier before its call ends.
    pub(super) fn insert(&mut self, entry: Entry, usage: Usage) -> EntryId {
        let generation = entry.generation;
        self.namespaces.count_added(generation);
        self.begin_change();
        let id = self.index.insert(entry);
        self.record_again(id);
        self.dram.order.set_usage(id, usage);
        let state = self.count(id, ADD);
        if state.is_cache_entry {
            self.caches.needs_order |= self.namespaces.usage(generation).quota.is_some();
            if self.caches.is_ordered(id) {
                self.caches.order.insert(Scope::of(generation), id, usage);
            }
        } else if let Some(by_position) = &mut self.retained.by_position {
            by_position.insert((position(&self.namespaces, &self.index[id]), id));
        }
        self.relist(id, EvictionState::OUTSIDE, state);
        self.schedule_expiry(id);
        self.report_gain(id);
        self.wake_watchers(id);
        id
    }

    /// Runs `change`, which may alter this one entry and its copies, and then brings the totals and
    /// lists up to date.
    #[inline(always)]
    fn update(&mut self, id: EntryId, change: impl FnOnce(&mut Self)) {
        let before = self.count(id, SUBTRACT);
        change(self);
        let after = self.count(id, ADD);
        self.relist(id, before, after);
        if before.held && !after.held {
            let generation = self.index[id].generation;
            self.caches.order.release(Scope::of(generation), id);
            self.note_if_over_quota(generation);
        }
    }

    /// Gives a key a new value in DRAM. Readers see the old value or the new one. Its pins stay.
    pub(super) fn replace_value(&mut self, id: EntryId, mut entry: Entry) {
        assert!(entry.block.is_some() && self.gpu.block(id).is_none());
        self.note_departure(id, Loss::Removed);
        self.expiries.remove(&(self.index[id].expiry, id));
        entry.pins = self.index[id].pins;
        self.record_again(id);
        self.update(id, |store| {
            // The old block is dropped after the shard has been unlocked.
            drop(store.index.update(id, |old| std::mem::replace(old, entry)));
        });
        self.schedule_expiry(id);
    }

    /// Adds, replaces or drops the copy in DRAM. The value stays the same.
    pub(super) fn set_dram_copy(&mut self, id: EntryId, block: Option<Block>) {
        self.record_again(id);
        self.update(id, |store| {
            drop(store.index.update(id, |entry| std::mem::replace(&mut entry.block, block)));
        });
    }

    pub(super) fn set_pin_count(&mut self, id: EntryId, pins: u32) {
        self.update(id, |store| store.index.update(id, |entry| entry.pins = pins));
    }

    pub(super) fn set_gpu_copy(&mut self, id: EntryId, copy: Option<GpuCopy>) {
        let usage = self.usage(id);
        self.update(id, |Self { gpu, .. }| {
            if gpu.copies.remove(&id).is_some() {
                gpu.order.remove(id);
            }
            if let Some(copy) = copy {
                gpu.order.insert(scope_of(&copy.block), id, usage);
                gpu.copies.insert(id, copy);
            }
        });
        // A second copy in DRAM is the first to go, since that loses nothing.
        let usage = if self.gpu.block(id).is_some() { Usage::ancient(self.clock()) } else { usage };
        match self.eviction_state(id).in_dram_order {
            true => self.dram.order.touch(DRAM, id, usage),
            false => self.dram.order.set_usage(id, usage),
        }
    }

    /// Forgets the copy on the GPU, if there is one, and any move of the entry. If that was the last
    /// copy, the caller must discard the entry.
    pub(super) fn drop_gpu_copy(&mut self, id: EntryId) {
        if self.gpu.is_enabled() {
            self.gpu.forget_move(id);
            self.gpu.due_for_disk.remove(&id);
            self.set_gpu_copy(id, None);
        }
    }

    /// Changes the entry's [`DiskCopy`]. If that gives up its record, the record is deleted. If it
    /// gives up a value that is being written, that record will be deleted too.
    pub(super) fn update_disk_copy(&mut self, id: EntryId, change: impl FnOnce(&mut DiskCopy)) {
        let old = self.disk.copy(id);
        self.update(id, |store| change(store.disk.copy_mut(id)));
        self.delete_outdated_records(id, old, self.disk.copy(id));
    }

    fn delete_outdated_records(&mut self, id: EntryId, old: DiskCopy, new: DiskCopy) {
        if old.state == DiskState::Writing && new.serial != old.serial {
            let volume = &mut self.disk.volumes[usize::from(old.volume)];
            volume.pending_deletes.being_written.insert(self.index.hash_of(id));
        }
        let name = |record: RecordPlace| (record.volume, record.id);
        if let Some(record) = old.record.filter(|&it| new.record.map(name) != Some(name(it))) {
            // The manifest keeps the keys of a cleared generation from coming back.
            let is_current = self.namespaces.is_current(self.index[id].generation);
            self.delete_record(record, is_current.then(|| self.index.hash_of(id)));
            self.disk.retry.wanted = true;
        }
    }

    /// Has the tier delete a record. With `key_hash`, writes of that key are not acknowledged until
    /// it has.
    pub(super) fn delete_record(&mut self, record: RecordPlace, key_hash: Option<u64>) {
        let volume = &mut self.disk.volumes[usize::from(record.volume)];
        volume.changes.push(RecordChange::Deleted(record.id));
        volume.deleted_bytes_untaken += record.bytes;
        volume.pending_deletes.queued.extend(key_hash);
    }

    fn schedule_expiry(&mut self, id: EntryId) {
        let expiry = self.index[id].expiry;
        if expiry != Expiry::NEVER {
            self.expiries.insert((expiry, id));
        }
        if let Some(lease) = expiry.lease() {
            self.leases.attach(lease);
        }
    }

    /// Removes an entry, with its pins and its copies in every tier.
    pub(super) fn discard(&mut self, id: EntryId, loss: Loss) {
        self.report_loss(id, loss);
        self.note_departure(id, loss);
        self.note_holder_loss(id, loss);
        while let Some(pin) = self.pins.any_on(id) {
            self.forget_pin(pin);
        }
        self.drop_gpu_copy(id);
        let state = self.count(id, SUBTRACT);
        self.relist(id, state, EvictionState::OUTSIDE);
        if self.disk.is_enabled() {
            let copy = std::mem::take(self.disk.copy_mut(id));
            self.delete_outdated_records(id, copy, DiskCopy::default());
        }
        self.record_loss(id, loss);
        if state.is_cache_entry {
            self.remember_loss(id, loss);
            if self.caches.is_ordered(id) {
                self.caches.order.remove(id);
            }
        } else if let Some(by_position) = &mut self.retained.by_position {
            by_position.remove(&(position(&self.namespaces, &self.index[id]), id));
        }
        let entry = self.index.remove(id);
        if entry.expiry != Expiry::NEVER {
            self.expiries.remove(&(entry.expiry, id));
        }
        self.namespaces.count_removed(entry.generation);
        if state.held {
            self.note_if_over_quota(entry.generation);
        }
    }
}

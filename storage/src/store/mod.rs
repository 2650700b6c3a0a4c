//! The store's state, and the bookkeeping that keeps its parts in step.

mod filer;
mod gpu;
mod held_pages;
mod hits;
mod holds;
mod index_budget;
mod leased;
mod quotas;
mod room;
mod shared;
mod turn;

pub use filer::Loading;
pub(crate) use filer::{NewGroup, Plan, Read, Recovered};
pub use gpu::Move;
pub use room::WouldBlock;
pub(crate) use shared::Listed;
pub use shared::RetainedKey;
pub use turn::{Admission, Lookup, StoreGuard};

use crate::eviction::{Order, Use};
use crate::index::{Entry, EntryId, Index};
use crate::leases::Leases;
use crate::namespaces::{GenerationId, Namespaces};
use crate::pins::{Owner, Pins};
use crate::views::Views;
use crate::{Block, Namespace, NamespaceError, Policy, Pool, Timestamp};
use filer::{Filer, Filing, State};
use gpu::Gpu;
use held_pages::HeldPages;
use hits::Hits;
use holds::PinTotals;
use index_budget::IndexBudget;
use std::collections::BTreeSet;
use std::sync::Arc;
use tensortier_common::{Counters, Layout, NamespaceKind, NodeStats, Tier, TierStats};
use tensortier_platform::pages::footprint;

/// The only scope of the DRAM tier's order.
const DRAM: usize = 0;

/// A value's pages and description. The pages stay allocated while this lives.
#[derive(Debug, Clone)]
pub struct Value {
    pub block: Block,
    pub layout: Layout,
    /// Of a block on the GPU, it means nothing.
    pub checksum: u32,
}

/// Adds to a total, or subtracts from it.
type Change = fn(u64, u64) -> u64;

/// The footprints of indexed values. All but `pinned` are in DRAM.
#[derive(Debug, Default)]
struct Usage {
    objects: u64,
    evictable: u64,
    /// Retained or pinned, and not on file.
    kept: u64,
    kept_objects: u64,
    kept_pages: HeldPages,
    /// The pinned cache entries among those.
    objects_kept_by_pins: u64,
    pages_kept_by_pins: HeldPages,
    pinned: u64,
}

/// What eviction may do with an entry's copy in DRAM.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Residence {
    Absent,
    Evictable,
    Kept,
    /// A write to the file tier holds the pages.
    Busy,
}

/// The lists that an entry is in, and whether each may evict it.
#[derive(Debug, Clone, Copy)]
struct Standing {
    residence: Residence,
    in_dram_order: bool,
    file_list: Option<usize>,
    retained: bool,
    protected: bool,
    /// Its quota may not evict it.
    held: bool,
}

#[derive(Debug)]
pub struct Store {
    pool: Arc<Pool>,
    max_objects: u64,
    index: Index,
    budget: IndexBudget,
    namespaces: Namespaces,
    policy: Policy,
    order: Order,
    /// The cache entries of all tiers, in a scope for each generation.
    by_namespace: Order,
    /// What an entry that now joins those orders has come for.
    cause: Use,
    /// Caches that may be over their quota, and have something to evict.
    overfull: BTreeSet<GenerationId>,
    pins: Pins,
    pin_totals: PinTotals,
    views: Views,
    filer: Filer,
    gpu: Gpu,
    /// Clients that have gone, and may still have pins.
    departed: Vec<Owner>,
    /// It also finds a lease's values.
    expiries: BTreeSet<(Timestamp, EntryId)>,
    leases: Leases,
    /// The retained entries by the position of their key, once the node is in a cluster.
    by_position: Option<BTreeSet<(u64, EntryId)>>,
    /// For the next value that no primary has given a version.
    next_version: u64,
    /// Where the search for entries of cleared generations stands.
    sweep_cursor: EntryId,
    usage: Usage,
    counters: Counters,
    hits: Hits,
    now: Timestamp,
    /// What is left of this turn's allowance of evictions and clean-up.
    steps_left: u32,
    closed: bool,
}

impl Store {
    pub fn new(pool: Arc<Pool>, max_objects: u32) -> Self {
        let [kept_pages, pages_kept_by_pins] = [pool.capacity_bytes(); 2].map(HeldPages::new);
        Self {
            pool,
            max_objects: max_objects.into(),
            index: Index::default(),
            budget: IndexBudget::default(),
            namespaces: Namespaces::default(),
            policy: Policy::default(),
            order: Order::new(),
            by_namespace: Order::new(),
            cause: Use::ALONE,
            overfull: BTreeSet::new(),
            pins: Pins::default(),
            pin_totals: PinTotals::default(),
            views: Views::default(),
            filer: Filer::default(),
            gpu: Gpu::new(Pool::on_simulated_gpu(0), 0),
            departed: Vec::new(),
            expiries: BTreeSet::new(),
            leases: Leases::default(),
            by_position: None,
            next_version: 1,
            sweep_cursor: 0,
            usage: Usage { kept_pages, pages_kept_by_pins, ..Usage::default() },
            counters: Counters::default(),
            hits: Hits::default(),
            now: Timestamp::default(),
            steps_left: 0,
            closed: false,
        }
    }

    pub fn namespace_kind(&self, name: &str) -> Option<NamespaceKind> {
        self.namespaces.kind_of(name)
    }

    pub fn policy(&self) -> Policy {
        self.policy
    }

    pub fn set_policy(&mut self, policy: Policy) {
        self.policy = policy;
        self.order.set_policy(DRAM, policy);
        self.review_namespaces();
    }

    /// Starts a bounded stretch of work on one namespace.
    pub fn turn<'a>(
        &'a mut self,
        namespace: Namespace<'a>,
        now: Timestamp,
    ) -> Result<StoreGuard<'a>, NamespaceError> {
        if self.closed {
            return Err(NamespaceError::Closed);
        }
        self.begin(now);
        StoreGuard::new(self, namespace)
    }

    /// Refuses all further turns, and makes everything in DRAM due for the file tier.
    pub fn close(&mut self) {
        self.closed = true;
        self.prepare_flush();
    }

    pub fn has_pins(&self, owner: Owner) -> bool {
        self.pins.any_of(owner).is_some()
    }

    /// Ends a client's pins.
    pub fn depart(&mut self, owner: Owner) {
        if self.has_pins(owner) {
            self.departed.push(owner);
            self.pool.announce_change();
        }
    }

    pub fn counters(&mut self) -> &mut Counters {
        &mut self.counters
    }

    /// The store's part of a node's statistics.
    pub fn stats(&self) -> NodeStats {
        let mut dram = TierStats::default();
        self.pool.add_to(&mut dram);
        dram.objects = self.usage.objects;
        let mut stats = NodeStats::default();
        stats.pins = self.pins.count() as u64;
        stats.pinned_bytes = self.usage.pinned;
        stats.in_flight_bytes = self.in_flight_bytes() + self.gpu.in_flight_bytes();
        stats.counters = self.counters.clone();
        stats.tiers.insert(Tier::Dram, dram);
        stats.tiers.extend(self.gpu.stats().map(|gpu| (Tier::Gpu, gpu)));
        if let Some(mut file) = self.filer.stats() {
            file.pending_objects += self.gpu.pending() as u64;
            stats.tiers.insert(Tier::File, file);
        }
        stats.warnings.extend(self.index_warning().or_else(|| self.objects_warning()));
        self.hits.report(&mut stats);
        stats
    }

    /// Space of uncommitted puts, of disk transfers, and of values that are gone but still have
    /// readers.
    fn in_flight_bytes(&self) -> u64 {
        self.pool.used_bytes() - self.usage.evictable - self.usage.kept
    }

    fn is_cached(&self, id: EntryId) -> bool {
        self.namespaces.kind(self.index[id].generation) == NamespaceKind::Cache
    }

    fn size(&self, id: EntryId) -> u64 {
        let block = self.index[id].block.as_ref().or_else(|| self.gpu.block(id));
        block.map_or_else(|| self.filer.filing(id).size, Block::size)
    }

    fn is_in_dram_order(&self, id: EntryId, cached: bool) -> bool {
        self.index[id].block.is_some() && (cached || self.filer.is_on())
    }

    #[inline]
    fn standing(&self, id: EntryId) -> Standing {
        let entry = &self.index[id];
        let filing = self.filer.filing(id);
        let cached = self.is_cached(id);
        let protected = !cached || entry.pins > 0;
        let held = protected || filing.urgent;
        let residence = match filing.state {
            _ if entry.block.is_none() => Residence::Absent,
            State::Filed => Residence::Evictable,
            _ if held => Residence::Kept,
            State::Writing => Residence::Busy,
            _ => Residence::Evictable,
        };
        let in_dram_order = self.is_in_dram_order(id, cached);
        let file_list = filing.list(cached);
        Standing { residence, in_dram_order, file_list, retained: !cached, protected, held }
    }

    /// Applies `change` to each total that the entry belongs to, and returns its standing.
    #[inline(always)]
    fn tally(&mut self, id: EntryId, change: Change) -> Standing {
        let standing = self.standing(id);
        let bytes = footprint(self.size(id));
        let held_index_bytes =
            if standing.held && !standing.retained { self.index_bytes_of(id) } else { 0 };
        let entry = &self.index[id];
        let usage = &mut self.usage;
        if self.filer.is_on() {
            self.filer.tally(id, entry, standing, change);
        }
        if self.gpu.is_on() {
            self.gpu.tally(id, entry.pins > 0, change);
        }
        let share = self.namespaces.share_mut(entry.generation);
        share.bytes = change(share.bytes, bytes);
        share.held_index_bytes = change(share.held_index_bytes, held_index_bytes);
        if entry.pins > 0 {
            share.pinned_bytes = change(share.pinned_bytes, bytes);
            usage.pinned = change(usage.pinned, bytes);
        }
        let Some(block) = &entry.block else { return standing };
        usage.objects = change(usage.objects, 1);
        if standing.residence == Residence::Evictable {
            usage.evictable = change(usage.evictable, bytes);
        } else if standing.residence == Residence::Kept {
            usage.kept = change(usage.kept, bytes);
            usage.kept_objects = change(usage.kept_objects, 1);
            if entry.pins > 0 && !standing.retained {
                usage.pages_kept_by_pins.count(block, change);
                usage.objects_kept_by_pins = change(usage.objects_kept_by_pins, 1);
            }
            usage.kept_pages.count(block, change);
        }
        standing
    }

    /// Changes an entry, and moves it to the totals and lists where it then belongs.
    fn update(&mut self, id: EntryId, change: impl FnOnce(&mut Entry, &mut Filing)) {
        let before = self.tally(id, u64::strict_sub);
        let mut filing = self.filer.filing(id);
        change(&mut self.index[id], &mut filing);
        self.filer.set_filing(id, filing);
        let after = self.tally(id, u64::strict_add);

        let key = || self.index.key_hash(id);
        match (before.in_dram_order, after.in_dram_order) {
            (false, true) => self.order.insert(DRAM, id, self.cause, &key),
            (true, false) => self.order.remove(DRAM, id, &key),
            _ => {}
        }
        if after.residence == Residence::Evictable && before.residence != after.residence {
            self.order.release(DRAM, id);
            self.pool.announce_change();
        }
        if before.held && !after.held {
            let generation = self.index[id].generation;
            self.by_namespace.release(generation as usize, id);
            self.note_excess(generation);
            self.pool.announce_change();
        }
        if self.filer.is_on() {
            self.filer.relist(id, before, after, self.now);
        }
    }

    /// Adds a key that is in no tier yet.
    fn insert(&mut self, entry: Entry) -> EntryId {
        let generation = entry.generation;
        self.namespaces.count_added(generation);
        let id = self.index.insert(entry);
        self.count_index_bytes(id, u64::strict_add);
        if self.is_cached(id) {
            self.choose_policy(generation);
            let key = || self.index.key_hash(id);
            self.by_namespace.insert(generation as usize, id, self.cause, &key);
        } else if let Some(ordered) = &mut self.by_position {
            ordered.insert((shared::position(&self.namespaces, &self.index[id]), id));
        }
        self.schedule_expiry(id);
        id
    }

    /// Gives a key another description, for a new value. Its pins and its pages stay.
    fn relabel(&mut self, id: EntryId, mut entry: Entry) {
        self.expiries.remove(&(self.index[id].expiry, id));
        self.count_index_bytes(id, u64::strict_sub);
        self.update(id, |old, _| {
            entry.pins = old.pins;
            entry.block = old.block.take();
            *old = entry;
        });
        self.count_index_bytes(id, u64::strict_add);
        self.schedule_expiry(id);
    }

    fn schedule_expiry(&mut self, id: EntryId) {
        let expiry = self.index[id].expiry;
        if expiry != Timestamp::NEVER {
            self.expiries.insert((expiry, id));
        }
        if let Some(lease) = expiry.lease() {
            self.leases.attach(lease);
        }
    }

    fn discard(&mut self, id: EntryId) {
        while let Some(pin) = self.pins.any_on(id) {
            self.forget_pin(pin);
        }
        self.leave_gpu(id);
        self.abandon_write(id);
        self.unfile(id, |entry, filing| {
            entry.block = None;
            entry.pins = 0;
            *filing = Filing::default();
        });
        if self.is_cached(id) {
            let key = || self.index.key_hash(id);
            self.by_namespace.remove(self.index[id].generation as usize, id, &key);
        } else if let Some(ordered) = &mut self.by_position {
            ordered.remove(&(shared::position(&self.namespaces, &self.index[id]), id));
        }
        self.count_index_bytes(id, u64::strict_sub);
        let entry = self.index.remove(id);
        self.expiries.remove(&(entry.expiry, id));
        self.namespaces.count_removed(entry.generation);
    }
}

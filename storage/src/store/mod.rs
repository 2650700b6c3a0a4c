//! The store's state, and the bookkeeping that keeps its parts in step.

mod room;
mod turn;

pub use room::Delay;
pub use turn::{Admission, Turn};

use crate::index::{Entry, EntryId, Index};
use crate::lru::Lru;
use crate::namespaces::Namespaces;
use crate::pins::{Owner, Pin, Pins};
use crate::{Block, Moment, Namespace, NamespaceError, Pool};
use std::collections::BTreeSet;
use std::sync::Arc;
use tensortier_common::{Counters, Layout, NamespaceKind, NodeStats, Tier, TierStats};

/// A value's pages and description. The pages stay allocated while this lives.
#[derive(Debug, Clone)]
pub struct Value {
    pub block: Block,
    pub layout: Layout,
    pub checksum: u32,
}

/// The footprints of indexed values.
#[derive(Debug, Default)]
struct Usage {
    evictable: u64,
    /// Retained or pinned.
    kept: u64,
    pinned: u64,
}

#[derive(Debug)]
pub struct Store {
    pool: Arc<Pool>,
    max_objects: usize,
    index: Index,
    namespaces: Namespaces,
    lru: Lru,
    pins: Pins,
    /// Clients that have gone, and may still have pins.
    departed: Vec<Owner>,
    expiries: BTreeSet<(Moment, EntryId)>,
    /// Where the search for entries of cleared generations stands.
    sweep_cursor: EntryId,
    usage: Usage,
    counters: Counters,
    now: Moment,
    /// What is left of this turn's allowance of evictions and clean-up.
    steps_left: u32,
}

impl Store {
    pub fn new(pool: Arc<Pool>, max_objects: u32) -> Self {
        Self {
            pool,
            max_objects: max_objects as usize,
            index: Index::default(),
            namespaces: Namespaces::default(),
            lru: Lru::default(),
            pins: Pins::default(),
            departed: Vec::new(),
            expiries: BTreeSet::new(),
            sweep_cursor: 0,
            usage: Usage::default(),
            counters: Counters::default(),
            now: Moment::default(),
            steps_left: 0,
        }
    }

    pub fn namespace_kind(&self, name: &str) -> Option<NamespaceKind> {
        self.namespaces.kind_of(name)
    }

    /// Starts a bounded stretch of work on one namespace.
    pub fn turn<'a>(
        &'a mut self,
        namespace: Namespace<'a>,
        now: Moment,
    ) -> Result<Turn<'a>, NamespaceError> {
        self.begin(now);
        Turn::new(self, namespace)
    }

    /// Ends a client's pins.
    pub fn depart(&mut self, owner: Owner) {
        if self.pins.any_of(owner).is_some() {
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
        dram.capacity_bytes = self.pool.capacity_bytes();
        dram.used_bytes = self.pool.used_bytes();
        dram.objects = self.index.count() as u64;
        let mut stats = NodeStats::default();
        stats.pinned_bytes = self.usage.pinned;
        stats.in_flight_bytes = self.in_flight_bytes();
        stats.counters = self.counters.clone();
        stats.tiers.insert(Tier::Dram, dram);
        stats
    }

    /// Space of uncommitted puts, and of values that are gone but still have readers.
    fn in_flight_bytes(&self) -> u64 {
        self.pool.used_bytes() - self.usage.evictable - self.usage.kept
    }

    fn is_cached(&self, id: EntryId) -> bool {
        self.namespaces.kind(self.index[id].generation) == NamespaceKind::Cache
    }

    /// Applies `change` to each total that the entry belongs to.
    fn tally(&mut self, id: EntryId, change: fn(u64, u64) -> u64) {
        let (bytes, pinned) = (self.index[id].block.footprint(), self.index[id].pins > 0);
        let evictable = self.is_cached(id) && !pinned;
        let total = if evictable { &mut self.usage.evictable } else { &mut self.usage.kept };
        *total = change(*total, bytes);
        if pinned {
            self.usage.pinned = change(self.usage.pinned, bytes);
        }
    }

    /// Changes an entry's size or pins.
    fn update(&mut self, id: EntryId, change: impl FnOnce(&mut Entry)) {
        self.tally(id, u64::strict_sub);
        change(&mut self.index[id]);
        self.tally(id, u64::strict_add);
    }

    fn insert(&mut self, entry: Entry) {
        self.namespaces.count_added(entry.generation);
        let id = self.index.insert(entry);
        self.tally(id, u64::strict_add);
        self.schedule_expiry(id);
        if self.is_cached(id) {
            self.lru.insert(id);
        }
    }

    /// Gives a key a new value. Its pins stay.
    fn replace(&mut self, id: EntryId, mut entry: Entry) {
        self.expiries.remove(&(self.index[id].expiry, id));
        entry.pins = self.index[id].pins;
        self.update(id, |old| *old = entry);
        self.schedule_expiry(id);
    }

    fn schedule_expiry(&mut self, id: EntryId) {
        if self.index[id].expiry != Moment::NEVER {
            self.expiries.insert((self.index[id].expiry, id));
        }
    }

    fn discard(&mut self, id: EntryId) {
        while let Some(pin) = self.pins.any_on(id) {
            self.pins.remove(pin);
        }
        if self.is_cached(id) {
            self.lru.remove(id);
        }
        self.tally(id, u64::strict_sub);
        let entry = self.index.remove(id);
        self.expiries.remove(&(entry.expiry, id));
        self.namespaces.count_removed(entry.generation);
    }

    fn unpin(&mut self, pin: Pin) {
        self.pins.remove(pin);
        self.update(pin.entry, |entry| entry.pins -= 1);
        if self.index[pin.entry].pins == 0 {
            self.lru.unpinned(pin.entry);
            self.pool.announce_change();
        }
    }
}

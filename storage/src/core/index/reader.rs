//! Lookups that do not take the store's lock.

use super::entry::{Entry, EntryId, GenerationId};
use super::shards::{Placed, Segment, TABLES, Table, first_match, offset_of, segment_of};
use foldhash::quality::RandomState;
use parking_lot::RwLockReadGuard;
use smallvec::SmallVec;
use std::hash::BuildHasher;
use tensortier_platform::single_writer::Reader;

/// Keys that are looked up together. A lookup misses the CPU's cache four times in a row. Taking
/// each step for a whole group lets those misses overlap, and a small group holds few shards.
pub const LOOKUP_GROUP: usize = 32;

type Group<T> = SmallVec<[T; LOOKUP_GROUP]>;

#[derive(Debug, Clone, Copy)]
pub enum Found<'a> {
    Entry(EntryId, &'a Entry),
    Absent,
    /// The key's hash led to another key, or to an entry that has just been removed. Only a lookup
    /// under the store's lock can tell whether the key exists.
    Unknown,
}

#[derive(Debug)]
pub struct IndexReader {
    pub(super) hasher: RandomState,
    pub(super) tables: Vec<Reader<Table>>,
    pub(super) segments: Reader<Vec<Reader<Segment>>>,
}

/// The read locks of one group. Each shard is locked once, however many keys it has.
struct Locks<'a, T> {
    shards: &'a [Reader<T>],
    guards: Group<(usize, RwLockReadGuard<'a, T>)>,
    /// Whether a shard with this remainder has been locked. It spares most keys a search of `guards`.
    may_be_locked: [bool; TABLES],
}

impl<'a, T> Locks<'a, T> {
    #[inline]
    fn new(shards: &'a [Reader<T>]) -> Self {
        Self { shards, guards: Group::new(), may_be_locked: [false; TABLES] }
    }

    /// Returns the position of the shard's guard.
    #[inline]
    fn lock(&mut self, shard: usize) -> usize {
        if std::mem::replace(&mut self.may_be_locked[shard % TABLES], true)
            && let Some(position) = self.guards.iter().rposition(|&(locked, _)| locked == shard)
        {
            return position;
        }
        self.guards.push((shard, self.shards[shard].read()));
        self.guards.len() - 1
    }

    #[inline]
    fn get(&self, position: usize) -> &T {
        &self.guards[position].1
    }
}

impl IndexReader {
    /// Shows `visit` what each key has, in order, until it returns false. Returns for how many keys
    /// it returned true. It runs under the locks of a few segments, so it must be brief.
    ///
    /// Each answer was true at some moment during the call, though not all at the same one.
    pub fn visit<'k>(
        &self,
        generation: GenerationId,
        mut keys: impl Iterator<Item = &'k [u8]>,
        mut visit: impl FnMut(Found<'_>) -> bool,
    ) -> usize {
        let mut visited = 0;
        loop {
            let mut group = Group::new();
            group.extend(keys.by_ref().take(LOOKUP_GROUP).map(|key| Probe {
                key,
                id: None,
                guard: 0,
            }));
            if group.is_empty() {
                return visited;
            }
            self.find_ids(generation, &mut group);
            let segments = self.segments.read();
            let mut locks = Locks::new(&segments);
            for probe in &mut group {
                probe.guard = probe.id.map_or(0, |id| locks.lock(segment_of(id)));
            }
            let mut entries = [None; LOOKUP_GROUP];
            for (entry, probe) in entries.iter_mut().zip(&group) {
                *entry = probe.id.and_then(|id| locks.get(probe.guard)[offset_of(id)].as_ref());
            }
            entries[..group.len()].iter().flatten().for_each(|entry| entry.prefetch());
            for (probe, &entry) in group.iter().zip(&entries) {
                let found = match (probe.id, entry) {
                    (None, _) => Found::Absent,
                    (Some(id), Some(entry)) if entry.has_key(generation, probe.key) => {
                        Found::Entry(id, entry)
                    }
                    _ => Found::Unknown,
                };
                if !visit(found) {
                    return visited;
                }
                visited += 1;
            }
        }
    }

    fn find_ids(&self, generation: GenerationId, group: &mut [Probe<'_>]) {
        let mut locks = Locks::new(&self.tables);
        let mut hashes = [0; LOOKUP_GROUP];
        // Taking a lock waits for earlier loads, so all locks are taken before any table is read.
        for (probe, hash) in group.iter_mut().zip(&mut hashes) {
            let placed = Placed::new(self.hasher.hash_one((generation, probe.key)));
            probe.guard = locks.lock(placed.table);
            *hash = placed.hash;
        }
        for (probe, &hash) in group.iter_mut().zip(&hashes) {
            probe.id = first_match(locks.get(probe.guard), hash);
        }
    }
}

/// The lookup of one key in a group.
struct Probe<'k> {
    key: &'k [u8],
    /// The id that the key's hash has led to.
    id: Option<EntryId>,
    /// The position in [`Locks`] of the shard that the lookup reads next.
    guard: usize,
}

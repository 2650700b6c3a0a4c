//! Lookups that do not take the store's lock.

use super::entry::{Entry, EntryId, GenerationId};
use super::shards::{Placed, Segment, Table, first_match, offset_of, segment_of};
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
    numbers: Group<u32>,
    guards: Group<RwLockReadGuard<'a, T>>,
}

impl<'a, T> Locks<'a, T> {
    fn new(shards: &'a [Reader<T>]) -> Self {
        Self { shards, numbers: Group::new(), guards: Group::new() }
    }

    /// Returns the position of the shard's guard.
    #[inline]
    fn lock(&mut self, shard: usize) -> usize {
        self.numbers.iter().rposition(|&locked| locked == shard as u32).unwrap_or_else(|| {
            self.numbers.push(shard as u32);
            self.guards.push(self.shards[shard].read());
            self.guards.len() - 1
        })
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
            let group: Group<_> = keys.by_ref().take(LOOKUP_GROUP).collect();
            if group.is_empty() {
                return visited;
            }
            let ids = self.find_ids(generation, &group);
            let segments = self.segments.read();
            let mut locks = Locks::new(&segments);
            let lock = |&id: &Option<EntryId>| id.map(|id| (id, locks.lock(segment_of(id))));
            let places: Group<_> = ids.iter().map(lock).collect();
            let entry = |(id, guard): (EntryId, usize)| locks.guards[guard][offset_of(id)].as_ref();
            let entries: Group<_> = places.iter().map(|&place| entry(place?)).collect();
            entries.iter().flatten().for_each(|entry| entry.prefetch());
            for ((key, id), entry) in group.into_iter().zip(ids).zip(entries) {
                let found = match (id, entry) {
                    (None, _) => Found::Absent,
                    (Some(id), Some(entry)) if entry.has_key(generation, key) => {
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

    fn find_ids(&self, generation: GenerationId, keys: &[&[u8]]) -> Group<Option<EntryId>> {
        let mut locks = Locks::new(&self.tables);
        // Taking a lock waits for earlier loads, so all locks are taken before any table is read.
        let lock = |&key: &&[u8]| {
            let placed = Placed::new(self.hasher.hash_one((generation, key)));
            (locks.lock(placed.table), placed.hash)
        };
        let places: Group<_> = keys.iter().map(lock).collect();
        places.into_iter().map(|(guard, hash)| first_match(&locks.guards[guard], hash)).collect()
    }
}

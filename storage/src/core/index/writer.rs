//! The store's own handle on the index, and the only one that changes it.

use super::entry::{Entry, EntryId, GenerationId};
use super::reader::{IndexReader, LOOKUP_GROUP};
use super::shards::{
    Bucket, Placed, SEGMENT_ENTRIES, Segment, TABLES, Table, first_match, neighbours, offset_of,
    segment_of, widen,
};
use crate::core::side_table;
use foldhash::quality::RandomState;
use smallvec::SmallVec;
use std::hash::BuildHasher;
use std::hint::black_box;
use std::ops;
use tensortier_platform::single_writer::{Reader, Writer};

/// The buckets of removed entries are deleted this many at a time, so that their cache misses
/// overlap.
const STALE_BUCKETS: usize = 32;

#[derive(Debug)]
pub struct Index {
    hasher: RandomState,
    tables: Vec<Writer<Table>>,
    segments: Vec<Writer<Segment>>,
    /// The same segments, as readers find them.
    shared_segments: Writer<Vec<Reader<Segment>>>,
    id_limit: EntryId,
    /// The last one is used first, since its entry is likely to be in the CPU's cache.
    free_ids: Vec<EntryId>,
    /// Buckets of removed entries, each with its table. Their ids may be other keys' by now.
    stale: Vec<(usize, Bucket)>,
    /// By id. They are apart from the entries, since a cache without a disk tier needs none.
    versions: Vec<u64>,
}

impl Default for Index {
    fn default() -> Self {
        Self {
            hasher: RandomState::default(),
            tables: std::iter::repeat_with(Writer::default).take(TABLES).collect(),
            segments: Vec::new(),
            shared_segments: Writer::default(),
            id_limit: 0,
            free_ids: Vec::new(),
            stale: Vec::new(),
            versions: Vec::new(),
        }
    }
}

impl Index {
    pub fn reader(&self) -> IndexReader {
        IndexReader {
            hasher: self.hasher.clone(),
            tables: self.tables.iter().map(Writer::reader).collect(),
            segments: self.shared_segments.reader(),
        }
    }

    /// Every id is below this.
    pub fn id_limit(&self) -> EntryId {
        self.id_limit
    }

    /// How many ids below the limit have no entry.
    pub fn unused_ids(&self) -> u64 {
        self.free_ids.len() as u64
    }

    #[inline]
    pub fn get(&self, id: EntryId) -> Option<&Entry> {
        self.segments.get(segment_of(id))?[offset_of(id)].as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = (EntryId, &Entry)> {
        (0..self.id_limit).filter_map(|id| Some((id, self.get(id)?)))
    }

    /// Changes an entry. Readers see all of the change or none of it. The key must stay the same.
    #[inline]
    pub fn update<R>(&mut self, id: EntryId, change: impl FnOnce(&mut Entry) -> R) -> R {
        let mut segment = self.segments[segment_of(id)].write();
        change(segment[offset_of(id)].as_mut().expect("the id has an entry"))
    }

    /// Tells the values of one key apart. In a cluster, all copies of a value have the same version.
    pub fn version(&self, id: EntryId) -> u64 {
        self.versions.get(id as usize).copied().unwrap_or(0)
    }

    pub fn set_version(&mut self, id: EntryId, version: u64) {
        side_table::extend_to(&mut self.versions, id, 0);
        self.versions[id as usize] = version;
    }

    /// It differs from one process to the next, so it must not be stored.
    #[inline]
    pub fn hash(&self, generation: GenerationId, key: &[u8]) -> u64 {
        self.hasher.hash_one((generation, key))
    }

    pub fn hash_of(&self, id: EntryId) -> u64 {
        self.hash(self[id].generation, self[id].key())
    }

    #[inline]
    pub fn find(&self, generation: GenerationId, key: &[u8]) -> Option<EntryId> {
        let Placed { table, hash } = Placed::new(self.hash(generation, key));
        let has_key = |id| self.get(id).is_some_and(|entry| entry.has_key(generation, key));
        let is_sought = |bucket: &Bucket| bucket.hash == hash && has_key(bucket.id);
        self.tables[table].find(widen(hash), is_sought).map(|bucket| bucket.id)
    }

    /// Brings what lookups of these keys will read into the CPU's cache. See [`LOOKUP_GROUP`].
    pub fn prefetch<'k>(&self, generation: GenerationId, keys: impl Iterator<Item = &'k [u8]>) {
        type Group<T> = SmallVec<[T; LOOKUP_GROUP]>;
        let places: Group<_> = keys.map(|key| Placed::new(self.hash(generation, key))).collect();
        let find_id = |place: &Placed| first_match(&self.tables[place.table], place.hash);
        let ids: Group<_> = places.iter().filter_map(find_id).collect();
        let entries: Group<_> = ids.iter().filter_map(|&id| self.get(id)).collect();
        entries.into_iter().for_each(Entry::prefetch);
    }

    /// Brings what insertions of these keys will write into the CPU's cache. Releasing a table's lock
    /// waits for the write, so these misses could not overlap otherwise.
    pub fn prefetch_vacancies<'k>(
        &self,
        generation: GenerationId,
        keys: impl Iterator<Item = &'k [u8]>,
    ) {
        let places: Vec<_> = keys.map(|key| Placed::new(self.hash(generation, key))).collect();
        let around = |place: &Placed| neighbours(&self.tables[place.table], place.hash);
        // The first pass reads which buckets are in use, and does not branch on that.
        for place in &places {
            black_box(around(place).next());
        }
        for place in &places {
            black_box(around(place).flatten().next().copied());
        }
    }

    /// Spares the tables their growth during so many insertions.
    pub fn reserve(&mut self, entries: usize) {
        for table in &mut self.tables {
            table.write().reserve(entries / TABLES, |bucket| widen(bucket.hash));
        }
    }

    /// The key must be absent.
    pub fn insert(&mut self, entry: Entry) -> EntryId {
        debug_assert_eq!(self.find(entry.generation, entry.key()), None, "a key has one entry");
        let Placed { table, hash } = Placed::new(self.hash(entry.generation, entry.key()));
        let id = self.free_ids.pop().unwrap_or_else(|| self.new_id());
        // The entry comes before its bucket, so that a reader who finds the bucket finds the entry.
        let former = self.segments[segment_of(id)].write()[offset_of(id)].replace(entry);
        assert!(former.is_none(), "a free id has no entry");
        let rehash = |bucket: &Bucket| widen(bucket.hash);
        self.tables[table].write().insert_unique(widen(hash), Bucket { id, hash }, rehash);
        id
    }

    fn new_id(&mut self) -> EntryId {
        let id = self.id_limit;
        self.id_limit += 1;
        if segment_of(id) == self.segments.len() {
            self.add_segment();
        }
        id
    }

    /// The segment passes through the stack. Inlined, it would make every insertion probe those pages.
    #[inline(never)]
    fn add_segment(&mut self) {
        let segment = Writer::new([const { None }; SEGMENT_ENTRIES]);
        self.shared_segments.write().push(segment.reader());
        self.segments.push(segment);
    }

    pub fn remove(&mut self, id: EntryId) -> Entry {
        let entry = self.segments[segment_of(id)].write()[offset_of(id)].take();
        let entry = entry.expect("the id has an entry");
        self.free_ids.push(id);
        let Placed { table, hash } = Placed::new(self.hash(entry.generation, entry.key()));
        self.stale.push((table, Bucket { id, hash }));
        if self.stale.len() == STALE_BUCKETS {
            self.delete_stale_buckets();
        }
        entry
    }

    fn delete_stale_buckets(&mut self) {
        // Taking a lock waits for earlier loads, so the buckets are first read without one.
        for &(table, stale) in &self.stale {
            black_box(first_match(&self.tables[table], stale.hash));
        }
        for (table, stale) in self.stale.drain(..) {
            let mut table = self.tables[table].write();
            let bucket = table.find_entry(widen(stale.hash), |bucket| *bucket == stale);
            bucket.expect("every entry has a bucket").remove();
        }
    }

    /// Panics unless every entry can be found, and every bucket and id is accounted for.
    pub fn check(&self) {
        let entries = self.iter().count();
        for (id, entry) in self.iter() {
            assert_eq!(self.find(entry.generation, entry.key()), Some(id));
        }
        let buckets: usize = self.tables.iter().map(|table| table.len()).sum();
        assert_eq!(buckets, entries + self.stale.len());
        assert!(self.stale.len() < STALE_BUCKETS);
        assert_eq!(self.id_limit as usize, entries + self.free_ids.len());
    }
}

impl ops::Index<EntryId> for Index {
    type Output = Entry;

    #[inline]
    fn index(&self, id: EntryId) -> &Entry {
        self.get(id).expect("the id has an entry")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::index::reader::Found;
    use crate::time::Expiry;
    use std::collections::HashMap;
    use tensortier_common::Layout;

    #[test]
    fn stale_buckets_neither_revive_nor_hide_a_key() {
        let mut index = Index::default();
        let reader = index.reader();
        let mut model = HashMap::new();
        let mut rng = fastrand::Rng::with_seed(1);
        let keys = [[0], [1], [2], [3], [4], [5]];
        for _ in 0..5000 {
            let key = &keys[rng.usize(..keys.len())];
            if let Some(id) = model.remove(key) {
                index.remove(id);
            } else {
                let entry = Entry::new(0, key, &Layout::default(), 0, Expiry::NEVER);
                model.insert(key, index.insert(entry));
            }
            index.prefetch(0, keys.iter().map(|key| &key[..]));
            assert!(keys.iter().all(|key| index.find(0, key) == model.get(key).copied()));
            let mut expected = keys.iter().map(|key| model.get(key).copied());
            reader.visit(0, keys.iter().map(|key| &key[..]), |found| {
                let expected = expected.next().unwrap();
                match found {
                    Found::Entry(id, _) => assert_eq!(Some(id), expected),
                    Found::Absent => assert_eq!(None, expected),
                    Found::Unknown => assert!(!index.stale.is_empty()),
                }
                true
            });
            index.check();
        }
    }
}

//! Finds a key's entry. Entries keep their id for life, so other structures refer to them by it.

use crate::namespaces::GenerationId;
use crate::{Block, Timestamp, heap};
use foldhash::quality::RandomState;
use hashbrown::HashTable;
use slab::Slab;
use std::hash::BuildHasher;
use std::hint::black_box;
use std::ops;
use tensortier_common::Layout;

pub type EntryId = u32;

/// A table rehashes all its keys when it grows; many small ones keep that pause short.
const TABLES: usize = 256;
/// The buckets of removed entries go this many at a time, so that their cache misses overlap.
const STALE_BUCKETS: usize = 32;

#[derive(Debug)]
pub struct Entry {
    /// The key, then the encoded layout, in one allocation.
    label: Box<[u8]>,
    key_len: u16,
    pub generation: GenerationId,
    /// Its copy in DRAM.
    pub block: Option<Block>,
    pub checksum: u32,
    pub expiry: Timestamp,
    pub pins: u32,
    /// It has come from the object tier, and no get has had it yet.
    pub downloaded: bool,
    /// It has been used since it took its place in its namespace's order.
    pub used: bool,
}

impl Entry {
    pub fn new(
        generation: GenerationId,
        key: &[u8],
        layout: &Layout,
        checksum: u32,
        expiry: Timestamp,
    ) -> Self {
        let label = [key, layout.as_bytes()].concat().into();
        Self {
            label,
            key_len: key.len() as u16,
            generation,
            block: None,
            checksum,
            expiry,
            pins: 0,
            downloaded: false,
            used: false,
        }
    }

    pub fn label_len(&self) -> usize {
        self.label.len()
    }

    pub fn key(&self) -> &[u8] {
        &self.label[..usize::from(self.key_len)]
    }

    pub fn layout(&self) -> Layout {
        Layout::from_bytes(&self.label[usize::from(self.key_len)..]).expect("stored from a layout")
    }
}

/// Keeping part of the hash spares a table that grows a visit to every entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Bucket {
    id: EntryId,
    hash: u32,
}

fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

#[derive(Debug)]
pub struct Index {
    entries: Slab<Entry>,
    id_limit: EntryId,
    tables: Vec<HashTable<Bucket>>,
    /// Each with its table. Its id may be vacant, or another key's by now.
    stale: Vec<(usize, Bucket)>,
    hasher: RandomState,
    /// By id. They are apart from the entries, since a cache without a file tier needs none.
    versions: Vec<u64>,
}

impl Default for Index {
    fn default() -> Self {
        let tables = vec![HashTable::new(); TABLES];
        let hasher = RandomState::default();
        Self {
            entries: Slab::new(),
            id_limit: 0,
            tables,
            stale: Vec::new(),
            hasher,
            versions: Vec::new(),
        }
    }
}

impl Index {
    /// Every id is below this.
    pub fn id_limit(&self) -> EntryId {
        self.id_limit
    }

    /// How many ids below the limit have no entry.
    pub fn unused_ids(&self) -> u64 {
        u64::from(self.id_limit) - self.entries.len() as u64
    }

    pub fn get(&self, id: EntryId) -> Option<&Entry> {
        self.entries.get(id as usize)
    }

    /// Tells the values of one key apart. In a cluster, all copies of a value have the same.
    pub fn version(&self, id: EntryId) -> u64 {
        self.versions.get(id as usize).copied().unwrap_or(0)
    }

    pub fn set_version(&mut self, id: EntryId, version: u64) {
        heap::extend_to(&mut self.versions, id, 0);
        self.versions[id as usize] = version;
    }

    pub fn full_hash(&self, generation: GenerationId, key: &[u8]) -> u64 {
        self.hasher.hash_one((generation, key))
    }

    pub fn key_hash(&self, id: EntryId) -> u64 {
        self.full_hash(self[id].generation, self[id].key())
    }

    fn hash(&self, generation: GenerationId, key: &[u8]) -> (usize, u32) {
        let hash = self.full_hash(generation, key);
        ((hash >> 32) as usize % TABLES, hash as u32)
    }

    pub fn find(&self, generation: GenerationId, key: &[u8]) -> Option<EntryId> {
        let (table, hash) = self.hash(generation, key);
        let is_sought = |entry: &Entry| entry.generation == generation && entry.key() == key;
        let matches =
            |bucket: &Bucket| bucket.hash == hash && self.get(bucket.id).is_some_and(is_sought);
        self.tables[table].find(widen(hash), matches).map(|bucket| bucket.id)
    }

    /// Brings what a lookup of each key reads into the CPU's cache. A lookup misses that four times
    /// in a row. Here each pass takes one step for all keys, so that their misses overlap.
    pub fn prefetch<'k>(&self, generation: GenerationId, keys: impl Iterator<Item = &'k [u8]>) {
        let hashes: Vec<_> = keys.map(|key| self.hash(generation, key)).collect();
        let mut entries = Vec::with_capacity(hashes.len());
        let mut ids = Vec::with_capacity(hashes.len());
        ids.extend(hashes.into_iter().filter_map(|(table, hash)| {
            self.tables[table].find(widen(hash), |bucket| bucket.hash == hash).map(|found| found.id)
        }));
        entries.extend(ids.into_iter().filter_map(|id| self.get(id)));
        for entry in entries {
            black_box((entry.key().last().copied(), entry.block.as_ref().map(Block::size)));
        }
    }

    /// The key must be absent.
    pub fn insert(&mut self, entry: Entry) -> EntryId {
        let (table, hash) = self.hash(entry.generation, entry.key());
        if self.entries.len() == self.entries.capacity() {
            self.entries.reserve_exact(heap::growth(self.entries.len()));
        }
        let id = self.entries.insert(entry) as EntryId;
        self.id_limit = self.id_limit.max(id + 1);
        self.tables[table]
            .insert_unique(widen(hash), Bucket { id, hash }, |bucket| widen(bucket.hash));
        id
    }

    pub fn remove(&mut self, id: EntryId) -> Entry {
        let entry = self.entries.remove(id as usize);
        let (table, hash) = self.hash(entry.generation, entry.key());
        self.stale.push((table, Bucket { id, hash }));
        if self.stale.len() == STALE_BUCKETS {
            for (table, stale) in self.stale.drain(..) {
                let bucket = self.tables[table].find_entry(widen(stale.hash), |it| *it == stale);
                bucket.expect("every entry has a bucket").remove();
            }
        }
        entry
    }
}

impl ops::Index<EntryId> for Index {
    type Output = Entry;

    fn index(&self, id: EntryId) -> &Entry {
        &self.entries[id as usize]
    }
}

impl ops::IndexMut<EntryId> for Index {
    fn index_mut(&mut self, id: EntryId) -> &mut Entry {
        &mut self.entries[id as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashMap;

    #[test]
    fn stale_buckets_neither_revive_nor_hide_a_key() {
        let mut index = Index::default();
        let mut model = HashMap::new();
        let mut rng = fastrand::Rng::with_seed(1);
        let keys = [[0], [1], [2], [3], [4], [5]];
        for _ in 0..5000 {
            let key = &keys[rng.usize(..keys.len())];
            if let Some(id) = model.remove(key) {
                index.remove(id);
            } else {
                let entry = Entry::new(0, key, &Layout::default(), 0, Timestamp::NEVER);
                model.insert(key, index.insert(entry));
            }
            index.prefetch(0, keys.iter().map(|key| &key[..]));
            assert!(keys.iter().all(|key| index.find(0, key) == model.get(key).copied()));
            let buckets: usize = index.tables.iter().map(HashTable::len).sum();
            assert!(buckets < model.len() + STALE_BUCKETS);
        }
    }
}

//! The two kinds of shard, and which one a key or an id belongs to.

use super::entry::{Entry, EntryId};
use hashbrown::HashTable;

/// With this many, a change seldom meets a reader. A table also rehashes all its keys when it grows,
/// and small tables keep that pause short.
pub const TABLES: usize = 256;
pub const SEGMENT_ENTRIES: usize = 1024;
const BUCKETS_PER_CACHE_LINE: usize = 64 / size_of::<Bucket>();

pub type Table = HashTable<Bucket>;
pub type Segment = [Option<Entry>; SEGMENT_ENTRIES];

/// A bucket keeps part of its key's hash, so that a table which grows need not visit the entries.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bucket {
    pub id: EntryId,
    pub hash: u32,
}

/// The parts of a key's hash that say where its bucket is.
#[derive(Debug, Clone, Copy)]
pub struct Placed {
    pub table: usize,
    pub hash: u32,
}

impl Placed {
    #[inline]
    pub fn new(full_hash: u64) -> Self {
        Self { table: (full_hash >> 32) as usize % TABLES, hash: full_hash as u32 }
    }
}

/// A bucket's hash as its table wants it, with both the high and the low bits filled.
#[inline]
pub fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

/// The first bucket with this hash. Rarely, it is another key's.
#[inline]
pub fn first_match(table: &Table, hash: u32) -> Option<EntryId> {
    table.find(widen(hash), |bucket| bucket.hash == hash).map(|bucket| bucket.id)
}

/// The buckets around the one that an insertion of this hash takes. A table tries them in order, from
/// the one that the hash's low bits name. Only the speed of insertions relies on that.
#[inline]
pub fn neighbours(table: &Table, hash: u32) -> impl Iterator<Item = Option<&Bucket>> {
    let first = hash as usize & (table.num_buckets() - 1);
    (first..first + BUCKETS_PER_CACHE_LINE).map(|position| table.get_bucket(position))
}

#[inline]
pub fn segment_of(id: EntryId) -> usize {
    id as usize / SEGMENT_ENTRIES
}

#[inline]
pub fn offset_of(id: EntryId) -> usize {
    id as usize % SEGMENT_ENTRIES
}

//! The records of a store's table, and reading them at a start.
//!
//! These types are encoded field by field, so their fields are part of the table's format: never reorder
//! them or change their types.

use super::table::{RecordId, RecordTable};
use crate::core::index::Entry;
use crate::core::records::CrashFlags;
use crate::time::Expiry;
use bincode::{BorrowDecode, Decode, Encode};
use tensortier_common::cache::Usage;
use tensortier_common::wire::{self, Extent};
use tensortier_common::{Layout, limits};
use tensortier_platform::CellFile;
use tensortier_platform::pages::Extents;

#[derive(Debug, Encode, BorrowDecode)]
pub enum Content<'a> {
    /// Its hint is the value's [`Usage`].
    Value(ValueRecord<'a>),
    Removal(Removal),
    Note(Topic, &'a [u8]),
}

/// A value that is in DRAM.
#[derive(Debug, Encode, BorrowDecode)]
pub struct ValueRecord<'a> {
    /// The uid of its namespace.
    pub namespace: u64,
    pub key: &'a [u8],
    pub layout: &'a [u8],
    pub version: u64,
    pub checksum: u32,
    /// See [`Expiry::stored`].
    pub expiry: Option<u64>,
    pub durable: bool,
    /// Most values have one extent, which then needs no allocation. An empty value has none.
    pub first_extent: Option<Extent>,
    pub other_extents: Vec<Extent>,
}

/// A key has been removed, and a disk may still have it in this version or an earlier one.
#[derive(Debug, Clone, Encode, Decode)]
pub struct Removal {
    pub namespace: u64,
    pub key: Vec<u8>,
    pub version: u64,
}

/// What a *note* is about. A note is any state beside the values that has to change together with them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Topic(pub NoteKind, pub u128);

/// The store writes the first three kinds itself, and does not interpret the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Encode, Decode)]
pub enum NoteKind {
    /// The one [`RunState`].
    Run,
    /// Each namespace with the ttl of its lease, by its uid.
    Namespace,
    /// What the eviction policy has learned.
    Learning,
    /// The results of each client's latest writes that are not replicated.
    LocalWrites,
    /// The results of each client's latest replicated writes.
    ReplicatedWrites,
    /// The slots for which such results are missing.
    Gaps,
    ClusterMarker,
    /// The settings that were changed on the running node.
    Settings,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct RunState {
    /// Stays the same for as long as each process adopts all that the one before has left.
    pub id: u128,
    /// Identifies the arena's file, so that a copy of the directory is known as one.
    pub arena: u64,
    pub disks: Option<DiskPairing>,
    /// What earlier runs have lost, if the node has yet to act on that, and the flag `unconfirmed`.
    pub flags: CrashFlags,
}

/// The state in which the store has left its disk tier. Disks whose manifest has a sequence outside the
/// range have been used without this DRAM, or come from a backup.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct DiskPairing {
    pub store_id: u128,
    pub lowest_sequence: u64,
    pub highest_sequence: u64,
}

#[derive(Debug)]
pub struct FoundValue {
    pub record: RecordId,
    pub namespace: u64,
    /// It has no block and no generation yet.
    pub entry: Entry,
    pub version: u64,
    pub durable: bool,
    pub usage: Usage,
    /// Its record names other pages than it has now.
    pub has_moved: bool,
}

/// All that a table has at a start.
#[derive(Debug, Default)]
pub struct Found {
    pub values: Vec<FoundValue>,
    /// The pages of each of `values`.
    pub extents: Vec<Extents>,
    pub removals: Vec<(RecordId, Removal)>,
    pub notes: Vec<(RecordId, Topic)>,
    /// Records are damaged or missing.
    pub is_damaged: bool,
}

pub fn lies_within(extents: &[Extent], bytes: u64) -> bool {
    extents.iter().all(|it| it.offset.checked_add(it.len).is_some_and(|end| end <= bytes))
}

impl Found {
    pub fn read(cells: CellFile) -> (RecordTable, Self) {
        let mut found = Self::default();
        let (table, is_whole) =
            RecordTable::open(cells, |record, hint, body| found.add(record, hint, body).is_some());
        (table, Self { is_damaged: !is_whole, ..found })
    }

    /// Whether a file of this length has the pages of all values.
    pub fn lies_within(&self, bytes: u64) -> bool {
        self.extents.iter().all(|extents| lies_within(extents, bytes))
    }

    fn add(&mut self, record: RecordId, hint: u64, body: &[u8]) -> Option<()> {
        match wire::decode_large(body).ok()? {
            Content::Removal(removal) => self.removals.push((record, removal)),
            Content::Note(topic, _) => self.notes.push((record, topic)),
            Content::Value(value) => {
                limits::check_key(value.key).ok()?;
                let layout = Layout::from_bytes(value.layout).ok()?;
                let expiry = Expiry::from_stored(value.expiry);
                self.values.push(FoundValue {
                    record,
                    namespace: value.namespace,
                    entry: Entry::new(0, value.key, &layout, value.checksum, expiry),
                    version: value.version,
                    durable: value.durable,
                    usage: Usage(hint),
                    has_moved: false,
                });
                let extents = value.first_extent.into_iter().chain(value.other_extents);
                self.extents.push(extents.collect());
            }
        }
        Some(())
    }
}

//! What the planner and the readers hand to the code that does the I/O.

use super::format::{Manifest, is_large};
use crate::core::disk_protocol::{Load, Write, WriteTicket};
use crate::core::{CrashFlags, Record};
use std::sync::Arc;
use tensortier_common::wire::Extent;
use tensortier_platform::pages::{Block, Extents};

/// Names a group of one volume, for as long as its space is taken.
pub type GroupId = u32;

/// A group that is about to be written. Its vectors have an item for each record.
#[derive(Debug)]
pub struct NewGroup {
    /// Its space in the data file.
    pub block: Block,
    pub records: Vec<Record>,
    pub tickets: Vec<WriteTicket>,
    /// The payloads in DRAM.
    pub sources: Vec<Block>,
    /// A large value's copy on the GPU, which cuFile may write instead.
    pub on_gpu: Option<Block>,
    /// Whether any record is being relocated.
    pub relocates: bool,
    /// Where each payload begins in the group. It is known once the header has been encoded.
    pub offsets: Vec<u64>,
}

impl NewGroup {
    pub fn new(block: Block, writes: Vec<Write>) -> Self {
        let mut group = Self {
            block,
            records: Vec::with_capacity(writes.len()),
            tickets: Vec::with_capacity(writes.len()),
            sources: Vec::with_capacity(writes.len()),
            on_gpu: None,
            relocates: false,
            offsets: Vec::new(),
        };
        for Write { ticket, record, block, on_gpu, relocates } in writes {
            group.on_gpu = on_gpu.filter(|_| is_large(record.len));
            group.relocates |= relocates;
            group.records.push(record);
            group.tickets.push(ticket);
            group.sources.push(block);
        }
        group
    }
}

/// New marks for a group that is on disk.
#[derive(Debug)]
pub struct Revision {
    pub group: GroupId,
    pub offset: u64,
    /// Whether each record is live. It is empty if none is, and the group is to be erased.
    pub live: Vec<bool>,
    /// The group is one large value, so its first page holds no payload.
    pub is_large: bool,
}

/// One flush of a volume. All of it is synced before the next begins.
#[derive(Debug)]
pub struct FlushBatch {
    pub manifest: Option<Manifest>,
    pub groups: Vec<NewGroup>,
    pub revisions: Vec<Revision>,
    /// The length to cut the data file to.
    pub shrink_to: Option<u64>,
    pub flags: CrashFlags,
    /// How many groups are on disk already and are not erased by this flush.
    pub kept_groups: u64,
    /// Whether to test that the disk can be read, too.
    pub probe: bool,
}

/// Where a group is in the data file. A read holds this, which keeps the space from being reused.
#[derive(Debug)]
pub struct Location {
    pub extents: Extents,
    /// The part of the extents that is within the volume's capacity.
    pub block: Block,
    /// Where each record's payload begins in the group.
    pub offsets: Box<[u32]>,
}

impl Location {
    pub fn bytes(&self) -> u64 {
        self.extents.iter().map(|extent| extent.len).sum()
    }

    /// The bytes that lie beyond the capacity, which happens after that has been lowered.
    pub fn excess_bytes(&self) -> u64 {
        self.bytes() - self.block.size()
    }
}

/// A load whose record has been located.
#[derive(Debug)]
pub struct Read {
    pub load: Load,
    pub location: Arc<Location>,
    /// Where the payload begins in its group.
    pub offset: u64,
}

impl Read {
    pub fn extents(&self) -> &[Extent] {
        &self.location.extents
    }
}

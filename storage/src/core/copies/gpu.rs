//! The copies in device memory, which is a GPU's, and the moves between it and DRAM.
//!
//! An entry may have a copy there beside those in DRAM and on disk. Only a cache entry may have no
//! other copy, and only such a copy may lack a checksum.

use crate::core::eviction::{Order, Scope};
use crate::core::index::EntryId;
use crate::core::totals::Adjust;
use crate::core::value::{LoadOutcome, Loading, Value};
use foldhash::HashMap;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use tensortier_common::TierStats;
use tensortier_platform::pages::{Block, BlockMut, Pool};

/// The only group of [`GpuCopies::order`].
pub const GPU: Scope = Scope::of(0);

#[derive(Debug)]
pub struct GpuCopy {
    pub block: Block,
    /// Whether the entry's checksum is that of these bytes.
    pub has_checksum: bool,
    /// The GPU of the client that put the value, which may decide the disk that it is written to.
    pub writer_device: u16,
    /// A demotion has been tried since its last access. If that failed, the next one drops the value.
    pub demotion_tried: bool,
}

/// A command to a device tier: copy `from` to `to`. One is in DRAM, and the other on the GPU.
#[derive(Debug)]
pub struct Move {
    pub from: Value,
    pub to: BlockMut,
    pub(in crate::core) id: EntryId,
    /// Equals that of the entry's [`PendingMove`], unless the entry has changed since.
    pub(in crate::core) serial: u64,
    /// Whether the checksum in `from` is valid.
    pub(in crate::core) has_checksum: bool,
    pub(in crate::core) outcome: LoadOutcome,
}

/// The store's note of a [`Move`] that is queued or under way.
#[derive(Debug)]
pub struct PendingMove {
    pub serial: u64,
    pub bytes: u64,
    pub outcome: LoadOutcome,
    /// Whether it makes room on the GPU, for which a caller is waiting.
    pub demotes: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct GpuTotals {
    pub bytes: u64,
    pub pinned_bytes: u64,
}

#[derive(Debug)]
pub struct GpuCopies {
    pub pool: Arc<Pool>,
    pub max_objects: usize,
    pub copies: HashMap<EntryId, GpuCopy>,
    pub order: Order,
    pub totals: GpuTotals,
    /// Moves that the tier has yet to take.
    pub queue: VecDeque<Move>,
    pub moves: HashMap<EntryId, PendingMove>,
    pub next_serial: u64,
    /// The bytes of the moves that demote.
    pub demoting_bytes: u64,
    /// The DRAM that moves are filling.
    pub bytes_to_dram: u64,
    /// Entries that are due for a disk. They are copied to DRAM first, where they get a checksum.
    pub due_for_disk: BTreeSet<EntryId>,
    /// The tier has just asked for moves in vain, so waking it now would make it spin.
    pub just_idled: bool,
}

impl GpuCopies {
    /// With a pool of no bytes, there is no device tier.
    pub fn new(pool: Arc<Pool>, max_objects: u32) -> Self {
        Self {
            pool,
            max_objects: max_objects as usize,
            copies: HashMap::default(),
            order: Order::default(),
            totals: GpuTotals::default(),
            queue: VecDeque::new(),
            moves: HashMap::default(),
            next_serial: 0,
            demoting_bytes: 0,
            bytes_to_dram: 0,
            due_for_disk: BTreeSet::new(),
            just_idled: false,
        }
    }

    #[inline]
    pub fn is_enabled(&self) -> bool {
        self.pool.capacity_bytes() > 0
    }

    #[inline]
    pub fn block(&self, id: EntryId) -> Option<&Block> {
        self.copies.get(&id).map(|copy| &copy.block)
    }

    pub fn objects(&self) -> u64 {
        self.copies.len() as u64
    }

    /// Pins keep values on the GPU only while they hold at most half of it. Past that, pinned values
    /// are demoted like any others, so no pin has to be refused for the GPU's sake.
    pub fn honours_pins(&self) -> bool {
        self.totals.pinned_bytes <= self.pool.capacity_bytes() / 2
    }

    /// The most that pins keep from demotion.
    pub fn held_bytes(&self) -> u64 {
        self.totals.pinned_bytes.min(self.pool.capacity_bytes() / 2)
    }

    pub fn stats(&self) -> Option<TierStats> {
        let mut stats = TierStats::default();
        self.pool.add_to(&mut stats);
        stats.objects = self.objects();
        self.is_enabled().then_some(stats)
    }

    /// The space of uncommitted puts, of moves, and of values that are gone but still have readers.
    pub fn in_flight_bytes(&self) -> u64 {
        self.pool.used_bytes() - self.totals.bytes
    }

    /// How many entries are being moved, or are waiting for a move.
    pub fn pending(&self) -> usize {
        self.due_for_disk.len() + self.moves.len()
    }

    pub fn is_pending(&self, id: EntryId) -> bool {
        self.due_for_disk.contains(&id) || self.moves.contains_key(&id)
    }

    /// Whether the tier has work, now or once DRAM has room.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.queue.is_empty() || !self.due_for_disk.is_empty()
    }

    pub fn count(&mut self, id: EntryId, pinned: bool, adjust: Adjust) {
        if let Some(bytes) = self.block(id).map(Block::footprint) {
            let totals = &mut self.totals;
            totals.bytes = adjust(totals.bytes, bytes);
            totals.pinned_bytes = adjust(totals.pinned_bytes, if pinned { bytes } else { 0 });
        }
    }

    pub fn loading(&self, id: EntryId) -> Option<Loading> {
        self.moves.get(&id).map(|pending| Loading::new(pending.outcome.clone()))
    }

    pub fn is_current_move(&self, id: EntryId, serial: u64) -> bool {
        self.moves.get(&id).is_some_and(|pending| pending.serial == serial)
    }

    /// The move itself goes on, and its readers get their value, but it no longer changes the entry.
    pub fn forget_move(&mut self, id: EntryId) {
        if let Some(PendingMove { bytes, demotes: true, .. }) = self.moves.remove(&id) {
            self.demoting_bytes -= bytes;
            self.order.release(GPU, id);
        }
    }

    /// What holding `bytes` of the GPU counts against a cap that is meant for `dram_bytes` of DRAM.
    pub fn scale_to_dram(&self, bytes: u64, dram_bytes: u64) -> u64 {
        let scaled = u128::from(bytes) * u128::from(dram_bytes);
        (scaled / u128::from(self.pool.capacity_bytes())) as u64
    }
}

//! The copies in device memory, which is a GPU's, and the moves between it and DRAM.
//!
//! An entry may have a copy there beside those in DRAM and on disk. Only a cache entry may have no
//! other copy, and only such a copy may lack a checksum. The memory is one pool for each GPU, and an entry
//! has a copy in at most one.

use crate::core::eviction::{Order, Scope};
use crate::core::index::EntryId;
use crate::core::totals::Adjust;
use crate::core::value::{LoadOutcome, Loading, Value};
use foldhash::HashMap;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use tensortier_common::TierStats;
use tensortier_platform::pages::{Block, BlockMut, Pool};

/// Each pool is one group of [`GpuCopies::order`].
pub fn scope_of(block: &Block) -> Scope {
    Scope::of(pool_of(block) as u32)
}

pub fn pool_of(block: &Block) -> usize {
    block.gpu_pool().expect("the block is on a GPU").into()
}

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
    /// The pool in which it makes room, if a caller is waiting for that.
    pub demotes_from: Option<usize>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct GpuTotals {
    pub bytes: u64,
    pub pinned_bytes: u64,
}

/// The memory of one GPU.
#[derive(Debug)]
pub struct GpuPool {
    pub pages: Arc<Pool>,
    pub totals: GpuTotals,
    /// The bytes of the moves that demote.
    pub demoting_bytes: u64,
}

impl GpuPool {
    /// Pins keep values on a GPU only while they hold at most half of its pool. Past that, pinned values
    /// are demoted like any others, so no pin has to be refused for the GPU's sake.
    pub fn honours_pins(&self) -> bool {
        self.totals.pinned_bytes <= self.pages.capacity_bytes() / 2
    }

    /// The most that pins keep from demotion.
    pub fn held_bytes(&self) -> u64 {
        self.totals.pinned_bytes.min(self.pages.capacity_bytes() / 2)
    }

    /// The space of uncommitted puts, of moves, and of values that are gone but still have readers.
    pub fn in_flight_bytes(&self) -> u64 {
        self.pages.used_bytes() - self.totals.bytes
    }
}

#[derive(Debug)]
pub struct GpuCopies {
    /// They all have one size.
    pub pools: Vec<GpuPool>,
    /// The limit for all pools together.
    pub max_objects: usize,
    pub copies: HashMap<EntryId, GpuCopy>,
    pub order: Order,
    /// Moves that the tier has yet to take.
    pub queue: VecDeque<Move>,
    pub moves: HashMap<EntryId, PendingMove>,
    pub next_serial: u64,
    /// The DRAM that moves are filling.
    pub bytes_to_dram: u64,
    /// Entries that are due for a disk. They are copied to DRAM first, where they get a checksum.
    pub due_for_disk: BTreeSet<EntryId>,
    /// The tier has just asked for moves in vain, so waking it now would make it spin.
    pub just_idled: bool,
}

impl GpuCopies {
    /// With no pool, there is no device tier.
    pub fn new(pools: Vec<Arc<Pool>>, max_objects: u32) -> Self {
        let pool = |pages| GpuPool { pages, totals: GpuTotals::default(), demoting_bytes: 0 };
        Self {
            pools: pools.into_iter().map(pool).collect(),
            max_objects: max_objects as usize,
            copies: HashMap::default(),
            order: Order::default(),
            queue: VecDeque::new(),
            moves: HashMap::default(),
            next_serial: 0,
            bytes_to_dram: 0,
            due_for_disk: BTreeSet::new(),
            just_idled: false,
        }
    }

    #[inline]
    pub fn is_enabled(&self) -> bool {
        !self.pools.is_empty()
    }

    #[inline]
    pub fn block(&self, id: EntryId) -> Option<&Block> {
        self.copies.get(&id).map(|copy| &copy.block)
    }

    pub fn objects(&self) -> u64 {
        self.copies.len() as u64
    }

    /// Lets an entry be demoted again, if it was being passed over.
    pub fn release(&mut self, id: EntryId) {
        if let Some(scope) = self.block(id).map(scope_of) {
            self.order.release(scope, id);
        }
    }

    pub fn stats(&self) -> Option<TierStats> {
        let mut stats = TierStats::default();
        self.pools.iter().for_each(|pool| pool.pages.add_to(&mut stats));
        stats.objects = self.objects();
        self.is_enabled().then_some(stats)
    }

    pub fn in_flight_bytes(&self) -> u64 {
        self.pools.iter().map(GpuPool::in_flight_bytes).sum()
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
        if let Some((pool, bytes)) = self.block(id).map(|it| (pool_of(it), it.footprint())) {
            let totals = &mut self.pools[pool].totals;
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
        if let Some(PendingMove { bytes, demotes_from: Some(pool), .. }) = self.moves.remove(&id) {
            self.pools[pool].demoting_bytes -= bytes;
            self.release(id);
        }
    }

    /// What holding `bytes` of one pool counts against a cap that is meant for `dram_bytes` of DRAM.
    pub fn scale_to_dram(&self, bytes: u64, dram_bytes: u64) -> u64 {
        let scaled = u128::from(bytes) * u128::from(dram_bytes);
        (scaled / u128::from(self.pools[0].pages.capacity_bytes())) as u64
    }
}

//! One volume's groups of records, and what its disk has yet to be told.

use super::loads::Read;
use crate::file::format::{CrashFlags, GROUP_BYTES, RESERVED_BYTES};
use crate::index::EntryId;
use crate::{Block, PAGE_BYTES, Pool, Timestamp};
use foldhash::HashSet;
use slab::Slab;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use tensortier_common::wire::Extent;
use tensortier_platform::pages::Extents;

pub type GroupId = u32;

/// What a group takes of the heap beside its slots, here and in sled's table of pages.
const GROUP_INDEX_BYTES: u64 = 384;

/// Where a record is.
#[derive(Debug, Clone, Copy)]
pub struct Place {
    pub group: GroupId,
    /// Of its payload in the group.
    pub offset: u32,
    pub slot: u16,
    pub volume: u8,
}

#[derive(Debug, Clone, Copy)]
pub struct Slot {
    /// [`Slot::DEAD`] once the record is.
    pub entry: EntryId,
    /// Its share of a group of small values.
    pub cost: u32,
}

impl Slot {
    pub const DEAD: EntryId = EntryId::MAX;
}

/// Records that were written together. Their space is freed together too.
#[derive(Debug)]
pub struct Group {
    pub extents: Extents,
    /// Those of its pages that are within the volume's capacity.
    pub block: Block,
    pub slots: Box<[Slot]>,
    pub large: bool,
    pub live_bytes: u64,
    mobility: Mobility,
}

/// Whether a group's records may be asked to move.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mobility {
    Free,
    /// Not before one of them has died. They have just moved, or failed to, and might for ever.
    Settled,
    /// They have been.
    Vacated,
}

impl Group {
    pub fn bytes(&self) -> u64 {
        self.extents.iter().map(|extent| extent.len).sum()
    }

    fn index_bytes(&self) -> u64 {
        GROUP_INDEX_BYTES + size_of_val(&*self.slots) as u64
    }

    /// In thousandths.
    fn fullness(&self) -> u64 {
        self.live_bytes * 1000 / self.bytes()
    }
}

#[derive(Debug)]
pub struct Space {
    pub id: u64,
    pub pool: Arc<Pool>,
    _superblocks: Block,
    pub groups: Slab<Group>,
    /// Groups that have lost records since the disk was last told.
    pub changed: BTreeSet<GroupId>,
    /// The keys of those records, by hash.
    pub owed: HashSet<u64>,
    /// Those of the plan in progress.
    pub paying: HashSet<u64>,
    small_groups: usize,
    /// Those groups of small values that may move, emptiest first.
    pub sparse: BTreeSet<(u64, GroupId)>,
    /// What those hold beside live records.
    pub waste_bytes: u64,
    /// Groups that reach past a capacity which has shrunk, and have not been asked to move.
    pub stranded: BTreeSet<GroupId>,
    pub stranded_live_bytes: u64,
    /// The bytes past it, of any group.
    pub stranded_bytes: u64,
    /// The file is longer than the capacity.
    pub oversized: bool,
    /// It was found shorter than its groups reach.
    pub cut_short: bool,
    /// Of groups with no live record, which are free once erased.
    pub dying_bytes: u64,
    /// What the other groups take of the heap.
    pub index_bytes: u64,
    pub protected_bytes: u64,
    /// The part of those that pinned cache entries have.
    pub pinned_bytes: u64,
    /// The most that evicting all other records would free, with their groups' padding.
    pub evictable_bytes: u64,
    pub saved_sequence: u64,
    /// It has records that only the manifest voids, and takes no more until they are killed.
    pub cleansing: bool,
    pub faulty: bool,
    /// No records are placed before this. A faulty volume is left alone until then.
    pub paused_until: Timestamp,
    /// When its queues last stopped being empty.
    pub cache_queued_since: Timestamp,
    pub retained_queued_since: Timestamp,
    /// When the round in progress began.
    pub busy_since: Option<Timestamp>,
    /// When it needs an empty round. Until one has followed a durable record, a start that finds the
    /// record damaged takes it for torn, and drops it in silence.
    pub settle_at: Timestamp,
    /// A read has failed, so the next round tests whether the whole disk has.
    pub read_failed: bool,
    /// The flags that a crash at this moment is sure to leave on the disk.
    pub flags: CrashFlags,
    /// When its writer will look again unless woken. `None` while that is at work.
    pub asleep_until: Option<Timestamp>,
    pub reads: VecDeque<Read>,
}

impl Space {
    pub fn new(id: u64, capacity_bytes: u64) -> Self {
        let pool = Pool::new(capacity_bytes);
        let superblocks = pool.claim(&[Extent { offset: 0, len: RESERVED_BYTES }]);
        Self {
            id,
            _superblocks: superblocks.expect("the pool is empty"),
            pool,
            groups: Slab::new(),
            changed: BTreeSet::new(),
            owed: HashSet::default(),
            paying: HashSet::default(),
            small_groups: 0,
            sparse: BTreeSet::new(),
            waste_bytes: 0,
            stranded: BTreeSet::new(),
            stranded_live_bytes: 0,
            stranded_bytes: 0,
            oversized: false,
            cut_short: false,
            dying_bytes: 0,
            index_bytes: 0,
            protected_bytes: 0,
            pinned_bytes: 0,
            evictable_bytes: 0,
            saved_sequence: 0,
            cleansing: true,
            faulty: false,
            paused_until: Timestamp::default(),
            cache_queued_since: Timestamp::default(),
            retained_queued_since: Timestamp::default(),
            busy_since: None,
            settle_at: Timestamp::NEVER,
            read_failed: false,
            flags: CrashFlags::default(),
            asleep_until: None,
            reads: VecDeque::new(),
        }
    }

    pub fn free_bytes(&self) -> u64 {
        self.pool.capacity_bytes() - self.pool.used_bytes()
    }

    pub fn max_group_bytes(&self) -> u64 {
        GROUP_BYTES.min(self.pool.capacity_bytes() / 16).next_multiple_of(PAGE_BYTES)
    }

    /// Left free, so that the survivors of sparse groups have somewhere to go.
    pub fn spare_bytes(&self) -> u64 {
        if self.small_groups == 0 { 0 } else { self.max_group_bytes() + PAGE_BYTES }
    }

    /// What evicting every unpinned cache entry would leave free.
    pub fn reachable_bytes(&self) -> u64 {
        let unreachable = RESERVED_BYTES + self.spare_bytes() + self.protected_bytes;
        self.pool.capacity_bytes().saturating_sub(unreachable)
    }

    /// What would be free without evicting anything. Moving records cannot remove all padding.
    pub fn recoverable_bytes(&self) -> u64 {
        let padding = self.sparse.len() as u64 * PAGE_BYTES;
        (self.free_bytes() + self.dying_bytes + self.waste_bytes.saturating_sub(padding) / 2)
            .saturating_sub(self.spare_bytes())
    }

    /// What a record could get, by evicting cache entries and moving others.
    pub fn room_bytes(&self) -> u64 {
        self.reachable_bytes().min(self.recoverable_bytes() + self.evictable_bytes)
    }

    pub fn owes(&self, key_hash: u64) -> bool {
        self.owed.contains(&key_hash) || self.paying.contains(&key_hash)
    }

    pub fn cost(&self, place: Place) -> u64 {
        let group = &self.groups[place.group as usize];
        if group.large { group.bytes() } else { group.slots[usize::from(place.slot)].cost.into() }
    }

    /// Adds a group whose records are all live.
    pub fn add(
        &mut self,
        extents: Extents,
        block: Block,
        slots: Box<[Slot]>,
        large: bool,
    ) -> GroupId {
        let mut group =
            Group { extents, block, slots, large, live_bytes: 0, mobility: Mobility::Free };
        let costs = group.slots.iter().map(|slot| u64::from(slot.cost));
        group.live_bytes = if large { group.bytes() } else { costs.sum() };
        self.small_groups += usize::from(!large);
        self.stranded_bytes += group.bytes() - group.block.size();
        let id = self.groups.insert(group) as GroupId;
        self.list(id);
        id
    }

    pub fn kill(&mut self, place: Place, debt: Option<u64>) {
        let cost = self.cost(place);
        self.unlist(place.group);
        let group = &mut self.groups[place.group as usize];
        group.slots[usize::from(place.slot)].entry = Slot::DEAD;
        group.live_bytes -= cost;
        if group.mobility == Mobility::Settled {
            group.mobility = Mobility::Free;
        }
        self.list(place.group);
        self.changed.insert(place.group);
        self.owed.extend(debt);
    }

    pub fn set_mobility(&mut self, id: GroupId, mobility: Mobility) {
        self.unlist(id);
        self.groups[id as usize].mobility = mobility;
        self.list(id);
    }

    /// Frees a group whose erasure is on disk.
    pub fn free(&mut self, id: GroupId) {
        self.unlist(id);
        let group = self.groups.remove(id as usize);
        self.small_groups -= usize::from(!group.large);
        self.stranded_bytes -= group.bytes() - group.block.size();
    }

    fn list(&mut self, id: GroupId) {
        let group = &self.groups[id as usize];
        if group.live_bytes == 0 {
            self.dying_bytes += group.block.size();
            return;
        }
        self.index_bytes += group.index_bytes();
        if group.block.size() < group.bytes() && group.mobility == Mobility::Free {
            self.stranded.insert(id);
            self.stranded_live_bytes += group.live_bytes;
        } else if !group.large && group.mobility == Mobility::Free {
            self.sparse.insert((group.fullness(), id));
            self.waste_bytes += group.bytes().saturating_sub(group.live_bytes);
        }
    }

    fn unlist(&mut self, id: GroupId) {
        let group = &self.groups[id as usize];
        if group.live_bytes == 0 {
            self.dying_bytes -= group.block.size();
            return;
        }
        self.index_bytes -= group.index_bytes();
        if self.stranded.remove(&id) {
            self.stranded_live_bytes -= group.live_bytes;
        } else if self.sparse.remove(&(group.fullness(), id)) {
            self.waste_bytes -= group.bytes().saturating_sub(group.live_bytes);
        }
    }
}

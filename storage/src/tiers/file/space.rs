//! One volume's groups: which of their records are live, and what the disk has yet to be told.

use super::format::{GROUP_BYTES, RESERVED_BYTES};
use super::plan::{GroupId, Location, Revision};
use super::tier::{FileTier, SharedVolume, record_id, split_record_id};
use crate::core::disk_protocol::{EntryRef, RecordChange, RecordId, VolumeSpace};
use slab::Slab;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use tensortier_platform::pages::PAGE_BYTES;

/// What a group takes of the heap beside its records, here and in the catalog's table of pages.
const GROUP_HEAP_BYTES: u64 = 384;
/// A record's [`GroupRecord`], and its offset.
const RECORD_HEAP_BYTES: u64 = 12;

#[derive(Debug, Clone, Copy)]
pub struct GroupRecord {
    /// It is [`EntryRef::NONE`] once the record has been deleted.
    pub entry: EntryRef,
    /// Its share of a group of small values.
    pub bytes: u32,
}

/// Whether a group's records may be chosen for relocation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Relocation {
    Allowed,
    /// Not before one of them has been deleted. They have just been relocated, or have failed to be, and
    /// that must not repeat for ever.
    Postponed,
    Requested,
}

#[derive(Debug)]
pub struct Group {
    pub location: Arc<Location>,
    pub records: Box<[GroupRecord]>,
    pub is_large: bool,
    pub live_bytes: u64,
    relocation: Relocation,
}

impl Group {
    fn heap_bytes(&self) -> u64 {
        GROUP_HEAP_BYTES + self.records.len() as u64 * RECORD_HEAP_BYTES
    }

    /// In thousandths.
    fn fullness(&self) -> u64 {
        self.live_bytes * 1000 / self.location.bytes()
    }
}

/// Totals and sets over the groups. A group is taken out of them before it changes, and added again.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Summary {
    small_groups: usize,
    /// The groups of small values that may be relocated, each with its fullness, emptiest first.
    pub sparse: BTreeSet<(u64, GroupId)>,
    /// What the sparse groups take beside their live records.
    pub waste_bytes: u64,
    /// The groups that reach beyond a lowered capacity and may be relocated.
    pub excess: BTreeSet<GroupId>,
    pub excess_live_bytes: u64,
    /// The bytes beyond the capacity, of all groups.
    pub excess_bytes: u64,
    /// The bytes of groups with no live record, which are free once the next flush has erased them.
    pub erasable_bytes: u64,
    /// What the groups with live records take of the heap.
    pub heap_bytes: u64,
}

impl Summary {
    fn add(&mut self, id: GroupId, group: &Group) {
        self.small_groups += usize::from(!group.is_large);
        self.excess_bytes += group.location.excess_bytes();
        if group.live_bytes == 0 {
            self.erasable_bytes += group.location.block.size();
            return;
        }
        self.heap_bytes += group.heap_bytes();
        if group.relocation != Relocation::Allowed {
            return;
        }
        if group.location.excess_bytes() > 0 {
            self.excess.insert(id);
            self.excess_live_bytes += group.live_bytes;
        } else if !group.is_large {
            self.sparse.insert((group.fullness(), id));
            self.waste_bytes += group.location.bytes().saturating_sub(group.live_bytes);
        }
    }

    fn remove(&mut self, id: GroupId, group: &Group) {
        self.small_groups -= usize::from(!group.is_large);
        self.excess_bytes -= group.location.excess_bytes();
        if group.live_bytes == 0 {
            self.erasable_bytes -= group.location.block.size();
            return;
        }
        self.heap_bytes -= group.heap_bytes();
        if self.excess.remove(&id) {
            self.excess_live_bytes -= group.live_bytes;
        } else if self.sparse.remove(&(group.fullness(), id)) {
            self.waste_bytes -= group.location.bytes().saturating_sub(group.live_bytes);
        }
    }
}

/// It belongs to the volume's writer, so it needs no lock.
#[derive(Debug)]
pub struct Space {
    pub tier: Arc<FileTier>,
    pub number: usize,
    pub groups: Slab<Group>,
    /// The groups whose marks on disk are out of date.
    pub changed: BTreeSet<GroupId>,
    pub summary: Summary,
}

impl Space {
    pub fn new(tier: Arc<FileTier>, number: usize) -> Self {
        Self {
            tier,
            number,
            groups: Slab::new(),
            changed: BTreeSet::new(),
            summary: Summary::default(),
        }
    }

    pub fn shared(&self) -> &SharedVolume {
        &self.tier.volumes[self.number]
    }

    pub fn capacity_bytes(&self) -> u64 {
        self.shared().pool.capacity_bytes()
    }

    pub fn free_bytes(&self) -> u64 {
        self.capacity_bytes() - self.shared().pool.used_bytes()
    }

    /// What will be free after the next flush.
    pub fn soon_free_bytes(&self) -> u64 {
        self.free_bytes() + self.summary.erasable_bytes
    }

    pub fn max_group_bytes(&self) -> u64 {
        GROUP_BYTES.min(self.capacity_bytes() / 16).next_multiple_of(PAGE_BYTES)
    }

    /// What is left free so that a compaction has somewhere to write.
    pub fn spare_bytes(&self) -> u64 {
        if self.summary.small_groups == 0 { 0 } else { self.max_group_bytes() + PAGE_BYTES }
    }

    /// Describes the space for the store, and publishes it for the other volumes' writers.
    pub fn report(&self) -> VolumeSpace {
        let free = self.soon_free_bytes();
        let spare = self.spare_bytes();
        self.shared().free_bytes.store(free, Ordering::Relaxed);
        self.shared().spare_bytes.store(spare, Ordering::Relaxed);
        // Compaction cannot remove all padding, and is only sure to recover half of the rest.
        let padding = self.summary.sparse.len() as u64 * PAGE_BYTES;
        let recoverable = self.summary.waste_bytes.saturating_sub(padding) / 2;
        VolumeSpace {
            capacity_bytes: self.capacity_bytes(),
            usable_bytes: self.capacity_bytes().saturating_sub(RESERVED_BYTES + spare),
            available_bytes: (free + recoverable).saturating_sub(spare),
            // `free_up` evicts rather than compacts until there is this much waste, and frees whole groups.
            unused_bytes: (free
                + self.summary.waste_bytes.saturating_sub(self.capacity_bytes() / 4))
            .saturating_sub(2 * spare + self.capacity_bytes() / 64),
            heap_bytes: self.summary.heap_bytes,
        }
    }

    /// Adds a group whose records all count as live.
    pub fn add(
        &mut self,
        location: Location,
        records: Box<[GroupRecord]>,
        is_large: bool,
    ) -> GroupId {
        let live_bytes = match is_large {
            true => location.bytes(),
            false => records.iter().map(|record| u64::from(record.bytes)).sum(),
        };
        let location = Arc::new(location);
        let id = self.shared().locations.lock().insert(location.clone());
        let group =
            Group { location, records, is_large, live_bytes, relocation: Relocation::Allowed };
        self.summary.add(id as GroupId, &group);
        assert_eq!(self.groups.insert(group), id, "both slabs change in step");
        id as GroupId
    }

    fn update(&mut self, id: GroupId, change: impl FnOnce(&mut Group)) {
        let group = &mut self.groups[id as usize];
        self.summary.remove(id, group);
        change(group);
        self.summary.add(id, group);
    }

    pub fn apply(&mut self, changes: Vec<RecordChange>) {
        for change in changes {
            match change {
                RecordChange::Deleted(record) => self.delete(record),
                RecordChange::Stays(record) => {
                    self.set_relocation(split_record_id(record).0, Relocation::Postponed)
                }
            }
        }
    }

    /// Marks a live record as deleted. The next flush does so on disk.
    pub fn delete(&mut self, record: RecordId) {
        let (id, index) = split_record_id(record);
        self.update(id, |group| {
            let record = &mut group.records[index];
            record.entry = EntryRef::NONE;
            group.live_bytes -=
                if group.is_large { group.location.bytes() } else { record.bytes.into() };
            if group.relocation == Relocation::Postponed {
                group.relocation = Relocation::Allowed;
            }
        });
        self.changed.insert(id);
    }

    pub fn set_relocation(&mut self, id: GroupId, relocation: Relocation) {
        self.update(id, |group| group.relocation = relocation);
    }

    pub fn live_records(&self, id: GroupId) -> Vec<(EntryRef, RecordId)> {
        let records = self.groups[id as usize].records.iter().enumerate();
        let live = records.filter(|(_, record)| record.entry != EntryRef::NONE);
        live.map(|(index, record)| (record.entry, record_id(id, index))).collect()
    }

    /// The new marks of the changed groups, which then count as unchanged.
    pub fn take_revisions(&mut self) -> Vec<Revision> {
        let revise = |id: GroupId| {
            let group = &self.groups[id as usize];
            let records = if group.live_bytes == 0 { &[][..] } else { &group.records };
            Revision {
                group: id,
                offset: group.location.extents[0].offset,
                live: records.iter().map(|record| record.entry != EntryRef::NONE).collect(),
                is_large: group.is_large,
            }
        };
        std::mem::take(&mut self.changed).into_iter().map(revise).collect()
    }

    /// Frees a group whose erasure is on disk. Its space is reused once no read holds it.
    pub fn free(&mut self, id: GroupId) {
        let group = self.groups.remove(id as usize);
        assert_eq!(group.live_bytes, 0, "only a group without live records is erased");
        self.summary.remove(id, &group);
        self.shared().locations.lock().remove(id as usize);
    }

    /// Panics if the summary has drifted from the groups. Returns how many records are live.
    #[cfg(test)]
    pub fn check(&self) -> usize {
        let mut expected = Summary::default();
        let mut live_records = 0;
        for (id, group) in &self.groups {
            expected.add(id as GroupId, group);
            let live = self.live_records(id as GroupId).len();
            assert_eq!(live == 0, group.live_bytes == 0);
            live_records += live;
        }
        assert_eq!(self.summary, expected);
        live_records
    }
}

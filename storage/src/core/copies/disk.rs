//! The copies on disk: each entry's record, and the queues of values that wait to be written.

use super::volume::{Queue, Volume, VolumeTotals};
use crate::core::crash_flags::FlagState;
use crate::core::disk_protocol::{DiskSetup, Load, RecordCosts, RecordId, Sharding};
use crate::core::eviction::Order;
use crate::core::index::EntryId;
use crate::core::lists::Lists;
use crate::core::side_table;
use crate::core::totals::Adjust;
use crate::core::value::{LoadOutcome, WouldBlock};
use crate::time::Timestamp;
use foldhash::HashMap;
use std::time::Duration;
use tensortier_common::Status;
use tensortier_platform::pages::PAGE_BYTES;

/// How far an entry's current value is on its way to disk.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum DiskState {
    /// The value is not on disk, and is not waiting to be written.
    #[default]
    Absent,
    Queued,
    Writing,
    Written,
    /// The value is retained, and no volume has had room for it. It is queued again once a record
    /// has been deleted.
    NoRoom,
}

/// Where a record is, and the bytes that it takes there.
#[derive(Debug, Clone, Copy)]
// Without padding, a `DiskCopy` takes 40 bytes and not 48.
#[repr(Rust, packed)]
pub struct RecordPlace {
    pub id: RecordId,
    pub bytes: u64,
    pub volume: u8,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct DiskCopy {
    /// The value's length, which is not known otherwise once it has left memory.
    pub size: u64,
    /// It is new with each value of the entry, so that a transfer can tell whether it is outdated.
    pub serial: u64,
    /// Unless the state is `Written`, this is an earlier record, which stays until the next is safe.
    pub record: Option<RecordPlace>,
    /// The volume that the value is queued for, is being written to or has been written to.
    pub volume: u8,
    /// How many volumes have had no room for the value.
    pub refusals: u8,
    pub state: DiskState,
    /// The value is written before others, and is not evicted until then.
    pub urgent: bool,
    pub durable: bool,
    /// The value is on disk already, and is written again only because its tier has asked for that.
    pub relocating: bool,
}

/// The lists of [`DiskCopies::lists`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum List {
    NoRoom,
    Queued(u8, Queue),
}

impl List {
    pub fn number(self) -> usize {
        match self {
            Self::NoRoom => 0,
            Self::Queued(volume, queue) => {
                1 + usize::from(volume) * Queue::ALL.len() + queue as usize
            }
        }
    }
}

impl DiskCopy {
    #[inline]
    pub fn list(&self, is_cache_entry: bool) -> Option<List> {
        match self.state {
            DiskState::Queued if self.relocating => {
                Some(List::Queued(self.volume, Queue::Relocation))
            }
            DiskState::Queued if self.urgent => Some(List::Queued(self.volume, Queue::Urgent)),
            DiskState::Queued if is_cache_entry => Some(List::Queued(self.volume, Queue::Cache)),
            DiskState::Queued => Some(List::Queued(self.volume, Queue::Retained)),
            DiskState::NoRoom => Some(List::NoRoom),
            _ => None,
        }
    }

    pub fn is_pending(&self) -> bool {
        matches!(self.state, DiskState::Queued | DiskState::Writing)
    }

    /// Whether a record has the entry's current value.
    pub fn is_on_disk(&self) -> bool {
        self.state == DiskState::Written || self.relocating
    }
}

/// The store's note of a [`Load`] that is under way. All gets of the value share it.
#[derive(Debug)]
pub struct PendingLoad {
    pub outcome: LoadOutcome,
    /// The gets that wait for it, which count as hits or misses once it has ended.
    pub gets: u64,
    /// The volume that the value is then relocated to.
    pub relocate_to: Option<u8>,
    /// Only the scrub waits for it, so the value is verified and not kept in DRAM.
    pub scrub_only: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct DiskTotals {
    /// Entries that are queued or being written.
    pub pending: u64,
    /// The urgent ones among them, and the bytes that they will take.
    pub urgent: u64,
    pub urgent_bytes: u64,
    pub no_room: u64,
    pub no_room_urgent: u64,
    pub records: u64,
    /// The records of retained or pinned entries.
    pub protected_records: u64,
    /// The part of those that pinned cache entries have.
    pub pinned_records: u64,
    /// Retained values that are not durable and have no record. A crash would lose them.
    pub unwritten_values: u64,
    pub by_volume: Vec<VolumeTotals>,
}

/// What the totals depend on, beside an entry's [`DiskCopy`].
#[derive(Debug, Clone, Copy)]
pub struct Counted {
    pub is_cache_entry: bool,
    pub is_pinned: bool,
    pub is_in_dram: bool,
    /// What a record of the current value takes.
    pub record_bytes: u64,
}

impl DiskTotals {
    pub fn new(volumes: usize) -> Self {
        Self { by_volume: vec![VolumeTotals::default(); volumes], ..Self::default() }
    }

    pub fn count(&mut self, copy: &DiskCopy, entry: Counted, adjust: Adjust) {
        let apply = |total: &mut u64, amount: u64| *total = adjust(*total, amount);
        if !entry.is_cache_entry && entry.is_in_dram && !copy.durable && copy.record.is_none() {
            apply(&mut self.unwritten_values, 1);
        }
        if copy.is_pending() {
            apply(&mut self.pending, 1);
            if let Some(List::Queued(volume, queue)) = copy.list(entry.is_cache_entry) {
                let volume = &mut self.by_volume[usize::from(volume)];
                apply(&mut volume.queued_bytes[queue as usize], entry.record_bytes);
            }
            if copy.urgent {
                apply(&mut self.urgent, 1);
                apply(&mut self.urgent_bytes, entry.record_bytes);
            }
        }
        if copy.state == DiskState::NoRoom {
            apply(&mut self.no_room, 1);
            apply(&mut self.no_room_urgent, copy.urgent.into());
        }
        let Some(RecordPlace { bytes, volume, .. }) = copy.record else { return };
        let volume = &mut self.by_volume[usize::from(volume)];
        apply(&mut self.records, 1);
        if entry.is_cache_entry && !entry.is_pinned {
            return apply(&mut volume.evictable_bytes, bytes + PAGE_BYTES);
        }
        apply(&mut self.protected_records, 1);
        apply(&mut volume.protected_bytes, bytes);
        if entry.is_cache_entry {
            apply(&mut self.pinned_records, 1);
            apply(&mut volume.pinned_bytes, bytes);
        }
    }
}

/// The parts of a [`DiskSetup`] that the store goes on using.
#[derive(Debug)]
pub struct DiskSettings {
    pub store_id: u128,
    /// The sequence of the manifest that the start has found.
    pub found_sequence: u64,
    pub max_objects: u64,
    pub sharding: Sharding,
    pub put_wait: Duration,
    pub costs: RecordCosts,
}

impl Default for DiskSettings {
    /// Without a disk tier, a record takes nothing.
    fn default() -> Self {
        Self {
            store_id: 0,
            found_sequence: 0,
            max_objects: 0,
            sharding: Sharding::default(),
            put_wait: Duration::ZERO,
            costs: RecordCosts { bytes: |_, _| 0, bytes_alone: |_, _| 0, batch_bytes: 0 },
        }
    }
}

/// Callers that wait for writes to make room in DRAM.
#[derive(Debug, Default)]
pub struct Demand {
    /// Someone is waiting, so every queue is due at once.
    pub flush_requested: bool,
    /// When a cache put began to wait. It is cleared when a write completes.
    pub cache_waiting_since: Option<Timestamp>,
}

/// Another try for the entries that no volume had room for.
#[derive(Debug, Default)]
pub struct Retry {
    /// Room may have come free since the latest try began.
    pub wanted: bool,
    /// How many entries the try in progress has yet to queue.
    pub left: u64,
}

/// Without a disk tier it has no volumes, and every entry has the default [`DiskCopy`].
#[derive(Debug, Default)]
pub struct DiskCopies {
    pub settings: DiskSettings,
    pub volumes: Vec<Volume>,
    /// By entry id.
    copies: Vec<DiskCopy>,
    pub lists: Lists,
    /// The cache entries that are written. Its groups are the volumes.
    pub order: Order,
    pub totals: DiskTotals,
    last_serial: u64,
    /// Writes that the tier has taken and not ended, including outdated ones.
    pub writes_taken: u64,
    /// Counts flushes, so that a caller who waits for one can tell that the disks are making progress.
    pub flushes: u64,
    /// The footprint of the largest retained value, which DRAM must stay able to load.
    pub largest_retained_bytes: u64,
    pub demand: Demand,
    pub retry: Retry,
    /// By entry and serial.
    pub loads: HashMap<(EntryId, u64), PendingLoad>,
    /// Loads that the tier has yet to be given.
    pub new_loads: Vec<Load>,
    /// The DRAM that loads are filling.
    pub loading_bytes: u64,
    pub relocation_loads: u64,
    /// The manifest's sequence is this plus the revision of the namespaces.
    pub sequence_base: u64,
    /// No write is acknowledged until the disks have a manifest of this sequence.
    pub required_sequence: u64,
    pub flags: FlagState,
}

impl DiskCopies {
    pub fn new(setup: &DiskSetup) -> Self {
        let volume = |&(id, flags)| Volume { id, flags, ..Volume::default() };
        Self {
            settings: DiskSettings {
                store_id: setup.store_id,
                found_sequence: setup.manifest_sequence,
                max_objects: setup.max_objects.into(),
                sharding: setup.sharding,
                put_wait: setup.put_wait,
                costs: setup.costs,
            },
            volumes: setup.volumes.iter().map(volume).collect(),
            totals: DiskTotals::new(setup.volumes.len()),
            ..Self::default()
        }
    }

    #[inline]
    pub fn is_enabled(&self) -> bool {
        !self.volumes.is_empty()
    }

    #[inline]
    pub fn copy(&self, id: EntryId) -> DiskCopy {
        self.copies.get(id as usize).copied().unwrap_or_default()
    }

    /// The store must be enabled, and the entry must have been taken out of the totals.
    pub fn copy_mut(&mut self, id: EntryId) -> &mut DiskCopy {
        assert!(self.is_enabled());
        side_table::extend_to(&mut self.copies, id, DiskCopy::default());
        &mut self.copies[id as usize]
    }

    /// It is never 0, which the default [`DiskCopy`] has.
    pub fn new_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    pub fn record_bytes(&self, label_len: usize, size: u64) -> u64 {
        (self.settings.costs.bytes)(label_len, size)
    }

    pub fn oldest(&self, list: List) -> Option<EntryId> {
        self.lists.oldest(list.number())
    }

    /// Moves an entry from one list to another.
    pub fn relist(&mut self, id: EntryId, from: Option<List>, to: Option<List>, now: Timestamp) {
        if let Some(list) = from {
            self.lists.remove(list.number(), id);
        }
        let Some(list) = to else { return };
        if let List::Queued(volume, queue) = list
            && self.oldest(list).is_none()
        {
            self.volumes[usize::from(volume)].queued_since[queue as usize] = now;
        }
        self.lists.insert(list.number(), id);
    }

    /// The volumes whose latest flush has succeeded, each with its totals.
    pub fn healthy(&self) -> impl Iterator<Item = (&Volume, &VolumeTotals)> + Clone {
        self.volumes.iter().zip(&self.totals.by_volume).filter(|(volume, _)| !volume.faulty)
    }

    /// The first healthy volume from `start` on, wrapping around.
    pub fn healthy_from(&self, start: usize) -> Option<u8> {
        let mut numbers = (0..self.volumes.len()).map(|step| (start + step) % self.volumes.len());
        numbers.find(|&number| !self.volumes[number].faulty).map(|number| number as u8)
    }

    /// The DRAM that unwritten retained values must leave to loads and cache puts.
    #[inline]
    pub fn dram_reserve(&self, dram_bytes: u64) -> u64 {
        if self.is_enabled() { self.largest_retained_bytes.max(dram_bytes / 8) } else { 0 }
    }

    /// The bytes and the number of cache entries that fit beside the retained values.
    pub fn room_for_caches(&self) -> (u64, u64) {
        let room =
            |(volume, totals): (&Volume, _)| volume.reachable_bytes(totals) + totals.pinned_bytes;
        let bytes: u64 = self.healthy().map(room).sum();
        let retained_records = self.totals.protected_records - self.totals.pinned_records;
        let records = self.settings.max_objects.saturating_sub(retained_records);
        (bytes, if bytes == 0 { 0 } else { records })
    }

    #[inline]
    pub fn heap_bytes(&self) -> u64 {
        self.volumes.iter().map(|volume| volume.space.heap_bytes).sum()
    }

    /// Makes every queue due. Returns whether any value is going to be written.
    pub fn request_flush(&mut self) -> bool {
        self.demand.flush_requested = self.totals.pending > 0 || self.has_retries();
        self.demand.flush_requested
    }

    pub fn has_retries(&self) -> bool {
        (self.retry.wanted || self.retry.left > 0) && self.totals.no_room > 0
    }

    /// Has a cache put wait, unless the disks have completed no write for `put_wait`.
    pub fn wait_briefly(&mut self, now: Timestamp) -> Result<(), WouldBlock> {
        let until =
            self.demand.cache_waiting_since.get_or_insert(now).after(self.settings.put_wait);
        if now < until { Err(WouldBlock::Disk(until.since(now))) } else { Ok(()) }
    }

    /// Whether the tier has as many records as it may, with those that are being written.
    pub fn is_at_record_limit(&self) -> bool {
        self.totals.records + self.writes_taken >= self.settings.max_objects
    }

    /// Whether a durable value could be written without dropping any that is retained or pinned.
    pub fn can_keep(&self, label_len: usize, size: u64) -> Result<(), Status> {
        let rooms = self.healthy().map(|(volume, totals)| {
            // What is being written has its space already, and may be evictable once it is there.
            match self.writes_taken > 0 && totals.evictable_bytes > 0 {
                true => volume.reachable_bytes(totals),
                false => volume.room_bytes(totals),
            }
        });
        let largest = rooms.clone().max().ok_or(Status::Unavailable)?;
        let totals = &self.totals;
        let fits = totals.no_room_urgent == 0
            && (self.settings.costs.bytes_alone)(label_len, size) <= largest
            && self.record_bytes(label_len, size) + totals.urgent_bytes <= rooms.sum()
            && totals.protected_records + totals.urgent < self.settings.max_objects;
        if fits { Ok(()) } else { Err(Status::Full) }
    }

    /// The volumes that have yet to delete a record of the key.
    pub fn deleting(&self, key_hash: u64) -> impl Iterator<Item = &Volume> {
        self.volumes.iter().filter(move |volume| volume.pending_deletes.contains(key_hash))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_no_larger_than_the_index_budget_assumes() {
        assert_eq!(size_of::<DiskCopy>(), 40);
    }
}

//! What the store knows of one volume of its disk tier.

use crate::core::disk_protocol::{RecordChange, VolumeSpace};
use crate::core::records::CrashFlags;
use crate::time::Timestamp;
use foldhash::HashSet;

/// A volume's queues of values to write, by priority.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Queue {
    /// These come first, since the other writes may be waiting for the space that they free.
    Relocation,
    /// Durable puts.
    Urgent,
    Retained,
    Cache,
}

impl Queue {
    pub const ALL: [Self; 4] = [Self::Relocation, Self::Urgent, Self::Retained, Self::Cache];
}

/// The hashes of keys that may still have an outdated record on the volume. A crash could bring such
/// a record back, so no removal or overwrite of its key is acknowledged meanwhile.
#[derive(Debug, Default)]
pub struct PendingDeletes {
    /// The outdated record is still being written. Only the flush after that one can delete it.
    pub being_written: HashSet<u64>,
    /// The next flush deletes it.
    pub queued: HashSet<u64>,
    /// The flush in progress deletes it.
    pub flushing: HashSet<u64>,
}

impl PendingDeletes {
    pub fn contains(&self, key_hash: u64) -> bool {
        [&self.being_written, &self.queued, &self.flushing].iter().any(|it| it.contains(&key_hash))
    }

    pub fn is_empty(&self) -> bool {
        !self.needs_flush() && self.flushing.is_empty()
    }

    pub fn needs_flush(&self) -> bool {
        !self.queued.is_empty() || !self.being_written.is_empty()
    }
}

/// Bytes are what the records take on the volume.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct VolumeTotals {
    /// The records of retained or pinned entries.
    pub protected_bytes: u64,
    /// The part of those that pinned cache entries have.
    pub pinned_bytes: u64,
    /// The most that evicting all other records would free, with a page of padding for each.
    pub evictable_bytes: u64,
    /// What the values in each [`Queue`] will take.
    pub queued_bytes: [u64; Queue::ALL.len()],
}

/// What the flush in progress will have made durable.
#[derive(Debug, Clone, Copy)]
pub struct RunningFlush {
    pub started: Timestamp,
    pub flags: CrashFlags,
    pub manifest_sequence: u64,
}

#[derive(Debug, Default)]
pub struct Volume {
    pub id: u64,
    /// The tier's latest report.
    pub space: VolumeSpace,
    /// Changes that the tier has yet to be given.
    pub changes: Vec<RecordChange>,
    /// The bytes of the records that `changes` deletes.
    pub deleted_bytes_untaken: u64,
    /// The bytes of deleted records that the tier has been given since its latest report.
    pub deleted_bytes_unreported: u64,
    pub pending_deletes: PendingDeletes,
    /// When each queue last stopped being empty.
    pub queued_since: [Timestamp; Queue::ALL.len()],
    /// Which queues the flush that is being planned takes from. They are chosen once, since taking
    /// values from a queue must not make the rest of it wait again.
    pub due_queues: Option<[bool; Queue::ALL.len()]>,
    pub flush: Option<RunningFlush>,
    /// The sequence of the manifest on the volume.
    pub manifest_sequence: u64,
    /// The flags that a crash at this moment is sure to leave on the volume.
    pub flags: CrashFlags,
    /// The latest flush has failed.
    pub faulty: bool,
    /// A read has failed, so the next flush tests whether the whole volume has.
    pub read_failed: bool,
    /// No value is written before this time. A faulty volume is not tried again before it either.
    pub paused_until: Timestamp,
    /// When the writer will next ask for work, unless it is woken. `None` while it is awake.
    pub asleep_until: Option<Timestamp>,
}

impl Volume {
    /// What would be free after evicting every unpinned cache entry.
    pub fn reachable_bytes(&self, totals: &VolumeTotals) -> u64 {
        self.space.usable_bytes.saturating_sub(totals.protected_bytes)
    }

    /// What a record could get, by evicting cache entries and compacting. Deleted records count at
    /// once, so that a put which follows a removal is not refused while the tier catches up.
    pub fn room_bytes(&self, totals: &VolumeTotals) -> u64 {
        let deleted = self.deleted_bytes_untaken + self.deleted_bytes_unreported;
        self.reachable_bytes(totals)
            .min(self.space.available_bytes + deleted + totals.evictable_bytes)
    }

    /// What is left once the queued values are written, without any eviction.
    pub fn free_bytes(&self, totals: &VolumeTotals) -> u64 {
        let deleted = self.deleted_bytes_untaken + self.deleted_bytes_unreported;
        (self.space.unused_bytes + deleted).saturating_sub(totals.queued_bytes.iter().sum())
    }

    pub fn take_changes(&mut self) -> Vec<RecordChange> {
        self.deleted_bytes_unreported += std::mem::take(&mut self.deleted_bytes_untaken);
        std::mem::take(&mut self.changes)
    }
}

//! When a volume's writer has work.

use crate::core::copies::disk::List;
use crate::core::copies::volume::Queue;
use crate::core::records::CrashFlags;
use crate::core::store::state::Store;
use crate::time::Timestamp;
use std::time::Duration;

/// How long small cache entries wait for others to be written with.
const CACHE_DELAY: Duration = Duration::from_millis(100);
/// Retained values are often removed again at once, and then need no write. This delay still leaves a
/// flush the time to end within a second of the put.
const RETAINED_DELAY: Duration = Duration::from_millis(400);
const AT_ONCE: Timestamp = Timestamp::EPOCH;

impl Store {
    /// When the values of a queue should be written.
    fn queue_due(&self, number: usize, queue: Queue) -> Timestamp {
        let disk = &self.disk;
        let volume = &disk.volumes[number];
        let since = volume.queued_since[queue as usize];
        let bytes = disk.totals.by_volume[number].queued_bytes[queue as usize];
        match queue {
            _ if disk.oldest(List::Queued(number as u8, queue)).is_none() => Timestamp::NEVER,
            _ if disk.demand.flush_requested || self.namespaces.is_closed() || volume.faulty => {
                AT_ONCE
            }
            Queue::Retained if !self.dram.is_crowded() => since.after(RETAINED_DELAY),
            Queue::Cache if bytes < disk.settings.costs.batch_bytes => since.after(CACHE_DELAY),
            _ => AT_ONCE,
        }
    }

    pub(super) fn due_queues(&self, volume: usize) -> [bool; Queue::ALL.len()] {
        Queue::ALL.map(|queue| self.queue_due(volume, queue) <= self.call.now)
    }

    pub(in crate::core::store) fn manifest_sequence(&self) -> u64 {
        self.disk.sequence_base + self.namespaces.revision()
    }

    pub(super) fn flags_at(&self, time: Timestamp) -> CrashFlags {
        self.disk.flags.at(time, self.disk.totals.unwritten_values, self.namespaces.is_closed())
    }

    /// When the crash flags on a volume will no longer be the right ones.
    fn flags_due(&self, volume: usize) -> Timestamp {
        let on_disk = self.disk.volumes[volume].flags;
        if on_disk != self.flags_at(self.call.now) {
            return AT_ONCE;
        }
        let changes = |&time: &Timestamp| time > self.call.now && self.flags_at(time) != on_disk;
        self.disk.flags.ends().into_iter().filter(changes).min().unwrap_or(Timestamp::NEVER)
    }

    /// Whether a healthy volume needs a flush even if no value is to be written.
    pub(super) fn needs_flush(&self, number: usize) -> bool {
        let volume = &self.disk.volumes[number];
        volume.pending_deletes.needs_flush()
            || volume.manifest_sequence < self.manifest_sequence()
            || volume.read_failed
            || self.flags_due(number) <= self.call.now
    }

    /// When the store next has work for a volume's writer.
    pub(in crate::core::store) fn next_work(&self, number: usize) -> Timestamp {
        let volume = &self.disk.volumes[number];
        let writes = Queue::ALL.into_iter().map(|queue| self.queue_due(number, queue));
        let writes = writes.min().expect("there are queues");
        if self.disk.has_retries() {
            AT_ONCE
        } else if volume.faulty && self.namespaces.is_closed() {
            writes
        } else if volume.faulty {
            // Its queues are forwarded at once, and it is tested again after the pause.
            writes.min(volume.paused_until)
        } else if !volume.changes.is_empty() || self.needs_flush(number) {
            AT_ONCE
        } else {
            writes.max(volume.paused_until).min(self.flags_due(number))
        }
    }
}

//! Whether a key is *synced*, which means that a crash would leave it as its writes have promised, and
//! the health of the volumes.

use crate::core::copies::disk::DiskState;
use crate::core::copies::volume::Volume;
use crate::core::index::EntryId;
use crate::core::records::CrashFlags;
use crate::core::store::state::Store;
use crate::time::Timestamp;
use std::task::Poll;
use std::time::Duration;

impl Store {
    /// Whether the disks have all that the key's writes have promised. `Ready(false)` means that they
    /// will not get it, since one has failed or all are full. `id` is the key's entry, if it has one.
    ///
    /// Four things must be on disk: the value if it is durable, the deletion of the key's earlier
    /// records, the flag that warns of a value which is not durable, and the latest clear.
    pub(in crate::core::store) fn poll_synced(
        &self,
        key_hash: u64,
        id: Option<EntryId>,
    ) -> Poll<bool> {
        let conditions = [
            id.map_or(Poll::Ready(true), |id| self.poll_value_synced(id)),
            self.poll_deletion_synced(key_hash),
            id.map_or(Poll::Ready(true), |id| self.poll_flag_synced(id)),
            self.poll_manifest_synced(),
        ];
        conditions.into_iter().find(|&it| it != Poll::Ready(true)).unwrap_or(Poll::Ready(true))
    }

    fn poll_value_synced(&self, id: EntryId) -> Poll<bool> {
        let copy = self.disk.copy(id);
        match copy.state {
            _ if !copy.durable || copy.is_on_disk() => Poll::Ready(true),
            DiskState::Queued | DiskState::Writing => Poll::Pending,
            DiskState::Absent if self.gpu.is_pending(id) => Poll::Pending,
            _ => Poll::Ready(false),
        }
    }

    fn poll_deletion_synced(&self, key_hash: u64) -> Poll<bool> {
        match self.disk.deleting(key_hash).map(|volume| volume.faulty).max() {
            None => Poll::Ready(true),
            Some(false) => Poll::Pending,
            Some(true) => Poll::Ready(false),
        }
    }

    /// Whether the next start would notice a crash that loses the entry's value.
    fn poll_flag_synced(&self, id: EntryId) -> Poll<bool> {
        let volumes = &self.disk.volumes;
        if self.is_cache_entry(id)
            || self.disk.copy(id).record.is_some()
            || volumes.is_empty()
            || volumes.iter().any(|volume| volume.flags.unwritten)
        {
            return Poll::Ready(true);
        }
        if volumes.iter().all(|volume| volume.faulty) { Poll::Ready(false) } else { Poll::Pending }
    }

    pub(in crate::core::store) fn poll_manifest_synced(&self) -> Poll<bool> {
        let volumes = &self.disk.volumes;
        let has_it = |volume: &Volume| volume.manifest_sequence >= self.disk.required_sequence;
        match volumes.iter().all(|volume| has_it(volume) || volume.faulty) {
            true => Poll::Ready(volumes.is_empty() || volumes.iter().any(has_it)),
            false => Poll::Pending,
        }
    }

    /// Holds back the acknowledgement of every write until the disks have the manifest as it is now.
    pub fn require_manifest(&mut self) {
        self.disk.required_sequence = self.manifest_sequence();
    }

    /// Whether a write of the key would have to wait for a volume that has failed.
    pub(in crate::core::store) fn depends_on_faulty_volume(
        &self,
        key_hash: u64,
        id: Option<EntryId>,
    ) -> bool {
        let record = id.and_then(|id| self.disk.copy(id).record);
        let own = record.map(|record| &self.disk.volumes[usize::from(record.volume)]);
        self.disk.deleting(key_hash).chain(own).any(|volume| volume.faulty)
    }

    /// Whether no volume could record that a retained value is unwritten.
    pub(in crate::core::store) fn cannot_flag_unwritten(&self) -> bool {
        let is_unable = |volume: &Volume| volume.faulty && !volume.flags.unwritten;
        self.disk.is_enabled() && self.disk.volumes.iter().all(is_unable)
    }

    /// The flags that the previous run left on disk, and the damage that this start has found.
    pub fn crash_flags(&self) -> CrashFlags {
        self.disk.flags.inherited
    }

    /// Says that the node has acted on [`Store::crash_flags`], so they may be cleared on disk.
    pub fn acknowledge_crash_flags(&mut self) {
        self.disk.flags.inherited = CrashFlags::default();
    }

    /// Says whether the store has writes that other copies may lack. Set it before such a write.
    pub fn set_unconfirmed(&mut self, unconfirmed: bool, now: Timestamp) {
        self.disk.flags.set_unconfirmed(unconfirmed, now);
    }

    /// Whether a volume has failed its latest flush, or has been at one for longer than `limit`.
    pub fn has_failed_disk(&self, now: Timestamp, limit: Duration) -> bool {
        let hangs = |volume: &Volume| volume.flush.is_some_and(|it| now.since(it.started) > limit);
        self.disk.volumes.iter().any(|volume| volume.faulty || hangs(volume))
    }

    /// The ids of the volumes in use.
    pub fn disks(&self) -> Vec<u64> {
        self.disk.volumes.iter().map(|volume| volume.id).collect()
    }

    /// What identifies this node's data on all its volumes, if it has a disk tier.
    pub fn id_on_disk(&self) -> Option<u128> {
        self.disk.is_enabled().then_some(self.disk.settings.store_id)
    }

    /// Whether any value is queued for a disk or is being written.
    pub fn is_writing(&self) -> bool {
        self.disk.totals.pending > 0
    }

    /// How many flushes have ended. While it grows, the disks are making progress.
    pub fn flushes(&self) -> u64 {
        self.disk.flushes
    }
}

//! Rebuilding the index from what a disk tier has found at a start.

use crate::core::copies::disk::{DiskCopies, DiskCopy, DiskState, RecordPlace};
use crate::core::disk_protocol::{DiskSetup, EntryRef, RecordId};
use crate::core::eviction::{UsageFields, class};
use crate::core::index::Entry;
use crate::core::namespaces::Namespace;
use crate::core::records::{CrashFlags, Record, StoredNamespace};
use crate::core::store::state::Store;
use crate::time::{Expiry, Timestamp};
use std::cmp::Ordering;
use tensortier_common::cache::{Loss, Usage};

impl Store {
    /// Gives a store that is still empty its disk tier. The tier then hands over each of its records
    /// through [`Store::restore_record`], and reports the space of each volume.
    pub fn add_disk(&mut self, setup: &DiskSetup, now: Timestamp) {
        assert!(self.index.id_limit() == 0 && !self.disk.is_enabled(), "the store is in use");
        assert!((1..=usize::from(u8::MAX)).contains(&setup.volumes.len()));
        self.begin_call(now);
        self.disk = DiskCopies::new(setup);
        let flags = setup.volumes.iter().map(|&(_, flags)| flags);
        self.disk.flags.inherited = flags.fold(CrashFlags::default(), CrashFlags::union);
        // Versions and sequences start from the clock, since a volume that is missing now may hold
        // higher ones than any that were found.
        self.retained.next_version = now.nanos().max(1);
        self.disk.sequence_base = (setup.manifest_sequence + 1).max(now.nanos());
        for namespace in &setup.namespaces {
            self.namespaces.add(namespace);
        }
    }

    /// Notes that the start has found records missing, which may have been of durable values.
    pub fn note_lost_records(&mut self) {
        self.disk.flags.inherited.damaged = true;
    }

    /// Makes sure that new values get higher versions than a record on disk, even a deleted one.
    pub fn note_version(&mut self, version: u64) {
        self.retained.next_version = self.retained.next_version.max(version + 1);
    }

    /// Adds a value that is on disk, in a namespace of the [`DiskSetup`]. If it has expired, or if the
    /// key has a later version, this returns `None` and the record is deleted like any other.
    ///
    /// A crash during a repair leaves two records of one version, of which the earlier is damaged. So
    /// `is_later_than` says whether this record was written after another of the same volume.
    ///
    /// The order of access is not stored, so the tier should hand records over oldest first.
    pub fn restore_record(
        &mut self,
        volume: usize,
        id: RecordId,
        namespace: &StoredNamespace,
        record: &Record,
        is_later_than: impl Fn(RecordId) -> bool,
    ) -> Option<EntryRef> {
        let named = Namespace { name: &namespace.name, kind: namespace.kind };
        let generation = self.namespaces.find(named).ok().flatten().expect("the setup had it");
        let bytes = self.disk.record_bytes(record.label_len(), record.len);
        let place = RecordPlace { id, bytes, volume: volume as u8 };
        let expiry = Expiry::from_stored(record.expiry);
        self.note_version(record.version);
        if expiry.has_passed(self.call.now) {
            self.delete_record(place, None);
            return None;
        }
        if let Some(other) = self.index.find(generation, &record.key) {
            let other_place = self.disk.copy(other).record.expect("it has been restored");
            let replaces = match record.version.cmp(&self.index.version(other)) {
                Ordering::Equal => {
                    other_place.volume == place.volume && is_later_than(other_place.id)
                }
                ordering => ordering.is_gt(),
            };
            if !replaces {
                self.delete_record(place, Some(self.index.hash_of(other)));
                return None;
            }
            self.discard(other, Loss::Removed);
        }
        let entry = Entry::new(generation, &record.key, &record.layout, record.checksum, expiry);
        let entry = self.insert(entry, Usage::new(self.clock(), 0, 0, class::UNKNOWN));
        self.index.set_version(entry, record.version);
        let restored = DiskCopy {
            size: record.len,
            serial: self.disk.new_serial(),
            record: Some(place),
            volume: place.volume,
            state: DiskState::Written,
            durable: record.durable,
            ..DiskCopy::default()
        };
        self.update_disk_copy(entry, |copy| *copy = restored);
        self.note_retained_size(entry);
        Some(EntryRef(entry))
    }

    /// Evicts restored cache entries until the index is within its budget. Returns whether it was
    /// over that.
    pub fn trim_restored(&mut self) -> bool {
        self.budget.largest_cache = None;
        std::iter::repeat_with(|| self.trim_index()).take_while(|&trimmed| trimmed).count() > 0
    }
}

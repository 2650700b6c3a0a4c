//! How a tier is registered with a [`Storage`], and all that it can then ask of it.
//!
//! A method of a port that reads or changes the store takes the store's lock. So a tier must not hold a lock of
//! its own meanwhile that the methods of its trait take.

use crate::core::disk_protocol::{DiskSetup, EntryRef, Load, LoadError, RecordId};
use crate::core::{Move, Namespace, Record, StoredNamespace, Value, VolumeGuard};
use crate::engine::Storage;
use crate::tier::{DeviceTier, DiskTier, RemoteTier};
use crate::time::Timestamp;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::wire::WriteOptions;
use tensortier_common::{Counters, Status};
use tensortier_platform::pages::{BlockMut, Pool};

impl Storage {
    /// Registers the device tier, whose memory is `pools`. Its workers may start once they have the port.
    pub fn add_device_tier(
        self: &Arc<Self>,
        tier: Arc<dyn DeviceTier>,
        pools: Vec<Arc<Pool>>,
        max_objects: u32,
    ) -> DevicePort {
        assert!(self.device.set(tier).is_ok(), "a storage has one device tier");
        self.with_store(|store| store.add_gpu(pools, max_objects));
        DevicePort(self.clone())
    }

    /// Registers the disk tier, before any key is put. The tier restores its records through the port,
    /// and then starts its workers.
    pub fn add_disk_tier(self: &Arc<Self>, tier: Arc<dyn DiskTier>, setup: &DiskSetup) -> DiskPort {
        assert!(self.disk.set(tier).is_ok(), "a storage has one disk tier");
        self.with_store(|store| store.add_disk(setup, self.now()));
        DiskPort(self.clone())
    }

    /// Registers a remote tier, which is searched after those that were added before it. The tier is made
    /// from its port, since its own methods need that.
    pub fn add_remote_tier<T: RemoteTier + 'static>(
        self: &Arc<Self>,
        make: impl FnOnce(RemotePort) -> T,
    ) -> Arc<T> {
        let tier = Arc::new(make(RemotePort(self.clone())));
        let is_added = self.remote.iter().any(|place| place.set(tier.clone()).is_ok());
        assert!(is_added, "the storage has as many remote tiers as it can");
        tier
    }
}

#[derive(Clone)]
pub struct DevicePort(Arc<Storage>);

impl DevicePort {
    /// The next copies to make. If there are none, the flag says whether some are waiting for room in
    /// DRAM, in which case the tier should ask again shortly even if it is not woken.
    pub fn take_moves(&self) -> (Vec<Move>, bool) {
        self.0.with_store(|store| (store.take_moves(self.0.now()), store.has_moves()))
    }

    /// Each result is the checksum of the value's bytes in DRAM, or `None` if the copy has failed.
    pub fn finish_moves(&self, moves: Vec<Move>, results: Vec<Option<u32>>) {
        self.0.with_store(|store| store.finish_moves(moves, results, self.0.now()));
    }
}

/// How the writer of one volume reaches the store. Tests wrap it, to let clients act between calls.
pub trait VolumePort {
    fn call<R>(&mut self, work: impl FnOnce(&mut VolumeGuard<'_>) -> R) -> R;
}

#[derive(Clone)]
pub struct DiskPort(Arc<Storage>);

struct OneVolume(Arc<Storage>, usize);

impl VolumePort for OneVolume {
    fn call<R>(&mut self, work: impl FnOnce(&mut VolumeGuard<'_>) -> R) -> R {
        let Self(storage, number) = self;
        let now = storage.now();
        storage.with_store(|store| work(&mut store.volume(*number, now)))
    }
}

impl DiskPort {
    pub fn now(&self) -> Timestamp {
        self.0.now()
    }

    pub fn volume(&self, number: usize) -> impl VolumePort + Send + use<> {
        OneVolume(self.0.clone(), number)
    }

    pub fn finish_loads(&self, loads: Vec<(Load, Result<(), LoadError>)>) {
        let now = self.0.now();
        self.0.with_store(|store| store.finish_loads(loads, now));
    }

    /// Hands over records that were found at the start, oldest first, and returns the entry of each that
    /// is kept. See [`crate::Store::restore_record`].
    pub fn restore<'r>(
        &self,
        volume: usize,
        records: impl Iterator<Item = (RecordId, &'r StoredNamespace, &'r Record)>,
        is_later_than: impl Fn(RecordId) -> bool,
    ) -> Vec<Option<EntryRef>> {
        self.0.with_store(|store| {
            records
                .map(|(id, of, record)| {
                    store.restore_record(volume, id, of, record, &is_later_than)
                })
                .collect()
        })
    }

    /// Evicts restored cache entries until the index is within its budget. Returns whether it has evicted
    /// any, and what the index then takes of the heap.
    pub fn trim_restored(&self) -> (bool, u64) {
        self.0.with_store(|store| (store.trim_restored(), store.index_bytes()))
    }

    /// Reports what the start has found beside the records.
    pub fn finish_restore(&self, findings: Findings) {
        self.0.with_store(|store| {
            store.counters().file_errors += findings.errors;
            store.note_version(findings.highest_version);
            if findings.has_lost_records {
                store.note_lost_records();
            }
            if findings.needs_manifest {
                store.require_manifest();
            }
        });
    }
}

/// What a disk tier has found at its start.
#[derive(Debug, Clone, Copy, Default)]
pub struct Findings {
    /// How many faults it has logged.
    pub errors: u64,
    /// Records are missing that may have been of durable values.
    pub has_lost_records: bool,
    /// No write may be acknowledged before the volumes have a new manifest.
    pub needs_manifest: bool,
    /// Of all records, including the deleted ones.
    pub highest_version: u64,
}

/// Its methods take a namespace that has gone, or a node that is stopping, as a miss.
#[derive(Clone)]
pub struct RemotePort(Arc<Storage>);

impl RemotePort {
    pub fn now(&self) -> Timestamp {
        self.0.now()
    }

    pub fn dram_bytes(&self) -> u64 {
        self.0.pool().capacity_bytes()
    }

    /// The most that the namespace can hold in DRAM.
    pub fn capacity_bytes(&self, namespace: Namespace<'_>) -> u64 {
        let quota = self.0.with_guard(namespace, |guard| guard.quota()).ok().flatten();
        self.dram_bytes().min(quota.unwrap_or(u64::MAX))
    }

    pub fn count(&self, change: impl FnOnce(&mut Counters)) {
        self.0.with_store(|store| change(store.counters()));
    }

    /// The positions of the keys that the node lacks. The others are kept from eviction, so that
    /// fetching these does not displace them.
    pub fn missing(&self, namespace: Namespace<'_>, keys: &[&[u8]]) -> Vec<usize> {
        let missing = self.0.with_guard(namespace, |guard| {
            (0..keys.len()).filter(|&at| !guard.announce(keys[at])).collect()
        });
        missing.unwrap_or_default()
    }

    pub fn lacks(&self, namespace: Namespace<'_>, key: &[u8]) -> bool {
        self.0.with_guard(namespace, |guard| guard.contains(key)) == Ok(false)
    }

    /// Pages to fetch a value into, unless DRAM has no room for it within `limit`.
    pub async fn reserve(
        &self,
        namespace: Namespace<'_>,
        key: &[u8],
        len: u64,
        limit: Duration,
    ) -> Option<BlockMut> {
        self.0.reserve(namespace, key, len, limit).await.ok()
    }

    /// Makes a fetched value visible, and returns whether it has. The tier must have verified the bytes.
    ///
    /// `is_current` is asked under the store's lock, so a clear comes wholly before it or after the commit.
    pub async fn commit(
        &self,
        namespace: Namespace<'_>,
        key: &[u8],
        (value, ttl): (Value, Option<Duration>),
        limit: Duration,
        is_current: impl Fn() -> bool,
    ) -> bool {
        let commit = self.0.retry(namespace, limit, |guard| match is_current() {
            true => guard.commit_fetched(key, value.clone(), ttl),
            false => Ok(Status::NotFound),
        });
        commit.await == Ok(Some(Status::Ok))
    }

    /// A value to write to the tier, with the options that it was put with.
    pub async fn read(
        &self,
        namespace: Namespace<'_>,
        key: &[u8],
        limit: Duration,
    ) -> Option<(Value, WriteOptions)> {
        self.0.read_for_copy(namespace, key, limit).await.ok()?
    }

    /// Removes a key from the node's own tiers, in case a fetch has brought it back during its removal.
    pub fn remove(&self, namespace: Namespace<'_>, key: &[u8]) {
        let _ = self.0.with_guard(namespace, |guard| guard.remove(key));
    }

    /// See [`crate::StoreGuard::evict_superseded`].
    pub fn evict_superseded(&self, namespace: Namespace<'_>, key: &[u8], checksum: u32) {
        let _ = self.0.with_guard(namespace, |guard| guard.evict_superseded(key, checksum));
    }
}

//! A disk tier in memory whose flushes and loads fail at random. It uses only the crate's public
//! interface, and shows all that a new disk tier has to do.

use crate::faults::{Faults, bytes_of, fill};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::TierStats;
use tensortier_platform::checksum;
use tensortier_storage::disk_protocol::{
    DiskSetup, Load, LoadError, RecordChange, RecordCosts, RecordId, VolumeSpace,
};
use tensortier_storage::ports::{DiskPort, VolumePort};
use tensortier_storage::tier::DiskTier;
use tensortier_storage::{CrashFlags, Sharding, Storage, VolumeGuard};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

const FLUSH_TIME: Duration = Duration::from_millis(3);

pub struct FaultyDisk {
    faults: Arc<Faults>,
    capacity_bytes: u64,
    records: Mutex<HashMap<RecordId, Arc<[u8]>>>,
    /// Each with its record's bytes, which stay even if the record is deleted meanwhile.
    loads: Mutex<Vec<(Load, Arc<[u8]>)>>,
    has_work: Notify,
}

impl FaultyDisk {
    pub fn register(storage: &Arc<Storage>, capacity_bytes: u64, faults: Arc<Faults>) -> Arc<Self> {
        let tier = Arc::new(Self {
            faults,
            capacity_bytes,
            records: Mutex::default(),
            loads: Mutex::default(),
            has_work: Notify::new(),
        });
        let setup = DiskSetup {
            store_id: 1,
            volumes: vec![(1, CrashFlags::default())],
            namespaces: Vec::new(),
            manifest_sequence: 0,
            max_objects: 1000,
            sharding: Sharding::ByKey,
            put_wait: Duration::from_millis(100),
            costs: RecordCosts { bytes: |_, len| len, bytes_alone: |_, len| len, batch_bytes: 0 },
        };
        let port = storage.add_disk_tier(tier.clone(), &setup);
        port.volume(0).call(|store| tier.apply(Vec::new(), store));
        tokio::spawn(tier.clone().work_forever(port));
        tier
    }

    pub fn record_count(&self) -> u64 {
        self.records.lock().len() as u64
    }

    fn free_bytes(&self) -> u64 {
        self.capacity_bytes - self.records.lock().values().map(|it| it.len() as u64).sum::<u64>()
    }

    fn apply(&self, changes: Vec<RecordChange>, store: &mut VolumeGuard<'_>) {
        for change in changes {
            if let RecordChange::Deleted(record) = change {
                assert!(self.records.lock().remove(&record).is_some(), "a record is deleted once");
            }
        }
        store.report(VolumeSpace {
            capacity_bytes: self.capacity_bytes,
            usable_bytes: self.capacity_bytes,
            available_bytes: self.free_bytes(),
            unused_bytes: self.free_bytes(),
            heap_bytes: 0,
        });
    }

    fn read(&self, (mut load, bytes): (Load, Arc<[u8]>)) -> (Load, Result<(), LoadError>) {
        if self.faults.strikes() {
            return (load, Err(LoadError::Io));
        }
        fill(&mut load.to, &self.faults.may_damage(&bytes));
        let is_intact = checksum::of(load.to.spans()) == load.checksum;
        (load, if is_intact { Ok(()) } else { Err(LoadError::Damaged) })
    }

    async fn work_forever(self: Arc<Self>, disk_port: DiskPort) {
        let mut port = disk_port.volume(0);
        let mut record_ids = (0..).map(RecordId);
        loop {
            let loads = std::mem::take(&mut *self.loads.lock());
            disk_port.finish_loads(loads.into_iter().map(|load| self.read(load)).collect());

            let mut work = port.call(|store| store.poll());
            port.call(|store| self.apply(std::mem::take(&mut work.changes), store));
            let count = if work.may_write { 8 } else { 0 };
            let mut written = Vec::new();
            for write in port.call(|store| store.take_writes(count, u64::MAX)) {
                let len = write.record.len;
                port.call(|store| {
                    while self.free_bytes() < len && store.evict(len - self.free_bytes()) {
                        self.apply(store.take_changes(), store);
                    }
                });
                if self.free_bytes() < len {
                    port.call(|store| store.refuse_write(write.ticket));
                    continue;
                }
                let id = record_ids.next().unwrap();
                self.records.lock().insert(id, bytes_of(&write.block).into());
                written.push((write.ticket, id, write.record));
            }
            if written.is_empty() && !work.needs_flush {
                let is_blocked = work.may_write && port.call(|store| store.backlog_bytes()) > 0;
                let until = port.call(|store| store.sleep(is_blocked));
                let _ = timeout(until.since(disk_port.now()), self.has_work.notified()).await;
                continue;
            }
            port.call(|store| self.apply(store.begin_flush().changes, store));
            sleep(FLUSH_TIME).await;
            port.call(|store| {
                store.finish_flush(!self.faults.strikes());
                store.finish_writes(&written);
            });
        }
    }
}

impl DiskTier for FaultyDisk {
    fn load(&self, loads: Vec<Load>) {
        for load in loads {
            let bytes = self.records.lock()[&load.record].clone();
            self.loads.lock().push((load, bytes));
        }
        self.has_work.notify_one();
    }

    fn wake_writer(&self, _volume: usize) {
        self.has_work.notify_one();
    }

    fn add_stats(&self, stats: &mut TierStats) {
        stats.capacity_bytes += self.capacity_bytes;
        stats.used_bytes += self.capacity_bytes - self.free_bytes();
    }

    fn write_marker(&self, _marker: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn read_markers(&self) -> Vec<Vec<u8>> {
        Vec::new()
    }
}

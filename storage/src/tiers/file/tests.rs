//! Single cases of the file tier that need control over its disk or its writer.

use super::fake::FakeDisk;
use super::recovery::recover;
use super::settings::FileSettings;
use super::workers::{Recovered, Writer};
use crate::{Clock, Namespace, Pool, Storage, Value};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::wire::WriteOptions;
use tensortier_common::{Layout, NamespaceKind, Status};
use tensortier_platform::{checksum, copy};

const CACHE: Namespace = Namespace { name: "cache", kind: NamespaceKind::Cache };
const RETAINED: Namespace = Namespace { name: "retained", kind: NamespaceKind::Retained };
const MINUTE: Duration = Duration::from_secs(60);

fn start_on(disk: &Arc<FakeDisk>) -> (Arc<Storage>, Recovered) {
    let paths = vec![PathBuf::new()];
    let settings = FileSettings { paths, capacity_bytes: 8 << 20, ..FileSettings::default() };
    let pool = Pool::on_arena(tensortier_platform::Arena::new(1 << 20).unwrap());
    let storage = Storage::new(pool, 1000, Clock::system());
    let tier = recover(&storage, &settings, vec![Ok(disk.clone() as _)]).unwrap();
    (storage, tier)
}

fn flush_once(tier: &mut Recovered) {
    let Writer { planner, volume } = &mut tier.writers[0];
    let mut port = tier.port.volume(0);
    let mut flush = planner.plan(&mut port).unwrap();
    volume.flush(&mut flush).unwrap();
    planner.finish(&mut port, flush, true);
}

#[tokio::test]
async fn a_repair_survives_a_crash_before_the_damaged_record_is_deleted() {
    let disk = Arc::new(FakeDisk::default());
    let (storage, mut tier) = start_on(&disk);
    let value = async |bytes: &[u8; 4]| {
        let mut block = storage.reserve(RETAINED, b"key", 4, MINUTE).await.unwrap();
        copy::copy(bytes[..].into(), block.spans_mut().next().unwrap());
        let checksum = checksum::of([&b"good"[..]]);
        Value { block: block.freeze(), layout: Layout::default(), checksum }
    };
    let [damaged, good] = [value(b"evil").await, value(b"good").await];
    let durable = WriteOptions { durable: true, ..WriteOptions::default() };
    flush_once(&mut tier);
    let version = storage.with_guard(RETAINED, |guard| {
        guard.commit(b"key", damaged, durable).unwrap();
        guard.version(b"key").unwrap()
    });
    flush_once(&mut tier);
    assert!(
        storage.with_guard(RETAINED, |guard| guard.repair(b"key", version.unwrap(), good)).unwrap()
    );
    flush_once(&mut tier);

    let (storage, tier) = start_on(&disk);
    tier.spawn_threads(None).unwrap();
    assert!(storage.read_for_copy(RETAINED, b"key", MINUTE).await.unwrap().is_some());
}

/// A storage with real threads, whose disk hangs for good.
fn on_hanging_disk() -> Arc<Storage> {
    let disk = Arc::new(FakeDisk::default());
    let (storage, tier) = start_on(&disk);
    std::mem::forget(disk.gate.write());
    tier.spawn_threads(None).unwrap();
    storage
}

async fn put(storage: &Storage, namespace: Namespace<'_>, key: &[u8], durable: bool) {
    let block = storage.reserve(namespace, key, 128 << 10, MINUTE).await.unwrap().freeze();
    let value = Value { block, layout: Layout::default(), checksum: 0 };
    let options = WriteOptions { durable, ..WriteOptions::default() };
    let commit =
        storage.retry(namespace, MINUTE, |guard| guard.commit(key, value.clone(), options));
    assert_eq!(commit.await, Ok(Some(Status::Ok)));
}

#[tokio::test]
async fn a_closed_storage_refuses_a_copy_without_waiting_for_the_disk() {
    let storage = on_hanging_disk();
    put(&storage, RETAINED, b"unwritten", false).await;
    assert_eq!(storage.close(Duration::ZERO).await, 1);
    let reserved = storage.reserve_for_copy(RETAINED, b"late", 100, Duration::from_secs(1)).await;
    assert_eq!(reserved.err(), Some(Status::Unavailable));
}

#[tokio::test]
async fn cache_puts_go_on_while_the_disk_hangs() {
    let storage = on_hanging_disk();
    for key in 0..2000u32 {
        put(&storage, CACHE, &key.to_le_bytes(), false).await;
    }
    put(&storage, CACHE, b"durable", true).await;
    assert_eq!(storage.wait_synced(CACHE, &[b"durable"], Duration::from_millis(10)).await, [false]);
    let counters = storage.stats().await.counters;
    assert!(counters.file_writes == 0 && counters.spill_drops > 1990, "{counters:?}");
}

//! A file tier that has filled up with small retained values, of which half are then removed. Its
//! groups are all half empty, so every further write needs a compaction first.

use std::sync::Arc;
use std::time::Duration;
use tensortier_common::wire::WriteOptions;
use tensortier_common::{Layout, NamespaceKind, Status};
use tensortier_platform::checksum;
use tensortier_storage::{FakeDisk, FileSettings, Namespace, Storage, Value};
use tokio::time::sleep;

const RETAINED: Namespace = Namespace { name: "retained", kind: NamespaceKind::Retained };
const TIMEOUT: Duration = Duration::from_secs(10);

fn start(disk: &Arc<FakeDisk>, capacity_bytes: u64) -> Arc<Storage> {
    let paths = vec!["fake".into()];
    let settings = FileSettings { paths, capacity_bytes, ..FileSettings::default() };
    let disk = Some((&settings, disk.clone()));
    let (storage, work) = Storage::simulated((2 << 20, None), disk, Duration::from_secs(1), || {
        Duration::from_millis(1)
    })
    .unwrap();
    tokio::spawn(work);
    storage
}

/// A put that is acknowledged as a node does it. The value is whatever its pages held.
async fn put(storage: &Storage, key: &[u8], len: u64, durable: bool) -> Status {
    let block = match storage.reserve(RETAINED, key, len, TIMEOUT).await {
        Ok(block) => block.freeze(),
        Err(status) => return status,
    };
    let value = Value { checksum: checksum::of(block.spans()), block, layout: Layout::default() };
    let options = WriteOptions { durable, ..WriteOptions::default() };
    match storage.retry(RETAINED, TIMEOUT, |guard| guard.commit(key, value.clone(), options)).await
    {
        Ok(Some(Status::Ok)) if storage.wait_synced(RETAINED, &[key], TIMEOUT).await[0] => {
            Status::Ok
        }
        Ok(Some(refusal)) if refusal != Status::Ok => refusal,
        _ => Status::Timeout,
    }
}

/// Puts values until the node is full, and removes every second one. Returns the other keys.
async fn fragment(storage: &Storage, seed: u64) -> Vec<[u8; 4]> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut keys = Vec::new();
    for key in (0u32..).map(u32::to_le_bytes) {
        let status = put(storage, &key, rng.u64(24..9000), false).await;
        if status != Status::Ok {
            assert_eq!(status, Status::Full);
            break;
        }
        keys.push(key);
    }
    for key in keys.iter().step_by(2) {
        assert_eq!(storage.with_guard(RETAINED, |guard| guard.remove(key)), Ok(Status::Ok));
        if rng.u8(..100) == 0 {
            sleep(Duration::from_millis(rng.u64(..5))).await;
        }
    }
    keys.into_iter().skip(1).step_by(2).collect()
}

async fn assert_readable(storage: &Storage, keys: &[[u8; 4]]) {
    for key in keys {
        assert!(storage.read_for_copy(RETAINED, key, TIMEOUT).await.unwrap().is_some());
    }
    storage.with_store(|store| store.check());
}

#[tokio::test(start_paused = true)]
async fn a_stop_writes_every_value_that_fits_after_a_compaction() {
    for seed in 0..8 {
        let storage = start(&Arc::default(), 8 << 20);
        fragment(&storage, seed).await;
        sleep(TIMEOUT * (seed % 2) as u32).await;
        assert_eq!(storage.close(TIMEOUT).await, 0, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn durable_puts_get_room_and_keep_no_value_from_being_read() {
    for seed in 0..8 {
        let storage = start(&Arc::default(), 8 << 20);
        let keys = fragment(&storage, seed).await;
        sleep(TIMEOUT).await;
        for (key, len) in [(b"a", 100), (b"b", 200_000), (b"c", 9000), (b"d", 400_000)] {
            assert_eq!(put(&storage, key, len, true).await, Status::Ok, "seed {seed}, {len} bytes");
        }
        assert_readable(&storage, &keys).await;
    }
}

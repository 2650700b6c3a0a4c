//! What a node keeps when it is its file tier that is full.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::wire::WriteOptions;
use tensortier_common::{Layout, NamespaceKind, Status};
use tensortier_platform::checksum;
use tensortier_storage::{FileSettings, Namespace, Policy, Room, Run, Storage, StoreGuard, Value};
use tokio::time::sleep;

const CACHE: Namespace = Namespace { name: "cache", kind: NamespaceKind::Cache };
const FLOOD: Namespace = Namespace { name: "flood", kind: NamespaceKind::Cache };
const RETAINED: Namespace = Namespace { name: "retained", kind: NamespaceKind::Retained };
const TIMEOUT: Duration = Duration::from_secs(10);
const BLOCK_BYTES: u64 = 16 << 10;

/// DRAM holds 64 blocks, and the file tier about 450.
fn start(policy: Policy) -> Arc<Storage> {
    let paths = vec!["fake".into()];
    let settings = FileSettings { paths, capacity_bytes: 8 << 20, ..FileSettings::default() };
    let disk = Some((&settings, Arc::default()));
    let (storage, work) = Storage::simulated((1 << 20, None), disk, Duration::from_secs(1), || {
        Duration::from_millis(1)
    })
    .unwrap();
    tokio::spawn(work);
    storage.with_store(|store| store.set_policy(policy));
    storage
}

/// Puts the keys in one call, and returns the last one's status.
async fn put(storage: &Storage, namespace: Namespace<'_>, keys: Range<u32>) -> Status {
    let mut run = Run::default();
    let mut status = Status::Ok;
    for key in keys.map(u32::to_le_bytes) {
        let block = match storage.reserve(namespace, &key, BLOCK_BYTES, TIMEOUT).await {
            Ok(block) => block.freeze(),
            Err(decided) => {
                status = decided;
                continue;
            }
        };
        let value =
            Value { checksum: checksum::of(block.spans()), block, layout: Layout::default() };
        let commit = |guard: &mut StoreGuard<'_>| {
            guard.continue_run(run.clone());
            let status = guard.commit(&key, value.clone(), WriteOptions::default());
            run = guard.run();
            status
        };
        status = storage.retry(namespace, TIMEOUT, commit).await.unwrap().unwrap();
    }
    status
}

/// How many of the keys are stored, and how many of those are leading.
fn stored(storage: &Storage, keys: Range<u32>) -> (usize, usize) {
    let has = |key: &u32| storage.with_guard(CACHE, |it| it.contains(&key.to_le_bytes())).unwrap();
    (keys.clone().filter(has).count(), keys.take_while(has).count())
}

#[tokio::test(start_paused = true)]
async fn a_prompt_leaves_the_disk_from_its_tail() {
    for policy in Policy::ALL {
        let storage = start(policy);
        put(&storage, CACHE, 0..400).await;
        sleep(TIMEOUT).await;
        assert_eq!(stored(&storage, 0..400), (400, 400));
        let coldest = storage.with_store(|store| store.coldest(Room { bytes: 0, objects: 1 }));
        assert_eq!(coldest[0].key, 399u32.to_le_bytes());
        put(&storage, CACHE, 1000..1200).await;
        sleep(TIMEOUT).await;
        let (count, leading) = stored(&storage, 0..400);
        assert!(count == leading && (100..360).contains(&count), "{leading} of {count} are usable");
        storage.with_store(|store| store.check());
    }
}

#[tokio::test(start_paused = true)]
async fn a_cache_keeps_its_reserve_on_disk() {
    let storage = start(Policy::default());
    storage
        .with_store(|store| store.set_reserves(&[(CACHE.name.into(), 150 * BLOCK_BYTES)].into()));
    put(&storage, CACHE, 0..200).await;
    for first in (0..1000).step_by(10) {
        assert_eq!(put(&storage, FLOOD, first..first + 10).await, Status::Ok);
    }
    assert_eq!(stored(&storage, 0..200), (150, 150));
    assert_eq!(put(&storage, RETAINED, 0..500).await, Status::Full);
    assert_eq!(stored(&storage, 0..200), (150, 150));
    storage.with_store(|store| store.check());
}

#[tokio::test(start_paused = true)]
async fn the_adaptive_policy_decides_what_the_disk_keeps() {
    let mut hits = Vec::new();
    for policy in Policy::ALL {
        let storage = start(policy);
        let mut count = 0;
        // Every third prompt is one of 25 that repeat in a cycle. The others never repeat.
        for at in 0..600u32 {
            let first = 10 * if at.is_multiple_of(3) { at / 3 % 25 } else { 1000 + at };
            let keys = Vec::from_iter((first..first + 10).map(u32::to_le_bytes));
            let keys = Vec::from_iter(keys.iter().map(|key| &key[..]));
            storage.with_guard(CACHE, |guard| guard.use_prefix(&keys, &[])).unwrap();
            let (_, leading) = stored(&storage, first..first + 10);
            put(&storage, CACHE, first + leading as u32..first + 10).await;
            count += leading;
        }
        storage.with_store(|store| store.check());
        hits.push(count);
    }
    assert!(hits[0] < 100 && hits[1] > 600, "{hits:?}");
}

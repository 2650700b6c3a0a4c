//! [`Storage`] as a node's request handlers use it, on tiers that the crate does not know.

mod faults;
mod faulty_disk;
mod faulty_remote;
mod threads;

use faults::{Faults, bytes_of, fill};
use faulty_disk::FaultyDisk;
use faulty_remote::FaultyRemote;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::gpu::Placement;
use tensortier_common::wire::{GetItem, PutItem, WriteOptions};
use tensortier_common::{Layout, NamespaceKind, Status, Tier};
use tensortier_platform::checksum;
use tensortier_storage::{Clock, Lookup, Namespace, OpenGate, PAGE_BYTES, Pool, Storage, Value};

const CACHE: Namespace = Namespace { name: "cache", kind: NamespaceKind::Cache };
const RETAINED: Namespace = Namespace { name: "retained", kind: NamespaceKind::Retained };
const TIMEOUT: Duration = Duration::from_secs(10);

fn storage(dram_pages: u64) -> Arc<Storage> {
    let pool = Pool::on_heap((dram_pages * PAGE_BYTES) as usize);
    Storage::new(pool, 10_000, Clock::starting_at(Duration::from_secs(1)))
}

async fn put(
    storage: &Storage,
    namespace: Namespace<'_>,
    key: &[u8],
    bytes: &[u8],
    durable: bool,
) -> Status {
    let len = bytes.len() as u64;
    let mut block = match storage.reserve(namespace, key, len, TIMEOUT).await {
        Ok(block) => block,
        Err(status) => return status,
    };
    fill(&mut block, bytes);
    let value =
        Value { block: block.freeze(), layout: Layout::default(), checksum: checksum::of([bytes]) };
    let options = WriteOptions { durable, ..WriteOptions::default() };
    let commit =
        storage.retry(namespace, TIMEOUT, |guard| guard.commit(key, value.clone(), options));
    let status = commit.await.unwrap().unwrap_or(Status::Timeout);
    let item = PutItem { key, len, layout: Layout::default(), placement: Placement::Host };
    storage.finish_puts((namespace, Default::default()), &[item], &[status]).await;
    status
}

async fn get(storage: &Storage, namespace: Namespace<'_>, key: &[u8]) -> Result<Vec<u8>, Status> {
    storage.prepare_reads(namespace, [key].into_iter()).await;
    let lookup = loop {
        let change = storage.pool().change();
        let mut reservation = storage
            .get(
                (namespace, Default::default()),
                &[GetItem::any(key)],
                &OpenGate,
                |_| true,
                None,
                &mut Default::default(),
            )
            .unwrap();
        match reservation.lookups.pop_front() {
            Some(lookup) => break lookup,
            None => tokio::time::timeout(TIMEOUT, change).await.expect("a get has waited in vain"),
        }
    };
    let value = match lookup {
        Lookup::Ready(value) => value,
        Lookup::Loading(mut loading) => {
            tokio::time::timeout(TIMEOUT, loading.finished()).await.expect("a load has not ended");
            loading.outcome().unwrap()
        }
    };
    value.map(|value| bytes_of(&value.block))
}

async fn remove(storage: &Storage, namespace: Namespace<'_>, key: &[u8]) -> Status {
    let mut statuses = [storage.with_guard(namespace, |guard| guard.remove(key)).unwrap()];
    storage.finish_removals(namespace, &[key], &mut statuses).await;
    statuses[0]
}

#[tokio::test(start_paused = true)]
async fn failing_tiers_give_no_wrong_byte_and_lose_no_retained_value() {
    let mut hits = BTreeMap::<Tier, u64>::new();
    let mut failures = 0;
    for seed in 0..30 {
        println!("seed {seed}");
        let mut rng = fastrand::Rng::with_seed(seed);
        let faults = Faults::new(seed, 10);
        let storage = storage(24);
        let disk = FaultyDisk::register(&storage, 60 * PAGE_BYTES, faults.clone());
        let remotes = [(); 2].map(|()| FaultyRemote::register(&storage, faults.clone()));
        let mut retained = HashMap::new();
        // A cache key may have any bytes that were put since its latest certain removal.
        let mut cached = HashMap::<u8, BTreeSet<Vec<u8>>>::new();
        for _ in 0..600 {
            let key = rng.u8(..50);
            let namespace = if key < 15 { RETAINED } else { CACHE };
            let mut bytes = vec![0; rng.usize(1..3 * PAGE_BYTES as usize)];
            rng.fill(&mut bytes);
            match (rng.u8(..100), namespace.kind) {
                (0..35, kind) => match put(&storage, namespace, &[key], &bytes, rng.bool()).await {
                    Status::Ok if kind == RETAINED.kind => drop(retained.insert(key, bytes)),
                    Status::Ok => drop(cached.entry(key).or_default().insert(bytes)),
                    _ => {}
                },
                (35..45, _) if !remove(&storage, namespace, &[key]).await.is_failure() => {
                    retained.remove(&key);
                    cached.remove(&key);
                }
                (45..80, NamespaceKind::Cache) => match get(&storage, CACHE, &[key]).await {
                    Ok(found) => assert!(cached[&key].contains(&found)),
                    Err(status) => assert_eq!(status, Status::NotFound),
                },
                (45..80, _) => match get(&storage, RETAINED, &[key]).await {
                    Err(Status::Corrupt | Status::Unavailable) => failures += 1,
                    found => assert_eq!(found, retained.get(&key).cloned().ok_or(Status::NotFound)),
                },
                (80, _) => {
                    let clearing = storage.begin_clear(CACHE);
                    storage.with_guard(CACHE, |guard| guard.clear(false)).unwrap();
                    storage.finish_clear(CACHE, clearing, Status::Ok, TIMEOUT).await;
                    cached.clear();
                }
                (81..90, _) => remotes[rng.usize(..2)].upload_queued(CACHE).await,
                _ => tokio::time::sleep(Duration::from_millis(rng.u64(..700))).await,
            }
            storage.with_store(|store| store.check());
        }
        faults.set_percent(0);
        tokio::time::sleep(TIMEOUT).await;
        for (key, bytes) in retained {
            assert_eq!(get(&storage, RETAINED, &[key]).await, Ok(bytes));
        }
        assert_eq!(storage.close(TIMEOUT).await, 0);
        let stats = storage.stats().await;
        assert_eq!(
            (stats.in_flight_bytes, stats.tiers[&Tier::File].objects),
            (0, disk.record_count())
        );
        stats.tiers.iter().for_each(|(&tier, own)| *hits.entry(tier).or_default() += own.hits);
    }
    assert!(
        failures > 30 && hits.len() == 3 && hits.values().all(|&hits| hits > 100),
        "{failures} {hits:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_durable_put_is_confirmed_only_once_a_flush_has_succeeded() {
    let faults = Faults::new(0, 0);
    let storage = storage(8);
    FaultyDisk::register(&storage, 8 * PAGE_BYTES, faults.clone());
    assert_eq!(put(&storage, RETAINED, b"key", b"bytes", true).await, Status::Ok);
    faults.set_percent(100);
    assert_eq!(storage.wait_synced(RETAINED, &[b"key"], TIMEOUT).await, [false]);
    assert_eq!(put(&storage, RETAINED, b"other", b"bytes", true).await, Status::Unavailable);
    faults.set_percent(0);
    tokio::time::sleep(TIMEOUT).await;
    assert_eq!(storage.wait_synced(RETAINED, &[b"key"], TIMEOUT).await, [true]);
}

#[tokio::test(start_paused = true)]
async fn a_prefix_may_be_spread_over_remote_tiers() {
    let storage = storage(1);
    let faults = [0, 0].map(|percent| Faults::new(0, percent));
    let remotes = faults.clone().map(|faults| FaultyRemote::register(&storage, faults));
    for key in 0..4 {
        put(&storage, CACHE, &[key], &[key; PAGE_BYTES as usize], false).await;
        remotes[usize::from(key % 2)].upload_queued(CACHE).await;
    }
    let keys: [&[u8]; _] = [&[0], &[1], &[2], &[3], &[9], &[0]];
    let found = storage.exists(CACHE, &keys[..5], &OpenGate, true).await.unwrap();
    assert_eq!(found, [Status::Ok, Status::Ok, Status::Ok, Status::Ok, Status::NotFound]);
    assert_eq!(storage.unprepared_keys(CACHE, &keys, &OpenGate, true).await.unwrap(), [0, 1, 2]);
    faults[0].set_percent(100);
    assert_eq!(
        remove(&storage, CACHE, &[1]).await,
        Status::Timeout,
        "the first tier may have it too"
    );
}

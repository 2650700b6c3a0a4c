//! A node with `dram.path` that is killed again and again, while clients work.

use futures_util::future::join_all;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use tensortier_client::*;
use tensortier_integration_tests::*;

#[derive(Default)]
struct Shared {
    calls: AtomicU64,
    is_over: AtomicBool,
}

/// Works on keys that no other client has, so it knows what each must hold. No call may fail. Returns
/// how many of its views were in place.
async fn work(client: Client, seed: u64, shared: Arc<Shared>) -> usize {
    let is_cache = client.kind() == NamespaceKind::Cache;
    let all = keys(&format!("{seed}-"), if is_cache { 400 } else { 24 });
    let mut expected = vec![None; all.len()];
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut views = VecDeque::new();
    let mut in_place = 0;
    for version in 1.. {
        let is_last = shared.is_over.load(Relaxed);
        let picked = rng.choose_multiple(0..all.len(), if is_last { all.len() } else { 6 });
        let keys: Vec<_> = picked.iter().map(|&at| all[at].as_str()).collect();
        let mut check = |found: Vec<Option<u32>>| {
            for (&at, found) in picked.iter().zip(found) {
                let is_evicted = is_cache && found.is_none();
                assert!(found == expected[at] || is_evicted, "{} has {found:?}", all[at]);
                expected[at] = found;
            }
        };
        match if is_last { 0 } else { rng.u8(..8) } {
            0 | 1 => check(fetch(&client, &keys).await),
            2 => {
                let found = client.batch_view(&keys).await.unwrap().check().unwrap();
                let read =
                    |(key, view): (&&str, &Option<View>)| Some(version_in(key, view.as_ref()?));
                check(keys.iter().zip(&found).map(read).collect());
                for (key, view) in
                    keys.iter().zip(found).filter_map(|(k, it)| Some((*k, it?))).take(1)
                {
                    in_place += usize::from(view.is_in_place());
                    views.push_back((key, version_in(key, &view), view));
                }
            }
            3 => {
                let statuses = client.batch_remove(&keys).await.unwrap().check().unwrap();
                for (&at, status) in picked.iter().zip(statuses) {
                    // A removal that was applied twice would find nothing the second time.
                    let had_value = expected[at].take().is_some();
                    assert!((status == Status::Ok) == had_value || (is_cache && had_value));
                }
            }
            _ => {
                let len = [rng.usize(4..4000), rng.usize(4..100 * KIB)][rng.usize(..2)];
                for (&at, status) in picked.iter().zip(store(&client, &keys, version, len).await) {
                    match status {
                        Status::Ok => expected[at] = Some(version),
                        Status::Exists if expected[at].is_some() => {}
                        status => panic!("a put of {} has ended with {status}", all[at]),
                    }
                }
            }
        }
        while views.len() > if is_last { 0 } else { 8 } {
            let (key, version, view) = views.pop_front().unwrap();
            assert_eq!(version_in(key, &view), version);
        }
        shared.calls.fetch_add(1, Relaxed);
        if is_last {
            break;
        }
    }
    in_place
}

async fn kill_under_load(kills: usize, settings: &str) {
    let dram = DramDir::default();
    let mut node = Node::start(&(dram.settings("12M") + settings)).await;
    let shared = Arc::new(Shared::default());
    let mut workers = Vec::new();
    let mut racers = Vec::new();
    for transport in [Transport::Shm, Transport::Tcp] {
        for client in [node.cache(transport).await, node.retained(transport).await] {
            let work = work(client, workers.len() as u64, shared.clone());
            workers.push(tensortier_transport::background().spawn(work));
        }
        racers.push(node.retained(transport).await);
    }
    let racing = Workload::start(racers);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut evictions = 0;
    for kill in 0..kills {
        let goal = shared.calls.load(Relaxed) + rng.u64(..40);
        let has_ended = || workers.iter().any(|worker| worker.is_finished());
        eventually("calls go on", async || shared.calls.load(Relaxed) >= goal || has_ended()).await;
        let counters = node.stats().counters;
        evictions += counters.evictions + counters.demotions;
        if kill % 10 == 0 {
            // This process is killed at some point of its start.
            node.respawn();
            tokio::time::sleep(Duration::from_micros(rng.u64(..20_000))).await;
        }
        node.restart().await;
        assert_eq!(node.stats().counters.lossy_restarts, 0, "{}", node.log());
    }
    shared.is_over.store(true, Relaxed);
    let views_in_place: usize = join_all(workers).await.into_iter().map(Result::unwrap).sum();
    assert_eq!(racing.finish().await, 0);
    assert!(evictions > 0 && views_in_place > 0);

    for client in [node.cache(Transport::Tcp).await, node.retained(Transport::Tcp).await] {
        client.clear().await.unwrap();
    }
    node.until("all space is free", |stats| stats.tiers[&Tier::Dram].used_bytes == 0).await;
    assert_eq!([dram.bytes_of("records"), dram.bytes_of("holds")], [2 * MIB; 2]);
}

#[tokio::test]
async fn two_hundred_kills_lose_tear_revive_and_leak_nothing() {
    kill_under_load(200, "").await;
}

#[tokio::test]
async fn kills_leave_dram_and_the_file_tier_in_agreement() {
    kill_under_load(40, "file.paths = ['a', 'b']\nfile.capacity = '64M'").await;
}

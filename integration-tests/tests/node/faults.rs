//! Stalls, cancellations, races, killed clients and restarts.

use futures_util::future::join_all;
use std::time::Duration;
use tensortier_client::NamespaceKind::{Cache, Retained};
use tensortier_client::*;
use tensortier_integration_tests::*;

transport_tests!(
    a_paused_reader_gets_right_bytes_or_an_error,
    a_paused_writer_commits_nothing_and_damages_no_other_value,
    a_timed_out_get_never_touches_its_buffer_again,
    deadline_and_silence_are_told_apart_and_silence_fails_fast,
    cancelled_calls_leave_nothing_behind,
    racing_writers_leave_one_whole_value,
    killed_writers_leak_nothing,
    pins_end_with_killed_clients,
    a_client_outlives_a_restart_with_no_false_success,
    lookups_do_not_wait_for_a_stalled_transfer,
);
transport_tests!(
    network: a_slow_batch_does_not_time_out_while_it_makes_progress,
    a_put_that_arrives_late_overwrites_nothing,
);

/// Sleeps until every timeout has passed. On shared memory the node has no timer, so there is no
/// event to wait for instead.
async fn outlast_every_timeout(transport: Transport) {
    tokio::time::sleep(4 * short(transport)).await;
}

/// Puts twice the capacity of a node with `2 * large` bytes, so that all free pages are reused.
/// Returns the newest keys.
async fn churn(client: &Client, transport: Transport) -> Vec<String> {
    let keys = keys("churn", 4 * large(transport) / MIB);
    for key in &keys {
        assert_eq!(store(client, &[key], 1, MIB).await, [Status::Ok]);
    }
    keys[keys.len() - large(transport) / MIB..].to_vec()
}

async fn a_paused_reader_gets_right_bytes_or_an_error(transport: Transport) {
    let node = Node::with_dram(2 * large(transport)).await;
    let other = node.cache(Transport::Shm).await;
    let reader = node.connect(short_timeout_options(transport, Cache)).await;
    let mut bytes = vec![0; large(transport)];
    store(&other, &["k"], 1, large(transport)).await;
    let mut buffers = [Buffer::new(&mut bytes)];
    let get = reader.batch_get_into(&["k"], &mut buffers);
    let get = start_until(get, &other, |stats| stats.counters.hits > 0).await;
    // A read does not block a removal.
    assert_eq!(other.remove("k").await.unwrap(), Status::Ok);
    outlast_every_timeout(transport).await;
    churn(&other, transport).await;
    let status = get.await.unwrap().into_results()[0];
    drop(buffers);
    match status {
        Ok(Status::Ok) => assert_eq!(version_in("k", &bytes), 1),
        _ => assert_ne!(transport, Transport::Shm, "shared pages stay until they are given back"),
    }
}

async fn a_paused_writer_commits_nothing_and_damages_no_other_value(transport: Transport) {
    let node = Node::with_dram(2 * large(transport)).await;
    let other = node.cache(Transport::Shm).await;
    let writer = node.connect(short_timeout_options(transport, Retained)).await;
    let observer = node.retained(Transport::Shm).await;
    let bytes = content("k", 1, large(transport));
    let put =
        start_until(writer.put("k", Value::new(&bytes)), &other, |s| s.in_flight_bytes > 0).await;
    outlast_every_timeout(transport).await;
    assert_eq!(fetch(&observer, &["k"]).await, [None]);
    let newest = churn(&other, transport).await;
    let stored = put.await.is_ok();
    assert_holds(&other, &newest, 1).await;
    assert!(fetch(&observer, &["k"]).await == [Some(1)] || !stored);
}

async fn a_slow_batch_does_not_time_out_while_it_makes_progress(transport: Transport) {
    let node = Node::with_dram(64 * MIB).await;
    let relay = Relay::to(node.address).await;
    let mut options = options(transport, Retained);
    options.timeout = 2 * SHORT;
    let client = relay.connect(options).await;
    let keys = keys("k", 8);
    // At this rate each direction takes over three timeouts, after which the node would give up on a transfer that had stalled.
    let trickle = async {
        let mut ticks = tokio::time::interval(Duration::from_millis(25));
        for _ in 0..2400 {
            relay.allow(Direction::ToNode, 60 * KIB);
            relay.allow(Direction::ToClient, 60 * KIB);
            ticks.tick().await;
        }
    };
    let calls = async {
        assert_eq!(store(&client, &keys, 1, MIB).await, [Status::Ok; 8]);
        assert_holds(&client, &keys, 1).await;
    };
    tokio::select! {
        biased;
        () = trickle => panic!("the batches did not finish"),
        () = calls => {}
    }
    assert_eq!(node.stats().counters.hits, 8, "a resend would count twice");
}

async fn a_put_that_arrives_late_overwrites_nothing(transport: Transport) {
    let node = Node::with_dram(8 * MIB).await;
    let relay = Relay::to(node.address).await;
    let late = relay.connect(short_timeout_options(transport, Cache)).await;
    let other = node.cache(Transport::Shm).await;
    store(&late, &["first"], 1, 10).await;
    relay.allow(Direction::ToNode, 256 * KIB);
    assert_eq!(store(&late, &["late"], 1, 8 * MIB).await, [Status::Timeout]);
    // These need the same pages that the stalled put had.
    let fresh = keys("fresh", 8);
    assert_eq!(store(&other, &fresh, 2, MIB).await, [Status::Ok; 8]);
    relay.open();
    drop(late);
    node.until("the late client has gone", |stats| stats.clients == 1).await;
    assert_holds(&other, &fresh, 2).await;
    assert_eq!(fetch(&other, &["late"]).await, [None]);
}

async fn a_timed_out_get_never_touches_its_buffer_again(transport: Transport) {
    let node = Node::with_dram(2 * large(transport)).await;
    let other = node.retained(Transport::Shm).await;
    let reader = node.connect(short_timeout_options(transport, Retained)).await;
    let mut bytes = vec![0; large(transport)];
    store(&other, &["k"], 1, large(transport)).await;
    reader.batch_exists(&["k"]).await.unwrap().check().unwrap();
    node.pause().await;
    let got = reader.batch_get_into(&["k"], &mut [Buffer::new(&mut bytes)]).await.unwrap();
    assert_eq!(got.results(), [Err(Status::Timeout)]);
    bytes.fill(0x5a);
    node.resume();
    eventually("the reader has recovered", async || reader.get("k").await.is_ok()).await;
    assert!(bytes == vec![0x5a; large(transport)]);
}

async fn deadline_and_silence_are_told_apart_and_silence_fails_fast(transport: Transport) {
    let node = Node::with_dram(MIB).await;
    let retained = node.connect(short_timeout_options(transport, Retained)).await;
    let cache = node.connect(short_timeout_options(transport, Cache)).await;
    store(&cache, &["k"], 1, 10).await;
    node.pause().await;
    let failure = |error: Error| match error {
        Error::Failed { status, message } => (status, message),
        other => panic!("{other}"),
    };
    let (status, why) = failure(retained.with_deadline(SHORT / 10).get("k").await.unwrap_err());
    assert!(status == Status::Timeout && why.contains("caller's deadline of 50ms"), "{why}");
    let (status, why) = failure(retained.get("k").await.unwrap_err());
    assert!(
        status == Status::Timeout && why.contains(&format!("silent for {:?}", short(transport))),
        "{why}"
    );
    // If this call waited for the node, it would fail with a timeout at its deadline.
    let (status, why) = failure(retained.with_deadline(SHORT / 2).get("k").await.unwrap_err());
    assert!(status == Status::Unavailable && why.contains("fell silent"), "{why}");
    assert_eq!((fetch(&cache, &["k"]).await, cache.stats().unreachable_misses), (vec![None], 1));
    node.resume();
    eventually("a probe has got through", async || fetch(&cache, &["k"]).await == [Some(1)]).await;
}

async fn cancelled_calls_leave_nothing_behind(transport: Transport) {
    let node = Node::with_dram(16 * MIB).await;
    let client = node.retained(transport).await;
    let keys = keys("k", 4);
    let descriptors = node.descriptors();
    let contents: Vec<_> = keys.iter().map(|key| content(key, 1, 100 * KIB)).collect();
    let values: Vec<_> = contents.iter().map(Value::new).collect();
    let cancel_many = async |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut cancelled = 0;
        for _ in 0..if transport == Transport::Rdma { 500 } else { 1000 } {
            let which = rng.u8(..8);
            let yields = rng.u32(..1 << rng.clone().u32(1..12));
            let call = async {
                match which {
                    0..3 => drop(client.batch_put(&keys, &values, PutOptions::default()).await),
                    3..5 => drop(fetch(&client, &keys).await),
                    5..7 => drop(client.batch_view(&keys).await),
                    _ => drop(client.batch_remove(&keys[..2]).await),
                }
            };
            let a_while = async {
                for _ in 0..yields {
                    tokio::task::yield_now().await;
                }
            };
            tokio::select! {
                biased;
                () = call => {}
                () = a_while => cancelled += 1,
            }
        }
        cancelled
    };
    assert!(join_all((0..4).map(cancel_many)).await.iter().sum::<u32>() > 0);
    assert_eq!(store(&client, &keys, 2, 100 * KIB).await, [Status::Ok; 4]);
    node.until("no transfer holds pages", |stats| stats.in_flight_bytes == 0).await;
    // No cancelled write has overtaken the last one.
    assert_holds(&client, &keys, 2).await;
    client.clear().await.unwrap();
    drop(client);
    node.until("all is free", |s| s.connections + s.tiers[&Tier::Dram].used_bytes == 0).await;
    eventually("descriptors are back", async || node.descriptors() <= descriptors).await;
}

async fn racing_writers_leave_one_whole_value(transport: Transport) {
    let node = Node::with_dram(64 * MIB).await;
    for kind in [Cache, Retained] {
        let clients = join_all([(); 3].map(|()| node.connect(options(transport, kind)))).await;
        for key in keys("k", 10).chunks(1) {
            let (first, second, _) = tokio::join!(
                store(&clients[0], key, 1, 3 * MIB),
                store(&clients[1], key, 2, 3 * MIB + 1),
                fetch(&clients[2], key),
            );
            let winner = fetch(&clients[2], key).await[0].unwrap();
            let loser = if kind == Cache { Status::Exists } else { Status::Ok };
            let statuses = if winner == 1 { [first, second] } else { [second, first] };
            assert_eq!(statuses.concat(), [Status::Ok, loser]);
        }
    }
}

/// Starts a client in a process of its own, for the test to kill. `src/main.rs` has the roles.
async fn client_process(role: &str, node: &Node, transport: Transport, key: &str) -> Process {
    Process::ready(command().args([role, &node.address.to_string(), transport.name(), key])).await
}

async fn killed_writers_leak_nothing(transport: Transport) {
    let node = Node::with_dram(large(transport) + MIB).await;
    let client = node.cache(transport).await;
    for key in keys("k", 2) {
        client_process("client-half-put", &node, transport, &key).await.kill();
        assert_eq!(store(&client, &[&key], 1, KIB).await, [Status::Ok]);
        node.until("the space is back", |stats| stats.in_flight_bytes == 0).await;
        assert_holds(&client, &[key], 1).await;
    }
}

async fn pins_end_with_killed_clients(transport: Transport) {
    let node = Node::with_dram(4 * MIB).await;
    let client = node.cache(transport).await;
    for round in keys("k", 4).chunks(2) {
        assert_eq!(store(&client, round, 1, MIB).await, [Status::Ok; 2]);
        let pinning = round.iter().map(|key| client_process("client-pin", &node, transport, key));
        let pinners = join_all(pinning).await;
        assert_eq!(node.stats().pinned_bytes, 2 * MIB as u64);
        drop(pinners);
        node.until("nothing is pinned", |stats| stats.pinned_bytes == 0).await;
    }
}

async fn a_client_outlives_a_restart_with_no_false_success(transport: Transport) {
    let mut node = Node::with_dram(4 * MIB).await;
    let client = node.connect(short_timeout_options(transport, Retained)).await;
    for (version, clean) in [(1, false), (2, true), (3, false)] {
        let stored = async || store(&client, &["k"], version, MIB).await == [Status::Ok];
        eventually("the client has reconnected", stored).await;
        assert_holds(&node.retained(transport).await, &["k"], version).await;
        let view = client.batch_view(&["k"]).await.unwrap().check().unwrap().remove(0).unwrap();
        if clean {
            assert!(node.terminate().await.success());
        }
        node.kill();
        assert!(store(&client, &["k"], 9, MIB).await[0].is_failure());
        assert!(client.get("k").await.is_err());
        node.restart().await;
        assert_eq!((version_in("k", &view), client.transport()), (version, transport));
    }
}

async fn lookups_do_not_wait_for_a_stalled_transfer(transport: Transport) {
    let node = Node::with_dram(2 * large(transport)).await;
    let client = node.cache(transport).await;
    let bytes = content("k", 1, large(transport));
    let put =
        start_until(client.put("k", Value::new(&bytes)), &client, |s| s.in_flight_bytes > 0).await;
    // These take every permit of the call limiter, and wait for the byte budget that the first put
    // holds.
    let queued = join_all((0..100).map(|_| client.put("more", Value::new(b"x"))));
    let queued = start_until(queued, &client, |s| s.connections > 64).await;
    assert_eq!(client.batch_exists(&["k"]).await.unwrap().check().unwrap(), [false]);
    assert_eq!(tokio::join!(put, queued).0.unwrap(), Status::Ok);
    // Streams with queue pairs are kept for a minute.
    if transport != Transport::Rdma {
        node.until("the burst's streams have closed", |stats| stats.connections <= 3).await;
    }
}

#[tokio::test]
async fn a_resent_write_applies_once() {
    let node = Node::with_dram(MIB).await;
    let relay = Relay::to(node.address).await;
    let client = relay.connect(options(Transport::Tcp, Retained)).await;
    let other = node.retained(Transport::Tcp).await;
    store(&client, &["k"], 1, 10).await;
    relay.allow(Direction::ToClient, 0);
    let remove =
        start_until(client.remove("k"), &other, |stats| stats.counters.removals == 1).await;
    store(&other, &["k"], 2, 10).await;
    relay.cut();
    relay.open();
    assert_eq!(remove.await.unwrap(), Status::Ok);
    assert_holds(&other, &["k"], 2).await;
}

//! One fault at a time, under load: no acknowledged write is lost and no stale value is read.

use tensortier_client::NamespaceKind::Retained;
use tensortier_client::*;
use tensortier_integration_tests::*;

/// Applies a fault to three nodes under load, after which `up` nodes must be up. The clients may
/// have to wait, but must see no failure and lose no value.
async fn assert_survives(
    settings: &str,
    up: usize,
    fault: impl AsyncFnOnce(&mut Cluster, &Workload),
) {
    let mut cluster = Cluster::start(3, settings).await;
    let mut clients = Vec::new();
    for transport in [Transport::Auto, Transport::Tcp, Transport::Quic] {
        let mut options = options(transport, Retained);
        options.timeout = 10 * LEASE;
        clients.push(cluster.connect(options).await);
    }
    let untouched = keys("idle", 3000);
    let workload = Workload::start(clients.clone());
    assert!(store(&clients[0], &untouched, 1, 2000).await == [Status::Ok; 3000]);
    workload.advance().await;
    fault(&mut cluster, &workload).await;
    cluster.until_settled(up).await;
    assert_eq!(workload.finish().await, 0);
    assert_holds(&clients[1], &untouched, 1).await;
    assert_eq!(clients[1].list_keys("idle").await.unwrap().len(), 3000);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_kill() {
    assert_survives("", 2, async |cluster, _| cluster.nodes[1].kill()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_restart_within_the_lease_with_stale_files() {
    assert_survives(FILES, 3, async |cluster, _| {
        assert!(cluster.nodes[1].terminate().await.success());
        cluster.nodes[1].restart().await;
        cluster.until_settled(3).await;
        cluster.nodes[1].restart().await;
        cluster
            .until(1, "it is the primary of its slots again", |report| {
                report.nodes[1].primary_slots > 1000
            })
            .await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_pause_past_the_lease() {
    assert_survives("", 3, async |cluster, workload| {
        cluster.nodes[1].pause().await;
        cluster.until_state(0, 1, NodeState::Down).await;
        workload.advance().await;
        cluster.nodes[1].resume();
    })
    .await;
}

async fn partition(from_etcd: bool, from_peers: bool) {
    assert_survives("", 3, async |cluster, workload| {
        cluster.isolate(1, from_peers);
        cluster.link_to_etcd(1, !from_etcd);
        match from_etcd {
            true => cluster.until_state(0, 1, NodeState::Down).await,
            false => cluster.until_state(0, 1, NodeState::Unreachable).await,
        }
        workload.advance().await;
        cluster.link_to_etcd(1, true);
        cluster.isolate(1, false);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_partition_from_etcd() {
    partition(true, false).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_partition_from_peers() {
    partition(false, true).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_partition_from_both() {
    partition(true, true).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_etcd_restart_and_a_compaction_then_a_join() {
    assert_survives("", 4, async |cluster, workload| {
        cluster.etcd.restart().await;
        workload.advance().await;
        cluster.etcd.ctl(&["put", "elsewhere", "1"]);
        let put: serde_json::Value =
            serde_json::from_str(&cluster.etcd.ctl(&["put", "elsewhere", "2", "-w", "json"]))
                .unwrap();
        cluster.etcd.ctl(&["compact", &put["header"]["revision"].to_string()]);
        cluster.add().await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_drain() {
    assert_survives("", 2, async |cluster, _| {
        assert!(cluster.run(&["drain", "n2"]).await.unwrap().contains("can be stopped"));
        cluster.nodes[2].until("it is empty", |stats| stats.tiers[&Tier::Dram].objects == 0).await;
        assert!(cluster.nodes[2].terminate().await.success());
        cluster.until(0, "it is forgotten", |report| report.nodes.len() == 2).await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_rolling_restart_that_does_not_wait_for_repair() {
    assert_survives("", 3, async |cluster, _| {
        for node in &mut cluster.nodes {
            assert!(node.terminate().await.success());
            node.restart().await;
        }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_late_removal_misses_the_key_that_was_put_again() {
    let cluster = Cluster::start(2, "").await;
    let client = cluster.connect(options(Transport::Tcp, Retained)).await;
    let keys = keys("k", 20);
    for version in 0..3 {
        store(&client, &keys, 100, 100).await;
        cluster.link_peers(false);
        // The removal stays in the links, and its client gives up on it.
        assert!(
            client.with_deadline(SHORT / 5).batch_remove(&keys).await.unwrap().check().is_err()
        );
        assert_eq!(store(&client, &keys, version, 100).await, [Status::Ok; 20]);
        cluster.link_peers(true);
        cluster.until_settled(2).await;
        assert_holds(&client, &keys, version).await;
    }
    let mut cluster = cluster;
    cluster.nodes[1].kill();
    assert_holds(&client, &keys, 2).await;
}

//! Power cuts, stops and partitions: values that were on two disks are served again without an
//! operator.

use tensortier_client::*;
use tensortier_integration_tests::*;

/// Three nodes with `count` durable values, and the keys of those.
async fn filled(count: usize) -> (Cluster, Vec<String>) {
    let cluster = Cluster::start(3, FILES).await;
    let keys = keys("k", count);
    assert!(
        store_durably(&cluster.retained().await, &keys, 1, 3000).await == vec![Status::Ok; count]
    );
    (cluster, keys)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn after_a_power_cut_all_is_served_and_until_then_the_health_checks_say_so() {
    let (mut cluster, keys) = filled(3000).await;
    cluster.nodes.iter_mut().for_each(|node| node.kill());
    cluster.restart(&[0]).await;
    cluster.until_state(0, 1, NodeState::Down).await;
    cluster.until_state(0, 2, NodeState::Down).await;
    let (status, why) = cluster.nodes[0].http_get("/readyz", "");
    assert!(status == 503 && why.contains("slots are unavailable"), "{why}");
    assert_eq!(cluster.nodes[0].http_get("/readyz?node_only=true", "").0, 200);
    assert!(cluster.run(&["status"]).await.unwrap().contains("slots are UNAVAILABLE"));
    assert!(
        cluster.run(&["status", "--check"]).await.unwrap_err().output().contains("unavailable")
    );

    cluster.restart(&[1, 2]).await;
    cluster.until_settled(3).await;
    assert_holds(&cluster.retained().await, &keys, 1).await;
    assert_eq!(cluster.nodes[0].http_get("/readyz", "").0, 200);
    assert!(cluster.run(&["status", "--check"]).await.is_ok_and(|text| !text.contains("warning")));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn after_a_power_cut_under_load_all_is_served_without_one_host() {
    let (mut cluster, keys) = filled(3000).await;
    let client = cluster.retained().await;
    let busy = tokio::spawn(async move {
        for version in 0.. {
            store(&client, &["a", "b", "c", "d"], version, 100).await;
        }
    });
    cluster.nodes[2].until("it has taken some writes", |stats| stats.counters.puts > 2200).await;
    cluster.nodes.iter_mut().for_each(|node| node.kill());
    busy.abort();
    cluster.restart(&[0, 1]).await;
    cluster.until_available(0, 2).await;
    assert_holds(&cluster.retained().await, &keys, 1).await;

    // Once the two have repaired the third's copies, either has every value.
    cluster.until(0, "all is repaired", |report| report.under_replicated_slots == 0).await;
    cluster.nodes[0].kill();
    assert_holds(&cluster.retained().await, &keys, 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn after_clean_stops_in_turn_all_is_served_without_the_last() {
    let (mut cluster, keys) = filled(3000).await;
    for node in &mut cluster.nodes {
        assert!(node.terminate().await.success());
    }
    cluster.restart(&[0, 1]).await;
    cluster.until_available(0, 2).await;
    assert_holds(&cluster.retained().await, &keys, 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_node_that_is_cut_from_its_peers_steps_down_and_acknowledges_nothing_alone() {
    let (mut cluster, old) = filled(1500).await;
    let client = cluster.retained().await;
    let new = keys("new", 30);
    cluster.isolate(1, true);
    assert_eq!(store_durably(&client, &new, 1, 3000).await, [Status::Ok; 30]);
    cluster.until_state(0, 1, NodeState::Unreachable).await;
    cluster.nodes[1].kill();
    assert_holds(&client, &[old, new].concat(), 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_node_whose_data_port_drops_packets_is_failed_over_and_taken_back() {
    let cluster = Cluster::start(3, &format!("{FILES}\nnode.advertise = '{{relay}}'")).await;
    let client = cluster.nodes[0].retained(Transport::Tcp).await;
    let cache = cluster.nodes[0].cache(Transport::Tcp).await;
    let keys = keys("k", 300);
    store_durably(&client, &keys, 1, 3000).await;
    cluster.link_to_peers(1, false);
    assert_holds(&client, &keys, 1).await;
    cluster.until_state(0, 1, NodeState::Unreachable).await;
    assert_eq!(store_durably(&client, &keys, 2, 3000).await, [Status::Ok; 300]);
    assert_eq!(store(&cache, &keys, 1, 100).await, [Status::Ok; 300]);

    cluster.link_to_peers(1, true);
    cluster.until_settled(3).await;
    assert_holds(&client, &keys, 2).await;
}

//! A cache's removals are final, also for nodes that miss them, and a cache outlasts etcd.

use tensortier_client::*;
use tensortier_integration_tests::*;

async fn remove_all(client: &Client, keys: &[String]) {
    client.batch_remove(keys).await.unwrap().check().unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_node_that_restarts_keeps_its_cache_but_for_what_was_removed_or_put_meanwhile() {
    for is_clean in [true, false] {
        let mut cluster = Cluster::start(3, FILES).await;
        let keys = keys("k", 900);
        store_durably(&cluster.engine(0).await, &keys, 1, KIB).await;
        if is_clean {
            assert!(cluster.nodes[0].terminate().await.success());
        } else {
            cluster.nodes[0].kill();
        }
        let engine = cluster.engine(1).await;
        remove_all(&engine, &keys[..300]).await;
        // These are 150 that have been removed, and 150 that have only been missed.
        assert_eq!(store_durably(&engine, &keys[150..450], 2, KIB).await, [Status::Ok; 300]);
        // The removals must outlast the nodes that took them.
        for node in [1, 2] {
            assert!(cluster.nodes[node].terminate().await.success());
        }
        cluster.restart(&[1, 2]).await;
        cluster.restart(&[0]).await;

        let expected = [vec![None; 150], vec![Some(2); 300], vec![Some(1); 450]].concat();
        for node in 0..3 {
            assert_eq!(fetch(&cluster.engine(node).await, &keys).await, expected);
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_node_that_has_missed_too_many_removals_drops_its_cache() {
    let mut cluster = Cluster::start(2, FILES).await;
    let held = keys("k", 10);
    store(&cluster.engine(0).await, &held, 1, KIB).await;
    assert!(cluster.nodes[0].terminate().await.success());
    let engine = cluster.engine(1).await;
    remove_all(&engine, &held[..5]).await;
    remove_all(&engine, &keys("other", 8192)).await;
    cluster.restart(&[0]).await;
    assert_eq!(fetch(&cluster.engine(0).await, &held).await, [None; 10]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_frozen_node_does_not_serve_what_was_removed_meanwhile() {
    let cluster = Cluster::start(3, "").await;
    let (at_frozen, other) = (cluster.engine(0).await, cluster.engine(1).await);
    let keys = keys("k", 100);
    store(&at_frozen, &keys, 1, KIB).await;
    cluster.nodes[0].pause().await;
    remove_all(&other, &keys[..50]).await;
    cluster.nodes[0].resume();
    eventually("the node serves the rest again", async || {
        let found = fetch(&at_frozen, &keys).await;
        assert_eq!(found[..50], [None; 50]);
        found[50..] == [Some(1); 50]
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn puts_gets_and_removals_go_on_while_no_node_reaches_etcd() {
    let cluster = Cluster::start(3, "").await;
    let (first, second) = (cluster.engine(0).await, cluster.engine(1).await);
    let prompt = keys("k", 100);
    serve_prompt(&first, &prompt[..50], KIB).await;
    (0..3).for_each(|node| cluster.link_to_etcd(node, false));
    for node in &cluster.nodes {
        node.until("the lease has ended", |stats| stats.lacks_lease).await;
    }
    assert_eq!(serve_prompt(&second, &prompt, KIB).await, 50);
    remove_all(&first, &prompt[80..]).await;
    assert_eq!(usable(&first, &prompt).await, 80);

    (0..3).for_each(|node| cluster.link_to_etcd(node, true));
    for node in &cluster.nodes {
        node.until("the node has a lease", |stats| !stats.lacks_lease).await;
    }
    cluster.until_settled(3).await;
    eventually("all blocks are back", async || {
        first.match_prefix(&prompt, None).await.unwrap() == 80
    })
    .await;
}

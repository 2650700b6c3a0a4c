//! What a subscriber to a cluster's events knows of its nodes and their keys.

use tensortier_client::NamespaceKind::Cache;
use tensortier_client::*;
use tensortier_common::wire::{Reply, Request};
use tensortier_integration_tests::*;
use tensortier_transport::Link;

/// The cache's keys at these nodes. Unlike a client's listing, it has every copy.
async fn keys_at(cluster: &Cluster, nodes: &[usize]) -> KeysByNode {
    let mut all = KeysByNode::new();
    for &node in nodes {
        let options = connect_options(&cluster.nodes[node], Transport::Tcp);
        let (_link, mut stream) = Link::connect(&options, &hello(Cache)).await.unwrap();
        let keys = all.entry(format!("n{node}")).or_default();
        let mut next = Some(0);
        while let Some(cursor) = next {
            stream.sender.send(&Request::List { prefix: b"", cursor }).await.unwrap();
            let Reply::Keys(page) = stream.receiver.reply().await.unwrap() else { panic!() };
            keys.extend(page.keys.into_iter().map(|info| info.key));
            next = page.next;
        }
    }
    all
}

async fn catch_up(subscriber: &mut Subscriber, cluster: &Cluster, nodes: &[usize]) {
    let holds = async |it: &Subscriber| it.keys == keys_at(cluster, nodes).await;
    subscriber.until("it has the nodes' keys", holds).await;
}

/// Puts keys through each of these nodes.
async fn store_through(cluster: &Cluster, nodes: &[usize], prefix: &str) {
    for &node in nodes {
        let client = cluster.nodes[node].cache(Transport::Tcp).await;
        let statuses = store(&client, &keys(&format!("{prefix}/{node}/"), 30), 1, KIB).await;
        assert_eq!(statuses, [Status::Ok; 30]);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_subscriber_follows_nodes_that_join_freeze_restart_and_leave() {
    let mut cluster = Cluster::start(2, "").await;
    let client = cluster.connect(options(Transport::Tcp, Cache)).await;
    store_through(&cluster, &[0, 1], "first").await;
    let mut all = Subscriber::new(&client, None).await;
    let mut one = Subscriber::new(&cluster.nodes[0].cache(Transport::Tcp).await, Some("n1")).await;
    catch_up(&mut all, &cluster, &[0, 1]).await;
    assert!(all.keys.values().all(|keys| !keys.is_empty()));

    cluster.add().await;
    all.until_told("n2", "synced").await;
    cluster.until_settled(3).await;
    store_through(&cluster, &[0, 1, 2], "second").await;
    catch_up(&mut all, &cluster, &[0, 1, 2]).await;
    catch_up(&mut one, &cluster, &[1]).await;

    // The map says that the node is down long before the client's timeout would.
    cluster.nodes[1].pause().await;
    all.until_told("n1", "node_down").await;
    cluster.restart(&[1]).await;
    cluster.until_settled(3).await;
    store_through(&cluster, &[1], "third").await;
    catch_up(&mut all, &cluster, &[0, 1, 2]).await;
    catch_up(&mut one, &cluster, &[1]).await;

    all.seen.clear();
    client.clear().await.unwrap();
    store_through(&cluster, &[2], "fourth").await;
    all.resume(&cluster.connect(options(Transport::Tcp, Cache)).await).await;
    catch_up(&mut all, &cluster, &[0, 1, 2]).await;
    assert!(["n0", "n1", "n2"].iter().all(|node| all.names(node)[0] == "cleared"));

    assert!(cluster.run(&["drain", "n2"]).await.unwrap().contains("can be stopped"));
    all.until_told("n2", "moved").await;
    cluster.nodes[2].terminate().await;
    all.until_told("n2", "node_left").await;
    catch_up(&mut all, &cluster, &[0, 1]).await;
    assert_eq!(all.keys.values().flatten().count(), 30);
}

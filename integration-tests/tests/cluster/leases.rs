//! Value leases and namespace leases, while nodes fail and copies move.

use std::time::Duration;
use tensortier_client::NamespaceKind::Retained;
use tensortier_client::*;
use tensortier_common::wire::{Reply, Request};
use tensortier_integration_tests::*;
use tensortier_transport::Link;

const SECOND: Duration = Duration::from_secs(1);

fn copies(nodes: &[Node]) -> u64 {
    nodes.iter().map(|node| node.stats().tiers[&Tier::Dram].objects).sum()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn values_follow_failovers_and_new_nodes_and_every_copy_goes_with_the_holder() {
    let mut cluster = Cluster::start(3, "").await;
    let holder = cluster.connect(options(Transport::Auto, Retained)).await;
    let reader = cluster.connect(options(Transport::Tcp, Retained)).await;
    let kept = holder.lease(2 * LEASE).unwrap();
    let ended = holder.lease(MINUTE).unwrap();
    let held = keys("held", 300);
    let with_lease = |lease| PutOptions::default().lease(lease);
    store_with(&holder, &held, 1, 1000, with_lease(&kept)).await;
    store_with(&holder, &keys("ended", 300), 1, 1000, with_lease(&ended)).await;
    store(&holder, &["plain"], 1, 1000).await;
    ended.end().await;
    assert_eq!(copies(&cluster.nodes), 2 * 301);

    cluster.nodes[2].kill();
    cluster.add().await;
    cluster.until_settled(3).await;
    cluster.nodes.remove(2);
    // Once this lease has expired at every node, more than the ttl of `kept` has passed at each.
    let clock = holder.lease(5 * LEASE / 2).unwrap();
    store_with(&holder, &keys("clock", 100), 1, 10, with_lease(&clock)).await;
    drop(clock);
    eventually("the abandoned lease has expired", async || copies(&cluster.nodes) == 2 * 301).await;
    assert!(kept.is_alive());
    assert_holds(&reader, &held, 1).await;

    drop(holder);
    eventually("every copy is removed", async || copies(&cluster.nodes) == 2).await;
    assert_holds(&reader, &["plain"], 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_leased_namespace_goes_with_its_holder_even_if_the_first_node_fails() {
    let mut cluster = Cluster::start(3, "").await;
    let holder = cluster.connect(options(Transport::Auto, Retained)).await;
    holder.lease_namespace(2 * LEASE).await.unwrap();
    let held = keys("held", 100);
    store(&holder, &held, 1, 1000).await;
    // Once this lease has expired, every node has run for longer than the namespace's ttl.
    let clock = holder.lease(3 * LEASE).unwrap();
    store_with(&holder, &keys("clock", 100), 1, 10, PutOptions::default().lease(&clock)).await;
    drop(clock);
    eventually("the abandoned lease has expired", async || copies(&cluster.nodes) == 2 * 100).await;
    assert_holds(&holder, &held, 1).await;

    let first = holder.cluster().await.unwrap().nodes.remove(0).id;
    let index = cluster.nodes.iter().position(|node| node.stats().id == first).unwrap();
    drop(holder);
    cluster.nodes.remove(index).kill();
    let is_dropped = |node: &Node| node.rest("GET /v1/namespaces/retained/keys", "").0 == 404;
    eventually("it is dropped", async || cluster.nodes.iter().all(is_dropped)).await;
    eventually("every copy is removed", async || copies(&cluster.nodes) == 0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_leased_namespace_lasts_while_its_holder_reaches_any_node() {
    let cluster = Cluster::start(3, "").await;
    let client = cluster.retained().await;
    let held = keys("held", 100);
    store(&client, &held, 1, 1000).await;
    // The first node hears of the lease once, and the last node has it for longer than the test runs.
    let renew = async |node: &Node, ttl| {
        let options = connect_options(node, Transport::Tcp);
        let (_link, mut stream) = Link::connect(&options, &hello(Retained)).await.unwrap();
        stream.sender.send(&Request::RenewNamespace { ttl }).await.unwrap();
        assert_eq!(stream.receiver.reply().await.unwrap(), Reply::Statuses(vec![Status::Ok]));
    };
    renew(&cluster.nodes[2], 10 * MINUTE).await;
    renew(&cluster.nodes[0], SECOND).await;
    let clock = client.lease(4 * SECOND).unwrap();
    store_with(&client, &keys("clock", 100), 1, 10, PutOptions::default().lease(&clock)).await;
    drop(clock);
    eventually("the abandoned lease has expired", async || copies(&cluster.nodes) <= 2 * 100).await;
    assert_holds(&client, &held, 1).await;

    renew(&cluster.nodes[2], SECOND).await;
    eventually("it is dropped", async || copies(&cluster.nodes) == 0).await;
}

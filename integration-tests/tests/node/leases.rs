//! Value leases and namespace leases: retained values that last as long as the client that holds
//! their lease.

use crate::file_tier::tiered;
use std::time::Duration;
use tensortier_client::NamespaceKind::Retained;
use tensortier_client::*;
use tensortier_integration_tests::*;

const TTL: Duration = Duration::from_secs(2);

fn with_lease(lease: &Lease) -> PutOptions {
    PutOptions::default().lease(lease)
}

/// Waits until more than `TTL` has passed on the node's lease clock, by abandoning a longer lease
/// and waiting for its value to expire.
async fn outlast_ttl(client: &Client) {
    store_with(client, &["clock"], 1, 10, with_lease(&client.lease(TTL * 3 / 2).unwrap())).await;
    eventually("the abandoned lease has expired", async || {
        fetch(client, &["clock"]).await == [None]
    })
    .await;
}

#[tokio::test]
async fn values_outlast_restarts_and_stalls_of_their_node_but_not_their_holder() {
    let mut node = Node::start(&tiered("4M", "64M")).await;
    let holder = node.retained(Transport::Shm).await;
    let reader = node.retained(Transport::Tcp).await;
    let kept = holder.lease(TTL).unwrap();
    let dropped = holder.lease(TTL).unwrap();
    let held = keys("held", 40);
    let orphans = keys("orphan", 10);
    store_with(&holder, &held, 1, 200 * KIB, with_lease(&kept).durable()).await;
    store_with(&holder, &orphans, 1, 200 * KIB, with_lease(&dropped).durable()).await;
    store_with(&holder, &["plain"], 1, 100, PutOptions::default().durable()).await;
    node.kill();
    drop(dropped);
    node.restart().await;
    node.pause().await;
    tokio::time::sleep(TTL * 3 / 2).await;
    node.resume();
    outlast_ttl(&reader).await;
    assert!(kept.is_alive());
    assert_holds(&reader, &held, 1).await;
    assert_eq!(fetch(&reader, &orphans).await, [None; 10]);

    drop(holder);
    eventually("the last renewal has let go of the client", async || !kept.is_alive()).await;
    eventually("the leased values are removed", async || {
        reader.list_keys("").await.unwrap().len() == 1
    })
    .await;
    assert!(node.terminate().await.success());
    node.restart().await;
    assert_eq!(reader.list_keys("").await.unwrap()[0].key, b"plain");
    assert_eq!(node.stats().tiers[&Tier::File].objects, 1);
}

#[tokio::test]
async fn a_holder_on_quic_notices_a_restart_within_its_ttl() {
    let mut node = Node::start(&tiered("4M", "64M")).await;
    let holder = node.retained(Transport::Quic).await;
    let lease = holder.lease(2 * TTL).unwrap();
    store_with(&holder, &["k"], 1, 100, with_lease(&lease).durable()).await;
    node.restart().await;
    let reader = node.retained(Transport::Tcp).await;
    outlast_ttl(&reader).await;
    outlast_ttl(&reader).await;
    assert_holds(&reader, &["k"], 1).await;
}

#[tokio::test]
async fn a_holder_that_was_cut_off_learns_that_its_lease_has_ended() {
    let node = Node::with_dram(MIB).await;
    let relay = Relay::to(node.address).await;
    let address = [relay.address.to_string()];
    let holder = Client::connect(&address, options(Transport::Tcp, Retained)).await.unwrap();
    let lease = holder.lease(TTL).unwrap();
    store_with(&holder, &["a"], 1, 100, with_lease(&lease)).await;
    relay.allow(Direction::ToNode, 0);
    node.until("the leased value has expired", |stats| stats.counters.expirations == 1).await;
    relay.allow(Direction::ToNode, usize::MAX);
    let put = holder.batch_put(&["b"], &[Value::new(b"late")], with_lease(&lease)).await;
    assert_eq!((put.unwrap_err(), lease.is_alive()), (Error::LeaseEnded, false));
}

#[tokio::test]
async fn a_leased_namespace_outlasts_restarts_and_stalls_of_its_node_but_not_its_holder() {
    let mut node = Node::start(&tiered("4M", "64M")).await;
    let holder = node.retained(Transport::Shm).await;
    assert!(matches!(holder.lease_namespace(Duration::ZERO).await, Err(Error::Invalid(_))));
    holder.lease_namespace(TTL).await.unwrap();
    let writer = node.retained(Transport::Tcp).await;
    store_with(&writer, &["k"], 1, 100, PutOptions::default().durable()).await;
    node.restart().await;
    outlast_ttl(&writer).await;
    node.pause().await;
    tokio::time::sleep(TTL * 2).await;
    node.resume();
    outlast_ttl(&writer).await;
    assert_holds(&writer, &["k"], 1).await;

    drop(holder);
    eventually("it is dropped", async || node.log().contains("the end of its lease")).await;
    assert_eq!(node.rest("GET /v1/namespaces/retained/keys", "").0, 404);

    // The expired lease does not pass to a new namespace of that name.
    let successor = node.retained(Transport::Shm).await;
    store_with(&successor, &["k"], 2, 100, PutOptions::default().durable()).await;
    outlast_ttl(&successor).await;
    assert_holds(&successor, &["k"], 2).await;
}

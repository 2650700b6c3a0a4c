//! The object tier, on a real S3 server.

use crate::file_tier::OK;
use std::net::SocketAddr;
use tensortier_client::*;
use tensortier_integration_tests::*;

/// A node with an object tier at these endpoints, and a client of its cache. `rest` continues the
/// section `[object]` of its configuration.
pub async fn node_on(endpoints: &[SocketAddr], rest: &str) -> (Node, Client) {
    let endpoints: Vec<_> = endpoints.iter().map(|address| format!("http://{address}")).collect();
    let node = Node::start(&format!(
        "dram.capacity = '32M'\n[object]\nendpoints = {endpoints:?}\nbucket = 'test'\n{rest}"
    ))
    .await;
    let client = node.cache(Transport::Shm).await;
    (node, client)
}

pub const LONG_TIMEOUT: &str = "timeout = 30\n";

#[tokio::test]
async fn nodes_share_values_and_removals_and_clears_reach_the_bucket() {
    let s3 = S3::start().await;
    let (first, writer) = node_on(
        &[s3.address],
        &format!("{LONG_TIMEOUT}[file]\npaths = 'a'\ncapacity = '128M'\nput_wait = 60"),
    )
    .await;
    let (_second, reader) = node_on(&[free_address(), s3.address], LONG_TIMEOUT).await;
    let many = keys("k", 60);
    let layout = Layout::tensor(Framework::Numpy, "int8", &[0]).unwrap();
    store(&writer, &["parts"], 1, 17 * MIB).await;
    store(&writer, &many, 1, 700 * KIB).await;
    writer.put("../odd key?", Value::new(b"").with_layout(layout.clone())).await.unwrap();
    store(&first.retained(Transport::Shm).await, &["retained"], 1, 10).await;
    store_with(&writer, &["brief"], 1, 10, PutOptions::default().ttl(SHORT)).await;
    first.until("all is uploaded", |stats| stats.tiers[&Tier::Object].pending_objects == 0).await;

    assert_eq!(tiers(&reader, &["k0", "no", "retained"]).await, [Some(Tier::Object), None, None]);
    assert_eq!(reader.match_prefix(&["k0", "k1", "no", "k2"], Some(MINUTE)).await.unwrap(), 2);
    assert_eq!(tiers(&reader, &["k1", "k2"]).await, [Some(Tier::Dram), Some(Tier::Object)]);
    assert_holds(&reader, &many, 1).await;
    assert_holds(&reader, &["parts"], 1).await;
    assert_eq!(reader.get("../odd key?").await.unwrap().unwrap().layout, layout);
    eventually("the ttl holds here too", async || fetch(&reader, &["brief"]).await == [None]).await;

    assert_eq!(
        reader.batch_remove(&["k2", "k2", "no"]).await.unwrap().check().unwrap(),
        [OK, Status::NotFound, Status::NotFound]
    );
    assert_eq!(fetch(&reader, &["k2"]).await, [None]);
    reader.clear().await.unwrap();
    let (_third, newcomer) = node_on(&[s3.address], LONG_TIMEOUT).await;
    for client in [&reader, &newcomer] {
        assert_eq!(
            (fetch(client, &many).await, client.match_prefix(&many, None).await.unwrap()),
            (vec![None; 60], 0)
        );
    }
    eventually("the old objects are deleted", async || s3.objects().is_empty()).await;
}

#[tokio::test]
async fn an_upload_that_lands_late_does_not_undo_a_clear() {
    let s3 = S3::start().await;
    let (mut node, client) = node_on(&[s3.address], LONG_TIMEOUT).await;
    store(&client, &["k"], 1, KIB).await;
    node.until_written().await;
    let name = s3.objects().remove(0);
    let upload = s3.read(&name);

    client.clear().await.unwrap();
    eventually("the old object is deleted", async || s3.objects().is_empty()).await;
    s3.write(&name, &upload);
    assert_eq!(fetch(&client, &["k"]).await, [None]);
    node.restart().await;
    assert_eq!(fetch(&node.cache(Transport::Shm).await, &["k"]).await, [None]);
}

#[tokio::test]
async fn the_presence_cache_saves_requests_and_damage_is_a_miss() {
    let s3 = S3::start().await;
    let relay = Relay::to(s3.address).await;
    let (writer_node, writer) = node_on(&[s3.address], LONG_TIMEOUT).await;
    let upload = async |key: &str| {
        let before = s3.objects();
        store(&writer, &[key], 1, 5000).await;
        writer_node.until_written().await;
        s3.objects().into_iter().find(|name| !before.contains(name)).unwrap()
    };
    let [_, flipped, cut, deleted] =
        [upload("k").await, upload("flipped").await, upload("cut").await, upload("deleted").await];
    let look_up = async |client: &Client, key: &str| {
        let before = relay.http_requests();
        (
            client.batch_exists(&[key]).await.unwrap().check().unwrap()[0],
            relay.http_requests() - before,
        )
    };

    let (_node, client) =
        node_on(&[relay.address], &format!("{LONG_TIMEOUT}[presence]\ncache = false")).await;
    // A node's first request reads the namespace's generation.
    assert_eq!([look_up(&client, "k").await, look_up(&client, "k").await], [(true, 2), (true, 1)]);

    let (cache_only_node, client) =
        node_on(&[relay.address], &format!("{LONG_TIMEOUT}[presence]\ncache_only = true")).await;
    assert_eq!(look_up(&client, "k").await, (false, 0));
    for _ in 0..3 {
        assert_holds(&client, &["k"], 1).await;
    }
    let gets: Vec<_> =
        cache_only_node.stats().tiers.values().map(|tier| (tier.hits, tier.misses)).collect();
    assert_eq!(gets, [(2, 1), (1, 0)], "of DRAM and of the bucket");
    store(&client, &["evicts all"], 1, 32 * MIB).await;
    assert_eq!(tiers(&client, &["k"]).await, [Some(Tier::Object)]);
    cache_only_node.until_written().await;
    assert_eq!(
        [look_up(&client, "k").await, look_up(&client, "cut").await],
        [(true, 0), (false, 0)]
    );

    let (node, client) = node_on(&[relay.address], LONG_TIMEOUT).await;
    assert_eq!(look_up(&client, "no").await, (false, 2));
    for key in ["k", "flipped", "cut", "deleted"] {
        assert_eq!(
            [look_up(&client, key).await, look_up(&client, key).await],
            [(true, 1), (true, 0)]
        );
    }
    s3.edit(&flipped, |bytes| bytes[3000] ^= 1);
    s3.edit(&cut, |bytes| bytes.truncate(3000));
    s3.delete(&deleted);
    assert_eq!(client.remove("k").await.unwrap(), OK);
    for key in ["k", "flipped", "cut", "deleted"] {
        assert_eq!(
            (fetch(&client, &[key]).await, look_up(&client, key).await),
            (vec![None], (false, 1))
        );
    }
    assert!(node.stats().counters.checksum_failures == 2 && node.log().contains("damaged"));
}

#[tokio::test]
async fn a_stalled_or_absent_service_costs_misses_and_stalls_no_put() {
    let s3 = S3::start().await;
    let relay = Relay::to(s3.address).await;
    let (node, client) = node_on(&[relay.address], "timeout = 1").await;
    let mut fresh = (0..).map(|number| format!("fresh{number}"));
    let mut upload = async || {
        let key = fresh.next().unwrap();
        store(&client, &[&key], 1, 10).await;
        node.until_written().await;
        node.stats().counters.object_writes
    };
    eventually("an upload works", async || upload().await > 0).await;

    relay.allow(Direction::ToNode, 0);
    assert_eq!(store(&client, &keys("k", 200), 1, 500 * KIB).await, [OK; 200]);
    assert_eq!(fetch(&client, &["k0", "k100"]).await, [Some(1), None]);
    assert!(client.clear().await.is_err(), "the clear has not reached the bucket");
    node.until_written().await;
    let counters = node.stats().counters;
    assert!(
        counters.object_errors > 0
            && counters.object_drops >= 200
            && node.log().contains("no answer in")
    );

    relay.cut();
    relay.open();
    eventually("the clear is repeated", async || client.clear().await.is_ok()).await;
    assert_eq!(fetch(&client, &keys("fresh", 5)).await, [None; 5]);
    assert!(upload().await > counters.object_writes);

    let (absent, client) = node_on(&[free_address()], "").await;
    assert_eq!(store(&client, &["k"], 1, 10).await, [OK]);
    assert_eq!(fetch(&client, &["k", "no"]).await, [Some(1), None]);
    absent.until("the error is counted", |stats| stats.counters.object_errors > 0).await;
}

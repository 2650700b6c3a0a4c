//! Quotas and reserves that hold for a whole cluster.

use futures_util::future::join_all;
use serde_json::Value;
use tensortier_client::NamespaceKind::{Cache, Retained};
use tensortier_client::{Client, Status, Transport};
use tensortier_integration_tests::*;

const BLOCK: usize = 64 * KIB;

async fn set(cluster: &Cluster, args: &[&str]) {
    cluster.run(&[&["namespace", "set"], args].concat()).await.unwrap();
}

async fn listing(cluster: &Cluster) -> Value {
    serde_json::from_str(&cluster.run(&["namespace", "ls", "--json"]).await.unwrap()).unwrap()
}

async fn cache_at(node: &Node, namespace: &str) -> Client {
    let mut options = options(Transport::Tcp, Cache);
    options.namespace = namespace.into();
    node.connect(options).await
}

/// How many blocks of the namespace each of the nodes holds.
fn blocks_on(nodes: &[Node], namespace: &str) -> Vec<u64> {
    let blocks = |node: &Node| {
        let listed = node.rest("GET /v1/namespaces", "").1;
        let found =
            listed["namespaces"].as_array().unwrap().iter().find(|it| it["name"] == namespace);
        found.map_or(0, |it| it["objects"].as_u64().unwrap())
    };
    nodes.iter().map(blocks).collect()
}

async fn write_blocks(client: &Client, prefix: &str, count: usize) -> Vec<String> {
    let keys = keys(prefix, count);
    for some in keys.chunks(4) {
        assert_eq!(store(client, some, 1, BLOCK).await, vec![Status::Ok; some.len()]);
    }
    keys
}

/// Waits until the nodes hold no more than a quota of 64 blocks, and asserts that they use it.
async fn until_at_quota(nodes: &[Node]) {
    let total = || blocks_on(nodes, "kv").iter().sum::<u64>();
    eventually("the cache is within its quota", async || total() <= 64).await;
    assert!(total() >= 64 - 2 * nodes.len() as u64, "{:?}", blocks_on(nodes, "kv"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn one_writer_fills_a_caches_quota_and_a_later_one_gets_its_share() {
    let cluster = Cluster::start(3, "").await;
    set(&cluster, &["kv", "--quota", "4MiB"]).await;
    let first = cache_at(&cluster.nodes[1], "kv").await;
    let written = write_blocks(&first, "a", 60).await;
    assert_holds(&first, &written, 1).await;
    write_blocks(&first, "b", 200).await;
    until_at_quota(&cluster.nodes).await;

    let second = cache_at(&cluster.nodes[2], "kv").await;
    write_blocks(&second, "c", 200).await;
    until_at_quota(&cluster.nodes).await;
    assert!(blocks_on(&cluster.nodes, "kv")[2] >= 64 / 3 - 1);

    set(&cluster, &["kv", "--quota", "none"]).await;
    let written = write_blocks(&second, "d", 200).await;
    assert_holds(&second, &written, 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_quota_above_the_writers_memory_is_filled_on_other_nodes() {
    let cluster = Cluster::start(3, "dram.capacity = '2MiB'").await;
    set(&cluster, &["kv", "--quota", "4MiB"]).await;
    let writer = cache_at(&cluster.nodes[1], "kv").await;
    let written = write_blocks(&writer, "a", 56).await;
    assert_eq!(writer.match_prefix(&written, None).await.unwrap(), 56);
    write_blocks(&writer, "b", 200).await;
    until_at_quota(&cluster.nodes).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_tenant_below_its_reserve_loses_nothing_to_one_without_limits() {
    let cluster = Cluster::start(2, "dram.capacity = '8MiB'").await;
    set(&cluster, &["small", "--quota", "14MiB", "--reserve", "4MiB"]).await;
    let small = cache_at(&cluster.nodes[1], "small").await;
    let unreserved = cache_at(&cluster.nodes[1], "unreserved").await;
    write_blocks(&unreserved, "k", 16).await;
    let kept = write_blocks(&small, "k", 16).await;
    let flood = async |prefix: &str| {
        for (at, node) in cluster.nodes.iter().enumerate() {
            write_blocks(&cache_at(node, "flood").await, &format!("{prefix}{at}-"), 400).await;
        }
    };
    flood("a").await;
    assert_eq!(blocks_on(&cluster.nodes, "small").iter().sum::<u64>(), 16);
    assert_holds(&small, &kept, 1).await;
    assert!(blocks_on(&cluster.nodes, "unreserved").iter().sum::<u64>() < 16);

    // What it holds beyond its reserve is as exposed as any other entry.
    write_blocks(&small, "more", 80).await;
    let mut round = 0;
    let total = || blocks_on(&cluster.nodes, "small").iter().sum::<u64>();
    eventually("the tenant is down to its reserve", async || {
        round += 1;
        flood(&format!("b{round}-")).await;
        total() <= 66
    })
    .await;
    assert!(total() >= 62, "{}", total());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_retained_quota_counts_each_value_once_and_is_not_passed() {
    let cluster = Cluster::start(3, "").await;
    set(&cluster, &["retained", "--quota", "4MiB"]).await;
    let client = cluster.connect(options(Transport::Tcp, Retained)).await;
    // A value of most of the quota needs the credit of all nodes.
    assert_eq!(store(&client, &["large"], 1, 48 * BLOCK).await, [Status::Ok]);

    let keys = keys("k", 60);
    let statuses =
        join_all(keys.chunks(3).map(|some| store(&client, some, 1, BLOCK))).await.concat();
    let count = |status| statuses.iter().filter(|it| **it == status).count();
    assert_eq!([count(Status::Ok), count(Status::Full)], [16, 44]);
    assert_eq!(blocks_on(&cluster.nodes, "retained").iter().sum::<u64>(), 2 * 17);
    let listed = &listing(&cluster).await["namespaces"][0];
    assert_eq!((&listed["objects"], &listed["bytes"]), (&17.into(), &(4 * MIB).into()));

    assert_eq!(store(&client, &["large"], 2, 48 * BLOCK).await, [Status::Ok]);
    client.remove("large").await.unwrap();
    let fits = async || store(&client, &["another"], 1, 48 * BLOCK).await == [Status::Ok];
    eventually("the removal has made room", fits).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_frozen_coordinator_is_replaced_while_the_map_still_has_it_up() {
    let cluster = Cluster::start(3, "cluster.lease = 60").await;
    set(&cluster, &["kv", "--quota", "4MiB"]).await;
    let first = cache_at(&cluster.nodes[1], "kv").await;
    let second = cache_at(&cluster.nodes[2], "kv").await;
    write_blocks(&first, "a", 100).await;
    write_blocks(&second, "b", 100).await;
    until_at_quota(&cluster.nodes).await;
    cluster.nodes[0].pause().await;
    let lowering = cluster.nodes[1].rest("POST /v1/namespaces/kv/set?quota=1MiB", "");
    assert_eq!(lowering.0, 200);
    let total = || blocks_on(&cluster.nodes[1..], "kv").iter().sum::<u64>();
    eventually("the others share the lower quota", async || total() <= 16).await;
    assert!(total() >= 14);

    let listed = first.namespaces(SHORT).await.unwrap();
    assert_eq!(listed.silent_nodes, ["n0"]);
    assert_eq!(listed.namespaces[0].objects, total());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn limits_are_checked_logged_and_kept_across_restarts() {
    let mut cluster = Cluster::start(2, "").await;
    set(&cluster, &["kv", "--quota", "120MiB", "--reserve", "100MiB"]).await;
    for (args, message) in [
        (
            ["kv", "--quota", "99MiB"],
            "a reserve of 100 MiB is above the namespace's quota of 99 MiB",
        ),
        (
            ["other", "--reserve", "29MiB"],
            "the reserves would add up to 129 MiB, but the nodes hold only",
        ),
        (["team-*", "--quota", "1MiB"], "give the whole name"),
    ] {
        let refusal = cluster.run(&[&["namespace", "set"], &args[..]].concat()).await.unwrap_err();
        assert!(refusal.output().contains(message), "{}", refusal.output());
    }
    for node in &mut cluster.nodes {
        node.until_logged("limits are set namespace=\"kv\" quota_bytes=125829120 reserve_bytes=104857600 by=\"a client").await;
        node.terminate().await;
    }
    cluster.restart(&[0, 1]).await;
    let listed = cluster.run(&["namespace", "ls"]).await.unwrap();
    assert!(listed.starts_with("kv: does not exist, quota 120 MiB, reserve 100 MiB\n"), "{listed}");
}

//! Quotas on replicated namespaces.

use futures_util::future::join_all;
use tensortier_client::NamespaceKind::Retained;
use tensortier_client::*;
use tensortier_integration_tests::*;

const QUOTA_VALUES: u64 = 64;
const QUOTA: &str = "quotas.retained = '256KiB'";

fn objects(node: &Node) -> u64 {
    node.stats().tiers[&Tier::Dram].objects
}

/// Puts more values of one page than the quota allows, from many calls at once. Returns the keys
/// that were stored.
async fn overfill(client: &Client) -> Vec<String> {
    let keys = keys("k", 400);
    let statuses = join_all(keys.chunks(10).map(|some| store(client, some, 1, 4 * KIB))).await;
    let outcomes = keys.into_iter().zip(statuses.concat());
    let outcomes =
        outcomes.inspect(|(_, status)| assert!(matches!(status, Status::Ok | Status::Full)));
    outcomes.filter(|(_, status)| *status == Status::Ok).map(|(key, _)| key).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn puts_that_race_at_a_primary_do_not_overshoot() {
    let cluster = Cluster::start(2, &format!("{QUOTA}\ncluster.replicas = 1")).await;
    overfill(&cluster.connect(options(Transport::Tcp, Retained)).await).await;
    assert_eq!(Vec::from_iter(cluster.nodes.iter().map(objects)), [QUOTA_VALUES; 2]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_quota_refuses_puts_but_no_backup_or_repair() {
    let mut cluster = Cluster::start(3, QUOTA).await;
    let client = cluster.connect(options(Transport::Auto, Retained)).await;
    let stored = overfill(&client).await;
    let count = stored.len() as u64;
    assert!((QUOTA_VALUES + 1..=3 * QUOTA_VALUES).contains(&count), "{count}");
    assert_eq!(cluster.nodes.iter().map(objects).sum::<u64>(), 2 * count);

    cluster.nodes[2].kill();
    cluster.until_settled(2).await;
    assert_eq!([objects(&cluster.nodes[0]), objects(&cluster.nodes[1])], [count; 2]);
    assert_holds(&client, &stored, 1).await;
    assert_eq!(store(&client, &["new"], 1, 4 * KIB).await, [Status::Full]);
    assert_eq!(store(&client, &stored, 2, 4 * KIB).await, vec![Status::Ok; stored.len()]);
    assert_holds(&client, &stored, 2).await;
}

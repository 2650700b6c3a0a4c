//! Clusters that the first release has left open whole.

use std::fs::File;
use std::process::Command;
use tensortier_client::*;
use tensortier_integration_tests::*;

async fn open(fixture: &str) {
    let mut cluster =
        Cluster::empty("dram.capacity = '4M'\nfile = { paths = 'a', capacity = '256K' }").await;
    let mut put = Command::new("etcdctl");
    put.args(&cluster.etcd.access).args(["put", "/tensortier/default/map"]);
    assert!(
        put.stdin(File::open(fixtures::path(fixture).join("map")).unwrap())
            .output()
            .unwrap()
            .status
            .success()
    );
    for node in ["n0", "n1", "n2"] {
        let dir = tempfile::tempdir().unwrap();
        copy_dir(&fixtures::path(fixture).join(node), &dir.path().join("a"));
        cluster.spawn(dir).await;
    }
    cluster.until_settled(3).await;
    fixtures::assert_retained_is_whole(&cluster.retained().await).await;
    fixtures::assert_cache_is_whole(
        &cluster.connect(options(Transport::Tcp, NamespaceKind::Cache)).await,
    )
    .await;

    // It has two copies of everything again, in the new format.
    cluster.nodes.iter_mut().for_each(|node| node.kill());
    cluster.restart(&[0, 1]).await;
    cluster.until_available(0, 2).await;
    fixtures::assert_retained_is_whole(&cluster.retained().await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn after_its_nodes_were_stopped_in_turn() {
    open("format-1-cluster-stopped").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn after_its_nodes_were_killed() {
    open("format-1-cluster-killed").await;
}

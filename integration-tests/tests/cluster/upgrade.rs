//! A cluster starts from the files and the map that the first release has left, and finds every
//! value.

use std::fs::File;
use std::process::Command;
use tensortier_client::*;
use tensortier_integration_tests::*;

async fn assert_opens(fixture: &str) {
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

    // After this run, any two nodes must have every value.
    cluster.nodes.iter_mut().for_each(|node| node.kill());
    cluster.restart(&[0, 1]).await;
    cluster.until_available(0, 2).await;
    fixtures::assert_retained_is_whole(&cluster.retained().await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn after_its_nodes_were_stopped_in_turn() {
    assert_opens("format-1-cluster-stopped").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn after_its_nodes_were_killed() {
    assert_opens("format-1-cluster-killed").await;
}

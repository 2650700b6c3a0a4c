//! Disks that corrupt data, fail or are not mounted.

use tensortier_client::*;
use tensortier_integration_tests::*;

const LARGE: usize = 256 * KIB;

/// Two nodes with 200 values, of which every tenth is damaged on the first node's disk.
async fn with_flipped_bits(settings: &str) -> (Cluster, Vec<String>) {
    let mut cluster = Cluster::start(2, &format!("{FILES}\n{settings}")).await;
    let keys = keys("k", 200);
    assert_eq!(store_durably(&cluster.retained().await, &keys, 1, LARGE).await, [Status::Ok; 200]);
    assert!(cluster.nodes[0].terminate().await.success());
    assert!(keys.iter().step_by(10).all(|key| cluster.nodes[0].flip_bit_in(key, LARGE)));
    cluster.restart(&[0]).await;
    cluster.until_settled(2).await;
    (cluster, keys)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_damaged_value_is_served_from_the_good_copy_and_repaired() {
    let (mut cluster, keys) = with_flipped_bits("file.scrub_rate = 0").await;
    let client = cluster.retained().await;
    assert_holds(&client, &keys, 1).await;
    assert!((1..20).contains(&cluster.nodes[0].stats().counters.mended_values));
    assert!(cluster.nodes[1].terminate().await.success());
    cluster.restart(&[1]).await;
    cluster.until_settled(2).await;
    assert_holds(&client, &keys, 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_scrub_repairs_what_nobody_reads() {
    let (mut cluster, keys) = with_flipped_bits("file.scrub_rate = '1GiB'").await;
    cluster.nodes[0].until("all is repaired", |stats| stats.counters.mended_values == 20).await;
    cluster.nodes[0].until_written().await;
    cluster.nodes.iter_mut().for_each(|node| node.kill());
    cluster.restart(&[0]).await;
    cluster.until_available(0, 1).await;
    assert_holds(&cluster.retained().await, &keys, 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_node_whose_disk_answers_eio_is_failed_over() {
    let mut cluster = Cluster::start(3, &format!("{FILES}\nfile.backend = 'posix'")).await;
    let client = cluster.retained().await;
    let keys = keys("k", 600);
    store_durably(&client, &keys, 1, 3000).await;
    // After a restart, its values are only on the disk.
    assert!(cluster.nodes[1].terminate().await.success());
    let trigger = cluster.nodes[1].path("fail");
    cluster.nodes[1].respawn_with(|command| _ = command.env("FAIL_DISK_AT", &trigger));
    cluster.nodes[1].until_logged("ready").await;
    cluster.until_settled(3).await;
    std::fs::write(trigger, "").unwrap();
    cluster.nodes[1].until_logged("the disk has died").await;

    assert_holds(&client, &keys, 1).await;
    assert_eq!(store_durably(&client, &keys[..300], 2, 3000).await, [Status::Ok; 300]);
    cluster.until_state(0, 1, NodeState::DiskFailed).await;
    let is_replaced = |report: &ClusterReport| {
        report.under_replicated_slots == 0 && report.nodes[1].primary_slots == 0
    };
    cluster.until(0, "the others have its slots", is_replaced).await;
    assert_holds(&client, &keys[..300], 2).await;
    assert_holds(&client, &keys[300..], 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_node_without_its_disk_is_refused_until_that_is_mounted_or_given_up() {
    let mut cluster = Cluster::start(2, FILES).await;
    let client = cluster.retained().await;
    let keys = keys("k", 200);
    store_durably(&client, &keys, 1, 3000).await;
    let mounted = cluster.nodes[1].path("a");
    let unmounted = cluster.nodes[1].path("elsewhere");
    assert!(cluster.nodes[1].terminate().await.success());
    std::fs::rename(&mounted, &unmounted).unwrap();
    assert!(cluster.nodes[1].refusal().await.contains("lack a disk"));
    copy_dir(&unmounted, &mounted);
    cluster.restart(&[1]).await;
    cluster.until_settled(2).await;
    assert_eq!(cluster.nodes[0].stats().counters.repair_values, 0);

    assert!(cluster.nodes[1].terminate().await.success());
    // As in a container, only the cluster's map now knows of the disk.
    [mounted, cluster.nodes[1].path("state")]
        .iter()
        .for_each(|dir| std::fs::remove_dir_all(dir).unwrap());
    let refusal = cluster.nodes[1].refusal().await;
    cluster.nodes[1].restart_without_disks(&refusal).await;
    cluster.until_settled(2).await;
    cluster.nodes[0].kill();
    assert_holds(&client, &keys, 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_disk_that_is_restored_from_a_backup_does_not_count_as_complete() {
    let mut cluster = Cluster::start(2, FILES).await;
    let client = cluster.retained().await;
    let keys = keys("k", 100);
    let disk = cluster.nodes[1].path("a");
    let backup = cluster.nodes[1].path("backup");
    for (version, from, to) in [(1, &disk, &backup), (2, &backup, &disk)] {
        store_durably(&client, &keys, version, 3000).await;
        assert!(cluster.nodes[1].terminate().await.success());
        copy_dir(from, to);
        cluster.restart(&[1]).await;
        cluster.until_settled(2).await;
    }
    assert!(cluster.nodes[1].log().contains("not as it left them"));
    assert_holds(&client, &keys, 2).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_header_that_has_vanished_does_not_take_the_good_copies_with_it() {
    let mut cluster = Cluster::start(2, FILES).await;
    let keys = keys("k", 40);
    for key in keys.chunks(1) {
        store_durably(&cluster.retained().await, key, 1, 3000).await;
    }
    cluster.nodes.iter_mut().for_each(|node| node.kill());
    let data = cluster.nodes[0].path("a/tensortier.data");
    let mut bytes = std::fs::read(&data).unwrap();
    let header = memchr::memmem::find(&bytes, b"TTRECORD").unwrap() / 4096 * 4096;
    bytes[header..][..4096].fill(0);
    std::fs::write(data, bytes).unwrap();
    std::fs::remove_dir_all(cluster.nodes[0].path("a/tensortier.index")).unwrap();
    cluster.restart(&[0]).await;
    cluster.restart(&[1]).await;
    cluster.until_settled(2).await;
    assert_holds(&cluster.retained().await, &keys, 1).await;
    assert!(cluster.run(&["status"]).await.unwrap().contains("files were found incomplete"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_disk_changes_its_node_id_only_in_a_cluster_without_retained_values() {
    let mut cluster = Cluster::start(2, FILES).await;
    let original = std::fs::read_to_string(cluster.nodes[1].path("node.toml")).unwrap();
    let renamed = original.replace("'n1'", "'n9'");
    for config in [&renamed, &original] {
        assert!(cluster.nodes[1].terminate().await.success());
        cluster.nodes[1].configure(config);
        cluster.restart(&[1]).await;
    }
    let client = cluster.retained().await;
    store_durably(&client, &["k"], 1, 3000).await;
    assert!(cluster.nodes[1].terminate().await.success());
    cluster.nodes[1].configure(&renamed);
    assert!(cluster.nodes[1].refusal().await.contains(r#"the copies of node "n1""#));
    cluster.nodes[1].configure(&original);
    cluster.restart(&[1]).await;
    assert_holds(&client, &["k"], 1).await;
}

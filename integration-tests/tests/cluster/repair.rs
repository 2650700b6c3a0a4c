//! How much repair copies, and what it does without room.

use tensortier_client::*;
use tensortier_integration_tests::*;

fn repair_bytes(nodes: &[Node]) -> u64 {
    nodes.iter().map(|node| node.stats().counters.repair_bytes).sum()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_rolling_restart_and_a_pause_under_light_load_copy_only_what_changed() {
    let mut cluster = Cluster::start(3, &format!("{FILES}\ncluster.repair_delay = '1m'")).await;
    let client = cluster.retained().await;
    let untouched = keys("idle", 3000);
    let stored = 3000 * 16 * KIB as u64;
    assert!(store_durably(&client, &untouched, 1, 16 * KIB).await == [Status::Ok; 3000]);
    let workload = Workload::start(vec![cluster.retained().await]);
    let mut copied = 0;
    for node in 0..3 {
        // A restart resets the node's counter.
        copied += cluster.nodes[node].stats().counters.repair_bytes;
        assert!(cluster.nodes[node].terminate().await.success());
        workload.advance().await;
        cluster.restart(&[node]).await;
        cluster.until_settled(3).await;
    }
    cluster.nodes[1].pause().await;
    workload.advance().await;
    cluster.nodes[1].resume();
    cluster.until_settled(3).await;
    assert_eq!(workload.finish().await, 0);
    copied += repair_bytes(&cluster.nodes);
    println!("copied {copied} of {stored} bytes");
    assert!((1..stored / 20).contains(&copied), "{copied} of {stored}");
    assert_holds(&client, &untouched, 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn repair_without_room_copies_what_fits_backs_off_and_says_why() {
    let mut cluster = Cluster::start(3, "dram.capacity = '16M'").await;
    let client = cluster.retained().await;
    let keys = keys("k", 1152);
    assert!(store(&client, &keys, 1, 16 * KIB).await == [Status::Ok; 1152]);
    cluster.nodes[2].kill();
    let survivors = &cluster.nodes[..2];
    for node in survivors {
        node.until("repair backs off", |stats| {
            stats.warnings.iter().any(|it| it.contains("has no room"))
        })
        .await;
    }
    assert!(cluster.run(&["status"]).await.unwrap().contains("warning: repair is paused"));
    // This is long enough for repair to try twice more.
    let later = survivors[0].stats().uptime_seconds + 5 * LEASE.as_secs();
    survivors[0].until("time has passed", |stats| stats.uptime_seconds > later).await;
    let copied = repair_bytes(survivors);
    assert!(
        (2 * MIB as u64..8 * MIB as u64).contains(&copied),
        "8 MiB were free, and it copied {copied}"
    );
    assert_eq!(survivors[0].log().matches("has no room").count(), 1);

    let cache = cluster.connect(options(Transport::Tcp, NamespaceKind::Cache)).await;
    assert_eq!(store(&cache, &keys[..40], 1, 16 * KIB).await, [Status::Ok; 40]);
    assert_holds(&cache, &keys[..40], 1).await;
    assert_holds(&client, &keys, 1).await;
    client.batch_remove(&keys[400..]).await.unwrap().check().unwrap();
    cluster.until(0, "all is repaired", |report| report.under_replicated_slots == 0).await;
    survivors[0].until("the warning is gone", |stats| stats.warnings.is_empty()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_model_that_does_not_fit_twice_is_full_without_waiting_for_a_timeout() {
    // With this lease, a wait for room would outlast the deadline.
    let cluster = Cluster::start(3, "dram.capacity = '32M'\ncluster.lease = 120").await;
    let client = cluster.retained().await.with_deadline(MINUTE / 3);
    assert_eq!(store(&client, &keys("first", 34), 1, MIB).await, [Status::Ok; 34]);
    let second = store(&client, &keys("second", 34), 1, MIB).await;
    assert!(second.contains(&Status::Full), "{second:?}");
    assert!(second.iter().all(|status| matches!(status, Status::Ok | Status::Full)), "{second:?}");
    assert_holds(&client, &keys("first", 34), 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn repair_of_durable_values_leaves_room_on_the_disks_and_reports_its_backoff() {
    let settings =
        "dram.capacity = '16M'\nfile = { paths = 'a', capacity = '16M' }\ncluster.repair_delay = 0";
    let mut cluster = Cluster::start(3, settings).await;
    let client = cluster.retained().await;
    assert_eq!(store_durably(&client, &keys("k", 350), 1, 50_000).await, [Status::Ok; 350]);
    cluster.nodes[2].kill();
    for node in &cluster.nodes[..2] {
        node.until("repair backs off", |stats| {
            stats.warnings.iter().any(|it| it.contains("has no room"))
        })
        .await;
    }
    assert_eq!(store_durably(&client, &keys("new", 5), 1, 50_000).await, [Status::Ok; 5]);
    assert!(cluster.nodes[0].terminate().await.success());
}

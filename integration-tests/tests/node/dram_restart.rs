//! What a node with `dram.path` keeps across a restart, and what its clients notice of that.

use std::fs;
use std::time::Duration;
use tensortier_client::NamespaceKind::{Cache, Retained};
use tensortier_client::*;
use tensortier_integration_tests::*;

fn dram_bytes(stats: &NodeStats) -> usize {
    stats.tiers[&Tier::Dram].used_bytes as usize
}

transport_tests!(a_call_waits_for_a_restart_and_finds_everything);
async fn a_call_waits_for_a_restart_and_finds_everything(transport: Transport) {
    let dram = DramDir::default();
    let mut node = Node::start(&dram.settings("16M")).await;
    // QUIC would end a silent connection by itself within the usual timeout of a test.
    let impatient = |kind| {
        let mut options = options(transport, kind);
        options.timeout = std::time::Duration::from_secs(20);
        options
    };
    let cache = node.connect(impatient(Cache)).await;
    let retained = node.connect(impatient(Retained)).await;
    let (small, large) = (keys("small", 300), keys("large", 20));
    for client in [&cache, &retained] {
        store(client, &small, 1, 100).await;
        store(client, &large, 1, 100 * KIB).await;
        client.remove(&large[0]).await.unwrap();
        client.put("empty", Value::new(&[0u8; 0])).await.unwrap();
    }
    for (version, is_killed) in [(2, true), (3, false)] {
        match is_killed {
            true => node.kill(),
            false => assert!(node.terminate().await.success() && !node.log().contains("lost")),
        }
        let calls = async {
            tokio::join!(store(&retained, &small, version, 200), assert_holds(&cache, &small, 1)).0
        };
        let (statuses, ()) = tokio::join!(biased; calls, node.restart());
        assert_eq!(statuses, [Status::Ok; 300]);
        for client in [&cache, &retained] {
            assert_eq!(fetch(client, &large[..1]).await, [None]);
            assert_holds(client, &large[1..], 1).await;
            assert!(client.get("empty").await.unwrap().unwrap().bytes.is_empty());
        }
        assert_holds(&retained, &small, version).await;
    }
}

#[tokio::test]
async fn a_node_that_stays_away_costs_one_timeout() {
    let dram = DramDir::default();
    let mut node = Node::start(&dram.settings("4M")).await;
    let client = node.connect(short_timeout_options(Transport::Shm, Retained)).await;
    node.kill();
    assert_eq!(store(&client, &["key"], 1, 100).await, [Status::Unavailable]);
    // A call that waited again would be cut short by this deadline.
    let hurried = client.with_deadline(SHORT / 2);
    assert_eq!(store(&hurried, &["key"], 1, 100).await, [Status::Unavailable]);
    node.restart().await;
    assert_eq!(store(&client, &["key"], 1, 100).await, [Status::Ok]);
}

#[tokio::test]
async fn a_write_whose_answer_was_lost_in_a_kill_applies_once() {
    let dram = DramDir::default();
    let mut node = Node::start(&dram.settings("4M")).await;
    let relay = Relay::to(node.address).await;
    let late = relay.connect(options(Transport::Tcp, Retained)).await;
    let other = node.retained(Transport::Shm).await;
    store(&late, &["key"], 1, 100).await;

    relay.allow(Direction::ToClient, 0);
    let put = start_until(store(&late, &["key"], 2, 100), &other, |it| it.counters.puts == 2).await;
    node.restart().await;
    assert_holds(&other, &["key"], 2).await;
    store(&other, &["key"], 3, 100).await;
    node.restart().await;
    relay.cut();
    relay.open();
    assert_eq!(put.await, [Status::Ok]);
    assert_holds(&other, &["key"], 3).await;
}

#[tokio::test]
async fn views_keep_their_bytes_and_each_returns_its_space_by_itself() {
    let dram = DramDir::default();
    let mut node = Node::start(&dram.settings("8M")).await;
    let client = node.cache(Transport::Shm).await;
    let viewed = keys("viewed", 3);
    store(&client, &viewed, 1, 256 * KIB).await;
    let mut views: Vec<_> =
        client.batch_view(&viewed).await.unwrap().check().unwrap().into_iter().flatten().collect();
    assert!(views.iter().all(View::is_in_place));
    client.remove(&viewed[0]).await.unwrap();

    for round in 0..2 {
        node.restart().await;
        client.batch_remove(&viewed).await.unwrap().check().unwrap();
        store(&client, &keys(&format!("flood{round}-"), 64), 1, 256 * KIB).await;
    }
    client.clear().await.unwrap();
    while let Some(view) = views.pop() {
        node.until("only the views take space", |it| {
            dram_bytes(it) == (views.len() + 1) * 256 * KIB
        })
        .await;
        assert_eq!(version_in(&viewed[views.len()], &view), 1);
    }
    node.until("all space is free", |stats| dram_bytes(stats) == 0).await;
}

#[tokio::test]
async fn the_pages_of_a_stalled_copy_are_kept_until_its_client_goes_on_or_dies() {
    let dram = DramDir::default();
    let mut node = Node::start(&dram.settings("160M")).await;
    let len = large(Transport::Shm);
    let address = node.address.to_string();
    let mut writer =
        Process::ready(command().args(["client-half-put", &address, "shm", "half"])).await;
    let client = node.retained(Transport::Shm).await;
    let observer = node.retained(Transport::Tcp).await;
    store(&client, &["read"], 1, len).await;
    let get = start_until(fetch(&client, &["read"]), &observer, |it| it.counters.hits == 1).await;
    observer.remove("read").await.unwrap();

    node.restart().await;
    assert_eq!(dram_bytes(&node.stats()), 2 * len);
    writer.kill();
    node.until("the dead client's pages are free", |stats| dram_bytes(stats) == len).await;
    store(&observer, &["other"], 1, len).await;
    // Wrong bytes would fail the get, whether it ends with the value or asks again.
    assert!(matches!(get.await[..], [Some(1) | None]));
    node.until("the get's pages are free", |stats| dram_bytes(stats) == len).await;
}

#[tokio::test]
async fn expiries_leases_quotas_and_the_order_of_eviction_are_kept() {
    let dram = DramDir::default();
    let settings = dram.settings("4M") + "eviction.policy = 'lru'\nquotas.cache = '1M'";
    let mut node = Node::start(&settings).await;
    assert_eq!(node.rest("PATCH /v1/config", r#"{"quotas": {"cache": "2M"}}"#).0, 200);
    let cache = node.cache(Transport::Shm).await;
    let cached = keys("cached", 32);
    for key in &cached {
        store(&cache, &[key], 1, 64 * KIB).await;
    }
    assert_holds(&cache, &cached[..8], 1).await;

    let retained = node.retained(Transport::Shm).await;
    let lease = retained.lease(Duration::from_secs(1)).unwrap();
    store_with(&retained, &["leased"], 1, 100, PutOptions::default().lease(&lease)).await;
    store_with(&retained, &["long"], 1, 100, PutOptions::default().ttl(MINUTE)).await;
    let mut job_options = options(Transport::Shm, Retained);
    job_options.namespace = "job".into();
    let job = node.connect(job_options).await;
    job.lease_namespace(Duration::from_secs(2)).await.unwrap();
    store_with(&retained, &["brief"], 1, 100, PutOptions::default().ttl(Duration::from_secs(2)))
        .await;
    node.kill();
    job.close();
    node.restart().await;

    store(&cache, &keys("new", 8), 1, 64 * KIB).await;
    let exist = cache.batch_exists(&cached).await.unwrap().check().unwrap();
    assert_eq!(exist, [[true; 8], [false; 8], [true; 8], [true; 8]].concat());
    eventually("the ttl has ended", async || fetch(&retained, &["brief"]).await == [None]).await;
    let has_job = || node.http_get("/v1/namespaces", "").1.contains("job");
    eventually("the namespace's lease has ended", async || !has_job()).await;
    assert_holds(&retained, &["leased", "long"], 1).await;
    drop(lease);
    eventually("the lease has ended", async || fetch(&retained, &["leased"]).await == [None]).await;
}

#[tokio::test]
async fn another_capacity_keeps_what_fits_and_retained_values_first() {
    let dram = DramDir::default();
    let mut node = Node::start(&(dram.settings("16M") + "eviction.policy = 'lru'")).await;
    let cache = node.cache(Transport::Shm).await;
    let retained = node.retained(Transport::Shm).await;
    let (cached, kept, small) = (keys("cached", 40), keys("kept", 12), keys("small", 64));
    for key in &cached {
        store(&cache, &[key], 1, 256 * KIB).await;
    }
    store(&retained, &kept, 1, 250 * KIB).await;
    store(&retained, &small, 1, 1000).await;
    let view = retained.batch_view(&kept[..1]).await.unwrap().check().unwrap().remove(0).unwrap();

    node.kill();
    node.configure(&dram.settings("2M"));
    assert!(node.refusal().await.contains("do not fit dram.capacity"));
    node.configure(&dram.settings("6M"));
    node.restart().await;
    let newest = [[None; 29].to_vec(), [Some(1); 11].to_vec()].concat();
    let assert_all_kept = async || {
        assert_holds(&retained, &[&kept[..], &small].concat(), 1).await;
        assert_eq!(fetch(&cache, &cached).await, newest);
    };
    assert_all_kept().await;
    assert_eq!((version_in(&kept[0], &view), dram.bytes_of("arena")), (1, 16 * MIB));
    drop(view);
    eventually("the rest of the arena is freed", async || dram.bytes_of("arena") == 6 * MIB).await;

    node.configure(&dram.settings("32M"));
    node.restart().await;
    assert_eq!(store(&retained, &["large"], 1, 24 * MIB).await, [Status::Ok]);
    assert_all_kept().await;
    node.configure(&(dram.settings("32M") + "dram.max_objects = 16"));
    node.restart().await;
    assert_eq!(node.stats().tiers[&Tier::Dram].objects, 12 + 64 + 1 + 2);
}

#[tokio::test]
async fn dram_and_the_file_tier_bring_back_no_old_value_of_each_other() {
    let dram = DramDir::default();
    let with_both = dram.settings("8M") + FILES;
    let mut node = Node::start(&dram.settings("8M")).await;
    let all = ["kept", "overwritten", "removed"];
    store(&node.retained(Transport::Shm).await, &all, 1, 100 * KIB).await;

    // A file tier that is added gets the values, so a reboot loses none.
    node.configure(&with_both);
    node.restart().await;
    node.until_written().await;
    assert!(node.terminate().await.success());
    copy_dir(&node.path("a"), &node.path("backup"));
    dram.empty();
    node.restart().await;
    let client = node.retained(Transport::Shm).await;
    assert_holds(&client, &all, 1).await;

    node.kill();
    node.configure(&dram.settings("8M"));
    assert!(node.refusal().await.contains("belongs to a node with other file.paths"));
    node.configure(FILES);
    node.restart().await;
    store_durably(&client, &all[1..2], 2, 100).await;
    client.remove(all[2]).await.unwrap();
    node.configure(&with_both);
    node.restart().await;
    assert!(node.log().contains("file.paths have been used without it"));
    assert_eq!(fetch(&client, &all).await, [Some(1), Some(2), None]);

    store_durably(&client, &all, 3, 100).await;
    node.kill();
    copy_dir(&node.path("backup"), &node.path("a"));
    node.restart().await;
    assert!(node.log().contains("file.paths are older than it"));
    assert_holds(&client, &all, 1).await;

    let mut other = Node::start(FILES).await;
    store_durably(&other.retained(Transport::Tcp).await, &all, 4, 100).await;
    node.kill();
    other.kill();
    other.configure(&with_both);
    assert!(other.refusal().await.contains("belongs to a node with other file.paths"));
    dram.empty();
    other.restart().await;
}

#[tokio::test]
async fn a_removal_and_a_clear_that_the_disk_has_missed_stay_in_effect() {
    let dram = DramDir::default();
    let mut node = Node::start(&(dram.settings("8M") + FILES + "\nfile.backend = 'posix'")).await;
    let trigger = node.path("trigger");
    node.respawn_with(|command| _ = command.env("FAIL_DISK_AT", &trigger));
    node.until_logged("ready").await;
    let retained = node.connect(short_timeout_options(Transport::Shm, Retained)).await;
    let cache = node.connect(short_timeout_options(Transport::Shm, Cache)).await;
    for client in [&retained, &cache] {
        store_durably(client, &["kept", "removed"], 1, 100).await;
    }
    fs::write(&trigger, "").unwrap();
    node.until_logged("the disk has died").await;
    assert!(retained.remove("removed").await.is_err() && cache.clear().await.is_err());
    assert_eq!(fetch(&retained, &["removed"]).await, [None]);

    node.restart().await;
    for _ in 0..2 {
        assert_eq!(fetch(&retained, &["kept", "removed"]).await, [Some(1), None]);
        assert_eq!(fetch(&cache, &["kept", "removed"]).await, [None, None]);
        assert!(node.terminate().await.success());
        dram.empty();
        node.restart().await;
    }
}

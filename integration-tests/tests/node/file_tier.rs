//! Values that move from DRAM to the file tier, and back.

use futures_util::future::join_all;
use tensortier_client::NamespaceKind::Retained;
use tensortier_client::*;
use tensortier_integration_tests::*;

pub const OK: Status = Status::Ok;

/// The configuration of a node with these capacities, and the path `a`. Its long `put_wait` keeps a
/// busy test machine from making it drop cache entries.
pub fn tiered(dram: &str, file: &str) -> String {
    format!("dram.capacity = '{dram}'\n[file]\npaths = 'a'\ncapacity = '{file}'\nput_wait = 60\n")
}

transport_tests!(far_more_than_dram_spills_and_comes_back);

async fn far_more_than_dram_spills_and_comes_back(transport: Transport) {
    let backend = if transport == Transport::Tcp { "posix" } else { "auto" };
    let node = Node::start(&format!("{}backend = '{backend}'", tiered("4M", "96M"))).await;
    assert!(backend == "auto" || node.log().contains("threads"));
    let sizes = [
        (4, 300),
        (1000, 3000),
        (4096, 1000),
        (128 * KIB - 1, 20),
        (128 * KIB, 20),
        (MIB + 1, 10),
        (3 * MIB, 2),
    ];
    let clients = [node.cache(transport).await, node.retained(transport).await];
    for client in &clients {
        for (len, count) in sizes {
            assert_eq!(
                store(client, &keys(&format!("{len}-"), count), 1, len).await,
                vec![OK; count]
            );
        }
    }
    for client in &clients {
        assert_eq!(tiers(client, &["4-0"]).await, [Some(Tier::File)]);
        for (len, count) in sizes.into_iter().rev() {
            assert_holds(client, &keys(&format!("{len}-"), count), 1).await;
        }
        assert_eq!(tiers(client, &["4-0"]).await, [Some(Tier::Dram)]);
    }
    let stats = node.stats();
    let counters = &stats.counters;
    let file = &stats.tiers[&Tier::File];
    let dram = &stats.tiers[&Tier::Dram];
    assert!(file.hits > 1000 && (dram.hits + file.hits, dram.misses) == (counters.hits, file.hits));
    assert_eq!(
        (counters.file_writes, counters.evictions),
        (counters.puts, 0),
        "each is written once"
    );
    assert!(
        file.used_bytes < counters.put_bytes / 100 * 105,
        "small values share blocks: {file:?}"
    );
}

#[tokio::test]
async fn a_put_spills_and_does_not_wait_for_a_view() {
    let node = Node::start(&tiered("4M", "32M")).await;
    let client = node.retained(Transport::Shm).await;
    let len = 1100 * KIB;
    store(&client, &["viewed"], 1, len).await;
    let _view = client.batch_view(&["viewed"]).await.unwrap();
    client.remove("viewed").await.unwrap();
    for key in keys("k", 4) {
        assert_eq!(store(&client, &[key], 1, len).await, [OK]);
    }
}

#[tokio::test]
async fn lru_and_pins_hold_across_tiers() {
    let config = "dram = { capacity = '1M', max_objects = 1 }\nfile = { paths = 'a', capacity = '1M', max_objects = 3 }";
    let node = Node::start(config).await;
    let client = node.cache(Transport::Shm).await;
    let put = async |key: &str| {
        assert_eq!(store(&client, &[key], 1, 100).await, [OK]);
        node.until_written().await;
        let held = client.list_keys("").await.unwrap().into_iter().flat_map(|info| info.key);
        String::from_utf8(held.collect()).unwrap()
    };
    assert_eq!([put("a").await, put("b").await, put("c").await], ["a", "ab", "abc"]);
    assert_holds(&client, &["a"], 1).await;
    assert_eq!(put("d").await, "acd");
    client.batch_pin(&["c"], MINUTE).await.unwrap().check().unwrap();
    assert_eq!([put("e").await, put("f").await], ["cde", "cef"]);
    client.batch_unpin(&["c"]).await.unwrap().check().unwrap();
    assert_eq!(put("g").await, "efg");
}

#[tokio::test]
async fn a_cold_key_is_read_once_and_a_pinned_prefix_is_promoted() {
    let node = Node::start(&tiered("16M", "64M")).await;
    let client = node.cache(Transport::Shm).await;
    let keys = keys("k", 40);
    store(&client, &keys, 1, MIB).await;
    assert_eq!(client.match_prefix(&keys, None).await.unwrap(), 40);
    assert_eq!(client.batch_exists(&keys).await.unwrap().check().unwrap(), [true; 40]);
    assert_eq!(node.stats().counters.file_reads, 0);

    // Which keys have stayed in DRAM depends on how fast the disk was.
    let places = keys.iter().zip(tiers(&client, &keys).await);
    let cold = places.filter(|(_, tier)| *tier == Some(Tier::File));
    let cold: Vec<_> = cold.map(|(key, _)| key.as_str()).collect();
    let readers = join_all([(); 8].map(|()| node.cache(Transport::Tcp))).await;
    join_all(readers.iter().map(|reader| assert_holds(reader, &cold[..1], 1))).await;
    assert_eq!(node.stats().counters.file_reads, 1);

    assert_eq!(
        client.match_prefix(&[cold[1], cold[2], "no", cold[3]], Some(MINUTE)).await.unwrap(),
        2
    );
    eventually("they are warm", async || {
        tiers(&client, &cold[1..3]).await == [Some(Tier::Dram); 2]
    })
    .await;
    assert_eq!(node.stats().counters.file_reads, 3);
}

#[tokio::test]
async fn a_full_file_tier_refuses_retained_values_and_stalls_no_cache_put() {
    let node = Node::start(&tiered("4M", "8M")).await;
    let retained = node.retained(Transport::Shm).await;
    let cache = node.cache(Transport::Shm).await;
    store(&cache, &keys("old", 100), 1, 200 * KIB).await;
    let mut kept = keys("k", 100);
    let statuses = store(&retained, &kept, 1, 200 * KIB).await;
    kept.truncate(statuses.iter().take_while(|status| **status == OK).count());
    assert!(
        kept.len() * 200 * KIB > 10 * MIB
            && statuses[kept.len()..].iter().all(|status| *status == Status::Full)
    );
    assert_eq!(store_durably(&cache, &["durable"], 1, 200 * KIB).await, [Status::Full]);

    assert_eq!(store(&cache, &keys("new", 200), 1, 200 * KIB).await, [OK; 200]);
    assert_holds(&cache, &["new199"], 1).await;
    assert_holds(&retained, &kept, 1).await;
    retained.batch_remove(&kept[..30]).await.unwrap().check().unwrap();
    assert_eq!(store(&retained, &kept[..25], 2, 200 * KIB).await, [OK; 25]);
}

#[tokio::test]
async fn compaction_frees_the_space_around_scattered_live_values() {
    let node = Node::start(&tiered("2M", "8M")).await;
    let client = node.retained(Transport::Shm).await;
    let mut survivors = Vec::new();
    for round in 0..12 {
        let keys = keys(&format!("{round}-"), 1000);
        assert_eq!(store(&client, &keys, 1, 3000).await, [OK; 1000]);
        let (kept, gone): (Vec<_>, Vec<_>) = keys.into_iter().partition(|key| key.ends_with('0'));
        client.batch_remove(&gone).await.unwrap().check().unwrap();
        survivors.extend(kept);
    }
    assert_holds(&client, &survivors, 1).await;
}

#[tokio::test]
async fn sharding_picks_the_path() {
    for (sharding, expected) in [("by_gpu", 20..=20), ("by_key", 4..=16)] {
        let config = format!(
            "dram.capacity = '1M'\nfile = {{ paths = ['a', 'deep/down/b'], capacity = '16M', sharding = '{sharding}' }}"
        );
        let mut node = Node::start(&config).await;
        let mut options = options(Transport::Shm, Retained);
        options.device = Some(3);
        let client = node.connect(options).await;
        assert_eq!(store_durably(&client, &keys("k", 20), 1, 1000).await, [OK; 20]);
        node.kill();
        node.configure(&config.replace("'a', ", ""));
        let refusal = node.refusal().await;
        node.restart_without_disks(&refusal).await;
        let on_b = fetch(&node.retained(Transport::Shm).await, &keys("k", 20)).await;
        assert!(expected.contains(&on_b.iter().flatten().count()), "{on_b:?}");
    }
}

#[tokio::test]
async fn a_durable_put_needs_a_file_tier() {
    let node = Node::with_dram(MIB).await;
    let client = node.retained(Transport::Shm).await;
    let put = client.batch_put(&["k"], &[Value::new(b"x")], PutOptions::default().durable()).await;
    assert!(put.unwrap_err().to_string().contains("has no [file]"));
}

#[tokio::test]
async fn a_full_node_refuses_durable_puts_cleanly_and_can_still_read() {
    let node = Node::start(&tiered("4M", "3M")).await;
    let client = node.retained(Transport::Shm).await;
    store_durably(&client, &["large"], 1, 2 * MIB).await;
    store(&node.cache(Transport::Shm).await, &["cached"], 1, 10).await;
    node.until_written().await;
    for key in keys("k", 60) {
        let status = store_durably(&client, &[&key], 1, 20_000).await[0];
        assert_eq!(
            status,
            if tiers(&client, &[key]).await[0].is_some() { OK } else { Status::Full }
        );
    }
    assert!(store(&client, &keys("more", 20), 1, 256 * KIB).await.contains(&Status::Full));
    assert_holds(&client, &["large"], 1).await;
}

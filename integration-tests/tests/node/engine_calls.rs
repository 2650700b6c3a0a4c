//! What an inference engine needs of one node: prefixes that survive eviction, prefetching, a put
//! that pins, and a put that sends only what is missing.

use tensortier_client::NamespaceKind::Cache;
use tensortier_client::*;
use tensortier_integration_tests::*;

const BLOCK_BYTES: usize = 16 * KIB;

#[tokio::test]
async fn a_prompt_loses_its_tail_first_even_if_it_takes_several_requests() {
    for (policy, blocks) in [("lru", 400), ("adaptive", 400), ("lru", 3000), ("adaptive", 3000)] {
        let config = format!(
            "dram.capacity = '16MiB'\ndram.max_objects = {blocks}\neviction.policy = '{policy}'"
        );
        let node = Node::start(&config).await;
        let engine = node.cache(Transport::Shm).await;
        let prompt = keys("k", blocks);
        store(&engine, &prompt, 1, 256).await;
        store(&engine, &keys("other", blocks / 10), 1, 256).await;
        assert_eq!(usable(&engine, &prompt).await, blocks * 9 / 10, "{policy}");
    }
}

#[tokio::test]
async fn pins_and_prefetches_bring_values_from_file_to_dram() {
    let mut node = Node::start(&format!("dram.capacity = '16MiB'\n{FILES}")).await;
    let prompt = keys("k", 30);
    store(&node.cache(Transport::Shm).await, &prompt, 1, BLOCK_BYTES).await;
    node.until_written().await;
    node.restart().await;
    let engine = node.cache(Transport::Shm).await;
    engine.batch_pin(&prompt[..10], MINUTE).await.unwrap().check().unwrap();
    engine.prefetch(&prompt[10..20]).await.unwrap();
    let expected = [&[Some(Tier::Dram); 20][..], &[Some(Tier::File); 10]].concat();
    eventually("they are in DRAM", async || tiers(&engine, &prompt).await == expected).await;
}

#[tokio::test]
async fn a_put_that_pins_keeps_its_values_until_they_are_fetched() {
    let node = Node::start("dram.capacity = '1MiB'").await;
    let (prefill, other) = (node.cache(Transport::Shm).await, node.cache(Transport::Tcp).await);
    let pinning = PutOptions::default().pin(MINUTE);
    for round in 0..10 {
        let prompt = keys(&format!("{round}/"), 24);
        store(&prefill, &prompt[..4], 1, BLOCK_BYTES).await;
        let statuses = store_with(&prefill, &prompt, 1, BLOCK_BYTES, pinning).await;
        assert_eq!(statuses, [&[Status::Exists; 4][..], &[Status::Ok; 20]].concat());
        store(&other, &keys(&format!("other{round}/"), 100), 1, BLOCK_BYTES).await;
        assert_eq!(usable(&other, &prompt).await, 24);
        assert_eq!(prefill.batch_unpin(&prompt).await.unwrap().check().unwrap(), [Status::Ok; 24]);
    }

    // One client may pin half of the cache.
    let prompt = keys("long", 40);
    let statuses = store_with(&prefill, &prompt, 1, BLOCK_BYTES, pinning).await;
    assert_eq!(statuses, [&[Status::Ok; 32][..], &[Status::Full; 8]].concat());
    assert_eq!(usable(&other, &prompt).await, 32);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_put_sends_no_bytes_for_keys_that_exist() {
    let node = Node::with_dram(16 * MIB).await;
    let relay = Relay::to(node.address).await;
    for transport in [Transport::Tcp, Transport::Quic] {
        let engine = relay.connect(options(transport, Cache)).await;
        let prompt = keys(transport.name(), 101);
        store(&engine, &prompt[..100], 1, BLOCK_BYTES).await;
        let before = relay.bytes();
        let statuses = store(&engine, &prompt, 1, BLOCK_BYTES).await;
        assert_eq!(statuses, [&[Status::Exists; 100][..], &[Status::Ok]].concat());
        assert!(relay.bytes() - before < 3 * BLOCK_BYTES, "{}", relay.bytes() - before);
        assert_holds(&engine, &prompt, 1).await;
    }
}

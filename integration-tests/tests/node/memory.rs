//! How much fits into a node, and how much memory that takes.

use tensortier_client::NamespaceKind::Retained;
use tensortier_client::*;
use tensortier_integration_tests::*;

const GIB: usize = 1 << 30;

#[tokio::test]
async fn lmcache_values_fill_the_arena_within_the_memory_bound() {
    let node = Node::with_dram(2 * GIB).await;
    let client = node.retained(Transport::Shm).await;
    let bytes = vec![1; 32 * MIB + 28];
    let values = vec![Value::new(&bytes); 70];
    let batch = client.batch_put(&keys("k", 70), &values, PutOptions::default()).await.unwrap();
    let stored = batch.results().iter().filter(|result| result.is_ok()).count();
    assert!(stored * bytes.len() >= 2 * GIB / 100 * 95, "{stored} values fit");
    assert!(node.memory("VmHWM") <= 2 * GIB + 128 * MIB);
}

/// Puts values of 8 bytes with a tensor's layout and a ttl, which make an index entry as large as
/// it gets.
async fn put_tiny(client: &Client, numbers: std::ops::Range<usize>) {
    let keys: Vec<_> = numbers.map(|number| format!("{number:032}")).collect();
    let layout = Layout::tensor(Framework::Torch, "bfloat16", &[2, 2]).unwrap();
    let values = vec![Value::new(&[0; 8]).with_layout(layout); keys.len()];
    let options = PutOptions::default().ttl(60 * MINUTE);
    client.batch_put(&keys, &values, options).await.unwrap().check().unwrap();
}

#[tokio::test]
async fn the_index_is_small_and_levels_off_under_endless_tiny_values() {
    // The hash tables have just doubled at this count, and are at their emptiest.
    const OBJECTS: usize = 250_000;
    let node =
        Node::start(&format!("dram = {{ capacity = '128M', max_objects = {OBJECTS} }}")).await;
    let client = node.cache(Transport::Tcp).await;
    put_tiny(&client, 0..1).await;
    let empty = node.memory("RssAnon");
    for round in 0..5 {
        put_tiny(&client, round * OBJECTS..(round + 1) * OBJECTS).await;
        let per_object = || (node.memory("RssAnon") - empty) / OBJECTS - 32;
        println!("round {round}: {} bytes an object beyond its key", per_object());
        // The node keeps the pages of evicted keys for a few seconds.
        eventually("an object takes at most 210 bytes", async || per_object() <= 210).await;
        assert_eq!(node.stats().tiers[&Tier::Dram].objects, OBJECTS as u64);
    }
}

transport_tests!(mixed_sizes_are_not_refused_below_95_percent);

async fn mixed_sizes_are_not_refused_below_95_percent(transport: Transport) {
    const CAPACITY: usize = 128 * MIB;
    let node = Node::with_dram(CAPACITY).await;
    let client = node.retained(transport).await;
    let mut rng = fastrand::Rng::with_seed(12);
    let mut live = Vec::<(String, usize)>::new();
    let mut live_bytes = 0;
    for key in keys("k", 400) {
        let len = if rng.u8(..100) < 91 { 4..16 * KIB } else { 10 * MIB..12 * MIB };
        let len = rng.usize(len);
        while live_bytes + len > CAPACITY / 100 * 95 {
            let (victim, len) = live.swap_remove(rng.usize(..live.len()));
            assert_eq!(client.remove(victim).await.unwrap(), Status::Ok);
            live_bytes -= len;
        }
        assert_eq!(store(&client, &[&key], 1, len).await, [Status::Ok]);
        live.push((key, len));
        live_bytes += len;
    }
    assert_holds(&client, &live.into_iter().map(|(key, _)| key).collect::<Vec<_>>(), 1).await;
}

/// Puts and gets a value of `len` bytes. The put repeats one buffer, to save memory.
async fn round_trip_huge(node: &Node, transport: Transport, len: usize) {
    let mut options = options(transport, Retained);
    options.verify = true;
    let client = node.connect(options).await;
    let unit = content("k", 1, 64 * MIB + 1);
    let pieces = (0..len).step_by(unit.len()).map(|at| &unit[..unit.len().min(len - at)]);
    assert_eq!(client.put("k", Value::from_segments(pieces)).await.unwrap(), Status::Ok);
    let bytes = client.get("k").await.unwrap().unwrap().bytes;
    assert!(bytes.len() == len && bytes.chunks(unit.len()).all(|piece| unit.starts_with(piece)));
    client.clear().await.unwrap();
}

#[tokio::test]
async fn values_around_2_gib_round_trip() {
    let node = Node::with_dram(2 * GIB + MIB).await;
    let cases =
        [(Transport::Shm, 2 * GIB - 1), (Transport::Shm, 2 * GIB), (Transport::Tcp, 2 * GIB + 1)];
    for (transport, len) in cases {
        round_trip_huge(&node, transport, len).await;
    }
}

#[tokio::test]
#[ignore = "needs 9 GiB of memory; `make test-large` runs it alone"]
async fn values_past_4_gib_round_trip() {
    let node = Node::with_dram(4 * GIB + MIB).await;
    for transport in [Transport::Shm, Transport::Tcp, Transport::Quic] {
        round_trip_huge(&node, transport, 4 * GIB + 1).await;
    }
}

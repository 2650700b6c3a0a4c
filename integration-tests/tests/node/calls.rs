//! What each call of the client does, on every transport.

use std::time::Duration;
use tensortier_client::NamespaceKind::{Cache, Retained};
use tensortier_client::Status::{Exists, Full, Mismatch, NotFound, TooLarge};
use tensortier_client::*;
use tensortier_integration_tests::*;

const OK: Status = Status::Ok;

transport_tests!(
    sizes_around_every_boundary_round_trip,
    a_put_and_a_get_may_split_a_value_into_different_segments,
    a_cache_keeps_the_first_value_and_a_retained_namespace_the_last,
    a_mismatch_leaves_the_buffer_untouched,
    a_buffer_is_usable_again_after_a_cancelled_get,
    eviction_is_lru_with_pins,
    a_full_store_refuses_and_loses_nothing,
    too_large_needs_no_answer_from_the_node,
    a_batch_larger_than_the_store_moves_in_windows,
    small_budgets_keep_the_order_of_results_and_repeats,
    match_prefix_pins_exactly_the_leading_keys,
    values_and_pins_expire,
    views_outlive_their_key_and_their_client,
    namespaces_are_listed_cleared_and_dropped,
    the_largest_batch_and_the_longest_keys_work,
);

async fn listed_keys(client: &Client) -> Vec<String> {
    let keys = client.list_keys("").await.unwrap();
    keys.into_iter().map(|info| String::from_utf8(info.key).unwrap()).collect()
}

async fn sizes_around_every_boundary_round_trip(transport: Transport) {
    let node = Node::with_dram(64 * MIB).await;
    for chunk_bytes in [KIB, Options::default().chunk_bytes] {
        let mut options = options(transport, Cache);
        options.chunk_bytes = chunk_bytes;
        options.verify = true;
        let client = node.connect(options).await;
        assert_eq!(client.transport(), transport);
        let edges = [1, 256, 4 * KIB, 32 * KIB, chunk_bytes, 2 * chunk_bytes, 3 * MIB];
        let lens: Vec<_> = edges.into_iter().flat_map(|edge| [edge - 1, edge, edge + 1]).collect();
        // These keys look like names for the chunks of `k`, and must not collide with that.
        let mut keys = keys("k:c", lens.len() - 1);
        keys.push("k".into());
        let contents: Vec<_> = keys.iter().zip(&lens).map(|(k, &len)| content(k, 1, len)).collect();
        let values: Vec<_> = contents.iter().map(Value::new).collect();
        client.batch_put(&keys, &values, PutOptions::default()).await.unwrap().check().unwrap();
        assert_eq!(listed_keys(&client).await.len(), keys.len());

        let fetched = client.batch_get(&keys).await.unwrap().check().unwrap();
        for ((key, expected), fetched) in keys.iter().zip(&contents).zip(fetched) {
            assert!(fetched.unwrap().bytes == *expected, "{} bytes", expected.len());
            let mut bytes = vec![0; expected.len()];
            let got = client.batch_get_into(&[key], &mut [Buffer::new(&mut bytes)]).await;
            assert!(got.unwrap().check().unwrap() == [OK] && bytes == *expected);
            assert_eq!(client.remove(key).await.unwrap(), OK);
            assert_eq!(client.remove(key).await.unwrap(), NotFound);
        }
        node.until("no page is left", |stats| stats.tiers[&Tier::Dram].used_bytes == 0).await;
    }
}

async fn a_put_and_a_get_may_split_a_value_into_different_segments(transport: Transport) {
    let node = Node::with_dram(16 * MIB).await;
    let client = node.cache(transport).await;
    // Every other page stays in use, so the value has to take several extents.
    let fillers = keys("filler", 4096);
    store(&client, &fillers, 1, 4 * KIB).await;
    let odd: Vec<_> = fillers.iter().step_by(2).collect();
    client.batch_remove(&odd).await.unwrap().check().unwrap();

    let source = content("k", 1, 5 * MIB);
    let mut target = vec![0; 5 * MIB];
    client.put("k", Value::from_segments(source.chunks(3001))).await.unwrap();
    let buffer = Buffer::from_segments(target.chunks_mut(777));
    client.batch_get_into(&["k"], &mut [buffer]).await.unwrap().check().unwrap();
    assert!(source == target);
    let view = client.batch_view(&["k"]).await.unwrap().check().unwrap().remove(0).unwrap();
    assert!(*view == source && !view.is_in_place());
    assert_holds(&client, &fillers.iter().skip(1).step_by(2).collect::<Vec<_>>(), 1).await;
}

async fn a_cache_keeps_the_first_value_and_a_retained_namespace_the_last(transport: Transport) {
    let node = Node::with_dram(16 * MIB).await;
    for (kind, again, winner) in [(Cache, Exists, 1), (Retained, OK, 2)] {
        let client = node.connect(options(transport, kind)).await;
        for len in [100, MIB] {
            let contents = [1, 2].map(|version| content("k", version, len));
            let values = contents.each_ref().map(Value::new);
            let put = client.batch_put(&["k", "k"], &values, PutOptions::default()).await;
            assert_eq!(put.unwrap().check().unwrap(), [OK, again]);
            assert_eq!(fetch(&client, &["k", "no", "k"]).await, [Some(winner), None, Some(winner)]);
            assert_eq!(store(&client, &["k"], 3, len).await, [again]);
            let removed = client.batch_remove(&["k", "k"]).await.unwrap().check().unwrap();
            assert_eq!(removed, [OK, NotFound]);
        }
    }
}

async fn a_buffer_is_usable_again_after_a_cancelled_get(transport: Transport) {
    let node = Node::with_dram(64 * MIB).await;
    let client = node.retained(transport).await;
    let len = large(transport).min(40 * MIB);
    store(&client, &["k"], 1, len).await;
    let mut memory = client.register(vec![0; len]).unwrap();
    let halves: [_; 2] = memory.segment_mut().split_at(len / 2).into();
    let mut buffers = [Buffer::from_segments(halves)];
    for mut polls in 1..6 {
        let mut get = std::pin::pin!(client.batch_get_into(&["k"], &mut buffers));
        std::future::poll_fn(|context| {
            polls -= 1;
            let has_ended = get.as_mut().poll(context).is_ready() || polls == 0;
            if has_ended { std::task::Poll::Ready(()) } else { std::task::Poll::Pending }
        })
        .await;
    }
    assert_eq!(client.batch_get_into(&["k"], &mut buffers).await.unwrap().check().unwrap(), [OK]);
    drop(buffers);
    assert_eq!(version_in("k", &memory.unregister()), 1);
}

async fn a_mismatch_leaves_the_buffer_untouched(transport: Transport) {
    let node = Node::with_dram(MIB).await;
    let client = node.cache(transport).await;
    let layout = |dtype| Layout::tensor(Framework::Torch, dtype, &[2, 1]).unwrap();
    let shaped = |shape: &[u64]| Layout::tensor(Framework::Numpy, "float32", shape).unwrap();
    client.put("typed", Value::new(&[1; 8]).with_layout(layout("float32"))).await.unwrap();
    client.put("plain", Value::new(&[1; 8])).await.unwrap();
    let stats = client.batch_stat(&["typed", "no"]).await.unwrap().check().unwrap();
    let mut expected = Stat::new(8, layout("float32"), Tier::Dram);
    expected.nodes = vec![node.address.to_string()];
    assert_eq!(stats, [Some(expected), None]);

    let cases = [
        ("typed", 7, Layout::default(), Err(Mismatch)),
        ("typed", 8, layout("int32"), Err(Mismatch)),
        ("typed", 8, layout("float32"), Ok(OK)),
        ("typed", 8, shaped(&[1, 2]), Err(Mismatch)),
        ("typed", 8, shaped(&[2]), Ok(OK)),
        ("typed", 8, Layout::default(), Ok(OK)),
        ("plain", 8, layout("int32"), Ok(OK)),
        ("no", 8, Layout::default(), Ok(NotFound)),
    ];
    let mut bytes = cases.each_ref().map(|case| vec![9; case.1]);
    let buffers = bytes.iter_mut().zip(&cases);
    let mut buffers: Vec<_> =
        buffers.map(|(bytes, case)| Buffer::new(bytes).with_layout(case.2.clone())).collect();
    let batch = client.batch_get_into(&cases.each_ref().map(|case| case.0), &mut buffers).await;
    drop(buffers);
    for ((result, bytes), case) in batch.unwrap().into_results().into_iter().zip(bytes).zip(cases) {
        assert_eq!((result, bytes), (case.3, vec![if case.3 == Ok(OK) { 1 } else { 9 }; case.1]));
    }
}

async fn eviction_is_lru_with_pins(transport: Transport) {
    let node = Node::start("dram = { capacity = '1MiB', max_objects = 2 }").await;
    let client = node.cache(transport).await;
    let get_then_put = async |accessed: &str, new: &str| {
        assert_holds(&client, &[accessed], 1).await;
        // Neither of these counts as an access, so they do not affect the eviction order.
        client.batch_exists(&["a", "b", "c"]).await.unwrap().check().unwrap();
        client.batch_stat(&["a", "b", "c"]).await.unwrap().check().unwrap();
        assert_eq!(store(&client, &[new], 1, 100).await, [OK]);
        listed_keys(&client).await
    };
    store(&client, &["a", "b"], 1, 100).await;
    assert_eq!(get_then_put("a", "c").await, ["a", "c"]);
    client.batch_pin(&["c"], MINUTE).await.unwrap().check().unwrap();
    assert_eq!(get_then_put("a", "b").await, ["b", "c"]);
    client.batch_unpin(&["c"]).await.unwrap().check().unwrap();
    assert_eq!(get_then_put("b", "a").await, ["a", "b"]);
}

async fn a_full_store_refuses_and_loses_nothing(transport: Transport) {
    let node = Node::with_dram(2 * MIB + 4 * KIB).await;
    let cache = node.cache(transport).await;
    let retained = node.retained(transport).await;
    store(&cache, &["pinned"], 1, MIB).await;
    cache.batch_pin(&["pinned"], MINUTE).await.unwrap().check().unwrap();
    assert_eq!(store(&retained, &["kept", "more", "kept"], 1, MIB).await, [OK, Full, Full]);

    let large = content("large", 1, MIB);
    let small = content("small", 1, 10);
    let values = [Value::new(&large), Value::new(&small)];
    let batch = cache.batch_put(&["large", "small"], &values, PutOptions::default()).await.unwrap();
    assert_eq!(batch.results(), [Err(Full), Ok(OK)]);
    assert!(batch.check().unwrap_err().to_string().contains("1 of 2 keys failed"));
    assert_holds(&cache, &["pinned", "small"], 1).await;
    assert_holds(&retained, &["kept"], 1).await;
}

async fn too_large_needs_no_answer_from_the_node(transport: Transport) {
    let node = Node::with_dram(MIB).await;
    let client = node.cache(transport).await;
    assert_eq!(store(&client, &["whole"], 1, MIB).await, [OK]);
    node.pause().await;
    assert_eq!(store(&client, &["over"], 1, MIB + 1).await, [TooLarge]);
    node.resume();
    assert_holds(&client, &["whole"], 1).await;
}

async fn a_batch_larger_than_the_store_moves_in_windows(transport: Transport) {
    let node = Node::with_dram(8 * MIB).await;
    let client = node.cache(transport).await;
    let keys = keys("k", 100);
    assert_eq!(store(&client, &keys, 1, 256 * KIB).await, [OK; 100]);
    // The head stays, but for the room that the last window took. A window has up to four values.
    let found = fetch(&client, &keys).await;
    assert_eq!((&found[..28], found.iter().flatten().count()), (&[Some(1); 28][..], 32));
}

async fn small_budgets_keep_the_order_of_results_and_repeats(transport: Transport) {
    let node = Node::with_dram(16 * MIB).await;
    let mut options = options(transport, Retained);
    options.request_bytes = 1024;
    options.request_items = 3;
    options.in_flight_bytes = 4096;
    let client = node.connect(options).await;
    for distinct in [300, 7] {
        let mut rng = fastrand::Rng::with_seed(distinct);
        let keys: Vec<_> = (0..300).map(|index| (index % distinct).to_string()).collect();
        let contents: Vec<_> =
            keys.iter().zip(0..).map(|(key, at)| content(key, at, rng.usize(4..2000))).collect();
        let values: Vec<_> = contents.iter().map(Value::new).collect();
        client.batch_put(&keys, &values, PutOptions::default()).await.unwrap().check().unwrap();
        let last = |key| keys.iter().rposition(|other| other == key).map(|at| at as u32);
        assert_eq!(fetch(&client, &keys).await, keys.iter().map(last).collect::<Vec<_>>());
    }
}

async fn match_prefix_pins_exactly_the_leading_keys(transport: Transport) {
    let node = Node::with_dram(MIB).await;
    let client = node.cache(transport).await;
    let other = node.cache(transport).await;
    store(&client, &["a", "b", "d"], 1, 4 * KIB).await;
    let prompt = ["a", "b", "c", "d"];
    assert_eq!(client.match_prefix(&prompt, None).await.unwrap(), 2);
    assert_eq!(node.stats().pinned_bytes, 0);
    assert_eq!(client.match_prefix(&prompt, Some(MINUTE)).await.unwrap(), 2);
    assert_eq!(client.match_prefix(&prompt[..1], Some(MINUTE)).await.unwrap(), 1);
    let pins: Vec<_> = client.list_keys("").await.unwrap().iter().map(|info| info.pins).collect();
    assert_eq!(pins, [2, 1, 0]);
    assert_eq!(other.batch_unpin(&["a"]).await.unwrap().check().unwrap(), [NotFound]);
    let unpinned = client.batch_unpin(&["a", "a", "a", "d"]).await.unwrap().check().unwrap();
    assert_eq!(unpinned, [OK, OK, NotFound, NotFound]);
    assert_eq!(node.stats().pinned_bytes, 4096);
    // The missing key and the present one after it are sent in different requests.
    let mut long = vec!["c"; limits::MAX_REQUEST_KEYS];
    long.push("d");
    client.batch_pin(&["d"], Duration::from_millis(200)).await.unwrap().check().unwrap();
    assert_eq!(client.match_prefix(&long, Some(60 * MINUTE)).await.unwrap(), 0);
    node.until("only the brief pin was left on d", |stats| stats.pinned_bytes == 4096).await;
    drop(client);
    node.until("the pins have ended with their client", |stats| stats.pinned_bytes == 0).await;
}

async fn values_and_pins_expire(transport: Transport) {
    let node = Node::with_dram(MIB).await;
    let client = node.retained(transport).await;
    let brief = Duration::from_millis(20);
    for (key, ttl) in [("brief", brief), ("lasting", 60 * MINUTE)] {
        let options = PutOptions::default().ttl(ttl);
        client.batch_put(&[key], &[Value::new(b"x")], options).await.unwrap().check().unwrap();
    }
    assert_eq!(client.batch_pin(&["lasting"], brief).await.unwrap().check().unwrap(), [OK]);
    node.until("both have expired", |s| s.counters.expirations == 1 && s.pinned_bytes == 0).await;
    assert_eq!(listed_keys(&client).await, ["lasting"]);
}

async fn views_outlive_their_key_and_their_client(transport: Transport) {
    let node = Node::with_dram(8 * MIB).await;
    let client = node.retained(transport).await;
    let other = node.cache(transport).await;
    store(&client, &["k"], 1, MIB).await;
    let mut views = client.batch_view(&["no", "k"]).await.unwrap().check().unwrap();
    let view = views.pop().flatten().unwrap();
    assert!(views[0].is_none() && view.is_in_place() == (transport == Transport::Shm));
    assert_eq!(client.remove("k").await.unwrap(), OK);
    drop(client);
    assert_eq!(store(&other, &keys("k", 16), 2, MIB).await, [OK; 16]);
    assert_eq!(version_in("k", &view), 1);
    drop(view);
    node.until("the view's pages are free", |stats| stats.in_flight_bytes == 0).await;
}

async fn namespaces_are_listed_cleared_and_dropped(transport: Transport) {
    let node = Node::with_dram(4 * MIB).await;
    let cache = node.cache(transport).await;
    let retained = node.retained(transport).await;
    store(&cache, &keys("k", 1000), 1, 10).await;
    store(&retained, &["k1"], 2, 10).await;
    assert_eq!(cache.list_keys("k1").await.unwrap().len(), 111);
    cache.clear().await.unwrap();
    assert_eq!((listed_keys(&cache).await.len(), node.stats().tiers[&Tier::Dram].objects), (0, 1));
    assert_holds(&retained, &["k1"], 2).await;

    let mut conflicting = options(transport, Cache);
    conflicting.namespace = "retained".into();
    let refused = Client::connect(&[node.address.to_string()], conflicting.clone()).await;
    assert!(refused.unwrap_err().to_string().contains("exists as a retained namespace"));
    let mut undecided = conflicting.clone();
    undecided.kind = None;
    assert_eq!(node.connect(undecided).await.kind(), Retained);

    retained.drop_namespace().await.unwrap();
    assert_eq!(fetch(&node.connect(conflicting).await, &["k1"]).await, [None]);
    assert!(matches!(retained.put("k", Value::new(b"x")).await, Err(Error::Refused(_))));
}

async fn the_largest_batch_and_the_longest_keys_work(transport: Transport) {
    let node = Node::with_dram(MIB).await;
    let client = node.cache(transport).await;
    let long: Vec<_> = (0..2000).map(|index| format!("{index:1024}")).collect();
    assert_eq!(store(&client, &long, 1, 4).await, [OK; 2000]);
    assert_holds(&client, &long, 1).await;

    let mut many = vec!["no"; limits::MAX_BATCH_KEYS];
    many[777_777] = &long[0];
    let found = client.batch_exists(&many).await.unwrap().check().unwrap();
    assert!(found[777_777] && found.iter().filter(|found| **found).count() == 1);
    assert!(client.batch_exists(&many[..0]).await.unwrap().check().unwrap().is_empty());
    many.push("no");
    assert!(matches!(client.batch_exists(&many).await, Err(Error::Invalid(_))));
}

#[tokio::test]
async fn auto_takes_shared_memory_only_if_the_socket_opens() {
    let node = Node::start("dram.capacity = '1M'\nrdma.enabled = false").await;
    assert_eq!(node.cache(Transport::Auto).await.transport(), Transport::Shm);
    node.hide_socket();
    assert_eq!(node.cache(Transport::Auto).await.transport(), Transport::Tcp);
    let error = Client::connect(&[node.address.to_string()], options(Transport::Shm, Cache)).await;
    assert!(error.unwrap_err().to_string().contains("node.socket_dir"));
}

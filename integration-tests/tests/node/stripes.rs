//! Large payloads, which go over several TCP connections at once.

use tensortier_client::NamespaceKind::{Cache, Retained};
use tensortier_client::*;
use tensortier_common::wire::{GetItem, Reply, Request, Route};
use tensortier_integration_tests::*;
use tensortier_transport::Link;

transport_tests!(
    striped: values_of_any_size_and_shape_arrive_whole,
    a_node_that_is_short_of_connections_grants_no_stripes,
    a_call_outlives_the_loss_of_its_stripes,
    a_put_waits_for_a_slow_link_while_its_sockets_are_full,
    a_cancelled_put_stores_nothing_that_its_buffer_holds_later,
);

/// The stripes of a stream within one host, of which there is one for each thread.
fn stripe_count() -> u64 {
    tensortier_platform::parallel::max_threads().clamp(2, 8) as u64
}

async fn values_of_any_size_and_shape_arrive_whole(transport: Transport) {
    let node = Node::with_dram(16 * MIB).await;
    let client = node.retained(transport).await;
    store(&client, &["small"], 1, MIB / 2).await;
    let unstriped = node.stats().connections;
    let mut rng = fastrand::Rng::with_seed(5);
    for version in 0..12 {
        // Together they are larger than one window of this node.
        let lens = [0, 1, MIB, rng.usize(..3 * MIB), rng.usize(..100), rng.usize(..2 * MIB)];
        let names = keys("k", lens.len());
        let sent: Vec<_> =
            names.iter().zip(lens).map(|(it, len)| noise(it, version, len)).collect();
        let piece = rng.usize(100..200 * KIB);
        let values: Vec<_> = sent
            .iter()
            .map(|it| Value::from_segments(it.chunks(piece).map(Segment::from)))
            .collect();
        client.batch_put(&names, &values, PutOptions::default()).await.unwrap().check().unwrap();

        let mut received = lens.map(|len| vec![0; len]);
        let piece = rng.usize(100..200 * KIB);
        let mut buffers: Vec<_> = received
            .iter_mut()
            .map(|it| Buffer::from_segments(it.chunks_mut(piece).map(SegmentMut::from)))
            .collect();
        client.batch_get_into(&names, &mut buffers).await.unwrap().check().unwrap();
        drop(buffers);
        assert!(received[..] == sent[..]);
        let allocated = client.batch_get(&names).await.unwrap().check().unwrap();
        assert!(allocated.into_iter().map(|it| it.unwrap().bytes).eq(sent.clone()));
    }
    assert_eq!(node.stats().connections, unstriped + stripe_count());
    client.close();
    node.until("the stripes have closed", |stats| stats.connections == 0).await;
}

async fn a_node_that_is_short_of_connections_grants_no_stripes(transport: Transport) {
    let node = Node::start("dram.capacity = '8M'\nnode.max_connections = 3").await;
    let client = node.cache(transport).await;
    assert_eq!(store(&client, &["k"], 1, 3 * MIB).await, [Status::Ok]);
    assert_holds(&client, &["k"], 1).await;
    assert_eq!(node.stats().connections, 2);
}

async fn a_call_outlives_the_loss_of_its_stripes(transport: Transport) {
    let node = Node::with_dram(64 * MIB).await;
    let relay = Relay::to(node.address).await;
    let client = relay.connect(options(transport, Retained)).await;
    let names = keys("k", 4);
    for (version, direction) in [(1, Direction::ToNode), (2, Direction::ToClient)] {
        let passed = relay.bytes();
        relay.allow(direction, 3 * MIB);
        let calls = async {
            assert_eq!(store(&client, &names, version, 2 * MIB).await, [Status::Ok; 4]);
            assert_holds(&client, &names, version).await;
        };
        let cut = async {
            let before_cut = if version == 1 { 3 * MIB } else { 11 * MIB };
            eventually("the call has stalled", async || relay.bytes() >= passed + before_cut).await;
            relay.cut();
            relay.open();
        };
        tokio::join!(calls, cut);
    }
}

async fn a_put_waits_for_a_slow_link_while_its_sockets_are_full(transport: Transport) {
    let node = Node::with_dram(256 * MIB).await;
    let relay = Relay::to(node.address).await;
    let mut options = options(transport, Retained);
    options.timeout = 2 * SHORT;
    let client = relay.connect(options).await;
    store(&client, &["opens the stripes"], 1, MIB).await;
    let bytes = content("k", 1, 48 * MIB);
    // This rate frees too little of any socket's buffer for the kernel to wake the sender in time.
    let trickle = async {
        let mut ticks = tokio::time::interval(SHORT / 4);
        for _ in 0..20 {
            relay.allow(Direction::ToNode, 32 * KIB);
            ticks.tick().await;
        }
        relay.open();
    };
    assert_eq!(tokio::join!(trickle, client.put("k", Value::new(&bytes))).1.unwrap(), Status::Ok);
}

async fn a_cancelled_put_stores_nothing_that_its_buffer_holds_later(transport: Transport) {
    let node = Node::with_dram(16 * MIB).await;
    let relay = Relay::to(node.address).await;
    let client = relay.connect(options(transport, Cache)).await;
    store(&client, &["opens the stripes"], 1, MIB).await;
    let mut bytes = content("k", 1, 2 * MIB);
    relay.allow(Direction::ToNode, 100 * KIB);
    assert!(client.with_deadline(SHORT).put("k", Value::new(&bytes)).await.is_err());
    bytes.fill(0);
    relay.open();
    node.until("the put has ended", |stats| stats.in_flight_bytes == 0).await;
    assert!(matches!(fetch(&client, &["k"]).await[..], [None | Some(1)]));
}

#[tokio::test]
async fn a_stripe_joins_only_a_free_place_of_a_stream_with_its_ticket_and_transport() {
    let node = Node::with_dram(4 * MIB).await;
    store(&node.cache(Transport::Shm).await, &["k"], 1, MIB).await;
    let open = async |transport| {
        Link::connect(&connect_options(&node, transport), &hello(Cache)).await.unwrap().1
    };
    let mut stream = open(Transport::Tls).await;
    stream.sender.send(&Request::OpenStripes(2)).await.unwrap();
    let Ok(Reply::Stripes { ticket, count: 2 }) = stream.receiver.reply().await else { panic!() };
    let mut stripes = Vec::new();
    for (transport, ticket, index, joins) in [
        (Transport::Tls, ticket ^ 1, 0, false),
        (Transport::Tcp, ticket, 0, false),
        (Transport::Tls, ticket, 2, false),
        (Transport::Tls, ticket, 0, true),
        (Transport::Tls, ticket, 0, false),
    ] {
        let mut stripe = open(transport).await;
        stripe.sender.send(&Request::JoinStripes { ticket, index }).await.unwrap();
        assert_eq!(stripe.receiver.reply().await.is_ok(), joins);
        stripes.push(stripe);
    }

    // The second stripe has never joined.
    let get = Request::Get { route: Route::Striped, view: false, items: vec![GetItem::any(b"k")] };
    stream.sender.send(&get).await.unwrap();
    assert!(matches!(stream.receiver.reply().await, Ok(Reply::Values(_))));
    let error = stream.receiver.reply().await.unwrap_err().to_string();
    assert!(error.contains("the number of stripes"), "{error}");
}

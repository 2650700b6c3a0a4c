//! Idle, slow and half-open connections, up to the limits and past them.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::process::Command;
use std::sync::Arc;
use tensortier_client::NamespaceKind::Cache;
use tensortier_client::{Client, Status, Transport};
use tensortier_common::wire::{self, Hello};
use tensortier_integration_tests::*;
use tensortier_transport::{Link, MAX_PENDING_HANDSHAKES};

transport_tests!(idle_clients_make_room_and_lose_nothing);

/// Opens connections that never finish a request. A third send nothing, and the others send
/// `partial_request`. A few of those then close their sending side.
fn open_stalled(address: SocketAddr, count: usize, partial_request: &[u8]) -> Vec<TcpStream> {
    let files = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files }).unwrap();
    let connect = |number| {
        let mut stream = TcpStream::connect(address).unwrap();
        if number % 3 > 0 {
            stream.write_all(partial_request).unwrap();
        }
        if number % 30 == 2 {
            let _ = stream.shutdown(Shutdown::Write);
        }
        stream
    };
    (0..count).map(connect).collect()
}

async fn assert_serves(node: &Node) {
    for transport in [Transport::Shm, Transport::Tcp, Transport::Tls, Transport::Quic] {
        let client = node.cache(transport).await;
        let key = [transport.name()];
        assert!(!store(&client, &key, 1, 100 * KIB).await[0].is_failure());
        assert_holds(&client, &key, 1).await;
    }
    assert_eq!(["/healthz", "/readyz"].map(|path| node.http_get(path, "").0), [200; 2]);
}

async fn assert_serves_beside_stalled_connections(node: &Node, streams: usize, requests: usize) {
    let half_a_hello = [&wire::preamble()[..], &[200, 0, 0, 0, 1]].concat();
    let start_of_a_tls_handshake = [0x16, 3, 1, 2, 0, 1];
    let mut stalled = [
        open_stalled(node.address, streams / 2, &half_a_hello),
        open_stalled(node.address, streams / 2, &start_of_a_tls_handshake),
        open_stalled(node.admin, requests, b"GET /healthz HTTP/1.1\r\nHost: "),
        open_stalled(
            node.admin,
            requests,
            b"POST /v1/config/validate HTTP/1.1\r\nContent-Length: 9\r\n\r\n[",
        ),
    ];
    assert_serves(node).await;
    for oldest in stalled.iter_mut().map(|streams| &mut streams[0]) {
        oldest.set_read_timeout(Some(MINUTE)).unwrap();
        oldest.read_to_end(&mut Vec::new()).unwrap();
    }
}

#[tokio::test]
async fn stalled_connections_past_every_limit_block_no_client_and_no_health_check() {
    let node = Node::start("dram.capacity = '4M'\nnode.max_connections = 16").await;
    assert_serves_beside_stalled_connections(&node, MAX_PENDING_HANDSHAKES + 300, 400).await;
}

#[tokio::test]
async fn stalled_connections_cannot_take_all_descriptors() {
    let mut node = Node::with_dram(4 * MIB).await;
    node.kill();
    let unlimited = serve(node.dir(), node.address, node.admin);
    let mut limited = Command::new("prlimit");
    limited.arg("--nofile=256").arg(unlimited.get_program()).args(unlimited.get_args());
    *node = Process::ready(limited.env_clear()).await;
    assert!(node.log().contains("allows 144 of node.max_connections"));
    assert_serves_beside_stalled_connections(&node, 600, 300).await;
    assert!(!node.log().contains("cannot accept"));
}

#[tokio::test]
async fn quic_connections_without_a_stream_stop_no_client() {
    let dir = tempfile::tempdir().unwrap();
    let made = rcgen::generate_simple_self_signed([free_address().ip().to_string()]).unwrap();
    std::fs::write(dir.path().join("pem"), made.cert.pem() + &made.signing_key.serialize_pem())
        .unwrap();
    let config = "dram.capacity = '1M'\nnode.max_connections = 4\nsecurity = { tls_cert = 'pem', tls_key = 'pem' }";
    let node = Node::start_in(dir, config).await;
    let mut trusting = options(Transport::Quic, Cache);
    trusting.ca_file = Some(node.path("pem"));
    let early = node.connect(trusting.clone()).await;
    store(&early, &["k"], 1, 9).await;
    early.batch_pin(&["k"], 10 * MINUTE).await.unwrap().check().unwrap();

    let mut roots = rustls::RootCertStore::empty();
    roots.add(made.cert.der().clone()).unwrap();
    #[allow(deprecated, reason = "it is the provider that the node uses")]
    let tls = rustls::ClientConfig::builder_with_provider(
        rustls::crypto::ring::default_provider().into(),
    );
    let tls = tls.with_safe_default_protocol_versions().unwrap();
    let mut tls = tls.with_root_certificates(roots).with_no_client_auth();
    tls.alpn_protocols = vec![b"tensortier".into()];
    let tls = quinn::crypto::rustls::QuicClientConfig::try_from(tls).unwrap();
    let mut endpoint = quinn::Endpoint::client(free_address()).unwrap();
    endpoint.set_default_client_config(quinn::ClientConfig::new(Arc::new(tls)));
    let mut idle = Vec::new();
    let host = node.address.ip().to_string();
    for _ in 0..MAX_PENDING_HANDSHAKES + 10 {
        idle.push(endpoint.connect(node.address, &host).unwrap().await.unwrap());
    }

    assert!(matches!(idle[0].closed().await, quinn::ConnectionError::ApplicationClosed(_)));
    assert_holds(&node.connect(trusting).await, &["k"], 1).await;
    assert!(early.node_stats().await.unwrap().pinned_bytes > 0, "a connection in use was closed");
}

async fn idle_clients_make_room_and_lose_nothing(transport: Transport) {
    let node = Node::start("dram.capacity = '4M'\nnode.max_connections = 6").await;
    let pinning = node.cache(transport).await;
    store(&pinning, &["pinned"], 1, 9).await;
    pinning.batch_pin(&["pinned"], 10 * MINUTE).await.unwrap().check().unwrap();
    let mut clients = Vec::new();
    for key in keys("k", 4) {
        clients.push(node.retained(transport).await);
        assert_eq!(store(clients.last().unwrap(), &[key], 1, 100 * KIB).await, [Status::Ok]);
    }
    assert_eq!(store(&clients[0], &keys("k", 1), 2, 100 * KIB).await, [Status::Ok]);
    assert_holds(&clients[1], &keys("k", 1), 2).await;
    let stats = node.stats();
    assert!(stats.pinned_bytes > 0 && stats.connections <= 6, "{stats:?}");
}

#[tokio::test]
async fn clients_with_pins_or_views_are_not_disconnected_to_make_room() {
    let node = Node::start("dram.capacity = '4M'\nnode.max_connections = 4").await;
    let viewing = node.cache(Transport::Shm).await;
    let pinning = node.cache(Transport::Tcp).await;
    store(&viewing, &["k"], 1, 100 * KIB).await;
    let views = viewing.batch_view(&["k"]).await.unwrap();
    pinning.batch_pin(&["k"], 10 * MINUTE).await.unwrap().check().unwrap();
    let connect =
        async || Client::connect(&[node.address.to_string()], options(Transport::Tcp, Cache)).await;
    assert!(connect().await.unwrap_err().to_string().contains("node.max_connections is 4"));
    drop(views);
    eventually("there is room", async || connect().await.is_ok()).await;
}

/// A view lasts as long as its session. In a session that lacks the client's first stream, it would
/// lose its pages as soon as its call had ended.
#[tokio::test]
async fn a_later_stream_joins_the_session_of_the_first_or_none() {
    let node = Node::start("dram.capacity = '1M'\nnode.max_connections = 2").await;
    let connect_options = connect_options(&node, Transport::Shm);
    let hello = hello(Cache);
    let (link, mut first) = Link::connect(&connect_options, &hello).await.unwrap();
    let later = Hello { session: Some(link.welcome().session), ..hello.clone() };
    let second = link.open_stream(&later).await.unwrap();
    drop(node.cache(Transport::Tcp).await);
    first.receiver.closed().await;
    assert!(link.open_stream(&later).await.is_err());
    let _anew = Link::connect(&connect_options, &hello).await.unwrap();
    assert!(link.open_stream(&later).await.is_err() && second.is_closed());
}

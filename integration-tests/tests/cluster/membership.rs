//! How a node joins a cluster, and when it is refused.

use futures_util::future::join_all;
use std::fs;
use tensortier_client::NamespaceKind::Retained;
use tensortier_client::*;
use tensortier_integration_tests::*;

/// The configuration of a node on this etcd, followed by the lines `rest`.
fn member(etcd: &Etcd, rest: &str) -> String {
    format!(
        "dram.capacity = '4M'\ncluster.lease = 2\ncluster.etcd = 'http://{}'\n{rest}",
        etcd.address
    )
}

fn spawn(config: &str) -> Node {
    Node::spawn(tempfile::tempdir().unwrap(), free_address(), config)
}

/// A directory with `cert` and `key`, for this process's address.
fn certificate() -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    let made = rcgen::generate_simple_self_signed([free_address().ip().to_string()]).unwrap();
    fs::write(dir.path().join("cert"), made.cert.pem()).unwrap();
    fs::write(dir.path().join("key"), made.signing_key.serialize_pem()).unwrap();
    dir
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_node_waits_for_etcd_and_a_second_with_its_id_is_refused() {
    let mut etcd = Etcd::start().await;
    etcd.process.kill();
    let mut node = spawn(&member(&etcd, "node.id = 'a'"));
    node.until_logged("cannot use etcd").await;
    assert_eq!(["/healthz", "/readyz"].map(|path| node.http_get(path, "").0), [200, 503]);
    let refused = Client::connect(&[node.address.to_string()], Options::default()).await;
    assert!(refused.unwrap_err().to_string().contains("has not joined"));
    etcd.restart().await;
    node.until_logged("ready").await;

    // With fewer nodes than replicas, writes go on and the shortfall shows.
    let client = node.retained(Transport::Auto).await;
    assert_eq!(store(&client, &["k"], 1, 10).await, [Status::Ok]);
    assert_eq!(client.cluster().await.unwrap().under_replicated_slots, 4096);
    assert!(client.drain("a").await.unwrap_err().to_string().contains("no other node"));

    let mut duplicate = spawn(&member(&etcd, "node.id = 'a'"));
    assert_eq!(duplicate.exit().await.code(), Some(1));
    assert!(duplicate.log().contains("its own node.id"));
    assert_holds(&client, &["k"], 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_full_etcd_keeps_its_members_and_admits_more_once_it_has_room() {
    let etcd = Etcd::spawn("http", &[format!("--quota-backend-bytes={MIB}")]);
    etcd.until_healthy().await;
    let node = Node::start(&member(&etcd, "")).await;
    let client = node.retained(Transport::Auto).await;
    let filler = "x".repeat(100 * KIB);
    eventually("etcd is full", async || !etcd.try_ctl(&["put", "k", &filler]).status.success())
        .await;

    let mut late = spawn(&member(&etcd, ""));
    late.until_logged("database space exceeded").await;
    assert_eq!(store(&client, &["k"], 1, 10).await, [Status::Ok]);

    let deleted = etcd.ctl(&["del", "k", "--write-out=json"]);
    let deleted: serde_json::Value = serde_json::from_str(&deleted).unwrap();
    etcd.ctl(&["compact", "--physical", &deleted["header"]["revision"].to_string()]);
    etcd.ctl(&["defrag"]);
    etcd.ctl(&["alarm", "disarm"]);
    late.until_logged("ready").await;
    assert_holds(&client, &["k"], 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn files_of_another_cluster_or_of_none_are_refused_and_kept() {
    let first = Etcd::start().await;
    let second = Etcd::start().await;
    let files = "file.paths = 'data'\nfile.capacity = '4M'";
    let _founder = Node::start(&member(&second, "")).await;
    for (own, cause) in [
        (member(&first, files), "has the identity"),
        (format!("dram.capacity = '4M'\n{files}"), "in no cluster"),
    ] {
        let mut node = Node::start(&own).await;
        store(&node.retained(Transport::Auto).await, &["k"], 1, 10).await;
        assert!(node.terminate().await.success());
        node.configure(&member(&second, files));
        assert!(node.refusal().await.contains(cause));
        node.configure(&own);
        node.restart().await;
        assert_holds(&node.retained(Transport::Auto).await, &["k"], 1).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn clients_use_the_advertised_address() {
    let etcd = Etcd::start().await;
    let seed = Node::start(&member(&etcd, "cluster.replicas = 1")).await;
    let bound = free_address();
    let forwarded = Relay::to(bound).await;
    let config = member(
        &etcd,
        &format!(
            "cluster.replicas = 1\nnode.advertise = '{}'\nnode.peer_address = '{bound}'",
            forwarded.address
        ),
    );
    let mut node = Node::spawn(tempfile::tempdir().unwrap(), bound, &config);
    node.until_logged("ready").await;
    let client = seed.connect(short_timeout_options(Transport::Tcp, NamespaceKind::Cache)).await;
    let keys = keys("k", 100);
    store(&node.cache(Transport::Tcp).await, &keys, 1, 10).await;
    eventually("it reads the keys", async || !fetch(&client, &keys[..50]).await.contains(&None))
        .await;
    forwarded.allow(Direction::ToNode, 0);
    assert!(
        fetch(&client, &keys[50..]).await.contains(&None),
        "it went past the forwarded address"
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn etcd_and_peers_take_tls_a_password_and_a_token() {
    let dir = certificate();
    let path = |name: &str| dir.path().join(name).display().to_string();
    fs::write(path("secret"), "s3cret\r\n").unwrap();
    let mut etcd = Etcd::spawn(
        "https",
        &[
            format!("--cert-file={}", path("cert")),
            format!("--key-file={}", path("key")),
            "--bcrypt-cost=4".into(),
        ],
    );
    etcd.access.push(format!("--cacert={}", path("cert")));
    etcd.until_healthy().await;
    etcd.ctl(&["user", "add", "root:s3cret"]);
    etcd.ctl(&["auth", "enable"]);
    let [cert, key, secret] = ["cert", "key", "secret"].map(path);
    let config = format!(
        "dram.capacity = '4M'\nsecurity = {{ tls_cert = '{cert}', tls_key = '{key}', ca_file = '{cert}', client_ca_file = '{cert}', token_file = '{secret}' }}\n\
         cluster = {{ etcd = ['https://{}', 'https://{}'], ca_file = '{cert}', user = 'root', password_file = '{secret}' }}",
        free_address(),
        etcd.address,
    );
    let nodes = [Node::start(&config).await, Node::start(&config).await];
    let mut options = options(Transport::Quic, Retained);
    options.token = Some("s3cret".into());
    options.ca_file = Some(cert.clone().into());
    options.cert_file = Some(cert.into());
    options.key_file = Some(key.into());
    let client = nodes[0].connect(options).await;
    assert_eq!(store(&client, &keys("k", 20), 1, MIB / 20).await, [Status::Ok; 20]);
    eventually("both have every slot", async || {
        client.cluster().await.unwrap().under_replicated_slots == 0
    })
    .await;
    assert!(!nodes[0].log().contains("s3cret"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn more_writes_than_a_peer_has_quic_streams_are_queued() {
    let etcd = Etcd::start().await;
    let dir = certificate();
    let [cert, key] = ["cert", "key"].map(|name| dir.path().join(name));
    let config = format!(
        "dram.capacity = '32M'\ncluster = {{ etcd = 'http://{}', lease = 60 }}\n\
         security = {{ tls_cert = {cert:?}, tls_key = {key:?}, ca_file = {cert:?} }}",
        etcd.address
    );
    let primary = Node::start(&config).await;
    let backup = Node::start(&config).await;
    let mut options = options(Transport::Shm, Retained);
    options.ca_file = Some(cert);
    let clients = join_all((0..8).map(|_| primary.connect(options.clone()))).await;
    let observer = primary.connect(options).await;
    eventually("both have every slot", async || {
        observer.cluster().await.unwrap().under_replicated_slots == 0
    })
    .await;

    backup.pause().await;
    let keys = keys("k", 64 * clients.len());
    let puts = keys.chunks(1).zip(clients.iter().cycle());
    let puts = join_all(puts.map(|(key, client)| store(client, key, 1, 4 * KIB)));
    // A connection has 160 streams.
    let puts =
        start_until(puts, &observer, |stats| stats.in_flight_bytes > 200 * 4 * KIB as u64).await;
    backup.resume();
    assert_eq!(puts.await, vec![[Status::Ok]; keys.len()]);
    assert!(!primary.log().contains("cannot reach a peer"), "{}", primary.log());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_admin_port_of_any_node_clears_and_deletes_on_all() {
    let cluster = Cluster::start(2, "").await;
    for kind in [NamespaceKind::Cache, Retained] {
        let client = cluster.connect(options(Transport::Tcp, kind)).await;
        let keys = keys("k", 20);
        for (node, request) in
            ["POST /v1/namespaces/{}/clear", "DELETE /v1/namespaces/{}"].iter().enumerate()
        {
            assert_eq!(store(&client, &keys, 1, 9).await, [Status::Ok; 20]);
            assert_eq!(
                cluster.nodes[node].rest(&request.replace("{}", &kind.to_string()), "").0,
                200
            );
            assert!(cluster.nodes.iter().all(|node| {
                let listed = node.rest(&format!("GET /v1/namespaces/{kind}/keys"), "");
                listed.0 == 404 || listed.1["keys"] == serde_json::json!([])
            }));
        }
    }
}

//! Clients that were given a DNS name, whose nodes stall, restart and change their addresses.

use std::net::SocketAddr;
use std::process::Command;
use tensortier_client::NamespaceKind::{Cache, Retained};
use tensortier_client::*;
use tensortier_integration_tests::*;

const NAME: &str = "store.test:7400";
const INSIDE: &str = "TENSORTIER_TEST_OWN_HOSTS";

/// Runs the calling test again in a process with a network and an `/etc/hosts` of its own. It
/// returns true in that process, and false in the original one once the other has passed.
fn has_own_hosts() -> bool {
    if std::env::var_os(INSIDE).is_some() {
        return true;
    }
    let hosts = tempfile::NamedTempFile::new().unwrap();
    let script = r#"ip link set lo up && mount --bind "$0" /etc/hosts && exec "$@""#;
    let mut again = Command::new("unshare");
    again.args(["--map-root-user", "--mount", "--net", "sh", "-c", script]).arg(hosts.path());
    again.arg(std::env::current_exe().unwrap()).env(INSIDE, "1");
    let output = again.args(["--exact", std::thread::current().name().unwrap()]).output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(said.contains("1 passed"), "{said}");
    false
}

fn address(host: u8) -> SocketAddr {
    ([127, 0, 1, host], 7400).into()
}

fn resolve_to(hosts: &[u8]) {
    let lines = hosts.iter().map(|&host| format!("{} store.test\n", address(host).ip()));
    std::fs::write("/etc/hosts", lines.collect::<String>()).unwrap();
}

/// Starts three nodes with file tiers, at the addresses of the hosts 1 to 3.
async fn start(etcd: &Etcd, lease: &str) -> Vec<Node> {
    let mut nodes = Vec::new();
    for host in 1..=3 {
        let cluster =
            format!("cluster = {{ etcd = 'http://{}', lease = '{lease}' }}", etcd.address);
        let config = format!("node.id = 'n{host}'\ndram.capacity = '16M'\n{FILES}\n{cluster}");
        nodes.push(Node::spawn(tempfile::tempdir().unwrap(), address(host), &config));
    }
    until_ready(&mut nodes).await;
    nodes
}

async fn until_ready(nodes: &mut [Node]) {
    for node in &mut *nodes {
        node.until_logged("ready").await;
    }
    for node in nodes {
        eventually("the cluster has settled", async || {
            let report: ClusterReport =
                serde_json::from_str(&node.http_get("/v1/cluster", "").1).unwrap();
            let up = report.nodes.iter().filter(|node| node.state == NodeState::Up).count();
            (up, report.moving_slots + report.unavailable_slots) == (3, 0)
        })
        .await;
    }
}

/// Restarts the nodes at the addresses of `hosts`, and makes the name resolve to those.
async fn move_to(nodes: &mut [Node], hosts: [u8; 3]) {
    nodes.iter().for_each(|node| node.signal(rustix::process::Signal::TERM));
    for node in &mut *nodes {
        node.exit().await;
    }
    for (node, host) in nodes.iter_mut().zip(hosts) {
        node.address = address(host);
        node.respawn();
    }
    resolve_to(&hosts);
    until_ready(nodes).await;
}

async fn connect(options: Options) -> Client {
    Client::connect(&[NAME], options).await.unwrap()
}

async fn until_client_finds(client: &Client, keys: &[String], version: u32) {
    let holds = async || {
        let found = client.batch_exists(keys).await.and_then(Batch::check);
        found.is_ok_and(|found| !found.contains(&false))
    };
    eventually("the client finds its keys", holds).await;
    assert_holds(client, keys, version).await;
}

#[tokio::test]
async fn another_node_of_the_name_is_not_taken_for_the_one_that_stalls() {
    if !has_own_hosts() {
        return;
    }
    let etcd = Etcd::start().await;
    let nodes = start(&etcd, "1m").await;
    resolve_to(&[1]);
    let keys = keys("k", 90);
    let mut clients = Vec::new();
    for kind in [Cache, Retained] {
        let mut options = options(Transport::Tcp, kind);
        options.timeout = 4 * SHORT;
        let client = clients.push_mut(connect(options).await);
        assert_eq!(store(client, &keys, 1, KIB).await, [Status::Ok; 90]);
    }
    resolve_to(&[1, 2, 3]);
    nodes[0].pause().await;
    let (first, second) = tokio::join!(clients[0].node_stats(), clients[1].node_stats());
    assert!(first.is_err() && second.is_err());
    nodes[0].signal(rustix::process::Signal::CONT);
    for client in &clients {
        until_client_finds(client, &keys, 1).await;
        assert_eq!(client.node_stats().await.unwrap().id, "n1");
    }
}

#[tokio::test]
async fn a_client_goes_back_to_its_name_when_every_address_has_changed() {
    if !has_own_hosts() {
        return;
    }
    let mut etcd = Etcd::start().await;
    let mut nodes = start(&etcd, "5s").await;
    resolve_to(&[1]);
    let cache = connect(options(Transport::Tcp, Cache)).await;
    let retained = connect(options(Transport::Auto, Retained)).await;
    let keys = keys("k", 60);
    for client in [&cache, &retained] {
        assert_eq!(store(client, &keys, 1, KIB).await, [Status::Ok; 60]);
    }
    // The nodes get new addresses twice, and then take each other's.
    for (version, hosts) in (1..).zip([[4, 5, 6], [7, 8, 9], [8, 9, 7]]) {
        move_to(&mut nodes, hosts).await;
        until_client_finds(&cache, &keys, 1).await;
        until_client_finds(&retained, &keys, version).await;
        assert_eq!(store(&retained, &keys, version + 1, KIB).await, [Status::Ok; 60]);
        assert_eq!(cache.node_stats().await.unwrap().id, "n1");
    }

    // A cache goes on in a new cluster. Retained values would only seem to be missing there.
    drop(nodes);
    etcd.restore().await;
    let _nodes = start(&etcd, "5s").await;
    resolve_to(&[1, 2, 3]);
    eventually("the cache is back", async || cache.put("k", Value::new(b"v")).await.is_ok()).await;
    assert!(retained.with_deadline(SHORT).get(&keys[0]).await.is_err());
}

#[tokio::test]
async fn a_client_stays_with_its_node_among_several_that_are_in_no_cluster() {
    if !has_own_hosts() {
        return;
    }
    let spawn = |host| {
        Node::spawn(
            tempfile::tempdir().unwrap(),
            address(host),
            &format!("dram.capacity = '4M'\n{FILES}"),
        )
    };
    let [mut own, mut other] = [1, 2].map(spawn);
    own.until_logged("ready").await;
    other.until_logged("ready").await;
    resolve_to(&[1]);
    let client = connect(options(Transport::Tcp, Retained)).await;
    let keys = keys("k", 3);
    assert_eq!(store_durably(&client, &keys, 1, KIB).await, [Status::Ok; 3]);
    own.kill();
    for hosts in [&[1, 2][..], &[2]] {
        resolve_to(hosts);
        let outcome = client.get(&keys[0]).await;
        assert!(
            matches!(outcome, Err(Error::Failed { status: Status::Unavailable, .. })),
            "{outcome:?}"
        );
    }

    own.address = address(3);
    own.restart().await;
    resolve_to(&[2, 3]);
    assert_holds(&client, &keys, 1).await;
}

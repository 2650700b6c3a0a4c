//! Starting and stopping.

use tensortier_client::Transport;
use tensortier_integration_tests::*;

#[tokio::test]
async fn a_failed_start_gives_its_cause_in_one_line() {
    let node = Node::with_dram(MIB).await;
    let udp = std::net::UdpSocket::bind(free_address()).unwrap();
    let taken = [node.address, node.admin, udp.local_addr().unwrap()].map(|at| at.to_string());
    let cases = [
        (["--listen", &taken[0]], "(TCP): Address already in use"),
        (["--admin", &taken[1]], "(admin): Address already in use"),
        (["--listen", &taken[2]], "(UDP): Address already in use"),
        (["--dram", "15TiB"], "of memory is available"),
        (["--dram", "lots"], "--dram: dram.capacity: \"lots\" is not a size"),
        (["--listen", "0.0.0.0:1"], "--insecure"),
        (["--config", "/no/such.toml"], "cannot open \"/no/such.toml\""),
    ];
    for (flag, cause) in cases {
        let mut serve = command();
        serve.env("TENSORTIER_LISTEN", free_address().to_string());
        serve.env("TENSORTIER_ADMIN", free_address().to_string());
        let mut process = Process::spawn(serve.arg("serve").args(flag));
        assert_eq!(process.exit().await.code(), Some(1));
        assert!(process.log().lines().count() == 1 && process.log().contains(cause));
    }
}

#[tokio::test]
async fn a_node_reports_on_itself_and_stops_cleanly() {
    let mut node = Node::start("node.id = 'a'\ndram.capacity = '1MiB'").await;
    let client = node.cache(Transport::Shm).await;
    store(&client, &["k"], 1, 5000).await;
    assert_eq!(
        ["/healthz", "/readyz", "/no"].map(|path| node.http_get(path, "").0),
        [200, 200, 404]
    );
    let stats: serde_json::Value = serde_json::from_str(&node.http_get("/v1/stats", "").1).unwrap();
    let dram = ["capacity_bytes", "used_bytes", "objects"].map(|it| &stats["tiers"]["dram"][it]);
    assert!(stats["id"] == "a" && dram.map(|it| it.as_u64().unwrap()) == [1 << 20, 8192, 1]);
    assert!(stats["pinned_bytes"] == 0 && stats["counters"]["puts"] == 1);
    assert!(node.terminate().await.success());
    assert_eq!(std::fs::read_dir(node.dir()).unwrap().count(), 1, "the socket is left");
}

#[tokio::test]
async fn a_clients_token_variables_protect_a_node() {
    let mut node = Node::with_dram(MIB).await;
    std::fs::write(node.path("token"), "\u{feff}s3cret\r\n").unwrap();
    let file = format!("{:?}\r", node.path("token"));
    for (name, value) in [("TENSORTIER_TOKEN_FILE", &*file), ("TENSORTIER_TOKEN", "'s3cret'")] {
        node.respawn_with(|serve| _ = serve.env(name, value));
        node.until_logged("ready").await;
        let bearers = ["", "Authorization: Bearer s3cret\r\n"];
        assert_eq!(bearers.map(|header| node.http_get("/v1/stats", header).0), [401, 200]);
        let mut list = command();
        list.args(["ls", "--transport", "tcp", "--address", &node.address.to_string()]);
        assert!(!list.output().unwrap().status.success());
        assert!(list.env(name, value).output().unwrap().status.success());
    }
}

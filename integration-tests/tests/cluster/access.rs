//! Tokens in a cluster, and who decides a namespace's kind.

use tensortier_client::NamespaceKind::{Cache, Retained};
use tensortier_client::*;
use tensortier_integration_tests::*;

fn dir_with(token: &str) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("token"), token).unwrap();
    dir
}

#[tokio::test]
async fn a_node_with_another_token_is_refused_and_a_limited_one_works_at_all_others() {
    let mut cluster = Cluster::empty("security.token_file = 'token'").await;
    for _ in 0..2 {
        cluster.spawn(dir_with("right")).await.until_logged("ready").await;
    }
    cluster.spawn(dir_with("wrong")).await;
    cluster.configure("");
    cluster.spawn(tempfile::tempdir().unwrap()).await;
    for node in &mut cluster.nodes[2..] {
        assert_eq!(node.exit().await.code(), Some(1));
        assert!(node.log().contains("has another token") && !node.log().contains("ready"));
    }

    let mut create = command();
    create.args(["token", "create", "--namespace", "retained", "--role", "write", "--token-file"]);
    let token = create.arg(cluster.nodes[0].path("token")).output().unwrap().stdout;
    let mut limited = options(Transport::Auto, Retained);
    limited.token = Some(String::from_utf8(token).unwrap());
    let client = cluster.connect(limited).await;
    let keys = keys("k", 50);
    assert_eq!(store(&client, &keys, 1, KIB).await, [Status::Ok; 50]);
    assert_holds(&client, &keys, 1).await;
    assert_eq!(client.cluster().await.unwrap().nodes.len(), 2);
    assert!(matches!(client.force_drain("n1").await, Err(Error::Refused(_))));

    // The token changes when all nodes are stopped, even while their leases still run.
    for node in &mut cluster.nodes[..2] {
        node.kill();
        std::fs::write(node.path("token"), "next").unwrap();
    }
    cluster.restart(&[0, 1]).await;
    assert!(matches!(client.get("k").await, Err(Error::Refused(why)) if why.contains("token")));
}

#[tokio::test]
async fn only_a_write_or_a_stated_kind_creates_a_namespace() {
    let cluster = Cluster::start(3, "").await;
    let alone = Node::with_dram(4 * MIB).await;
    for addresses in [cluster.addresses(), vec![alone.address.to_string()]] {
        let connect = async |namespace: &str, kind| {
            let mut options = options(Transport::Auto, Cache);
            options.namespace = namespace.into();
            options.kind = kind;
            Client::connect(&addresses, options).await
        };
        let keys = keys("k", 30);
        let reader = connect("weights", None).await.unwrap();
        let lister = connect("weights", None).await.unwrap();
        assert_eq!(fetch(&reader, &keys).await, [None; 30]);
        let trainer = connect("weights", Some(Retained)).await.unwrap();
        for version in [1, 2] {
            assert_eq!(store(&trainer, &keys, version, KIB).await, [Status::Ok; 30]);
            assert_holds(&reader, &keys, version).await;
        }
        assert_eq!((reader.kind(), lister.list_keys("").await.unwrap().len()), (Retained, 30));

        let writer = connect("blocks", None).await.unwrap();
        assert_eq!(store(&writer, &["k"], 1, KIB).await, [Status::Ok]);
        connect("stated", Some(Cache)).await.unwrap();
        for namespace in ["blocks", "stated"] {
            assert!(matches!(connect(namespace, Some(Retained)).await, Err(Error::Refused(_))));
        }
    }
}

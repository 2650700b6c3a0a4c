//! Clients whose cluster has gone, and whose address leads to something else.

use std::error::Error as _;
use tensortier_client::NamespaceKind::{Cache, Retained};
use tensortier_client::*;
use tensortier_integration_tests::*;

fn unavailable<T: std::fmt::Debug>(outcome: Result<T, Error>) -> String {
    match outcome {
        Err(Error::Failed { status: Status::Unavailable, message }) => message.into(),
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_retained_client_says_that_its_address_leads_to_a_standalone_node() {
    let mut cluster = Cluster::start(2, FILES).await;
    let address = cluster.nodes[0].address;
    let connect = async |kind| {
        Client::connect(&[address.to_string()], short_timeout_options(Transport::Tcp, kind))
            .await
            .unwrap()
    };
    let retained = connect(Retained).await;
    let cache = connect(Cache).await;
    let keys = keys("k", 8);
    eventually("the keys are stored", async || {
        store_durably(&retained, &keys, 1, KIB).await == [Status::Ok; 8]
    })
    .await;

    // While nothing has the address, the error is that of the connection.
    cluster.nodes.iter_mut().for_each(|node| node.kill());
    let error = retained.get(&keys[0]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Failed);
    assert!(error.to_string().contains("is unreachable") && error.source().is_some(), "{error}");

    let mut standalone = Node::spawn(tempfile::tempdir().unwrap(), address, "dram.capacity = '4M'");
    standalone.until_logged("ready").await;
    let expected = format!("{address} refuses the client");
    let is_explained = |why: String| {
        [&expected, "it is a standalone node", "connect again"]
            .iter()
            .all(|part| why.contains(part))
            && !why.contains("unreachable")
    };
    eventually("the client has found the standalone node", async || {
        is_explained(unavailable(retained.get(&keys[0]).await))
    })
    .await;
    // Every call says so, whichever node it was meant for.
    for key in &keys {
        assert!(is_explained(unavailable(retained.get(key).await)));
    }
    assert!(is_explained(unavailable(retained.put("new", Value::new(b"v")).await)));
    assert!(is_explained(unavailable(retained.node_stats().await)));
    assert!(is_explained(unavailable(retained.cluster().await)));
    assert!(is_explained(unavailable(retained.list_keys("").await)));
    eventually("the cache has moved", async || cache.put("k", Value::new(b"v")).await.is_ok())
        .await;

    // The client has stayed with its cluster, and goes on when that is back.
    standalone.kill();
    cluster.restart(&[0, 1]).await;
    eventually("the client finds its keys", async || {
        let found = retained.batch_exists(&keys).await.and_then(Batch::check);
        found.is_ok_and(|found| found == [true; 8])
    })
    .await;
}

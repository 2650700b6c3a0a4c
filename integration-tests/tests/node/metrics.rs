//! What requests leave in `/metrics` and in the log.

use std::time::Duration;
use tensortier_client::NamespaceKind::Cache;
use tensortier_client::{Transport, Value};
use tensortier_integration_tests::*;

transport_tests!(requests_are_measured_by_operation_and_transport);

/// Waits until a series has this value. A request is recorded only after its answer has been sent.
async fn until_exported(node: &Node, series: &str, value: usize) {
    let line = format!("tensortier_{series} {value}");
    let exported = async || node.http_get("/metrics", "").1.lines().any(|found| found == line);
    eventually(&line, exported).await;
}

async fn requests_are_measured_by_operation_and_transport(transport: Transport) {
    let node = Node::with_dram(16 * MIB).await;
    let client = node.cache(transport).await;
    store(&client, &["k"], 1, 100 * KIB).await;
    for _ in 0..2 {
        assert_holds(&client, &["k"], 1).await;
    }
    for _ in 0..3 {
        client.batch_exists(&["k"]).await.unwrap().check().unwrap();
    }
    client.batch_pin(&["k"], MINUTE).await.unwrap().check().unwrap();
    client.remove("k").await.unwrap();

    let control = if transport == Transport::Rdma { Transport::Tcp } else { transport };
    for (operation, by, requests, bytes) in [
        ("put", transport, 1, Some(100 * KIB)),
        ("get", transport, 2, Some(200 * KIB)),
        ("lookup", control, 3, None),
        ("pin", control, 1, None),
        ("remove", control, 1, None),
        ("other", control, 0, None),
    ] {
        let labels = format!("{{operation=\"{operation}\",transport=\"{by}\"}}");
        until_exported(&node, &format!("request_duration_seconds_count{labels}"), requests).await;
        if let Some(bytes) = bytes {
            until_exported(&node, &format!("request_payload_bytes_sum{labels}"), bytes).await;
        }
    }
    until_exported(&node, "aborted_requests_total", 0).await;
}

#[tokio::test]
async fn a_slow_request_is_logged_on_one_line_whatever_its_namespace() {
    let mut node = Node::start("dram.capacity = '128M'\nlog.slow_request = '50ms'").await;
    let mut options = options(Transport::Tcp, Cache);
    options.namespace = "a\nWARN \x1b[2J\"".into();
    let client = node.connect(options).await;
    let bytes = vec![0; large(Transport::Tcp)];
    let put =
        start_until(client.put("k", Value::new(&bytes)), &client, |s| s.in_flight_bytes > 0).await;
    tokio::time::sleep(Duration::from_millis(60)).await;
    drop(put);

    node.until_logged("slow request").await;
    let log = node.log();
    let fields = r#"operation="put" transport="tcp" namespace="a\nWARN \u{1b}[2J\"" keys=1"#;
    assert!(log.contains(fields) && log.contains("answered=false"), "{log}");
    until_exported(&node, "slow_requests_total", 1).await;
    until_exported(&node, "aborted_requests_total", 1).await;
}

//! The object tier when uploads race or land late, and when the service throttles or lacks a feature.

use crate::file_tier::OK;
use crate::object_tier::{LONG_TIMEOUT, node_on};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use tensortier_client::*;
use tensortier_integration_tests::*;

/// A value of this size is uploaded in two parts.
const IN_PARTS: usize = 9 * MIB;

fn is_of_a_value(head: &str) -> bool {
    !head.contains(".generations/")
}

/// Whether a request is the one that makes a value's object appear.
fn is_last_write(head: &str) -> bool {
    let is_whole = head.starts_with("PUT") && !head.contains("uploadId=");
    let is_completion = head.starts_with("POST") && head.contains("uploadId=");
    is_of_a_value(head) && (is_whole || is_completion)
}

fn hold_if(is_held: bool) -> Treatment {
    if is_held { Treatment::Hold } else { Treatment::Pass }
}

/// A rule that answers every conditional write with the status `answer`, if that is given. It holds
/// the other requests for which `holds` is true.
fn service(answer: Option<u16>, holds: fn(&str) -> bool) -> impl FnMut(&str) -> Treatment {
    move |head| match answer.filter(|_| head.contains("\nif-")) {
        Some(status) => Treatment::Answer(status),
        None => hold_if(holds(head)),
    }
}

// The cases share servers, since each takes several seconds to start.
#[tokio::test]
async fn uploads_that_race_or_land_late() {
    let s3 = S3::start().await;
    an_upload_that_lands_after_a_remove_does_not_bring_the_key_back(&s3).await;
    of_two_nodes_the_first_put_wins_and_a_remove_beats_an_earlier_put(&s3).await;
}

#[tokio::test]
async fn a_service_that_throttles_or_is_slow_to_complete() {
    let s3 = S3::start().await;
    throttled_uploads_are_retried_and_fail_no_read(&s3).await;
    completing_an_upload_may_take_as_long_as_sending_all_its_parts(&s3).await;
}

async fn an_upload_that_lands_after_a_remove_does_not_bring_the_key_back(s3: &S3) {
    let (_other_node, other) = node_on(&[s3.address], LONG_TIMEOUT).await;
    // The service honours conditions, refuses them, or ignores them.
    for answer in [None, Some(501), Some(200)] {
        let proxy = S3Proxy::to(s3.address).await;
        proxy.treat(service(answer, is_last_write));
        let (mut node, client) = node_on(&[proxy.address], LONG_TIMEOUT).await;
        let keys = keys(&format!("{answer:?}"), 2);
        let put = async |client: &Client, version| {
            assert_eq!(store(client, &keys[..1], version, KIB).await, [OK]);
            assert_eq!(store(client, &keys[1..], version, IN_PARTS).await, [OK]);
        };
        put(&client, 1).await;
        proxy.until_holding(2).await;
        node.restart().await;
        proxy.treat(service(answer, |_| false));

        let client = node.cache(Transport::Shm).await;
        client.batch_remove(&keys).await.unwrap().check().unwrap();
        proxy.release().await;
        for reader in [&client, &other] {
            assert_eq!(tiers(reader, &keys).await, [None; 2], "{answer:?}");
            assert_eq!(fetch(reader, &keys).await, [None; 2], "{answer:?}");
        }
        assert_eq!(node.log().contains("no conditional writes"), answer.is_some());

        put(&client, 2).await;
        node.until_written().await;
        assert_holds(&other, &keys, 2).await;
    }
}

async fn of_two_nodes_the_first_put_wins_and_a_remove_beats_an_earlier_put(s3: &S3) {
    let proxy = S3Proxy::to(s3.address).await;
    let (first_node, first) = node_on(&[s3.address], LONG_TIMEOUT).await;
    let (second_node, second) = node_on(&[proxy.address], LONG_TIMEOUT).await;
    let (_reader_node, reader) = node_on(&[s3.address], LONG_TIMEOUT).await;
    for (key, len, races) in
        [("in turn", KIB, false), ("race", KIB, true), ("parts", IN_PARTS, true)]
    {
        proxy.treat(service(None, is_last_write));
        if races {
            store(&second, &[key], 2, len).await;
            proxy.until_holding(1).await;
        }
        store(&first, &[key], 1, len).await;
        first_node.until_written().await;
        proxy.treat(|_| Treatment::Pass);
        if !races {
            store(&second, &[key], 2, len).await;
        }
        proxy.release().await;
        second_node.until_written().await;
        for client in [&reader, &first, &second] {
            assert_holds(client, &[key], 1).await;
        }
    }

    // A single put learns of the first one at once.
    first.put("single", Value::new(b"first")).await.unwrap();
    first_node.until_written().await;
    let outcome = second.put("single", Value::new(b"second")).await;
    assert!(matches!(outcome, Err(Error::Failed { status: Status::Conflict, .. })), "{outcome:?}");
    assert_eq!(reader.put("single", Value::new(b"first")).await, Ok(Status::Exists));

    // This upload begins only after the remove.
    proxy.treat(|_| Treatment::Hold);
    store(&second, &["queued"], 1, KIB).await;
    proxy.until_holding(1).await;
    assert_eq!(first.remove("queued").await.unwrap(), Status::NotFound);
    proxy.treat(|_| Treatment::Pass);
    proxy.release().await;
    second_node.until_written().await;
    assert_eq!(fetch(&reader, &["queued"]).await, [None]);

    store_with(&first, &["brief"], 1, KIB, PutOptions::default().ttl(2 * SHORT)).await;
    first_node.until_written().await;
    eventually("it has expired", async || fetch(&first, &["brief"]).await == [None]).await;
    store(&first, &["brief"], 2, KIB).await;
    first_node.until_written().await;
    assert_holds(&reader, &["brief"], 2).await;
}

async fn throttled_uploads_are_retried_and_fail_no_read(s3: &S3) {
    let proxy = S3Proxy::to(s3.address).await;
    let (writer_node, writer) = node_on(&[s3.address], LONG_TIMEOUT).await;
    let (node, client) = node_on(&[proxy.address], LONG_TIMEOUT).await;
    store(&writer, &["broken"], 1, KIB).await;
    writer_node.until_written().await;
    let broken = s3.objects().remove(0);
    let stored = keys("stored", 40);
    store(&writer, &stored, 1, KIB).await;
    writer_node.until_written().await;

    let throttled = Arc::new(AtomicUsize::new(0));
    let count = throttled.clone();
    proxy.treat(move |head| match head {
        _ if head.contains(&broken) => Treatment::Answer(500),
        _ if head.starts_with("PUT") && is_of_a_value(head) => {
            Treatment::Answer([503, 429][count.fetch_add(1, Ordering::Relaxed) % 2])
        }
        _ => Treatment::Pass,
    });
    let fresh = keys("fresh", 20);
    store(&client, &fresh, 1, KIB).await;
    eventually("uploads are throttled", async || throttled.load(Ordering::Relaxed) > 40).await;
    assert_eq!(fetch(&client, &["broken"]).await, [None]);
    assert_holds(&client, &stored, 1).await;

    let mut refusals = 0..30;
    proxy.treat(move |head| match head.starts_with("PUT") && refusals.next().is_some() {
        true => Treatment::Answer(503),
        false => Treatment::Pass,
    });
    client.batch_remove(&stored[..10]).await.unwrap().check().unwrap();
    node.until_written().await;
    assert_eq!(node.stats().counters.object_drops, 0);
    assert_holds(&writer, &fresh, 1).await;
}

async fn completing_an_upload_may_take_as_long_as_sending_all_its_parts(s3: &S3) {
    let proxy = S3Proxy::to(s3.address).await;
    proxy.treat(service(None, is_last_write));
    let (node, client) = node_on(&[proxy.address], "timeout = 2").await;
    // A busy test machine may be too slow for this timeout, and the upload is then dropped.
    let mut fresh = keys("k", 100).into_iter();
    eventually("an upload is being completed", async || {
        if node.stats().tiers[&Tier::Object].pending_objects == 0 {
            store(&client, &[fresh.next().unwrap()], 1, 31 * MIB).await;
        }
        proxy.held() == 1
    })
    .await;
    let errors = node.stats().counters.object_errors;
    // The timeout for one part is 10 s. Only waiting longer shows that the completion has a longer
    // one.
    tokio::time::sleep(Duration::from_millis(10_500)).await;
    proxy.treat(|_| Treatment::Pass);
    proxy.release().await;
    node.until_written().await;
    let counters = node.stats().counters;
    assert_eq!((counters.object_writes, counters.object_errors), (1, errors));
}

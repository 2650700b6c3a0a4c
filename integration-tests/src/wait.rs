//! Waits for a condition, so that tests need not sleep for a fixed time.

use crate::units::MINUTE;
use futures_util::FutureExt;
use std::pin::Pin;
use std::time::{Duration, Instant};
use tensortier_client::{Client, NodeStats};

/// Waits until `holds` returns true, and panics if it has not within a minute. `what` describes the
/// condition for that message.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    let stuck = |_| panic!("no answer as to whether {what}");
    while !tokio::time::timeout(2 * MINUTE, holds()).await.unwrap_or_else(stuck) {
        assert!(start.elapsed() < MINUTE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// Polls a call until the node's statistics satisfy `under_way`, and returns it unfinished. For as
/// long as it is not polled again, it acts as a client that has stalled in the middle of a
/// transfer.
///
/// An unpolled call keeps its permit of the client's call limiter. So if `observer` has many such
/// calls itself, its request for the statistics may never run.
pub async fn start_until<F: Future>(
    call: F,
    observer: &Client,
    under_way: impl Fn(&NodeStats) -> bool,
) -> Pin<Box<F>> {
    let mut call = Box::pin(call);
    eventually("the call is under way", async || {
        assert!(call.as_mut().now_or_never().is_none(), "the call ended too early");
        under_way(&observer.node_stats().await.unwrap())
    })
    .await;
    call
}

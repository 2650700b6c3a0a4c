//! What the tests share: node processes, a faulty link, and values that show a wrong byte.

mod cluster;
mod etcd;
mod fabric;
pub mod fixtures;
mod history;
mod node;
mod process;
mod relay;
mod s3;
mod s3_proxy;
mod users;
mod values;

pub use cluster::{Cluster, FILES, LEASE};
pub use etcd::Etcd;
pub use fabric::{Impairment, Outage, packets_sent};
pub use history::Workload;
pub use node::{Node, free_address, serve};
pub use process::{Process, command};
pub use relay::{Direction, Relay};
pub use s3::S3;
pub use s3_proxy::{S3Proxy, Treatment};
pub use users::{STRANGER, can_change_user, run_as_stranger};
pub use values::{
    assert_holds, content, fetch, keys, noise, store, store_durably, store_with, tiers, version_in,
};

use futures_util::FutureExt;
use std::path::Path;
use std::pin::Pin;
use std::time::{Duration, Instant};
use tensortier_client::{Client, NamespaceKind, NodeStats, Options, Transport};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const MINUTE: Duration = Duration::from_secs(60);
/// For clients whose timeout a test has to outlast.
pub const SHORT: Duration = Duration::from_millis(500);

/// [`SHORT`], but RDMA is tested on an emulated machine.
pub fn short(transport: Transport) -> Duration {
    if transport == Transport::Rdma { 3 * SHORT } else { SHORT }
}

/// More than a client moves in two polls, so a call can be caught halfway.
pub fn large(transport: Transport) -> usize {
    if transport == Transport::Rdma { 16 * MIB } else { 72 * MIB }
}

/// Makes a test of each `async fn()` that needs the devices of `tools/rdma-vm`.
#[macro_export]
macro_rules! guest_tests {
    ($($name:ident),+ $(,)?) => {
        $(mod $name {
            $crate::guest_tests!(@ super::$name());
        })+
    };
    (@ $call:expr) => {
        #[tokio::test]
        #[ignore = "needs RDMA devices: `make test-rdma` runs it in a guest"]
        async fn in_guest() {
            $call.await
        }
    };
}

/// Makes a test of each `async fn(Transport)` for each transport.
#[macro_export]
macro_rules! transport_tests {
    ($($name:ident),+ $(,)?) => {
        $($crate::transport_tests!($name: shm Shm, tcp Tcp, quic Quic; Rdma);)+
    };
    (agents: $($name:ident),+ $(,)?) => {
        $($crate::transport_tests!($name: tcp Tcp, quic Quic; Rdma);)+
    };
    (network: $($name:ident),+ $(,)?) => {
        $($crate::transport_tests!($name: tcp Tcp, quic Quic);)+
    };
    ($name:ident: $($test:ident $transport:ident),+ $(; $guest:ident)?) => {
        mod $name {
            $(#[tokio::test]
            async fn $test() {
                super::$name(tensortier_client::Transport::$transport).await
            })+
            $($crate::guest_tests!(@ super::$name(tensortier_client::Transport::$guest));)?
        }
    };
}

/// For the namespace that is named after its kind.
pub fn options(transport: Transport, kind: NamespaceKind) -> Options {
    let mut options = Options::default();
    options.transport = transport;
    options.kind = Some(kind);
    options.namespace = kind.to_string();
    options.timeout = MINUTE;
    options
}

/// [`options`], with a timeout of [`short`].
pub fn impatient(transport: Transport, kind: NamespaceKind) -> Options {
    let mut options = options(transport, kind);
    options.timeout = short(transport);
    options
}

/// Replaces `to` with a copy of `from`.
pub fn copy_dir(from: &Path, to: &Path) {
    let _ = std::fs::remove_dir_all(to);
    assert!(
        std::process::Command::new("cp").arg("-r").args([from, to]).status().unwrap().success()
    );
}

/// Waits until `holds` does, and panics if it has not within a minute.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    let stuck = |_| panic!("no answer as to whether {what}");
    while !tokio::time::timeout(2 * MINUTE, holds()).await.unwrap_or_else(stuck) {
        assert!(start.elapsed() < MINUTE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// Runs a call until the node's statistics show it under way. Left unpolled, it is then a client
/// that has stalled in the middle of a transfer. Calls that are not polled keep their turns, so an
/// observer that has many of them waiting would never get its own.
pub async fn start<F: Future>(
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

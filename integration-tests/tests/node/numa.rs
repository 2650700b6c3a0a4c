//! A host with two NUMA nodes. In the guest of `tools/rdma-vm`, CPU n and the card of the device `cardn`
//! are on node n.

use rustix::thread::{CpuSet, sched_setaffinity};
use tensortier_client::NamespaceKind::Retained;
use tensortier_client::*;
use tensortier_integration_tests::*;
use tensortier_platform::topology::numa_node_at;

/// Runs the test's body on a thread of its own, whose memory and calls are on this NUMA node.
fn run_on(numa_node: u16, body: impl AsyncFnOnce() + Send) {
    let run = || {
        let mut cpus = CpuSet::new();
        cpus.set(numa_node.into());
        sched_setaffinity(None, &cpus).unwrap();
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(body());
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap());
}

/// Content in pages that this thread is the first to touch. The allocator maps so large a capacity anew.
fn fresh_content(key: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(64 * MIB);
    bytes.extend(content(key, 1, 2 * MIB));
    bytes
}

/// Which NUMA node each end of the node's own copy of a value is on.
async fn ends_of(client: &Client, key: &str) -> [Option<u16>; 2] {
    let view = client.batch_view(&[key]).await.unwrap().check().unwrap().remove(0).unwrap();
    assert!(view.is_in_place() && version_in(key, &view) == 1);
    [&view[0], &view[view.len() - 1]].map(|byte| numa_node_at(std::ptr::from_ref(byte) as u64))
}

#[tokio::test]
#[ignore = "needs two NUMA nodes: `make test-rdma` runs it in a guest"]
async fn a_client_is_served_from_its_own_numa_node_and_card_in_numa_guest() {
    let node = Node::with_dram(128 * MIB).await;
    let local = node.retained(Transport::Shm).await;
    let remote = node.connect(options(Transport::Rdma, Retained)).await;
    let sent = || ["card0", "card1"].map(packets_sent_by);
    for numa_node in [1, 0, 1] {
        run_on(numa_node, async || {
            local.put("mapped", Value::new(&fresh_content("mapped"))).await.unwrap();
            assert_eq!(ends_of(&local, "mapped").await, [Some(numa_node); 2]);

            let bytes = remote.register(fresh_content("sent")).unwrap();
            let before = sent();
            remote.put("sent", Value::new(&bytes[..])).await.unwrap();
            let carried = [0, 1].map(|card| sent()[card] - before[card] > 100);
            assert_eq!(carried, [numa_node == 0, numa_node == 1]);
            assert_eq!(ends_of(&local, "sent").await, [Some(numa_node); 2]);
        });
    }
    assert_eq!(remote.stats().rdma_staged_bytes, 0);
}

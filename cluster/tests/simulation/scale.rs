//! A cluster of 1,000 real nodes: how evenly its slots are spread, and how much etcd traffic one
//! node's crash and return cause.

use crate::client::NAMESPACE;
use crate::world::{Flaw, Shape, Sim, simulate};
use std::time::Duration;
use tensortier_cluster::map::SLOTS;
use tensortier_common::cluster::{ClusterReport, NodeState};
use tokio::time::sleep;

const NODES: usize = 1000;
const LEASE: Duration = Duration::from_secs(5);

/// Waits until `up` nodes are up, and every slot is fully replicated on its targets.
async fn until_stable(sim: &Sim, up: usize) -> ClusterReport {
    for _ in 0..600 {
        sleep(Duration::from_millis(100)).await;
        let report = sim.map().unwrap().report();
        let is_up = report.nodes.iter().filter(|node| node.state == NodeState::Up).count() == up;
        if is_up && report.moving_slots + report.under_replicated_slots == 0 {
            return report;
        }
    }
    panic!("the cluster has not become stable with {up} nodes");
}

fn assert_even(report: &ClusterReport) {
    let held: Vec<_> =
        report.nodes.iter().filter(|it| it.state == NodeState::Up).map(|it| it.slots).collect();
    let even = 2.0 * SLOTS as f64 / held.len() as f64;
    assert!(held.iter().all(|&slots| (slots as f64 / even - 1.0).abs() < 0.2), "{held:?}");
}

#[test]
fn one_crash_and_return_among_a_thousand_nodes_costs_etcd_under_20_mb() {
    let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: descriptors.maximum, ..descriptors };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();
    // A node without a disk is replaced at once and returns empty, which takes the most changes.
    let shape = Shape {
        nodes: NODES,
        slots: SLOTS,
        replicas: 2,
        has_disks: false,
        lease: LEASE,
        repair_delay: 4 * LEASE,
        flaw: Flaw::None,
    };
    simulate(1, shape, async |sim| {
        // To make the setup fast, watches deliver nothing while the nodes join. The restore below
        // breaks the watches, so each node reads the finished map once, instead of a thousand
        // changes.
        *sim.max_latency.lock() = 0;
        sim.etcd.lock().holds_events = true;
        for host in 0..NODES {
            sim.start(host);
            sim.on(host, async |node| node.until(|state| state.me()).await).await;
        }
        let create_namespace = async |node: crate::world::Node| {
            node.namespace(NAMESPACE.name, NAMESPACE.kind, LEASE).await
        };
        sim.on(NODES - 1, create_namespace).await.unwrap().unwrap();
        let formed = sim.etcd.lock().clone();
        sim.etcd.lock().holds_events = false;
        sim.etcd.lock().restore(sim, formed);
        *sim.max_latency.lock() = 3;
        sleep(Duration::from_secs(1)).await;
        assert_even(&until_stable(sim, NODES).await);

        sim.etcd.lock().traffic = Default::default();
        let start = tokio::time::Instant::now();
        sim.kill(NODES / 2);
        assert_even(&until_stable(sim, NODES - 1).await);
        sim.start(NODES / 2);
        assert_even(&until_stable(sim, NODES).await);
        let traffic = sim.etcd.lock().traffic;
        let seconds = start.elapsed().as_secs_f64();
        let megabytes = |bytes: u64| bytes as f64 / 1e6;
        println!(
            "{} changes of the map and {:.1} MB in {seconds:.1} s, beside {:.1} MB of routine traffic",
            traffic.changes,
            megabytes(traffic.other_bytes),
            megabytes(traffic.routine_bytes),
        );
        assert!(traffic.other_bytes < 20_000_000);
    });
}

//! What a node reports about itself and its cluster, to clients and on the admin port.

use super::state::{Node, describe_loss};
use crate::metrics::{self, State};
use std::sync::atomic::Ordering;
use tensortier_common::NodeStats;
use tensortier_common::cluster::ClusterReport;

impl Node {
    /// Returns `None` until the node has joined its cluster, and while it waits for a recovery. A
    /// node outside a cluster reports a cluster of one.
    pub async fn cluster_report(&self) -> Option<ClusterReport> {
        let Some(cluster) = &self.cluster else {
            let capacity_bytes = self.stats().await.capacity_bytes();
            let address = self.address.clone();
            return Some(ClusterReport::of_single_node(self.id.clone(), address, capacity_bytes));
        };
        if cluster.state().refusal().is_some() {
            return None;
        }
        Some(cluster.map()?.report())
    }

    /// The storage's statistics, with the node's own counters and warnings added.
    pub async fn stats(&self) -> NodeStats {
        let mut stats = self.storage.stats().await;
        stats.id = self.id.clone();
        stats.version = env!("CARGO_PKG_VERSION").into();
        stats.uptime_seconds = self.started.elapsed().as_secs();
        stats.clients = self.sessions.lock().count() as u64;
        stats.connections = (self.max_streams - self.stream_permits.available_permits()) as u64;

        let loss = describe_loss(self.crash_flags, self.cluster.is_some());
        stats.counters.lossy_restarts = loss.is_some().into();
        stats.counters.lost_values = self.crash_flags.lost_values;
        stats.warnings.extend(loss);
        stats.lacks_lease = self.has_membership_lease() == Some(false);
        if stats.lacks_lease {
            stats.warnings.push(
                "this node has no lease from etcd, so its retained keys are UNAVAILABLE".into(),
            );
        }
        if let count @ 1.. = self.damaged_values.load(Ordering::Relaxed) {
            stats.warnings.push(format!(
                "{count} retained values are damaged and have no good copy; the log names one"
            ));
        }
        stats.warnings.extend(self.cluster.iter().flat_map(|cluster| cluster.warnings()));

        if let Ok(fabric) = self.rdma.fabric() {
            let rdma = *fabric.stats();
            let counters = &mut stats.counters;
            counters.rdma_bytes = rdma.bytes;
            counters.rdma_failed_paths = rdma.failed_paths;
            counters.rdma_work_requests = rdma.work_requests;
        }
        stats
    }

    /// The node's metrics, in Prometheus's text format.
    pub async fn metrics_text(&self) -> String {
        let state = State {
            stats: self.stats().await,
            max_connections: self.max_streams as u64,
            cluster: self.cluster_report().await,
            has_lease: self.has_membership_lease(),
        };
        metrics::text(&self.requests, &state)
    }
}

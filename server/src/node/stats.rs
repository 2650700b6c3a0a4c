//! What a node reports about itself and its cluster, to clients and on the admin port.

use super::state::{Node, describe_loss};
use crate::metrics::{self, Namespaces, State};
use serde::Serialize;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use tensortier_common::access::Rights;
use tensortier_common::cluster::ClusterReport;
use tensortier_common::limits::MAX_FRAME_BYTES;
use tensortier_common::{NamespaceKind, NamespacePage, NamespaceReport, NodeStats};

/// What a frame of statistics keeps free for its own fields and for the name of an omitted namespace.
const FRAME_MARGIN_BYTES: usize = 4 << 10;

fn json_len(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).expect("plain data").len()
}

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
        if self.storage.is_dram_deleted() {
            stats.warnings.push(
                "the files in dram.path have been deleted, so the DRAM tier ends with this process"
                    .into(),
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

    /// The statistics for a client with these rights, with as many of its namespaces as fit a frame.
    pub async fn stats_json(&self, rights: &Rights) -> String {
        #[derive(Serialize)]
        struct Answer {
            #[serde(flatten)]
            stats: NodeStats,
            #[serde(flatten)]
            page: NamespacePage,
        }
        let mut stats = self.stats().await;
        // Warnings may name other namespaces and their keys.
        stats.warnings.retain(|_| *rights == Rights::All);
        let mut page = NamespacePage::default();
        let mut len = FRAME_MARGIN_BYTES + json_len(&stats);
        for report in self.namespace_reports(|name| rights.covers(name)) {
            len += json_len(&report) + 1;
            if len > MAX_FRAME_BYTES {
                page.first_omitted = Some(report.name);
                break;
            }
            page.namespaces.push(report);
        }
        serde_json::to_string(&Answer { stats, page }).expect("plain data")
    }

    /// The namespaces that exist here or have limits, and that `is_wanted` accepts, in the order of
    /// their names.
    pub fn namespace_reports(
        &self,
        is_wanted: impl Fn(&str) -> bool,
    ) -> impl Iterator<Item = NamespaceReport> {
        let limits = self.limits.all();
        let mut held: BTreeMap<_, _> = limits.keys().map(|name| (name.clone(), None)).collect();
        held.extend(self.storage.namespaces().into_iter().map(|it| (it.name.clone(), Some(it))));
        held.into_iter().filter(move |(name, _)| is_wanted(name)).map(move |(name, info)| {
            let mut report = NamespaceReport::default();
            report.quota_bytes = self.limits.configured_quota(&name);
            report.limits = limits.get(&name).copied().unwrap_or_default();
            if let Some(info) = info {
                report.kind = Some(info.kind);
                report.objects = info.objects;
                report.bytes = info.bytes;
            }
            if report.kind == Some(NamespaceKind::Cache) {
                report.counts = self.lookups.of(&name);
                report.hit_ratio = report.counts.hit_ratio();
                report.estimate = self.storage.with_store(|store| store.hit_estimate(&name));
            }
            report.name = name;
            report
        })
    }

    /// The node's metrics, in Prometheus's text format.
    pub async fn metrics_text(&self) -> String {
        let state = State {
            stats: self.stats().await,
            max_connections: self.max_streams as u64,
            cluster: self.cluster_report().await,
            has_lease: self.has_membership_lease(),
        };
        let reports: Vec<_> = self.namespace_reports(|_| true).collect();
        // A node may hold a cache's entries, or estimate its hits, for clients of other nodes.
        for report in reports.iter().filter(|it| it.kind == Some(NamespaceKind::Cache)) {
            if report.objects > 0 || report.estimate.is_some() {
                self.lookups.label(&report.name);
            }
        }
        metrics::text(
            &self.requests,
            &state,
            &Namespaces { counts: self.lookups.by_label(), reports },
        )
    }
}

//! A node's statistics and its cluster's map, as metrics.

use super::scrape::Scrape;
use tensortier_common::Tier::{Dram, File, Object};
use tensortier_common::cluster::{ClusterReport, NodeState};
use tensortier_common::{NodeStats, Tier, TierStats};

/// A snapshot of the node, taken for one scrape.
pub struct State {
    pub stats: NodeStats,
    pub max_connections: u64,
    /// `None` until a node that has a cluster has joined it.
    pub cluster: Option<ClusterReport>,
    /// Whether the node holds its membership lease in etcd. `None` outside a cluster.
    pub has_lease: Option<bool>,
}

/// Exports each of these fields of `Counters` as `FIELD_total`.
macro_rules! counters {
    ($scrape:expr, $counters:expr, { $($field:ident: $help:literal,)+ }) => {
        $($scrape.add_value(concat!(stringify!($field), "_total"), $help, $counters.$field);)+
    };
}

impl State {
    pub(super) fn report(&self, scrape: &Scrape) {
        self.report_node(scrape);
        self.report_tiers(scrape);
        self.report_counters(scrape);
        if let Some(held) = self.has_lease {
            scrape.add_value(
                "cluster_lease_held",
                "1 while the node holds its membership lease in etcd.",
                held.into(),
            );
        }
        if let Some(cluster) = &self.cluster {
            report_cluster(scrape, cluster);
        }
    }

    fn report_node(&self, scrape: &Scrape) {
        let stats = &self.stats;
        let identity = [([stats.id.as_str(), &stats.version], 1.0)];
        scrape.add_samples("node_info", "The node's id and version.", ["id", "version"], identity);
        scrape.add_value("uptime_seconds", "Time since the node started.", stats.uptime_seconds);
        scrape.add_value("clients", "Connected clients, including other nodes.", stats.clients);
        scrape.add_value("connections", "Open connections of clients.", stats.connections);
        scrape.add_value("max_connections", "The limit on open connections.", self.max_connections);
        scrape.add_value("pins", "Pins in force. A key may have several.", stats.pins);
        scrape.add_value("pinned_bytes", "Space used by pinned values.", stats.pinned_bytes);
        scrape.add_value(
            "in_flight_bytes",
            "Space held by transfers and views.",
            stats.in_flight_bytes,
        );
    }

    fn report_tiers(&self, scrape: &Scrape) {
        // Adds a metric for each tier from the fastest down to `last`.
        let per_tier = |last: Tier, name, help, read: fn(&TierStats) -> f64| {
            let tiers = self.stats.tiers.range(..=last);
            let samples = tiers.map(|(tier, stats)| ([tier.name()], read(stats)));
            scrape.add_samples(name, help, ["tier"], samples);
        };
        per_tier(Object, "tier_hits_total", "Gets that a tier served.", |tier| tier.hits as f64);
        per_tier(Object, "tier_misses_total", "Gets that missed in a tier.", |tier| {
            tier.misses as f64
        });
        per_tier(Object, "tier_objects", "Values in a tier.", |tier| tier.objects as f64);
        per_tier(Object, "tier_pending_objects", "Values not yet written to a tier.", |tier| {
            tier.pending_objects as f64
        });
        // The node does not know the size of a bucket, so these metrics leave out the object tier.
        per_tier(File, "tier_capacity_bytes", "A tier's size.", |tier| tier.capacity_bytes as f64);
        per_tier(File, "tier_used_bytes", "Allocated space.", |tier| tier.used_bytes as f64);
        per_tier(File, "tier_largest_free_bytes", "The largest contiguous free space.", |tier| {
            tier.largest_free_bytes as f64
        });
        // Contiguous space never spans two disks, so even an empty file tier would seem fragmented.
        per_tier(
            Dram,
            "tier_fragmentation_ratio",
            "The share of free space outside the largest contiguous range.",
            fragmentation,
        );
    }

    fn report_counters(&self, scrape: &Scrape) {
        counters!(scrape, self.stats.counters, {
            puts: "Values stored.",
            put_bytes: "Bytes of the values stored.",
            hits: "Keys that a get found, in any tier.",
            hit_bytes: "Bytes of the values found.",
            misses: "Keys that a get found in no tier.",
            removals: "Values removed by clients.",
            expirations: "Values whose ttl or value lease ended.",
            refusals: "Puts answered with FULL.",
            evictions: "Cache entries removed from the node to make room.",
            quota_evictions: "Evicted entries that made room under their namespace's quota.",
            spill_drops: "Evicted entries that had not reached the file tier.",
            demotions: "Values that left DRAM and are still on disk.",
            checksum_failures: "Values that did not match their checksum.",
            scrubbed_bytes: "Bytes of retained values that the background scrub has verified.",
            mended_values: "Damaged values that were replaced with a good copy.",
            repair_values: "Values sent to bring another node's copy up to date.",
            repair_bytes: "Bytes of the values sent to bring another node's copy up to date.",
            lossy_restarts: "1 if this node's previous run may have lost retained values.",
            lost_values: "Retained values that the previous run could not write as it stopped.",
            protocol_errors: "Connections closed for a malformed frame.",
            gpu_hits: "Gets copied from the GPU tier, device to device.",
            gpu_promotions: "Values copied to the GPU tier.",
            gpu_demotions: "Values that left the GPU tier and are still in DRAM or on disk.",
            gpu_errors: "Failed copies between DRAM and the GPU.",
            file_hits: "Gets served from the file tier.",
            file_reads: "Values read from the file tier.",
            file_writes: "Values written to the file tier.",
            file_written_bytes: "Bytes of the values written to the file tier.",
            file_errors: "Failures of the file tier's disks.",
            object_reads: "Values downloaded from the bucket.",
            object_writes: "Values uploaded to the bucket.",
            object_drops: "Cache entries that were not uploaded.",
            object_errors: "Failed requests to the object store.",
            rdma_bytes: "Bytes moved by RDMA.",
            rdma_work_requests: "RDMA work requests posted.",
            rdma_failed_paths: "RDMA queue pairs that failed.",
        });
    }
}

fn fragmentation(tier: &TierStats) -> f64 {
    let free = tier.capacity_bytes.saturating_sub(tier.used_bytes);
    free.saturating_sub(tier.largest_free_bytes) as f64 / free.max(1) as f64
}

fn report_cluster(scrape: &Scrape, cluster: &ClusterReport) {
    let states = [
        NodeState::Joining,
        NodeState::Up,
        NodeState::Draining,
        NodeState::Down,
        NodeState::Unreachable,
        NodeState::DiskFailed,
    ];
    let count = |state| cluster.nodes.iter().filter(|node| node.state == state).count() as f64;
    let counts = states.map(|state| (state.to_string(), count(state)));
    let samples = counts.iter().map(|(state, count)| ([state.as_str()], *count));
    scrape.add_samples("cluster_nodes", "Nodes in this node's map.", ["state"], samples);
    scrape.add_value("cluster_epoch", "The epoch of this node's map.", cluster.epoch);
    scrape.add_value(
        "cluster_under_replicated_slots",
        "Slots with fewer complete copies than cluster.replicas.",
        cluster.under_replicated_slots,
    );
    scrape.add_value(
        "cluster_unavailable_slots",
        "Slots with no complete copy on a node that is up.",
        cluster.unavailable_slots,
    );
    scrape.add_value(
        "cluster_moving_slots",
        "Slots that are waiting to gain or lose a copy, or to change their primary.",
        cluster.moving_slots,
    );
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metrics::{Requests, text};
    use serde_json::{Value, json};
    use std::time::Duration;

    /// Replaces each number with a unique one, and records that with the name of its field.
    fn assign_unique_numbers(value: &mut Value, field: &str, numbered: &mut Vec<(String, u64)>) {
        match value {
            Value::Object(fields) => fields
                .iter_mut()
                .for_each(|(field, value)| assign_unique_numbers(value, field, numbered)),
            Value::Number(_) => {
                let next = 7000 + numbered.len() as u64;
                numbered.push((field.into(), next));
                *value = next.into();
            }
            _ => {}
        }
    }

    #[test]
    fn fragmentation_is_the_free_space_outside_the_largest_contiguous_range() {
        let ratios = [(0, 100), (60, 10), (100, 0)].map(|(used, largest)| {
            let mut tier = TierStats::default();
            tier.capacity_bytes = 100;
            tier.used_bytes = used;
            tier.largest_free_bytes = largest;
            fragmentation(&tier)
        });
        assert_eq!(ratios, [0.0, 0.75, 0.0]);
    }

    #[test]
    fn every_statistic_is_exported_under_its_own_name() {
        let mut stats = json!(NodeStats::default());
        let mut numbered = Vec::new();
        stats["tiers"] = json!({ "dram": TierStats::default() });
        assign_unique_numbers(&mut stats, "", &mut numbered);
        let stats = serde_json::from_value(stats).unwrap();
        let state = State { stats, max_connections: 1, cluster: None, has_lease: None };
        let text = text(&Requests::new(Duration::MAX), &state, &Default::default());
        for (field, value) in numbered {
            let line = text.lines().find(|line| line.ends_with(&format!(" {value}")));
            assert!(line.is_some_and(|line| line.contains(&field)), "{field} is not exported");
        }
    }
}

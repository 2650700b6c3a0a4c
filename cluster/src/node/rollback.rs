//! Detecting that etcd has lost the cluster, or has been restored from a backup.
//!
//! An old map is wrong about which copies are complete. So a node that has seen a newer one refuses
//! it, tells the other nodes through its registration, and waits for `cluster recover`.

use super::cluster_node::ClusterNode;
use super::error::Rollback;
use super::io::World;
use super::marker::ClusterMarker;
use super::registration::{WaitingNode, waiting_nodes_in};
use crate::map::Map;
use std::collections::BTreeMap;
use tensortier_common::wire;

/// A rebuilt map skips this many epochs, to get past any that clients and absent nodes have seen.
pub(super) const EPOCH_GAP: u64 = 1 << 16;

/// Whether `map` cannot be a successor of the map of epoch `seen`, in which the node `id` was up.
pub(super) fn is_rolled_back(map: &Map, id: &str, seen: u64) -> bool {
    // Other nodes may have advanced a restored map past that epoch. It then shows this node as down
    // since a time at which the node knows that it was up.
    map.epoch < seen || map.nodes.values().any(|it| it.id == id && !it.up && it.since <= seen)
}

impl<W: World> ClusterNode<W> {
    /// Checks the map `found` in etcd against what this node and the waiting nodes have seen.
    /// `acted_on` is the epoch of the map that this process has been using, or 0.
    pub(super) fn detect_rollback(
        &self,
        found: Option<&Map>,
        registrations: &BTreeMap<String, Vec<u8>>,
        marker: &ClusterMarker,
        acted_on: u64,
    ) -> Option<Rollback> {
        let name = self.settings.name.clone();
        let Some(map) = found else {
            return marker.cluster.is_some().then_some(Rollback::ClusterIsGone { name });
        };
        if map.epoch < acted_on || is_rolled_back(map, &marker.id, marker.epoch()) {
            return Some(Rollback::MapIsOlder { name, seen: marker.epoch().max(acted_on) });
        }
        // A node that has been down since before the backup cannot tell by itself.
        let has_seen_newer = |it: &WaitingNode| {
            it.cluster == map.cluster && is_rolled_back(map, &it.recorded_id, it.epoch)
        };
        let other = waiting_nodes_in(registrations).into_iter().find(has_seen_newer)?;
        Some(Rollback::MapIsOlder { name, seen: other.epoch })
    }

    /// The value with which this node registers its id in etcd.
    pub(super) fn registration(&self) -> Vec<u8> {
        let state = self.state();
        let member = &self.settings.member;
        let mut value = member.registrant().to_le_bytes().to_vec();
        if let Some(cluster) = state.cluster().filter(|_| state.rollback.is_some()) {
            value.extend(wire::to_bytes(&WaitingNode {
                member: member.clone(),
                cluster,
                epoch: state.marker.epoch(),
                recorded_id: state.marker.id.clone(),
            }));
        }
        value
    }
}

//! Detecting that etcd has lost the cluster, or has been restored from a backup.
//!
//! An old map is wrong about which copies are complete. So a node that has seen a newer one refuses
//! it, tells the other nodes through its registration, and waits for `cluster recover`.

use super::io::World;
use super::marker::ClusterMarker;
use super::registration::{WaitingNode, waiting_nodes_in};
use super::replica::Replica;
use crate::map::Map;
use anyhow::{Result, bail};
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

impl<W: World> Replica<W> {
    /// Checks the map `found` in etcd against what this node and the waiting nodes have seen.
    /// Returns the reason if the node must wait for `cluster recover`, and an error if it must exit
    /// first. `acted_on` is the epoch of the map that this process has been using, or 0.
    pub(super) fn detect_rollback(
        &self,
        found: Option<&Map>,
        registrations: &BTreeMap<String, Vec<u8>>,
        marker: &ClusterMarker,
        acted_on: u64,
    ) -> Result<Option<String>> {
        let name = &self.settings.name;
        let seen = marker.epoch();
        let problem = match found {
            None if marker.cluster.is_none() => return Ok(None),
            None => format!("etcd has no cluster {name:?}, which this node belongs to"),
            Some(map) => {
                let epoch = if map.epoch < acted_on || is_rolled_back(map, &marker.id, seen) {
                    seen.max(acted_on)
                } else {
                    // A node that has been down since before the backup cannot tell by itself.
                    let has_seen_newer = |it: &WaitingNode| {
                        it.cluster == map.cluster && is_rolled_back(map, &it.recorded_id, it.epoch)
                    };
                    let Some(other) =
                        waiting_nodes_in(registrations).into_iter().find(has_seen_newer)
                    else {
                        return Ok(None);
                    };
                    other.epoch
                };
                format!(
                    "etcd has gone back from epoch {epoch} of cluster {name:?}, as after a restore"
                )
            }
        };
        let why = format!(
            "{problem}; check cluster.etcd and cluster.name, or start all nodes and run `tensortier cluster recover`"
        );
        // A running node with disks writes its values out and exits. One without disks would lose
        // them, so it keeps running.
        if self.store.has_disks() && acted_on > 0 {
            bail!(why);
        }
        Ok(Some(why))
    }

    /// The value with which this node registers its id in etcd.
    pub(super) fn registration(&self) -> Vec<u8> {
        let state = self.state();
        let member = &self.settings.member;
        let mut value = member.incarnation.to_le_bytes().to_vec();
        if let Some(cluster) = state.cluster().filter(|_| state.refusal.is_some()) {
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

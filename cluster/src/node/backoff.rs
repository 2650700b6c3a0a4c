//! Backing off from followers whose backfill has failed, and telling the operator why.

use super::backfill::{Backfill, BackfillFailure};
use super::cluster_node::ClusterNode;
use super::error::RepairProblem;
use super::io::World;
use crate::map::Map;
use std::collections::BTreeMap;
use std::time::Duration;
use tensortier_common::cluster::NodeNumber;
use tokio::time::Instant;

/// After this many interrupted backfills in a row, the operator is warned and the backoff is
/// longer. A few interruptions are normal while the map changes.
const INTERRUPTIONS_BEFORE_WARNING: u32 = 8;

/// The nodes that one background loop leaves alone for a while, after failures.
#[derive(Default)]
pub(super) struct Backoffs {
    /// When each node's backoff ends, and the epoch at which the node had joined. Joining again
    /// ends the backoff early.
    until: BTreeMap<NodeNumber, (Instant, u64)>,
    /// How many backfills in a row have been interrupted on each node.
    interruptions: BTreeMap<NodeNumber, u32>,
}

impl Backoffs {
    /// Whether the node is to be left alone at present.
    pub fn has(&self, map: &Map, node: NodeNumber) -> bool {
        self.until.get(&node).is_some_and(|&(until, since)| {
            Instant::now() < until && map.nodes[&node].since == since
        })
    }

    pub fn add(&mut self, map: &Map, node: NodeNumber, time: Duration) {
        self.until.insert(node, (Instant::now() + time, map.nodes[&node].since));
    }
}

impl<W: World> ClusterNode<W> {
    /// Backs off from a node whose backfill has failed, and warns the operator if the cause may
    /// last.
    pub(super) fn back_off_if_failed(&self, backfill: &Backfill<'_>, backoffs: &mut Backoffs) {
        let Backfill { map, node, .. } = *backfill;
        let id = map.nodes[&node].id.clone();
        let problem = match &backfill.failure {
            None => {
                backoffs.interruptions.remove(&node);
                return;
            }
            Some(BackfillFailure::Interrupted) => {
                let count = backoffs.interruptions.entry(node).or_default();
                *count += 1;
                if *count < INTERRUPTIONS_BEFORE_WARNING {
                    return backoffs.add(map, node, self.settings.call_timeout() / 2);
                }
                RepairProblem::FollowerFails { id }
            }
            Some(BackfillFailure::NoRoom) => RepairProblem::FollowerIsFull { id },
            Some(BackfillFailure::Damaged(name)) => {
                RepairProblem::UnreadableValue { id, name: name.clone() }
            }
        };
        backoffs.add(map, node, 2 * self.settings.lease);
        let previous = self.state.write().repair_problems.insert(node, problem.clone());
        if previous.as_ref() != Some(&problem) {
            tracing::warn!("{problem}");
        }
    }
}

//! The primary's loop that brings each of its slots to all of the slot's targets.
//!
//! A target with a `Stale` copy is first made `Receiving`, so that it gets every new write. It is
//! then backfilled, and marked `InSync`. When all targets are in sync, substitutes are removed. A
//! `DurableOnly` copy is left to `verify`.

use super::backoff::Backoffs;
use super::cluster_node::ClusterNode;
use super::io::World;
use super::settings::TICK;
use crate::map::{Edit, EditKind, Map, SlotId, SyncState};
use futures_util::future::join_all;
use std::collections::BTreeMap;
use std::convert::Infallible;
use tensortier_common::cluster::NodeNumber;

/// At most this many slots are backfilled on one follower before they are marked in sync, so that a
/// long repair shows progress.
const SLOTS_PER_STEP: usize = 512;

/// What a primary has to do for its slots.
#[derive(Default)]
struct Work {
    /// For each node, the slots that it is a target of and gets no writes for.
    to_add: BTreeMap<NodeNumber, Vec<SlotId>>,
    /// For each node, the slots whose new writes it gets, and whose earlier ones it may lack.
    backfills: BTreeMap<NodeNumber, Vec<SlotId>>,
    /// Edits that remove substitutes which are not needed any more.
    substitute_removals: Vec<Edit>,
    /// Slots that `accept-loss` has given to this node.
    salvages: Vec<SlotId>,
    /// Whether there is more work that has to wait for a backoff or an unresponsive node.
    is_deferred: bool,
}

impl<W: World> ClusterNode<W> {
    pub(super) async fn repair_forever(&self) -> Infallible {
        let mut backoffs = Backoffs::default();
        loop {
            let (map, me) = self.until_serving().await;
            let Work { to_add, backfills, substitute_removals, salvages, is_deferred } =
                self.find_work(&map, me, &backoffs);
            let is_idle = !is_deferred
                && to_add.is_empty()
                && backfills.is_empty()
                && substitute_removals.is_empty()
                && salvages.is_empty();
            let mut edits = substitute_removals;
            if !salvages.is_empty() && self.salvage(&map, me, &salvages).await.is_some() {
                edits.extend(
                    salvages.iter().map(|&slot| map.edit(slot, me, EditKind::FinishSalvage)),
                );
            }
            // Ping before adding a follower, because one that cannot be reached would hold up
            // writes.
            let answers = join_all(to_add.keys().map(|&node| self.ping(&map, node))).await;
            for ((node, slots), answered) in to_add.into_iter().zip(answers) {
                if answered {
                    edits.extend(
                        slots.into_iter().map(|it| map.edit(it, node, EditKind::AddFollower)),
                    );
                } else {
                    self.mark_unresponsive(&map, node);
                }
            }
            let mut running = Vec::new();
            for (&node, slots) in &backfills {
                running.push(self.backfill(&map, node, &slots[..slots.len().min(SLOTS_PER_STEP)]));
            }
            for backfill in join_all(running).await {
                edits.extend(backfill.in_sync_edits());
                self.back_off_if_failed(&backfill, &mut backoffs);
            }
            self.propose(&map, edits).await;
            self.until_newer_map(map.epoch, (!is_idle).then_some(TICK)).await;
        }
    }

    fn find_work(&self, map: &Map, me: NodeNumber, backoffs: &Backoffs) -> Work {
        let mut state = self.state.write();
        let mut work = Work::default();
        let mut incomplete = Vec::new();
        for &id in state.primary_slots.iter().filter(|&&id| map.primary(id) == Some(me)) {
            let slot = map.slot(id);
            if slot.salvaging {
                work.salvages.push(id);
                incomplete.push(me);
                continue;
            }
            for &node in
                slot.targets.iter().filter(|&&node| map.is_healthy(node) && !slot.has_in_sync(node))
            {
                incomplete.push(node);
                match slot.state_of(node) {
                    // The verification loop completes this copy.
                    Some(SyncState::DurableOnly) => {}
                    _ if backoffs.has(map, node) || !state.can_reach(map, node) => {
                        work.is_deferred = true
                    }
                    Some(SyncState::Receiving) => work.backfills.entry(node).or_default().push(id),
                    _ => work.to_add.entry(node).or_default().push(id),
                }
            }
            let substitutes = slot.followers().filter(|it| it.state == SyncState::Receiving);
            for copy in substitutes.filter(|copy| map.can_spare(slot, copy.node)) {
                if slot.targets.iter().all(|&node| state.can_reach(map, node)) {
                    work.substitute_removals.push(map.edit(
                        id,
                        copy.node,
                        EditKind::RemoveSubstitute,
                    ));
                } else {
                    work.is_deferred = true;
                }
            }
        }
        state.repair_problems.retain(|node, _| incomplete.contains(node));
        work
    }
}

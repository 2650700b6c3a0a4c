//! The changes that a primary may request for its own slots.
//!
//! Each edit names the term in which it was decided, and does nothing in any other term. So it is
//! safe for any node to write it on the primary's behalf, in a batch with other edits, at any later
//! time.

use super::cluster_map::Map;
use super::slot::{Slot, SlotId, SyncState};
use bincode::{Decode, Encode};
use tensortier_common::cluster::NodeNumber;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct Edit {
    pub slot: SlotId,
    pub term: u64,
    pub node: NodeNumber,
    pub kind: EditKind,
}

/// What an [`Edit`] does to its node's copy. A `u64` here is the [`Map::copy_epoch`] that the
/// primary saw. The edit does nothing if the copy has another by then.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub enum EditKind {
    /// Sends the node every write from now on.
    AddFollower,
    /// Marks the copy `Stale`, so that the primary can go on without it.
    MarkStale(u64),
    /// Marks the copy `InSync`, because it has caught up.
    MarkInSync(u64),
    /// Removes the copy of a substitute: a follower that was added only while the slot's targets
    /// were out of reach.
    RemoveSubstitute,
    /// Makes the node the primary, if it is healthy and in sync. The term ends either way.
    HandOver,
    /// Reopens the slot after `accept-loss`, because the primary has collected what survived.
    FinishSalvage,
}

impl Map {
    /// An edit for the slot's current term.
    pub fn edit(&self, slot: SlotId, node: NodeNumber, kind: EditKind) -> Edit {
        Edit { slot, term: self.slot(slot).term, node, kind }
    }

    /// Applies an edit, unless the map has changed in a way that makes it obsolete.
    pub fn apply(&mut self, Edit { slot: id, term, node, kind }: Edit) {
        let Some(slot) = self.slots.get(usize::from(id)).filter(|slot| slot.term == term) else {
            return;
        };
        let Some(primary) = slot.primary else { return };
        let follower = slot.followers().find(|copy| copy.node == node);
        let copy_epoch = follower.map(|copy| self.copy_epoch(copy));
        let epoch = self.epoch;
        match kind {
            EditKind::AddFollower if self.is_healthy(node) => {
                self.slot_mut(id).add_follower(node, epoch)
            }
            EditKind::MarkStale(seen) if copy_epoch == Some(seen) => {
                self.set_state(id, node, SyncState::Stale);
            }
            // A primary cannot have seen the epoch that is being made. If it has, this map is
            // outdated, and its match with `seen` is by chance.
            EditKind::MarkInSync(seen) if seen < epoch && copy_epoch == Some(seen) => {
                self.set_state(id, node, SyncState::InSync);
            }
            EditKind::RemoveSubstitute if follower.is_some() && self.can_spare(slot, node) => {
                self.slot_mut(id).copies.retain(|copy| copy.node != node);
            }
            EditKind::HandOver => {
                let next = if self.is_ready(slot, node) { node } else { primary };
                self.slot_mut(id).start_term(next, epoch);
            }
            EditKind::FinishSalvage => self.slot_mut(id).salvaging = false,
            _ => {}
        }
    }

    fn set_state(&mut self, slot: SlotId, node: NodeNumber, state: SyncState) {
        self.slot_mut(slot).copy_mut(node).expect("the node is a follower").state = state;
    }

    /// The node to which the slot's primary should hand over, if there is one that is ready.
    pub fn preferred_primary(&self, slot: &Slot) -> Option<NodeNumber> {
        let primary = slot.primary.filter(|_| !slot.salvaging)?;
        // Candidates are the targets in order, and then all other holders. A healthy target yields
        // only to the first target, another healthy node to any target, and an unhealthy node to
        // anyone.
        let considered = if !self.is_healthy(primary) {
            usize::MAX
        } else if slot.targets.contains(&primary) {
            1
        } else {
            slot.targets.len()
        };
        let holders = slot.copies.iter().map(|copy| &copy.node);
        let mut candidates = slot.targets.iter().chain(holders).take(considered).copied();
        candidates.find(|&node| node != primary && self.is_ready(slot, node))
    }
}

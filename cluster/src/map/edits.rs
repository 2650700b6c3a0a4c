//! What a primary may change about its own slots.
//!
//! Each edit names the term that it was decided in, and does nothing in another. So any node may write
//! it for the primary, in a batch with others, and at any later time.

use super::{Map, Slot, SlotId, SyncState};
use bincode::{Decode, Encode};
use tensortier_common::cluster::NodeNumber;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct Edit {
    pub slot: SlotId,
    pub term: u64,
    pub node: NodeNumber,
    pub kind: EditKind,
}

/// An epoch in here is the [`Map::copy_epoch`] that the node's copy must still have.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub enum EditKind {
    /// The node gets every write from now on.
    Admit,
    /// A write is about to be acknowledged without the node.
    PassBy(u64),
    /// The node has caught up.
    Promote(u64),
    /// The node was only standing in, and is not needed any more.
    Release,
    /// The node becomes the primary, if it can. The term ends either way.
    HandOver,
    /// The primary has collected what survived.
    Salvaged,
}

impl Map {
    /// An edit for the slot's current term.
    pub fn edit(&self, slot: SlotId, node: NodeNumber, kind: EditKind) -> Edit {
        Edit { slot, term: self.slot(slot).term, node, kind }
    }

    pub fn apply(&mut self, Edit { slot: id, term, node, kind }: Edit) {
        let Some(slot) = self.slots.get(usize::from(id)).filter(|slot| slot.term == term) else {
            return;
        };
        let Some(primary) = slot.primary else { return };
        let follower = slot.followers().find(|copy| copy.node == node);
        let copy_epoch = follower.map(|copy| self.copy_epoch(copy));
        let epoch = self.epoch;
        match kind {
            EditKind::Admit if self.is_healthy(node) => self.slot_mut(id).admit(node, epoch),
            EditKind::PassBy(seen) if copy_epoch == Some(seen) => {
                self.set_state(id, node, SyncState::Stale);
            }
            EditKind::Promote(seen) if copy_epoch == Some(seen) => {
                self.set_state(id, node, SyncState::InSync);
            }
            EditKind::Release if follower.is_some() && self.can_spare(slot, node) => {
                self.slot_mut(id).copies.retain(|copy| copy.node != node);
            }
            EditKind::HandOver => {
                let next = if self.is_ready(slot, node) { node } else { primary };
                self.slot_mut(id).start_term(next, epoch);
            }
            EditKind::Salvaged => self.slot_mut(id).salvaging = false,
            _ => {}
        }
    }

    fn set_state(&mut self, slot: SlotId, node: NodeNumber, state: SyncState) {
        self.slot_mut(slot).copy_mut(node).expect("it is a follower").state = state;
    }

    /// The node that should take over from the slot's primary, if one should and could now.
    pub fn preferred_primary(&self, slot: &Slot) -> Option<NodeNumber> {
        let primary = slot.primary.filter(|_| !slot.salvaging)?;
        let holders = slot.copies.iter().map(|copy| &copy.node);
        let considered = match (self.is_healthy(primary), slot.targets.contains(&primary)) {
            (true, true) => 1,
            (true, false) => slot.targets.len(),
            (false, _) => usize::MAX,
        };
        let mut candidates = slot.targets.iter().chain(holders).take(considered).copied();
        candidates.find(|&node| node != primary && self.is_ready(slot, node))
    }
}

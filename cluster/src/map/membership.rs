//! What becomes of the slots when nodes come and go.

use super::{Condition, Map, Member, Slot, SlotReplica, SyncState};
use std::sync::Arc;
use tensortier_common::cluster::NodeNumber;

/// Of a slot that has been replaced, this many copies on nodes that are down stay in the map. They
/// bring the slot back to their node when it returns, which then needs only the differences.
const MAX_ABSENT_COPIES: usize = 2;

/// How much a new process has of what its node's previous one acknowledged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Continuity {
    Whole,
    DurableOnly,
    /// Any value may be missing or outdated.
    Damaged,
    Empty,
}

impl Map {
    /// Adds a node, or takes it back. `continuity` counts only if it is a new process.
    pub fn join(&mut self, member: Member, continuity: Continuity) {
        let free = || (0..).find(|it| !self.nodes.contains_key(it)).expect("the map is limited");
        let node = self.number_of(&member.id).unwrap_or_else(free);
        if self.nodes.get(&node).is_none_or(|known| known.incarnation != member.incarnation) {
            // Without retained values, a node may bring its disks back under another id.
            let has_them =
                |it: &&mut Arc<Member>| it.disks.iter().any(|disk| member.disks.contains(disk));
            self.nodes.values_mut().filter(has_them).for_each(|it| Arc::make_mut(it).disks.clear());
            self.nodes.insert(node, Arc::new(member));
            self.restart(node, continuity);
        }
        let epoch = self.epoch;
        let member = self.member_mut(node);
        member.up = true;
        member.since = epoch;
        let condition = member.condition;
        self.set_condition(node, condition);
    }

    fn restart(&mut self, node: NodeNumber, continuity: Continuity) {
        for slot in self.slots.iter_mut().filter(|slot| slot.copy(node).is_some()) {
            let slot = Arc::make_mut(slot);
            slot.primary.take_if(|primary| *primary == node);
            let state = &mut slot.copy_mut(node).expect("just found").state;
            match continuity {
                Continuity::Whole => {}
                Continuity::DurableOnly => *state = SyncState::DurableOnly.max(*state),
                Continuity::Damaged => *state = SyncState::Stale,
                Continuity::Empty => slot.copies.retain(|copy| copy.node != node),
            }
        }
    }

    pub fn set_condition(&mut self, node: NodeNumber, condition: Condition) {
        let epoch = self.epoch;
        let member = self.member_mut(node);
        member.condition = condition;
        if condition == Condition::Healthy {
            member.replaced = false;
            self.place_slots();
            for slot in self.slots.iter_mut().filter(|slot| slot.targets.contains(&node)) {
                Arc::make_mut(slot).admit(node, epoch);
            }
        }
    }

    /// The node must have stopped serving: its lease has ended, or it asks for this itself.
    pub fn mark_down(&mut self, node: NodeNumber) {
        let epoch = self.epoch;
        let member = self.member_mut(node);
        member.up = false;
        member.since = epoch;
        member.replaced |= !member.may_have_disks();
    }

    /// How many slots have a usable copy on the node, and on no other that is healthy.
    pub fn sole_copies(&self, node: NodeNumber) -> usize {
        let is_sole = |slot: &&Arc<Slot>| {
            slot.copy(node).is_some_and(SlotReplica::is_usable)
                && !slot.copies.iter().any(|it| it.node != node && self.is_ready(slot, it.node))
        };
        if self.has_retained() { self.slots.iter().filter(is_sole).count() } else { 0 }
    }

    /// Removes a node that is down, and has no [`Map::sole_copies`].
    pub fn forget(&mut self, node: NodeNumber) {
        for slot in &mut self.slots {
            if slot.copy(node).is_some() || slot.targets.contains(&node) {
                let slot = Arc::make_mut(slot);
                slot.primary.take_if(|primary| *primary == node);
                slot.copies.retain(|copy| copy.node != node);
                slot.targets.retain(|&target| target != node);
            }
        }
        self.nodes.remove(&node);
    }

    /// Gives each slot that has no primary one, which then collects whatever survived.
    pub fn accept_loss(&mut self) {
        let epoch = self.epoch;
        for id in self.slot_ids().filter(|&id| self.primary(id).is_none()).collect::<Vec<_>>() {
            let slot = self.slot(id);
            let mut holders: Vec<_> = slot.copies.iter().collect();
            holders.sort_by_key(|copy| (copy.state, copy.since));
            let spread = self.nodes.keys().cycle().skip(usize::from(id) % self.nodes.len().max(1));
            let mut candidates = holders
                .iter()
                .map(|copy| &copy.node)
                .chain(&slot.targets)
                .chain(spread.take(self.nodes.len()));
            let Some(&node) = candidates.find(|&&node| self.is_healthy(node)) else { continue };
            let slot = self.slot_mut(id);
            slot.copies.retain(|copy| copy.node != node);
            slot.copies.iter_mut().for_each(|copy| copy.state = SyncState::Stale);
            slot.copies.push(SlotReplica { node, since: epoch, state: SyncState::InSync });
            slot.start_term(node, epoch);
            slot.salvaging = true;
        }
    }

    /// Draws the consequences of what has changed since `before`: for the targets, the primaries and
    /// the copies.
    pub fn settle(&mut self, before: &Self) {
        let has_retained = self.has_retained();
        if !has_retained {
            // With nothing to copy, there is no reason to wait for a node's return.
            let absent = self.nodes.values_mut().filter(|it| !it.is_healthy() && !it.replaced);
            absent.for_each(|member| Arc::make_mut(member).replaced = true);
        }
        if self.nodes != before.nodes || self.replicas != before.replicas {
            self.place_slots();
            if crate::Rendezvous::of(self) != crate::Rendezvous::of(before) {
                self.owners_epoch = self.epoch;
            }
        }
        for id in self.slot_ids() {
            let mut slot = self.slot(id).clone();
            match has_retained {
                true => self.settle_slot(&mut slot),
                false => self.settle_empty_slot(&mut slot),
            }
            if slot != *self.slot(id) {
                *self.slot_mut(id) = slot;
            }
        }
    }

    /// Without a retained namespace, every copy is complete from the start.
    fn settle_empty_slot(&self, slot: &mut Slot) {
        let copy = |&node: &NodeNumber| {
            let since = slot.copy(node).map_or(self.epoch, |copy| copy.since);
            SlotReplica { node, since, state: SyncState::InSync }
        };
        slot.copies = slot.targets.iter().filter(|&&node| self.is_up(node)).map(copy).collect();
        slot.salvaging = false;
        match slot.copies.first() {
            Some(first) if slot.primary == Some(first.node) => {}
            Some(first) => slot.start_term(first.node, self.epoch),
            None => slot.primary = None,
        }
    }

    fn settle_slot(&self, slot: &mut Slot) {
        if slot.primary.is_none_or(|primary| !self.is_up(primary)) {
            self.elect(slot);
        }
        for copy in &mut slot.copies {
            if copy.state == SyncState::Receiving && !self.is_healthy(copy.node) {
                copy.state = SyncState::Stale;
            }
        }
        for node in slot.targets.clone() {
            if slot.copy(node).is_none() && self.is_healthy(node) {
                slot.admit(node, self.epoch);
            }
        }
        let mut absent = 0;
        let is_needed = |copy: &&SlotReplica| {
            // Only the primary knows whether a write still needs a node that is standing in.
            if copy.state == SyncState::Receiving || !self.can_spare(slot, copy.node) {
                return true;
            }
            absent += usize::from(!self.is_up(copy.node));
            !self.is_up(copy.node) && absent <= MAX_ABSENT_COPIES
        };
        slot.copies = slot.copies.iter().filter(is_needed).copied().collect();
    }

    fn elect(&self, slot: &mut Slot) {
        let rank = |copy: &&SlotReplica| {
            let member = &self.nodes[&copy.node];
            let place = slot.targets.iter().position(|&target| target == copy.node);
            // A node that has just started does not know which resent writes have applied.
            let is_new = member.since == self.epoch;
            (copy.state, !member.is_healthy(), is_new, place.unwrap_or(usize::MAX))
        };
        let candidates = slot.copies.iter().filter(|it| it.is_usable() && self.is_up(it.node));
        let best = candidates.min_by_key(rank).copied();
        slot.primary = None;
        let Some(best) = best else { return };
        if best.state == SyncState::DurableOnly {
            let may_return = |copy: &SlotReplica| {
                copy.state == SyncState::InSync && !self.nodes[&copy.node].replaced
            };
            if slot.copies.iter().any(may_return) {
                return;
            }
            // What this copy has is now all that there is, so the others may differ from it.
            for copy in slot.copies.iter_mut().filter(|copy| copy.is_usable()) {
                let is_best = copy.node == best.node;
                copy.state = if is_best { SyncState::InSync } else { SyncState::DurableOnly };
            }
        }
        slot.start_term(best.node, self.epoch);
    }
}

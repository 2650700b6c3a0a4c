//! Deciding what a write needs before it can commit. Nothing here waits or sends.

use super::state::State;
use crate::map::{Drain, Edit, EditKind, Map, SlotId};
use std::collections::BTreeMap;
use tensortier_common::Status;
use tensortier_common::cluster::NodeNumber;

/// How far one write has come.
#[derive(Default)]
pub(super) struct Progress {
    pub slot: SlotId,
    /// The slot's term when the write was admitted. The write can commit only in that term.
    pub term: u64,
    /// The followers that have applied the write, each with its [`Map::copy_epoch`] at the time.
    pub holders: Vec<(NodeNumber, u64)>,
    /// The followers that have refused the write, each with its status.
    pub refusals: Vec<(NodeNumber, Status)>,
    /// Whether a follower may have applied the write. If so, a failure must be reported as
    /// `Timeout`.
    pub may_be_on_follower: bool,
    /// Set if this is a resend of a write that was applied before, with this status. The key's
    /// current value is replicated in its place, because the followers of that time may be gone.
    pub earlier_status: Option<Status>,
    /// The final status, once there is one.
    pub status: Option<Status>,
}

impl Progress {
    /// Panics unless the write may be acknowledged under `map`. This restates the rule apart from
    /// [`Needs::add`], so that a bug there cannot commit a write which a failover would lose.
    pub fn assert_replicated(&self, map: &Map, me: NodeNumber) {
        let slot = map.slot(self.slot);
        assert_eq!(slot.primary, Some(me), "a write commits on a node that is not the primary");
        assert_eq!(slot.term, self.term, "a write commits outside the term that admitted it");
        assert!(
            slot.followers().all(|it| self.holders.contains(&(it.node, map.copy_epoch(it)))),
            "a write commits although a follower lacks it"
        );
        let copies = 1 + slot.followers().count();
        assert!(copies >= required_copies(map, me), "a write commits with too few copies");
    }

    pub fn record_answer(&mut self, map: &Map, node: NodeNumber, status: Status) {
        if status.is_failure() {
            self.refusals.push((node, status));
        } else {
            let copy = map.slot(self.slot).copy(node).expect("the node is a follower in this map");
            self.holders.push((node, map.copy_epoch(copy)));
            self.may_be_on_follower = true;
        }
    }
}

/// What must happen before a batch of writes can commit. The first field that is set goes first.
#[derive(Default)]
pub(super) struct Needs {
    /// For each follower, the indices of the writes to send to it.
    pub sends: BTreeMap<NodeNumber, Vec<usize>>,
    /// Whether a write has too few copies, and no follower left to send it to.
    pub substitute: bool,
    /// Edits that mark `Stale` the followers which have missed a write.
    pub mark_stale: Vec<Edit>,
}

impl Needs {
    /// Adds what the write at index `at` needs in order to have `required` copies. Fails with the
    /// write's status if followers have no room for it.
    pub fn add(
        &mut self,
        state: &State,
        map: &Map,
        required: usize,
        at: usize,
        progress: &Progress,
    ) -> Result<(), Status> {
        let mut copies = 1;
        let mut is_sending = false;
        let mut mark_stale = Vec::new();
        for copy in map.slot(progress.slot).followers() {
            let epoch = map.copy_epoch(copy);
            if progress.holders.contains(&(copy.node, epoch)) {
                copies += 1;
            } else if state.can_reach(map, copy.node)
                && progress.refusals.iter().all(|it| it.0 != copy.node)
            {
                self.sends.entry(copy.node).or_default().push(at);
                is_sending = true;
            } else {
                mark_stale.push(map.edit(progress.slot, copy.node, EditKind::MarkStale(epoch)));
            }
        }
        if is_sending {
            return Ok(());
        }
        let mut refusals = progress.refusals.iter().map(|&(_, status)| status);
        let no_room = refusals.find(|status| matches!(status, Status::Full | Status::TooLarge));
        match no_room {
            // A full cluster refuses new values rather than keep fewer copies of them.
            Some(status) if copies < required || !progress.may_be_on_follower => {
                return Err(status);
            }
            _ if copies < required => self.substitute = true,
            _ => self.mark_stale.append(&mut mark_stale),
        }
        Ok(())
    }
}

/// How many copies a write needs before it is acknowledged: two, unless the cluster keeps only one
/// or has no other node that could take it.
pub(super) fn required_copies(map: &Map, me: NodeNumber) -> usize {
    if map.replicas > 1 && possible_substitutes(map, me).next().is_some() { 2 } else { 1 }
}

/// The nodes that could be added to a slot as a substitute: a temporary follower, which gets the
/// new writes while the slot's own followers cannot.
pub(super) fn possible_substitutes(map: &Map, me: NodeNumber) -> impl Iterator<Item = NodeNumber> {
    let others = map.members_after(me);
    others.filter(|(_, it)| it.is_healthy() && it.drain != Drain::Forced).map(|(&node, _)| node)
}

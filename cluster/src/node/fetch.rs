//! Fetching values from other nodes' copies: to replace damaged ones, and to salvage what survives
//! after `accept-loss`.
//!
//! Payloads travel only with requests. So the node that wants values sends [`Message::Fetch`], and
//! the other node sends them in a [`Message::Offer`] before it answers.

use super::cluster_node::ClusterNode;
use super::compare::{Comparison, Difference, batches};
use super::error::RepairProblem;
use super::io::World;
use super::messages::{Answer, Message};
use super::state::State;
use super::store::{Name, Write};
use crate::map::{Map, SlotId};
use futures_util::future::join_all;
use tensortier_common::Status;
use tensortier_common::cluster::NodeNumber;

impl<W: World> ClusterNode<W> {
    /// Checks this node's copy of a value, and repairs it if it is damaged. Returns whether the
    /// copy is good afterwards.
    pub async fn scrub(&self, name: &Name) -> bool {
        self.store.scrub(name).await || self.repair_value(name).await
    }

    /// Replaces this node's bytes of a value with the same version from another copy. Returns
    /// whether that succeeded.
    pub async fn repair_value(&self, name: &Name) -> bool {
        let Some((map, me)) = self.state().map_and_me() else { return false };
        let mut copies = map.slot(map.slot_of(name.hash())).copies.clone();
        copies.retain(|copy| copy.node != me && map.nodes[&copy.node].is_reachable());
        copies.sort_by_key(|copy| copy.state);
        for copy in copies {
            let answer = self
                .call(&map, copy.node, Message::Fetch { from: me, names: vec![name.clone()] })
                .await;
            if matches!(answer, Some(Answer::Done(statuses)) if statuses == [Status::Ok]) {
                // With a dead disk every value is repaired, which must not flood the log.
                let so_far = self.store.repaired_values();
                if so_far < 32 || so_far.is_power_of_two() {
                    tracing::warn!(
                        namespace = name.namespace,
                        key = %name.key.escape_ascii(),
                        from = map.nodes[&copy.node].id,
                        so_far,
                        "repaired a value that could not be read"
                    );
                }
                return true;
            }
        }
        false
    }

    /// Collects from every other reachable node the values of these slots that are newer than this
    /// node's. Returns `None` if it has to be tried again.
    pub(super) async fn salvage(&self, map: &Map, me: NodeNumber, slots: &[SlotId]) -> Option<()> {
        self.state.write().dedup.open_gaps(slots.iter().copied(), map.epoch);
        let others =
            map.nodes.iter().filter(|&(&node, member)| node != me && member.is_reachable());
        for node in others.map(|(&node, _)| node).collect::<Vec<_>>() {
            let mut comparison = Comparison::of(map, slots.iter().copied());
            while !comparison.is_done() {
                let (mut differences, _) = self.compare(node, &mut comparison).await?;
                differences.retain(|Difference { own, theirs, .. }| {
                    theirs.as_ref().map(|key| key.version) > own.as_ref().map(|key| key.version)
                });
                for names in batches(differences, self.settings.member.max_value_bytes) {
                    let Answer::Done(statuses) =
                        self.call(map, node, Message::Fetch { from: me, names }).await?
                    else {
                        return None;
                    };
                    if statuses
                        .iter()
                        .any(|status| matches!(status, Status::Full | Status::TooLarge))
                    {
                        self.warn_no_room_to_salvage(me);
                        return None;
                    }
                    // Only a timeout is retried. A value that its node cannot read has not survived
                    // there.
                    if statuses.contains(&Status::Timeout) {
                        return None;
                    }
                }
            }
        }
        Some(())
    }

    fn warn_no_room_to_salvage(&self, me: NodeNumber) {
        let problem = RepairProblem::NoRoomToSalvage;
        if self.state.write().repair_problems.insert(me, problem.clone()).is_none() {
            tracing::error!("{problem}");
        }
    }

    /// Handles [`Message::Fetch`]. Each status in the answer is the one that the asking node gave
    /// the value, or the reason why the value could not be read here.
    pub(super) async fn offer(&self, to: NodeNumber, names: Vec<Name>) -> Answer {
        let Some(map) = self.map() else { return Answer::Failed };
        let exported = join_all(names.iter().map(|name| self.store.export(name))).await;
        let writes = exported.iter().flatten().cloned().collect();
        let Some(Answer::Done(taken)) = self.call(&map, to, Message::Offer(writes)).await else {
            return Answer::Failed;
        };
        let mut taken = taken.into_iter();
        let status = |export: Result<Write, Status>| {
            export.err().or_else(|| taken.next()).unwrap_or(Status::Timeout)
        };
        Answer::Done(exported.into_iter().map(status).collect())
    }

    /// Handles [`Message::Offer`].
    pub(super) async fn take_offer(&self, writes: Vec<Write>) -> Answer {
        let mut statuses = Vec::with_capacity(writes.len());
        for write in &writes {
            statuses.push(match &write.value {
                Some(payload) if self.store.replace_bytes(&write.name, payload) => Status::Ok,
                Some(_) => self.take_salvaged(write).await,
                None => Status::NotFound,
            });
        }
        let names: Vec<_> = writes.iter().map(|write| &write.name).collect();
        if writes.iter().any(|write| self.is_salvaging(&self.state(), &write.name))
            && self.wait_synced(&names, 0).await.contains(&false)
        {
            return Answer::Failed;
        }
        Answer::Done(statuses)
    }

    fn is_salvaging(&self, state: &State, name: &Name) -> bool {
        let slot = state.map().map(|map| (map, map.slot_of(name.hash())));
        !state.stopped
            && slot.is_some_and(|(map, slot)| state.is_primary_of(slot) && map.slot(slot).salvaging)
    }

    /// Stores an offered value if its slot is being salvaged and it is newer than this node's.
    /// Otherwise returns `NotFound`.
    async fn take_salvaged(&self, write: &Write) -> Status {
        let is_wanted = |state: &State| {
            let own = self.store.describe(&write.name).map(|(version, _)| version);
            self.is_salvaging(state, &write.name)
                && write.value.as_ref().map(|it| it.info.version) > own
        };
        if !is_wanted(&self.state()) {
            return Status::NotFound;
        }
        let writes = std::slice::from_ref(write);
        let status = self.store.prepare(writes).await[0];
        let state = &mut *self.state.write();
        match status {
            Status::Ok if is_wanted(state) => self.apply(state, None, writes)[0],
            Status::Ok => Status::NotFound,
            // This node's disk has failed, which is no reason to give the value up. `Timeout` makes
            // the salvage try again.
            Status::Unavailable => Status::Timeout,
            refusal => refusal,
        }
    }
}

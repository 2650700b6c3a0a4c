//! Getting values from other nodes' copies: in place of damaged ones, or after an accepted loss.

use super::Replica;
use super::backfill::batches;
use super::compare::{Comparison, Difference};
use super::messages::{Answer, Message, Write};
use super::ports::World;
use super::state::State;
use super::store::Name;
use crate::map::{Map, SlotId};
use futures_util::future::join_all;
use tensortier_common::Status;
use tensortier_common::cluster::NodeNumber;

impl<W: World> Replica<W> {
    /// Verifies this node's copy of a value, and mends it if need be. Returns whether it is good now.
    pub async fn scrub(&self, name: &Name) -> bool {
        self.storage().scrub(name.retained(), &name.key, self.store.patience).await
            || self.mend(name).await
    }

    /// Replaces this node's bytes of a value with another node's. Returns whether that has worked.
    pub async fn mend(&self, name: &Name) -> bool {
        let Some((map, me)) = self.state().place() else { return false };
        let mut copies = map.slot(map.slot_of(name.hash())).copies.clone();
        copies.retain(|copy| copy.node != me && map.nodes[&copy.node].is_reachable());
        copies.sort_by_key(|copy| copy.state);
        for copy in copies {
            let answer = self
                .call(&map, copy.node, Message::Fetch { from: me, names: vec![name.clone()] })
                .await;
            if matches!(answer, Some(Answer::Done(statuses)) if statuses == [Status::Ok]) {
                // A dead disk has every value mended, which must not flood the log.
                let so_far = self.storage().with_store(|store| store.counters().mended_values);
                if so_far < 32 || so_far.is_power_of_two() {
                    tracing::warn!(
                        namespace = name.namespace,
                        key = %name.key.escape_ascii(),
                        from = map.nodes[&copy.node].id,
                        so_far,
                        "mended a value that could not be read"
                    );
                }
                return true;
            }
        }
        false
    }

    /// Collects from every other node the values of these slots that are newer than this node's.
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
                        return self.note_no_room_to_salvage(me);
                    }
                    // A value that its node cannot read has not survived there.
                    statuses.iter().all(|status| *status != Status::Timeout).then_some(())?;
                }
            }
        }
        Some(())
    }

    fn note_no_room_to_salvage(&self, me: NodeNumber) -> Option<()> {
        let problem = "repair is resting: this node has no room for the values that have survived on others, so their slots stay unavailable";
        if self.state.write().repair_problems.insert(me, problem.into()).is_none() {
            tracing::error!("{problem}");
        }
        None
    }

    /// Sends a node the values that it has asked for. Each status is what became of one there, or why it
    /// could not be sent.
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

    pub(super) async fn take_offer(&self, writes: Vec<Write>) -> Answer {
        let mut statuses = Vec::with_capacity(writes.len());
        for write in &writes {
            statuses.push(match &write.value {
                Some(payload) if self.store.mend(&write.name, payload) => Status::Ok,
                Some(_) => self.take_salvaged(write).await,
                None => Status::NotFound,
            });
        }
        let names: Vec<_> = writes.iter().map(|write| &write.name).collect();
        if writes.iter().any(|write| self.is_salvaging(&self.state(), &write.name))
            && self.wait_durable(&names, 0).await.contains(&false)
        {
            return Answer::Failed;
        }
        Answer::Done(statuses)
    }

    fn is_salvaging(&self, state: &State, name: &Name) -> bool {
        let slot = state.map().map(|map| (map, map.slot_of(name.hash())));
        !state.stopped
            && slot.is_some_and(|(map, slot)| state.leads(slot) && map.slot(slot).salvaging)
    }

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
            // This node's disk has failed, which is no reason to give the value up.
            Status::Unavailable => Status::Timeout,
            refusal => refusal,
        }
    }
}

//! Handling messages from other nodes, above all those that a follower gets from its primary.
//!
//! A follower checks each such message against its own map, in the same hold of the state's lock as
//! the change that the message makes. So it takes nothing from a primary that it knows has been
//! replaced.

use super::cluster_node::ClusterNode;
use super::dedup::Caller;
use super::io::World;
use super::messages::{Answer, Content, Header, Message};
use super::state::{Received, State, Unconfirmed};
use super::store::{Name, Write};
use crate::map::{Map, SlotId, SyncState};
use foldhash::HashSet;
use std::sync::Arc;
use tensortier_common::Status;
use tensortier_common::wire::Sequence;

impl State {
    /// Records the message's sequence number. Returns false if the message is a duplicate, comes
    /// from an earlier process, or is one that its sender has since abandoned.
    fn accept_sequence(&mut self, header: &Header) -> bool {
        let received = self.received.entry(header.from).or_default();
        if received.incarnation != header.incarnation {
            if header.epoch <= received.epoch {
                return false;
            }
            let Header { epoch, incarnation, .. } = *header;
            *received = Received { epoch, incarnation, sequence: Sequence::default() };
        }
        let seen = &mut received.sequence;
        let Sequence { call, running } = &header.sequence;
        if *call > seen.call {
            let unseen = running.iter().copied().filter(|&it| !seen.is_over(it) && it != seen.call);
            *seen = Sequence { call: *call, running: unseen.collect() };
            return true;
        }
        let Some(at) = seen.running.iter().position(|other| other == call) else { return false };
        seen.running.remove(at);
        true
    }

    /// Checks that the sender is the primary of these slots, and that it knew this node's current
    /// copy of each when it sent the message. Returns the map, or else the answer that refuses the
    /// message.
    fn accept(&mut self, header: &Header, slots: &[SlotId]) -> Result<Arc<Map>, Answer> {
        let (map, me) = self.map_and_me().filter(|_| !self.stopped).ok_or(Answer::Failed)?;
        if !self.accept_sequence(header) {
            return Err(Answer::Failed);
        }
        let is_current = |&id: &SlotId| {
            let Some(slot) = map.slots.get(usize::from(id)) else { return false };
            let own = slot.copy(me).filter(|own| own.state != SyncState::Stale);
            slot.primary == Some(header.from)
                && slot.term <= header.epoch
                && own.is_some_and(|own| map.copy_epoch(own) <= header.epoch)
        };
        if slots.iter().all(is_current) { Ok(map) } else { Err(Answer::Epoch(map.epoch)) }
    }
}

impl<W: World> ClusterNode<W> {
    /// Handles one message from another node.
    pub async fn receive(&self, message: Message) -> Answer {
        match message {
            Message::Ping | Message::Cache(_) if self.state().stopped => Answer::Failed,
            Message::Ping => Answer::Done(Vec::new()),
            Message::Probe { from } => self.answer_probe(from).await,
            Message::Sync { epoch } if self.wait_for_epoch(epoch).await => Answer::Done(Vec::new()),
            Message::Sync { .. } => Answer::Behind,
            Message::Propose(edits) => self.write_proposed(edits).await,
            Message::Fetch { from, names } => self.offer(from, names).await,
            Message::Offer(writes) => self.take_offer(writes).await,
            Message::Cache(message) => Answer::Cache(self.receive_cache_message(message).await),
            Message::RecordedMap => self.recorded_map(),
            Message::IsLeased(name) => {
                let is_leased = self.store.is_leased(&name);
                Answer::Done(vec![if is_leased { Status::Ok } else { Status::NotFound }])
            }
            Message::Usage { from, report } => Answer::Shares(self.coordinate(from, report).await),
            Message::Binding { namespace, question } => {
                Answer::Binding(self.answer_review(&namespace, &question).await)
            }
            Message::Review(leases) => {
                Box::pin(self.storage().review_now(&leases, self)).await;
                Answer::Done(Vec::new())
            }
            Message::DropFragments { split, .. } if !split.is_valid() => Answer::Failed,
            Message::DropFragments { namespace, split } => {
                self.storage().drop_fragments(&namespace, split).await;
                Answer::Done(Vec::new())
            }
            Message::FromPrimary(header, _) if !self.wait_for_epoch(header.epoch).await => {
                Answer::Behind
            }
            Message::FromPrimary(header, content) => {
                self.follow(&header, content).await.unwrap_or_else(|refusal| refusal)
            }
        }
    }

    /// Handles a message from a primary. The error is the answer that refuses it.
    async fn follow(&self, header: &Header, content: Content) -> Result<Answer, Answer> {
        match content {
            Content::Writes(caller, writes) => {
                self.take_writes(header, Some(&caller), writes).await
            }
            Content::Backfill(writes) => self.take_writes(header, None, writes).await,
            Content::Compare(ranges) => {
                let map = self.state.write().accept(header, &[])?;
                Ok(self.answer_comparison(&map, &ranges).await)
            }
            Content::Complete(slots, dedup) => {
                let mut names = Vec::new();
                let epoch = {
                    let mut state = self.state.write();
                    let map = state.accept(header, &slots)?;
                    state.dedup.merge(dedup, &slots);
                    self.storage().with_store(|store| state.dedup.save(store));
                    for &slot in &slots {
                        let unsynced = state.unsynced.range(map.positions(slot));
                        names.extend(unsynced.flat_map(|(_, names)| names).cloned());
                    }
                    map.epoch
                };
                self.done_once_synced(&names.iter().collect::<Vec<_>>(), epoch, Vec::new()).await
            }
            Content::Confirm { slots, last_call } => {
                let mut state = self.state.write();
                let map = state.accept(header, &slots)?;
                for slot in slots {
                    let confirmed = Unconfirmed { term: map.slot(slot).term, message: last_call };
                    if state.unconfirmed.get(&slot).is_some_and(|latest| *latest <= confirmed) {
                        state.unconfirmed.remove(&slot);
                    }
                }
                self.update_unconfirmed_flag(&state);
                Ok(Answer::Done(Vec::new()))
            }
        }
    }

    /// Applies a primary's writes, and answers once the disks have what they promise. Writes
    /// without a `caller` belong to a backfill.
    async fn take_writes(
        &self,
        header: &Header,
        caller: Option<&Caller>,
        writes: Vec<Write>,
    ) -> Result<Answer, Answer> {
        let map = self.map().ok_or(Answer::Failed)?;
        let slots: Vec<_> = writes.iter().map(|write| map.slot_of(write.name.hash())).collect();
        let mut statuses = self.store.prepare(&writes).await;
        let taken: Vec<_> = (0..writes.len()).filter(|&at| !statuses[at].is_failure()).collect();
        let accepted: Vec<_> = taken.iter().map(|&at| writes[at].clone()).collect();
        let epoch = {
            // The checks and the change share one hold of the lock, so the map cannot change
            // between them.
            let state = &mut *self.state.write();
            let map = state.accept(header, &slots)?;
            for slot in taken.iter().map(|&at| slots[at]) {
                let latest =
                    Unconfirmed { term: map.slot(slot).term, message: header.sequence.call };
                let known = state.unconfirmed.entry(slot).or_default();
                *known = latest.max(*known);
            }
            self.update_unconfirmed_flag(state);
            if caller.is_none() {
                // A backfill may undo a write, whose result must then be forgotten. The primary
                // sends its own results at the end of the backfill, which closes the gaps again.
                let replaced: HashSet<_> = accepted.iter().map(|write| write.name.hash()).collect();
                state.dedup.retain(|hash| !replaced.contains(&hash));
                state.dedup.open_gaps(slots.iter().copied(), map.epoch + 1);
            }
            let applied = self.apply(state, caller, &accepted);
            for (&at, status) in taken.iter().zip(applied) {
                statuses[at] = status;
            }
            map.epoch
        };
        let names: Vec<_> = accepted.iter().map(|write| &write.name).collect();
        self.done_once_synced(&names, epoch, statuses).await
    }

    async fn done_once_synced(
        &self,
        names: &[&Name],
        epoch: u64,
        statuses: Vec<Status>,
    ) -> Result<Answer, Answer> {
        if self.wait_synced(names, epoch).await.contains(&false) {
            return Err(Answer::Failed);
        }
        Ok(Answer::Done(statuses))
    }
}

//! What a node does with its peers' messages, and how any write reaches its store.

use super::Replica;
use super::messages::{Answer, Caller, Content, Header, Message, Sequence, Write};
use super::ports::World;
use super::state::{Received, State, Unconfirmed};
use super::store::Name;
use crate::map::{Map, SlotId, SyncState};
use foldhash::HashSet;
use std::sync::Arc;
use tensortier_common::Status;
use tensortier_common::cluster::{key_hash, key_position};
use tokio::time::timeout;

impl State {
    /// Whether a message is neither a repeat nor one that its sender has given up on.
    fn take_turn(&mut self, header: &Header) -> bool {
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
        let waiting = seen.running.iter().position(|other| other == call);
        waiting.map(|at| seen.running.remove(at)).is_some()
    }

    /// The map, if this node may take a message about these slots from its sender.
    fn accept(&mut self, header: &Header, slots: &[SlotId]) -> Result<Arc<Map>, Answer> {
        let (map, me) = self.place().filter(|_| !self.stopped).ok_or(Answer::Failed)?;
        if !self.take_turn(header) {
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

impl<W: World> Replica<W> {
    pub async fn receive(&self, message: Message) -> Answer {
        match message {
            Message::Ping if self.state().stopped => Answer::Failed,
            Message::Ping => Answer::Done(Vec::new()),
            Message::Probe { from } => self.answer_probe(from).await,
            Message::Sync { epoch } if self.sync_to(epoch).await => Answer::Done(Vec::new()),
            Message::Sync { .. } => Answer::Behind,
            Message::Propose(edits) => self.collect(edits).await,
            Message::Fetch { from, names } => self.offer(from, names).await,
            Message::Offer(writes) => self.take_offer(writes).await,
            Message::RecordedMap => self.recorded_map(),
            Message::FromPrimary(header, _) if !self.sync_to(header.epoch).await => Answer::Behind,
            Message::FromPrimary(header, content) => {
                self.follow(&header, content).await.unwrap_or_else(|objection| objection)
            }
        }
    }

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
                let (epoch, names) = {
                    let mut state = self.state.write();
                    let map = state.accept(header, &slots)?;
                    state.dedup.merge(dedup, &slots);
                    let unsettled =
                        slots.iter().flat_map(|&it| state.unsettled.range(map.positions(it)));
                    (map.epoch, unsettled.flat_map(|(_, names)| names).cloned().collect::<Vec<_>>())
                };
                self.done_once_durable(&names.iter().collect::<Vec<_>>(), epoch, Vec::new()).await
            }
            Content::Confirm { slots, last_call } => {
                let mut state = self.state.write();
                let map = state.accept(header, &slots)?;
                for slot in slots {
                    let confirmed = Unconfirmed { term: map.slot(slot).term, call: last_call };
                    if state.unconfirmed.get(&slot).is_some_and(|latest| *latest <= confirmed) {
                        state.unconfirmed.remove(&slot);
                    }
                }
                self.publish_unconfirmed(&state);
                Ok(Answer::Done(Vec::new()))
            }
        }
    }

    /// Without a caller, they are part of a backfill.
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
            // Nothing may come between the checks and the change.
            let state = &mut *self.state.write();
            let map = state.accept(header, &slots)?;
            for slot in taken.iter().map(|&at| slots[at]) {
                let latest = Unconfirmed { term: map.slot(slot).term, call: header.sequence.call };
                let known = state.unconfirmed.entry(slot).or_default();
                *known = latest.max(*known);
            }
            self.publish_unconfirmed(state);
            if caller.is_none() {
                // A result may be of a write that is being undone. The primary's come at the end.
                let replaced: HashSet<_> = accepted.iter().map(|write| write.name.hash()).collect();
                state.dedup.retain(|hash| !replaced.contains(&hash));
                state.dedup.open_gaps(slots.iter().copied(), map.epoch + 1);
            }
            let applied = self.apply(state, caller, &accepted);
            taken.iter().zip(applied).for_each(|(&at, status)| statuses[at] = status);
            map.epoch
        };
        let names: Vec<_> = accepted.iter().map(|write| &write.name).collect();
        self.done_once_durable(&names, epoch, statuses).await
    }

    async fn done_once_durable(
        &self,
        names: &[&Name],
        epoch: u64,
        statuses: Vec<Status>,
    ) -> Result<Answer, Answer> {
        match self.wait_durable(names, epoch).await.contains(&false) {
            true => Err(Answer::Failed),
            false => Ok(Answer::Done(statuses)),
        }
    }

    /// Carries out prepared writes, and notes their results and which of them a crash could undo.
    pub(super) fn apply(
        &self,
        state: &mut State,
        caller: Option<&Caller>,
        writes: &[Write],
    ) -> Vec<Status> {
        let applied = self.store.apply(writes);
        for (write, _) in writes.iter().zip(&applied).filter(|(_, (_, settled))| !settled) {
            let names = state.unsettled.entry(write.name.position()).or_default();
            if !names.contains(&write.name) {
                names.push(write.name.clone());
            }
        }
        let statuses: Vec<_> = applied.into_iter().map(|(status, _)| status).collect();
        if let Some(caller) = caller {
            let results = writes.iter().zip(&statuses);
            let results =
                results.filter_map(|(it, &status)| Some((it.index?, it.name.hash(), status)));
            state.dedup.record(caller, results);
        }
        statuses
    }

    /// Waits until the disks have what the keys' writes have promised, and the map of `epoch`. Says for
    /// which keys that is so.
    pub(super) async fn wait_durable(&self, names: &[&Name], epoch: u64) -> Vec<bool> {
        if !self.storage().has_files() {
            return vec![true; names.len()];
        }
        let recorded = self.until_recorded(epoch).await;
        let durable = self.store.wait_durable(names).await;
        self.review_unsettled(names.iter().map(|name| name.position()));
        durable.into_iter().map(|durable| durable && recorded).collect()
    }

    /// Stops holding back those of these keys that have settled.
    pub(super) fn review_unsettled(&self, positions: impl Iterator<Item = u64>) {
        let mut state = self.state.write();
        if state.unsettled.is_empty() {
            return;
        }
        for position in positions {
            let Some(names) = state.unsettled.get_mut(&position) else { continue };
            names.retain(|name| !self.store.is_settled(name));
            if names.is_empty() {
                state.unsettled.remove(&position);
            }
        }
        self.released.notify_waiters();
    }

    /// Waits out what would briefly keep this node from answering for the retained keys. Returns false
    /// if it cannot tell that the namespace does not exist.
    pub async fn until_readable(&self, namespace: &str, keys: &[&[u8]]) -> bool {
        let patience = self.settings.patience();
        let (is_known, has_unsettled) = {
            let state = self.state();
            (
                state.map().is_some_and(|it| it.namespaces.contains_key(namespace)),
                !state.unsettled.is_empty(),
            )
        };
        if !is_known {
            // Until a retained namespace exists, slots move without their primary's consent.
            return matches!(timeout(patience, self.catch_up()).await, Ok(Ok(())));
        }
        if has_unsettled {
            let positions: Vec<_> =
                keys.iter().map(|key| key_position(key_hash(namespace, key))).collect();
            let is_settled =
                |state: &State| !positions.iter().any(|it| state.unsettled.contains_key(it));
            let settled =
                self.until_notified(&self.released, |state| is_settled(state).then_some(()));
            let _ = timeout(patience / 10, settled).await;
        }
        true
    }
}

//! A write at its primary: first to every follower, and last of all here.
//!
//! So whatever a primary has served, every copy that could take over has too.

use super::messages::{Answer, Caller, Content, Header, Message, Write};
use super::ports::World;
use super::state::State;
use super::{RETRY, Replica};
use crate::map::{Drain, Edit, EditKind, Map, SlotId};
use futures_util::future::join_all;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::cluster::NodeNumber;
use tensortier_common::{NamespaceKind, Status};
use tokio::time::{Instant, sleep, timeout_at};

/// A version has this bit, which no format-1 version has, then the epoch, then a count. So a later
/// primary gives later versions, and no two give the same.
const VERSION_MARK: u64 = 1 << 63;
const VERSION_COUNT_BITS: u32 = 35;
/// Nodes that are asked at once whether they can stand in for a follower.
const STAND_INS_ASKED: usize = 3;

/// Runs a closure on the state when it is dropped.
pub(super) struct Undo<'a, W: World, F: FnMut(&mut State)>(&'a Replica<W>, F);

impl<W: World, F: FnMut(&mut State)> Drop for Undo<'_, W, F> {
    fn drop(&mut self) {
        self.1(&mut self.0.state.write());
        self.0.released.notify_waiters();
    }
}

/// How far one write has come.
#[derive(Default)]
struct Progress {
    slot: SlotId,
    term: u64,
    /// The followers that have it, each with its copy's epoch.
    holders: Vec<(NodeNumber, u64)>,
    refusals: Vec<(NodeNumber, Status)>,
    /// Some follower may have it, so it can no longer be refused.
    begun: bool,
    /// It was applied before, with this status. The key is copied again, since the followers of that
    /// time may be gone.
    recalled: Option<Status>,
    status: Option<Status>,
}

/// What a batch of writes needs next.
#[derive(Default)]
struct Needs {
    /// The writes for each follower.
    sends: BTreeMap<NodeNumber, Vec<usize>>,
    /// Too few followers can be reached.
    stand_in: bool,
    passes: Vec<Edit>,
}

/// How many copies a write needs before it is acknowledged.
fn required_copies(map: &Map, me: NodeNumber) -> usize {
    match map.replicas > 1 && possible_stand_ins(map, me).next().is_some() {
        true => 2,
        false => 1,
    }
}

/// The other healthy nodes, beginning after this one, so that primaries pick different ones.
fn possible_stand_ins(map: &Map, me: NodeNumber) -> impl Iterator<Item = NodeNumber> {
    let others = map.nodes.range(me..).skip(1).chain(map.nodes.range(..me));
    others.filter(|(_, it)| it.is_healthy() && it.drain != Drain::Forced).map(|(&node, _)| node)
}

impl<W: World> Replica<W> {
    pub(super) async fn lock_keys(
        &self,
        positions: Vec<u64>,
    ) -> Undo<'_, W, impl FnMut(&mut State)> {
        loop {
            let released = self.released.notified();
            {
                let mut state = self.state.write();
                if !positions.iter().any(|position| state.locked.contains(position)) {
                    state.locked.extend(&positions);
                    break;
                }
            }
            released.await;
        }
        Undo(self, move |state: &mut State| {
            positions.iter().for_each(|it| _ = state.locked.remove(it))
        })
    }

    /// Sends one message as a primary. The receiver refuses it once a later one says that it is over.
    pub(super) async fn send(&self, map: &Map, to: NodeNumber, content: Content) -> Option<Answer> {
        let (from, sequence) = {
            let mut state = self.state.write();
            let from = state.me?;
            state.sending.call += 1;
            let sequence = state.sending.clone();
            state.sending.running.push(sequence.call);
            (from, sequence)
        };
        let call = sequence.call;
        let running =
            Undo(self, |state: &mut State| state.sending.running.retain(|&it| it != call));
        let incarnation = self.settings.member.incarnation;
        let header = Header { from, incarnation, epoch: map.epoch, sequence };
        let answer = self.call(map, to, Message::FromPrimary(header, content)).await;
        drop(running);
        match answer {
            Some(Answer::Epoch(epoch)) if epoch <= map.epoch || !self.sync_to(epoch).await => {
                Some(Answer::Behind)
            }
            answer => answer,
        }
    }

    /// Replicates a client's writes. `Timeout` means that the outcome is unknown. It must not be
    /// dropped while the node runs, so a caller that may give up spawns it.
    pub async fn write(&self, caller: Caller, mut writes: Vec<Write>) -> Vec<Status> {
        let deadline = Instant::now() + 3 * self.settings.lease;
        let positions = writes.iter().map(|write| write.name.position()).collect();
        let Ok(_keys) = timeout_at(deadline, self.lock_keys(positions)).await else {
            return vec![Status::Moved; writes.len()];
        };
        let mut progress = self.admit(&caller, &mut writes);
        self.prepare(&mut writes, &mut progress).await;
        let mut failures = BTreeMap::new();
        let mut epoch = 0;
        while let Some((map, needs)) = self.advance(&caller, &writes, &mut progress, &mut epoch) {
            if !needs.sends.is_empty() {
                self.deliver(&map, &caller, &writes, needs.sends, &mut progress, &mut failures)
                    .await;
            } else if Instant::now() >= deadline {
                let mut state = self.state.write();
                let open = progress.iter_mut().filter(|it| it.status.is_none());
                open.for_each(|it| self.give_up(&mut state, it, Status::Unavailable));
            } else if needs.stand_in {
                self.find_stand_in(&map, &progress).await;
            } else if !needs.passes.is_empty() {
                self.submit(needs.passes, Duration::ZERO).await;
            } else {
                self.until_later(map.epoch, Some(RETRY)).await;
            }
        }
        let mut statuses: Vec<_> =
            progress.iter().map(|it| it.status.expect("all are decided")).collect();
        let done: Vec<_> = (0..writes.len()).filter(|&at| !statuses[at].is_failure()).collect();
        let names: Vec<_> = done.iter().map(|&at| &writes[at].name).collect();
        for (&at, durable) in done.iter().zip(self.wait_durable(&names, epoch).await) {
            if !durable {
                statuses[at] = Status::Timeout;
            }
        }
        statuses
    }

    /// Decides the writes that this node may not take, and gives the others their versions.
    fn admit(&self, caller: &Caller, writes: &mut [Write]) -> Vec<Progress> {
        let state = &mut *self.state.write();
        let now = Instant::now();
        state.dedup.note(caller);
        let admit = |write: &mut Write| {
            let hash = write.name.hash();
            let (Ok(()), Some(map)) = (state.takes(&write.name.namespace, hash, now), &state.map)
            else {
                let status = state.takes(&write.name.namespace, hash, now).err();
                return Progress { status, ..Progress::default() };
            };
            let slot = map.slot_of(hash);
            let recalled = write.index.and_then(|index| state.dedup.recall(caller, index));
            let status = state.dedup.objection(caller, slot).filter(|_| recalled.is_none());
            if let Some(payload) = &mut write.value {
                let (version, durable) = self.store.describe(&write.name).unwrap_or_default();
                let first_of_epoch = VERSION_MARK | map.epoch << VERSION_COUNT_BITS;
                state.last_version = (state.last_version.max(version) + 1).max(first_of_epoch);
                payload.info.version = state.last_version;
                // A follower that lacks the old value cannot know that the new one inherits this.
                payload.info.terms.durable |= durable;
            }
            Progress { slot, term: map.slot(slot).term, recalled, status, ..Progress::default() }
        };
        writes.iter_mut().map(admit).collect()
    }

    /// Makes room here for new writes, and replaces recalled ones with their key as it is now.
    async fn prepare(&self, writes: &mut [Write], progress: &mut [Progress]) {
        let is_new = |it: &Progress| it.status.is_none() && it.recalled.is_none();
        let new: Vec<_> = (0..writes.len()).filter(|&at| is_new(&progress[at])).collect();
        let recalled: Vec<_> =
            (0..writes.len()).filter(|&at| progress[at].recalled.is_some()).collect();
        for at in recalled {
            if new.iter().any(|&other| writes[other].name == writes[at].name) {
                progress[at].status = progress[at].recalled;
                continue;
            }
            match self.store.export(&writes[at].name).await {
                Ok(current) => writes[at] = current,
                Err(_) => progress[at].status = Some(Status::Timeout),
            }
        }
        for (&at, status) in new.iter().zip(self.store.prepare(&pick(writes, &new)).await) {
            let may_fail_over = || {
                let has_successor = |map: Arc<Map>| {
                    map.slot(progress[at].slot).followers().any(|it| it.is_usable())
                };
                self.has_failed_disk() && self.map().is_some_and(has_successor)
            };
            progress[at].status = match status {
                Status::Unavailable if may_fail_over() => Some(Status::Moved),
                status => Some(status).filter(|status| status.is_failure()),
            };
        }
    }

    /// Ends a write without committing it.
    fn give_up(&self, state: &mut State, progress: &mut Progress, status: Status) {
        let may_have_applied = progress.begun || progress.recalled.is_some();
        progress.status = Some(if may_have_applied { Status::Timeout } else { status });
        if let Some(map) =
            state.map.clone().filter(|_| progress.begun && state.leads(progress.slot))
        {
            let followers = map.slot(progress.slot).followers();
            followers.for_each(|copy| state.ask_verification(progress.slot, copy.node));
            self.changed.notify_waiters();
        }
    }

    /// Says what the open writes need next. Once that is nothing, it commits them, sets `epoch` to that
    /// of the map, and returns `None`.
    fn advance(
        &self,
        caller: &Caller,
        writes: &[Write],
        progress: &mut [Progress],
        epoch: &mut u64,
    ) -> Option<(Arc<Map>, Needs)> {
        let state = &mut *self.state.write();
        let map = state.map.clone()?;
        let required = state.me.map_or(1, |me| required_copies(&map, me));
        let mut needs = Needs::default();
        let mut open = Vec::new();
        let mut is_clearing = false;
        for (at, progress) in progress.iter_mut().enumerate().filter(|(_, it)| it.status.is_none())
        {
            let name = &writes[at].name;
            if map.namespaces.get(&name.namespace)
                != Some(&(NamespaceKind::Retained, name.generation))
            {
                // Sent again, it lands after the clear, which its client may have given up on earlier.
                progress.status = Some(Status::Moved);
            } else if state.stopped
                || !state.leads(progress.slot)
                || map.slot(progress.slot).term != progress.term
            {
                self.give_up(state, progress, Status::Moved);
            } else if let Err(refusal) = needs.add(state, &map, required, at, progress) {
                self.give_up(state, progress, refusal);
            } else {
                is_clearing |= map.clears.contains_key(&name.namespace);
                open.push(at);
            }
        }
        if open.is_empty() {
            return None;
        }
        if is_clearing || !state.has_lease(Instant::now()) {
            return Some((map, Needs::default()));
        }
        if !needs.sends.is_empty() || needs.stand_in || !needs.passes.is_empty() {
            return Some((map, needs));
        }
        *epoch = map.epoch;
        self.commit(state, caller, writes, &open, progress);
        None
    }

    fn commit(
        &self,
        state: &mut State,
        caller: &Caller,
        writes: &[Write],
        open: &[usize],
        progress: &mut [Progress],
    ) {
        state.to_confirm.extend(open.iter().map(|&at| progress[at].slot));
        open.iter().for_each(|&at| progress[at].status = progress[at].recalled);
        let new: Vec<_> =
            open.iter().copied().filter(|&at| progress[at].status.is_none()).collect();
        let statuses = self.apply(state, Some(caller), &pick(writes, &new));
        new.into_iter().zip(statuses).for_each(|(at, status)| progress[at].status = Some(status));
    }

    /// Sends each follower its writes, all at once. `failures` has when each began to fail.
    async fn deliver(
        &self,
        map: &Map,
        caller: &Caller,
        writes: &[Write],
        sends: BTreeMap<NodeNumber, Vec<usize>>,
        progress: &mut [Progress],
        failures: &mut BTreeMap<NodeNumber, Instant>,
    ) {
        let started = Instant::now();
        let mut sending = Vec::with_capacity(sends.len());
        for (&node, some) in &sends {
            sending.push(self.send(map, node, Content::Writes(caller.clone(), pick(writes, some))));
        }
        let mut must_pause = false;
        for ((node, some), answer) in sends.into_iter().zip(join_all(sending).await) {
            match answer {
                Some(Answer::Done(statuses)) if statuses.len() == some.len() => {
                    for (at, status) in some.into_iter().zip(statuses) {
                        progress[at].note_answer(map, node, status);
                    }
                }
                Some(Answer::Epoch(_)) => {}
                failure => {
                    let is_certain = matches!(failure, Some(Answer::Behind));
                    some.into_iter().for_each(|at| progress[at].begun |= !is_certain);
                    // In a power cut, nodes die moments apart. None must pass another by in between.
                    let since = *failures.entry(node).or_insert(started);
                    if since < started && since.elapsed() >= self.settings.patience() {
                        self.note_silence(map, node);
                    } else {
                        must_pause = true;
                    }
                }
            }
        }
        if must_pause {
            self.until_later(map.epoch, Some(RETRY)).await;
        }
    }

    pub(super) fn note_silence(&self, map: &Map, node: NodeNumber) {
        let mut state = self.state.write();
        let since = |map: &Map| map.nodes.get(&node).map(|member| member.since);
        if state.map().is_some_and(|latest| since(latest) == since(map))
            && state.silent.insert(node)
        {
            tracing::warn!(
                node = map.nodes[&node].id,
                "going on without a follower that does not answer"
            );
        }
    }

    /// Has another node get the writes of every slot whose followers are all out of reach.
    async fn find_stand_in(&self, map: &Map, progress: &[Progress]) {
        let refusing = progress.iter().flat_map(|it| &it.refusals).map(|(node, _)| *node);
        let refusing: BTreeSet<_> = refusing.collect();
        let is_usable =
            |state: &State, node| state.can_reach(map, node) && !refusing.contains(&node);
        let candidates: Vec<_> = {
            let state = self.state();
            let others = state.me.into_iter().flat_map(|me| possible_stand_ins(map, me));
            others.filter(|&node| is_usable(&state, node)).take(STAND_INS_ASKED).collect()
        };
        for node in candidates {
            if !self.ping(map, node).await {
                self.note_silence(map, node);
                continue;
            }
            let edits = {
                let state = self.state();
                let is_short = |slot: &&SlotId| {
                    map.primary(**slot) == state.me
                        && !map.slot(**slot).followers().any(|copy| is_usable(&state, copy.node))
                };
                state
                    .led
                    .iter()
                    .filter(is_short)
                    .map(|&slot| map.edit(slot, node, EditKind::Admit))
                    .collect()
            };
            self.submit(edits, Duration::ZERO).await;
            break;
        }
        if self.map().is_some_and(|latest| latest.epoch == map.epoch) {
            sleep(RETRY).await;
        }
    }
}

fn pick(writes: &[Write], some: &[usize]) -> Vec<Write> {
    some.iter().map(|&at| writes[at].clone()).collect()
}

impl Progress {
    fn note_answer(&mut self, map: &Map, node: NodeNumber, status: Status) {
        if status.is_failure() {
            self.refusals.push((node, status));
        } else {
            let copy = map.slot(self.slot).copy(node).expect("it was picked from the slot");
            self.holders.push((node, map.copy_epoch(copy)));
            self.begun = true;
        }
    }
}

impl Needs {
    /// Adds what one write needs. An error is the status of one that cannot get its copies.
    fn add(
        &mut self,
        state: &State,
        map: &Map,
        required: usize,
        at: usize,
        progress: &Progress,
    ) -> Result<(), Status> {
        let mut copies = 1;
        let mut is_sending = false;
        let mut passes = Vec::new();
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
                passes.push(map.edit(progress.slot, copy.node, EditKind::PassBy(epoch)));
            }
        }
        if is_sending {
            return Ok(());
        }
        let mut refusals = progress.refusals.iter().map(|&(_, status)| status);
        let no_room = refusals.find(|status| matches!(status, Status::Full | Status::TooLarge));
        match no_room {
            // A full cluster refuses new values, and does not keep fewer copies of them.
            Some(status) if copies < required || !progress.begun => return Err(status),
            _ if copies < required => self.stand_in = true,
            _ => self.passes.append(&mut passes),
        }
        Ok(())
    }
}

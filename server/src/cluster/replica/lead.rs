//! A write at its primary: down the chain from its far end, and last of all here.

use super::membership::RETRY;
use super::{Replica, State, Value, World};
use crate::cluster::ports::{Answer, Apply, Caller, Content, Holdings, Message, Write};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::Status;
use tensortier_common::cluster::{Map, NodeNumber, SlotId};
use tokio::time::{Instant, sleep, timeout};

/// Messages that a follower may leave unanswered before it is ejected.
const ATTEMPTS: u32 = 2;
const PAUSE_FOR_FOLLOWER: Duration = Duration::from_millis(5);
/// With etcd down, the follower may come back first.
const EJECT_TIMEOUT: Duration = Duration::from_secs(1);

pub enum Delivery {
    Answered(Vec<Status>),
    /// Nothing was applied. Try again by the latest map.
    Again,
    Uncertain,
}

/// Runs a closure on the state when it is dropped.
pub(super) struct Undo<'a, W: World, F: FnMut(&mut State)>(&'a Replica<W>, F);

impl<W: World, F: FnMut(&mut State)> Drop for Undo<'_, W, F> {
    fn drop(&mut self) {
        self.1(&mut self.0.state.write());
        self.0.unlocked.notify_waiters();
    }
}

/// How far one write has come.
#[derive(Default)]
struct Progress {
    slot: SlotId,
    term: u64,
    /// The copies that have it, each a node and when that began its copy.
    holders: Vec<(NodeNumber, u64)>,
    /// Some copy may have it, so it can no longer be refused.
    begun: bool,
    status: Option<Status>,
}

impl<W: World> Replica<W> {
    pub(super) async fn lock_keys(&self, hashes: Vec<u64>) -> Undo<'_, W, impl FnMut(&mut State)> {
        loop {
            let unlocked = self.unlocked.notified();
            {
                let mut state = self.state.write();
                if !hashes.iter().any(|hash| state.locked.contains(hash)) {
                    state.locked.extend(&hashes);
                    break;
                }
            }
            unlocked.await;
        }
        Undo(self, move |state: &mut State| {
            hashes.iter().for_each(|hash| _ = state.locked.remove(hash))
        })
    }

    /// Sends one message, which the follower refuses once a later one says that it is over.
    pub(super) async fn deliver(
        &self,
        map: &Map,
        from: NodeNumber,
        to: NodeNumber,
        content: Content<Value<W>>,
    ) -> Delivery {
        let numbering = {
            let sending = &mut self.state.write().sending;
            sending.call += 1;
            let numbering = sending.clone();
            sending.running.push(numbering.call);
            numbering
        };
        let call = numbering.call;
        let running =
            Undo(self, |state: &mut State| state.sending.running.retain(|&other| other != call));
        let apply = Apply {
            from,
            incarnation: self.settings.member.incarnation,
            epoch: map.epoch,
            numbering,
            content,
        };
        let answer = self.call(map, to, Message::Apply(apply)).await;
        drop(running);
        match answer {
            Some(Answer::Done(statuses)) => return Delivery::Answered(statuses),
            Some(Answer::Outdated(later)) if later.epoch > map.epoch => self.adopt(later),
            Some(Answer::NotYet(epoch)) if epoch < map.epoch => {
                if self.call(map, to, Message::Adopt(map.clone())).await.is_none() {
                    return Delivery::Uncertain;
                }
            }
            Some(Answer::NotYet(_)) => sleep(PAUSE_FOR_FOLLOWER).await,
            _ => return Delivery::Uncertain,
        }
        Delivery::Again
    }

    /// `Timeout` means that the outcome is unknown. It goes on even if its caller does not wait.
    pub fn write(
        self: &Arc<Self>,
        caller: Caller,
        writes: Vec<Write<Value<W>>>,
    ) -> tokio::task::JoinHandle<Vec<Status>> {
        let replica = self.clone();
        tokio::spawn(async move { replica.replicate(&caller, &writes).await })
    }

    pub(in crate::cluster) async fn replicate(
        &self,
        caller: &Caller,
        writes: &[Write<Value<W>>],
    ) -> Vec<Status> {
        let _keys = self.lock_keys(writes.iter().map(|write| write.name.hash()).collect()).await;
        let mut progress = self.admit(caller, writes);
        let open: Vec<usize> =
            (0..writes.len()).filter(|&at| progress[at].status.is_none()).collect();
        let pick = |some: &[usize]| some.iter().map(|&at| writes[at].clone()).collect::<Vec<_>>();
        for (&at, status) in open.iter().zip(self.holdings.vet(&pick(&open)).await) {
            progress[at].status = Some(status).filter(|status| status.is_failure());
        }
        let mut failures = BTreeMap::<NodeNumber, u32>::new();
        while let Some((map, me, steps)) = self.advance(caller, writes, &mut progress) {
            if steps.is_empty() {
                sleep(RETRY).await;
            }
            let send = |(&node, some): (&NodeNumber, &Vec<usize>)| {
                self.deliver(&map, me, node, Content::Writes(Some(caller.clone()), pick(some)))
            };
            let deliveries = futures_util::future::join_all(steps.iter().map(send)).await;
            for ((node, some), delivery) in steps.into_iter().zip(deliveries) {
                match delivery {
                    Delivery::Answered(statuses) => {
                        let refusing =
                            note_answers(&map, node, some.into_iter().zip(statuses), &mut progress);
                        if !refusing.is_empty() {
                            self.eject(node, |slot| refusing.contains(&slot)).await;
                        }
                    }
                    Delivery::Again => {}
                    Delivery::Uncertain => {
                        some.into_iter().for_each(|at| progress[at].begun = true);
                        let failed = failures.entry(node).or_default();
                        *failed += 1;
                        if *failed >= ATTEMPTS {
                            self.eject(node, |_| true).await;
                        }
                    }
                }
            }
        }
        progress.into_iter().map(|progress| progress.status.expect("all are decided")).collect()
    }

    fn admit(&self, caller: &Caller, writes: &[Write<Value<W>>]) -> Vec<Progress> {
        let (mut state, now) = (self.state.write(), Instant::now());
        state.outcomes.note(caller);
        let admit = |write: &Write<_>| match (state.serves(write.name.hash(), now), state.map()) {
            (Ok(()), Some(map)) => {
                let slot = map.slot_of(write.name.hash());
                Progress {
                    slot,
                    term: map.slot(slot).term,
                    status: state.outcomes.recall(caller, write.index),
                    ..Progress::default()
                }
            }
            (refusal, _) => Progress { status: refusal.err(), ..Progress::default() },
        };
        writes.iter().map(admit).collect()
    }

    /// Says which writes go to which follower next. Once none does, it commits and returns `None`.
    #[allow(clippy::type_complexity, reason = "it has one caller")]
    fn advance(
        &self,
        caller: &Caller,
        writes: &[Write<Value<W>>],
        progress: &mut [Progress],
    ) -> Option<(Arc<Map>, NodeNumber, BTreeMap<NodeNumber, Vec<usize>>)> {
        let mut state = self.state.write();
        let (map, mut steps, mut open) =
            (state.map.clone()?, BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (at, progress) in
            progress.iter_mut().enumerate().filter(|(_, progress)| progress.status.is_none())
        {
            let slot = map.slot(progress.slot);
            // A node that is down may get its slots back, and must not have given up on a write then.
            if state.stopped
                || slot.term != progress.term
                || slot.chain.first().map(|holder| holder.node) != state.me
            {
                progress.status =
                    Some(if progress.begun { Status::Timeout } else { Status::Moved });
                continue;
            }
            open.push(at);
            let mut followers = slot.chain[1..].iter().rev();
            if let Some(next) =
                followers.find(|holder| !progress.holders.contains(&(holder.node, holder.since)))
            {
                steps.entry(next.node).or_default().push(at);
            }
        }
        let me = state.me.filter(|_| !open.is_empty())?;
        if !state.has_lease(Instant::now()) {
            return Some((map, me, BTreeMap::new()));
        }
        if !steps.is_empty() {
            return Some((map, me, steps));
        }
        let statuses =
            self.holdings.apply(&open.iter().map(|&at| writes[at].clone()).collect::<Vec<_>>());
        let results = open.into_iter().zip(statuses).map(|(at, status)| {
            progress[at].status = Some(status);
            (writes[at].index, progress[at].slot, status)
        });
        state.outcomes.record(caller, results);
        None
    }

    pub(super) async fn eject(&self, node: NodeNumber, among: impl Fn(SlotId) -> bool) {
        let id = self.map().and_then(|map| Some(map.nodes.get(&node)?.id.clone()));
        tracing::warn!(node = id, "going on without a follower that is silent or has no room");
        let _ =
            timeout(EJECT_TIMEOUT, self.update_own(|map, me| map.eject(me, node, &among))).await;
    }
}

/// Returns the slots that the node must leave, because it refused what others have or will have.
fn note_answers(
    map: &Map,
    node: NodeNumber,
    answers: impl Iterator<Item = (usize, Status)>,
    progress: &mut [Progress],
) -> BTreeSet<SlotId> {
    let mut refusing = BTreeSet::new();
    for (at, status) in answers {
        let progress = &mut progress[at];
        let holder = map.slot(progress.slot).holder(node).expect("it was picked from the chain");
        if !status.is_failure() {
            progress.holders.push((node, holder.since));
            progress.begun = true;
        } else if matches!(status, Status::Full | Status::TooLarge)
            && !progress.begun
            && holder.is_in_sync()
        {
            progress.status = Some(status);
        } else {
            refusing.insert(progress.slot);
        }
    }
    refusing
}

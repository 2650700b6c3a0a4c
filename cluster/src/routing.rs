//! A client's call in a cluster: sends each node its keys, and sends again those that were not settled.

use crate::{Map, Rendezvous};
use foldhash::{HashMap, HashSet};
use futures_util::future::join_all;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::cluster::{NodeNumber, key_hash};
use tensortier_common::{NamespaceKind, Status};
use tokio::time::{Instant, sleep, timeout};

const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(100)];
const NO_COPY: &str =
    "no node that is up has a complete copy; start one that has, or run `tensortier accept-loss`";
const STILL_MOVING: &str =
    "its primary has no lease from etcd, cannot reach a node for a second copy, or is changing";

/// A map, ready to route by.
pub struct Routes {
    pub map: Map,
    owners: Rendezvous,
}

impl Routes {
    pub fn new(map: Map) -> Arc<Self> {
        Arc::new(Self { owners: Rendezvous::of(&map), map })
    }

    pub fn owner(&self, namespace: &str, kind: NamespaceKind, key: &[u8]) -> Option<NodeNumber> {
        let hash = key_hash(namespace, key);
        match kind {
            NamespaceKind::Retained => self.map.primary(self.map.slot_of(hash)),
            _ => self.owners.owner(hash),
        }
    }
}

/// What is being asked for.
pub struct Call<'a> {
    pub namespace: &'a str,
    pub kind: NamespaceKind,
    pub keys: &'a [&'a [u8]],
    pub writes: bool,
    /// How long the call goes on without any key being settled.
    pub timeout: Duration,
    /// When the caller stops waiting.
    pub deadline: Option<Instant>,
}

/// The keys of a call that go to one node.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub map: &'a Map,
    pub node: NodeNumber,
    pub indices: &'a [u32],
    /// Of the map by which the call first sent a write that may have applied.
    pub first_epoch: u64,
}

/// One result for each key of a call.
pub struct Results<T> {
    pub each: Vec<Result<T, Status>>,
    /// Why the keys that are `Unavailable` or `Timeout` got no answer.
    pub cause: Option<String>,
}

/// How sending a part went.
#[derive(Default)]
pub struct Delivery {
    /// Writes that went out twice. Whatever their second answer, they may have applied.
    pub resent: Vec<u32>,
    pub deadline_passed: bool,
    /// If the node did not answer, for how long its calls have been failing.
    pub failing_for: Option<Duration>,
}

/// How one call reaches the nodes.
pub trait Nodes {
    type Output;
    type Attempt;
    type Error;

    fn routes(&self) -> Arc<Routes>;
    /// Looks for a later map: at a node that has spoken of one, and at any but the failing.
    fn refresh(
        &self,
        knowing: Option<NodeNumber>,
        failing: &[NodeNumber],
    ) -> impl Future<Output = ()> + Send;
    fn send(
        &self,
        part: Part<'_>,
    ) -> impl Future<Output = Result<Self::Attempt, Self::Error>> + Send;
    /// Enters the results of the keys at `indices`.
    fn conclude(
        &self,
        attempt: Self::Attempt,
        indices: &[u32],
        results: &mut Results<Self::Output>,
    ) -> Delivery;
    /// The reason, if the error is one node's refusal and need not fail the whole call.
    fn refusal(error: &Self::Error) -> Option<String>;
}

pub struct Finished<T> {
    pub results: Results<T>,
    /// Keys that were still open when the deadline passed. The caller gives them their status.
    pub overdue: Vec<u32>,
    pub deadline_passed: bool,
}

/// A key that a later map may send elsewhere.
struct OpenKey {
    index: u32,
    node: Option<NodeNumber>,
    /// Whether to try the same node again, if the map stays.
    worth_waiting: bool,
}

/// What one round of requests has left open.
#[derive(Default)]
struct Round {
    open: Vec<OpenKey>,
    /// A node that has spoken of a later map.
    knowing: Option<NodeNumber>,
    failing: Vec<NodeNumber>,
}

struct Split<'a, N: Nodes> {
    nodes: &'a N,
    call: Call<'a>,
    routes: Arc<Routes>,
    first_epoch: u64,
    deadline_passed: bool,
    /// When a key was last settled.
    progressed: Instant,
    pause: Duration,
    results: Results<N::Output>,
    /// Writes that may have applied, whatever they are answered later.
    uncertain: HashSet<u32>,
    /// Writes that were not sent again, each with the later one whose fate it shares.
    superseded: Vec<(usize, usize)>,
}

/// Runs a call until every key has an answer, or is not worth waiting for any longer.
pub async fn run<N: Nodes>(nodes: &N, call: Call<'_>) -> Result<Finished<N::Output>, N::Error> {
    let each = call.keys.iter().map(|_| Err(Status::Unavailable)).collect();
    let split = Split {
        nodes,
        call,
        routes: nodes.routes(),
        first_epoch: 0,
        deadline_passed: false,
        progressed: Instant::now(),
        pause: PAUSES[0],
        results: Results { each, cause: None },
        uncertain: HashSet::default(),
        superseded: Vec::new(),
    };
    split.run().await
}

impl<N: Nodes> Split<'_, N> {
    async fn run(mut self) -> Result<Finished<N::Output>, N::Error> {
        let mut pending: Vec<u32> = (0..self.call.keys.len() as u32).collect();
        let mut overdue = Vec::new();
        while !pending.is_empty() {
            let round = self.send(&pending).await?;
            if round.open.len() < pending.len() {
                self.progressed = Instant::now();
            }
            if round.open.is_empty() || self.deadline_passed {
                break;
            }
            let left = self.call.deadline.map_or(Duration::MAX, |it| it - Instant::now());
            let Ok(again) = timeout(left, self.reroute(&round)).await else {
                overdue.extend(round.open.iter().map(|key| key.index));
                overdue
                    .iter()
                    .for_each(|&it| self.results.each[it as usize] = Err(Status::Timeout));
                self.deadline_passed = true;
                break;
            };
            pending = again;
            if self.is_retained() && self.call.writes && !pending.is_empty() {
                self.take_superseded(&mut pending);
            }
        }
        self.finish();
        Ok(Finished { results: self.results, overdue, deadline_passed: self.deadline_passed })
    }

    fn is_retained(&self) -> bool {
        self.call.kind == NamespaceKind::Retained
    }

    fn owner(&self, index: u32) -> Option<NodeNumber> {
        self.routes.owner(self.call.namespace, self.call.kind, self.call.keys[index as usize])
    }

    /// Sends every owner its keys, all at once.
    async fn send(&mut self, pending: &[u32]) -> Result<Round, N::Error> {
        let mut parts = BTreeMap::<NodeNumber, Vec<u32>>::new();
        let mut round = Round::default();
        for &index in pending {
            match self.owner(index) {
                Some(node) => parts.entry(node).or_default().push(index),
                None => round.open.push(OpenKey { index, node: None, worth_waiting: false }),
            }
        }
        if !round.open.is_empty() {
            self.results.cause = Some(NO_COPY.into());
        }
        let map = &self.routes.map;
        if self.uncertain.is_empty() {
            self.first_epoch = map.epoch;
        }
        let first_epoch = self.first_epoch;
        let mut sending = Vec::with_capacity(parts.len());
        for (&node, indices) in &parts {
            sending.push(self.nodes.send(Part { map, node, indices, first_epoch }));
        }
        let attempts = join_all(sending).await;
        let some_agreed = attempts.iter().any(Result::is_ok);
        for ((&node, indices), attempt) in parts.iter().zip(attempts) {
            match attempt {
                Ok(attempt) => self.enter(node, indices, attempt, &mut round),
                Err(error) => {
                    // One node's refusal must not discard what the others have done.
                    self.results.cause =
                        Some(N::refusal(&error).filter(|_| some_agreed).ok_or(error)?);
                    for &index in indices {
                        self.results.each[index as usize] = Err(Status::Unavailable);
                    }
                }
            }
        }
        Ok(round)
    }

    /// Takes one node's answers.
    fn enter(&mut self, node: NodeNumber, indices: &[u32], attempt: N::Attempt, round: &mut Round) {
        let retained = self.is_retained();
        let delivery = self.nodes.conclude(attempt, indices, &mut self.results);
        self.uncertain.extend(delivery.resent.iter().filter(|_| retained));
        self.deadline_passed |= delivery.deadline_passed;
        let failed = delivery.failing_for.is_some();
        round.failing.extend(failed.then_some(node));
        // A failover takes a lease. Once a node has failed for a timeout, calls fail fast.
        let may_fail_over =
            retained && delivery.failing_for.is_some_and(|it| it < self.call.timeout);
        for &index in indices {
            let worth_waiting = match self.results.each[index as usize] {
                Err(Status::Moved) => {
                    round.knowing.get_or_insert(node);
                    true
                }
                Err(Status::Unavailable) => may_fail_over,
                Err(Status::Timeout) => {
                    self.uncertain.extend(self.call.writes.then_some(index));
                    // A primary that is stepping down says TIMEOUT before the map names the next.
                    may_fail_over || (retained && !failed)
                }
                _ => continue,
            };
            round.open.push(OpenKey { index, node: Some(node), worth_waiting });
        }
    }

    /// Looks for a later map, and returns the keys to send again, in order.
    async fn reroute(&mut self, round: &Round) -> Vec<u32> {
        let before = self.routes.clone();
        self.nodes.refresh(round.knowing, &round.failing).await;
        self.routes = self.nodes.routes();
        let patient = self.progressed.elapsed() < self.call.timeout;
        let again = round.open.iter();
        let process =
            |routes: &Routes, node| Some((node?, routes.map.nodes.get(&node?)?.incarnation));
        let has_moved = |key: &OpenKey| {
            process(&self.routes, self.owner(key.index)) != process(&before, key.node)
        };
        let again = again.filter(|key| has_moved(key) || (key.worth_waiting && patient));
        let mut again: Vec<_> = again.map(|key| key.index).collect();
        again.sort_unstable();
        if self.routes.map.epoch == before.map.epoch && !again.is_empty() {
            sleep(self.pause).await;
            self.pause = (2 * self.pause).min(PAUSES[1]);
        }
        again
    }

    /// A write that is sent again must not land on a later one of its own batch.
    fn take_superseded(&mut self, pending: &mut Vec<u32>) {
        let keys = self.call.keys;
        let mut latest: HashMap<&[u8], usize> =
            pending.iter().map(|&index| (keys[index as usize], index as usize)).collect();
        for (at, result) in self.results.each.iter().enumerate() {
            if !matches!(result, Err(status) if status.is_failure()) {
                latest.entry(keys[at]).and_modify(|index| *index = at.max(*index));
            }
        }
        let later = |index: u32| latest[keys[index as usize]];
        let earlier = pending.extract_if(.., |index| later(*index) > *index as usize);
        self.superseded.extend(earlier.map(|index| (index as usize, later(index))));
    }

    fn finish(&mut self) {
        let Self { results: Results { each, cause }, uncertain, superseded, .. } = self;
        for &(index, later) in superseded.iter().rev() {
            each[index] = Err(each[later].as_ref().err().copied().unwrap_or(Status::Ok));
            uncertain.extend(uncertain.contains(&(later as u32)).then_some(index as u32));
        }
        for (index, result) in (0..).zip(each) {
            match result {
                Err(status) if status.is_failure() && uncertain.contains(&index) => {
                    *status = Status::Timeout
                }
                Err(status @ Status::Moved) => {
                    *status = Status::Unavailable;
                    cause.get_or_insert_with(|| STILL_MOVING.into());
                }
                _ => {}
            }
        }
    }
}

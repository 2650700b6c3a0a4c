//! Carries one call from its batch to its results: packing, pipelining, resending and deadlines.

use crate::ops::{Exchange, Fault, Operation, Outgoing};
use crate::pack::{Budget, pack};
use crate::peer::{Connection, Peer};
use crate::{Batch, Error, Options, Status};
use parking_lot::Mutex;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::limits::{
    MAX_CONCURRENT_CALLS, MAX_CONCURRENT_TRANSFERS, MAX_PIPELINED_REQUESTS,
};
use tensortier_common::wire::{Refusal, Route, Stamp};
use tensortier_platform::fork::Process;
use tensortier_transport::{self as transport, Lane};
use tokio::sync::Semaphore;

/// Up to this, sending bytes through the Unix socket beats a second exchange about extents.
const INLINE_BYTES: u64 = 32 << 10;
/// Lanes that may break, with no key answered in between, before a call gives up.
const ATTEMPTS: u32 = 3;
/// The bytes in flight are shared out in this many parts.
const WINDOW_PARTS: u32 = 1024;

/// What the calls of one client share.
pub struct Caller {
    pub peer: Arc<Peer>,
    pub options: Options,
    budget: Budget,
    transfer_turns: Semaphore,
    /// Apart, so that lookups do not queue behind transfers.
    other_turns: Semaphore,
    /// The stamp of the next writing call.
    next_stamp: Mutex<Stamp>,
    process: Process,
}

/// Why keys were left without an answer.
pub enum Interruption {
    Deadline(Duration),
    Node(transport::Error),
}

/// A call's results, before a cache turns failures into misses.
pub struct Outcome<T> {
    pub batch: Batch<T>,
    pub node_failed: bool,
}

/// A writing call that is in progress.
struct Running<'a> {
    stamp: Stamp,
    next_stamp: &'a Mutex<Stamp>,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.next_stamp.lock().running.retain(|&call| call != self.stamp.call);
    }
}

/// The order in which a batch is sent, and how far it has come.
struct Progress<T> {
    /// Indices in the batch, by position in the sending order.
    order: Vec<u32>,
    /// Each request's positions and payload bytes.
    requests: Vec<(Range<usize>, u64)>,
    /// The keys that need not be sent.
    settled: Vec<(u32, Status)>,
    /// By position.
    answers: Vec<Result<T, Status>>,
    /// Positions below this may have reached the node.
    sent: usize,
}

impl Caller {
    pub fn new(peer: Arc<Peer>, options: Options, budget: Budget) -> Self {
        Self {
            peer,
            options,
            budget,
            transfer_turns: Semaphore::new(MAX_CONCURRENT_TRANSFERS),
            other_turns: Semaphore::new(MAX_CONCURRENT_CALLS - MAX_CONCURRENT_TRANSFERS),
            next_stamp: Mutex::default(),
            process: Process::current(),
        }
    }

    pub async fn run<O: Operation>(
        &self,
        operation: &O,
        deadline: Option<Duration>,
    ) -> Result<Outcome<O::Output>, Error> {
        if !self.process.is_current() {
            return Err(Error::Forked);
        }
        if self.peer.is_closed() {
            return Err(Error::Closed);
        }
        let mut progress = None;
        let stopped = match deadline {
            _ if operation.keys().is_empty() => None,
            None => self.drive(operation, &mut progress).await?,
            Some(limit) => tokio::time::timeout(limit, self.drive(operation, &mut progress))
                .await
                .unwrap_or(Ok(Some(Interruption::Deadline(limit))))?,
        };
        Ok(self.conclude(operation, progress, stopped))
    }

    async fn drive<O: Operation>(
        &self,
        operation: &O,
        progress: &mut Option<Progress<O::Output>>,
    ) -> Result<Option<Interruption>, Error> {
        let turns = if O::MOVES_PAYLOAD { &self.transfer_turns } else { &self.other_turns };
        let _turn = turns.acquire().await;
        let running = operation.writes().then(|| self.start_writing());
        let (mut attempts, mut answered) = (0, 0);
        loop {
            let error = match self.peer.lane(operation.writes()).await {
                Err(error) => return self.give_up(error).map(Some),
                Ok((connection, mut lane)) => {
                    let progress =
                        progress.get_or_insert_with(|| self.plan(operation, &connection));
                    let stamp = running.as_ref().map(|running| &running.stamp);
                    match self.converse(operation, progress, stamp, &connection, &mut lane).await {
                        Ok(()) => {
                            connection.put_back(lane);
                            return Ok(None);
                        }
                        Err(Fault::Call(error)) => return Err(error),
                        Err(Fault::Lane(error)) => error,
                    }
                }
            };
            let now_answered = progress.as_ref().map_or(0, |progress| progress.answers.len());
            attempts = if now_answered > std::mem::replace(&mut answered, now_answered) {
                1
            } else {
                attempts + 1
            };
            if attempts == ATTEMPTS
                || !matches!(error, transport::Error::Closed | transport::Error::Io(_))
            {
                return self.give_up(error).map(Some);
            }
            tracing::debug!("resending to {}: {error}", self.peer.address());
            self.peer.note_failure(&error);
        }
    }

    fn give_up(&self, error: transport::Error) -> Result<Interruption, Error> {
        self.peer.note_failure(&error);
        match refusal(self.peer.address(), &error) {
            Some(refused) => Err(refused),
            None => Ok(Interruption::Node(error)),
        }
    }

    fn start_writing(&self) -> Running<'_> {
        let mut next = self.next_stamp.lock();
        let stamp = next.clone();
        next.running.push(stamp.call);
        next.call += 1;
        Running { stamp, next_stamp: &self.next_stamp }
    }

    fn plan<O: Operation>(&self, operation: &O, connection: &Connection) -> Progress<O::Output> {
        let keys = operation.keys();
        let limit = connection.link.welcome().max_value_bytes.min(u64::MAX - 1);
        let too_large =
            |&index: &u32| operation.writes() && operation.size(index as usize) > Some(limit);
        let all = 0..keys.len() as u32;
        let settled =
            all.clone().filter(too_large).map(|index| (index, Status::TooLarge)).collect();
        let sizes = all
            .filter(|index| !too_large(index))
            .map(|index| (index, operation.size(index as usize).unwrap_or(0)));

        let budget =
            self.budget.for_keys_up_to(keys.iter().map(|key| key.len()).max().unwrap_or(0));
        let mut groups = pack(sizes.clone(), budget, false);
        if !groups.iter().flat_map(|group| &group.indices).is_sorted() && has_repeats(keys) {
            groups = pack(sizes, budget, true);
        }
        let (mut order, mut requests) =
            (Vec::with_capacity(keys.len()), Vec::with_capacity(groups.len()));
        for group in groups {
            requests.push((order.len()..order.len() + group.indices.len(), group.bytes));
            order.extend(group.indices);
        }
        Progress { answers: Vec::with_capacity(order.len()), order, requests, settled, sent: 0 }
    }

    /// Sends every unanswered request while it reads the answers.
    async fn converse<O: Operation>(
        &self,
        operation: &O,
        progress: &mut Progress<O::Output>,
        stamp: Option<&Stamp>,
        connection: &Connection,
        lane: &mut Lane,
    ) -> Result<(), Fault> {
        let Progress { order, requests, answers, sent, .. } = progress;
        let resume_at = answers.len();
        let small = matches!(requests[..], [(_, ..=INLINE_BYTES)]) && operation.size(0).is_some();
        let route =
            if small || connection.link.arena().is_none() { Route::Inline } else { Route::Mapped };
        let requests =
            &requests[requests.partition_point(|(positions, _)| positions.end <= resume_at)..];
        let chunk_bytes =
            NonZeroUsize::new(self.options.chunk_bytes).expect("checked on connecting");
        let sender = tokio::sync::Mutex::new(&mut lane.sender);
        let window = Semaphore::new(WINDOW_PARTS as usize);

        let send = async {
            for (positions, bytes) in requests {
                window
                    .acquire_many(self.window_parts(*bytes))
                    .await
                    .expect("never closed")
                    .forget();
                let first = positions.start.max(resume_at);
                let stamp = Stamp { first: first as u32, ..stamp.cloned().unwrap_or_default() };
                let request =
                    Outgoing { indices: &order[first..positions.end], stamp, route, chunk_bytes };
                *sent = positions.end.max(*sent);
                if operation.send(request, *sender.lock().await).await.is_err() {
                    // The reader learns why, and may still find answers.
                    break;
                }
            }
            std::future::pending().await
        };
        let (receiver, activity) = (&mut lane.receiver, &lane.activity);
        let receive = async {
            let mut exchange =
                Exchange { receiver, sender: &sender, activity, connection, route, chunk_bytes };
            for (positions, bytes) in requests {
                while answers.len() < positions.end {
                    let waiting = &order[answers.len()..positions.end];
                    answers.extend(operation.receive(waiting, &mut exchange).await?);
                }
                window.add_permits(self.window_parts(*bytes) as usize);
            }
            Ok(())
        };
        let both = async {
            tokio::select! {
                biased;
                never = send => never,
                received = receive => received,
            }
        };
        activity.watch(self.options.timeout, both).await
    }

    /// A request takes at least the share that keeps the pipeline within its depth.
    fn window_parts(&self, bytes: u64) -> u32 {
        let parts = (u128::from(bytes) * u128::from(WINDOW_PARTS))
            .div_ceil(self.options.in_flight_bytes.into());
        parts.clamp((WINDOW_PARTS / MAX_PIPELINED_REQUESTS as u32).into(), WINDOW_PARTS.into())
            as u32
    }

    fn conclude<O: Operation>(
        &self,
        operation: &O,
        progress: Option<Progress<O::Output>>,
        stopped: Option<Interruption>,
    ) -> Outcome<O::Output> {
        let address = self.peer.address();
        let (unanswered, cause) = match &stopped {
            None => (Status::Unavailable, None),
            Some(Interruption::Deadline(limit)) => {
                (Status::Timeout, Some(format!("the caller's deadline of {limit:?} passed")))
            }
            Some(Interruption::Node(transport::Error::Silent(limit))) => {
                (Status::Timeout, Some(format!("node {address} was silent for {limit:?}")))
            }
            Some(Interruption::Node(error)) => {
                (Status::Unavailable, Some(format!("node {address} is unreachable: {error}")))
            }
        };
        let mut results: Vec<_> = operation.keys().iter().map(|_| Err(unanswered)).collect();
        if let Some(Progress { order, settled, answers, sent, .. }) = progress {
            // A write that went out unanswered may have been applied.
            let unknown =
                order[answers.len()..sent.max(answers.len())].iter().filter(|_| operation.writes());
            for (index, status) in unknown.map(|&index| (index, Status::Timeout)).chain(settled) {
                results[index as usize] = Err(status);
            }
            for (index, answer) in order.into_iter().zip(answers) {
                results[index as usize] = answer;
            }
        }
        Outcome {
            batch: Batch { results, cause },
            node_failed: matches!(stopped, Some(Interruption::Node(_))),
        }
    }
}

fn has_repeats(keys: &[&[u8]]) -> bool {
    let mut seen = foldhash::HashSet::default();
    !keys.iter().all(|key| seen.insert(key))
}

/// The error for what no retry and no other key would get past.
pub fn refusal(address: &transport::Address, error: &transport::Error) -> Option<Error> {
    let lasting = match error {
        transport::Error::Refused(refusal) => !matches!(refusal, Refusal::Busy(_)),
        other => matches!(other, transport::Error::Unusable(_)),
    };
    lasting.then(|| Error::Refused(format!("cannot use {address}: {error}")))
}

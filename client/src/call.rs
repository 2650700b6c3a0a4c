//! Carries one call from its batch to its results: packing, pipelining, resending and deadlines.

use crate::device::DeviceKeys;
use crate::ops::{Exchange, Fault, Operation, Outgoing, Single};
use crate::pack::{Budget, pack};
use crate::peer::{Connection, Peer};
use crate::router::Outcome;
use crate::turns::Turns;
use crate::{Batch, Error, Options, Status};
use parking_lot::Mutex;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::limits::{INLINE_BYTES, MAX_PIPELINED_REQUESTS};
use tensortier_common::wire::{Origin, Reply, Request, RequestId, Route};
use tensortier_platform::cuda::Allocation;
use tensortier_platform::fork::Process;
use tensortier_transport::rdma::Fabric;
use tensortier_transport::staging::StagingQuota;
use tensortier_transport::{self as transport, Stage, Stream, StreamHalves};
use tokio::sync::Semaphore;
use tokio::time::Instant;

/// Streams that may break, with no key answered in between, before a call gives up.
const ATTEMPTS: u32 = 3;
/// Device-to-device copies are about this much faster, so requests may be this much larger.
const IPC_SPEEDUP: u64 = 16;
/// The bytes in flight are shared out in this many parts.
const WINDOW_PARTS: u32 = 1024;

/// What the calls of one client to one node share.
pub struct Caller {
    pub peer: Arc<Peer>,
    /// It has the staging ring, on every transport.
    pub fabric: Arc<Fabric>,
    ring_share: StagingQuota,
    options: Options,
    budget: Budget,
    /// A node takes a number that comes twice for a resend, so all callers of one node share these.
    pub turns: Arc<Turns>,
    /// When the first of the node's unbroken run of failed calls began.
    failing_since: Mutex<Option<Instant>>,
    process: Process,
}

/// The keys of a call that go to one node.
#[derive(Default, Clone, Copy)]
pub struct Part<'a> {
    /// `None` stands for all.
    pub indices: Option<&'a [u32]>,
    /// The whole call's stamp, if its writes are replicated.
    pub origin: Option<&'a RequestId>,
    /// Of the map that split it, or 0.
    pub epoch: u64,
    /// Of the map by which the call first sent a write that may have applied.
    pub first_epoch: u64,
}

/// Why keys were left without an answer.
pub enum Interruption {
    Deadline,
    Node(transport::Error),
}

pub struct Attempt<T> {
    progress: Option<Progress<T>>,
    pub stopped: Option<Interruption>,
}

impl<T> Attempt<T> {
    /// The writes that went out on a stream which broke. Whatever their second answer, they may apply.
    pub fn resent(&self) -> &[u32] {
        self.progress.as_ref().map_or(&[], |progress| &progress.resent)
    }
}

fn each_index(indices: Option<&[u32]>, keys: usize) -> impl Iterator<Item = u32> + Clone {
    let all = 0..if indices.is_some() { 0 } else { keys as u32 };
    all.chain(indices.unwrap_or_default().iter().copied())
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
    resent: Vec<u32>,
}

impl Caller {
    pub fn new(
        peer: Arc<Peer>,
        options: Options,
        fabric: Arc<Fabric>,
        turns: Arc<Turns>,
    ) -> Result<Self, Error> {
        let budget = options.budget()?;
        let process = Process::current();
        Ok(Self {
            peer,
            fabric,
            ring_share: StagingQuota::default(),
            options,
            budget,
            turns,
            failing_since: Mutex::default(),
            process,
        })
    }

    pub fn check_usable(&self) -> Result<(), Error> {
        match self.process.is_current() {
            false => Err(Error::Forked),
            true if self.peer.is_closed() => Err(Error::Closed),
            true => Ok(()),
        }
    }

    pub fn failing_for(&self) -> Duration {
        self.failing_since.lock().map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Runs a request that names no key.
    pub async fn ask(
        &self,
        request: Request<'_>,
        deadline: Option<Duration>,
    ) -> Result<Reply, Error> {
        self.run_whole(&Single(request), deadline).await?.batch.only()
    }

    /// Sends every key to this node.
    pub async fn run_whole<O: Operation>(
        &self,
        operation: &O,
        deadline: Option<Duration>,
    ) -> Result<Outcome<O::Output>, Error> {
        let attempt =
            self.run(operation, Part::default(), deadline, std::future::pending()).await?;
        let node_failed =
            matches!(&attempt.stopped, Some(Interruption::Node(error)) if !error.is_local());
        let mut batch = Batch::unanswered(operation.keys().len());
        self.conclude(operation, None, attempt, deadline, &mut batch);
        Ok(Outcome { batch, node_failed })
    }

    /// It stops waiting for the node once that has been `replaced`.
    pub async fn run<O: Operation>(
        &self,
        operation: &O,
        part: Part<'_>,
        deadline: Option<Duration>,
        replaced: impl Future<Output = ()>,
    ) -> Result<Attempt<O::Output>, Error> {
        self.check_usable()?;
        let mut progress = None;
        let start = Instant::now();
        let expired = async {
            match deadline {
                Some(limit) => tokio::time::sleep(limit).await,
                None => std::future::pending().await,
            }
        };
        let stopped = tokio::select! {
            biased;
            () = std::future::ready(()), if operation.keys().is_empty() => None,
            stopped = self.drive(operation, part, &mut progress) => stopped?,
            () = expired => Some(Interruption::Deadline),
            () = replaced => Some(Interruption::Node(std::io::Error::other("the cluster has marked it down").into())),
        };
        match stopped {
            None => *self.failing_since.lock() = None,
            Some(Interruption::Node(ref error)) if error.is_local() => {}
            Some(Interruption::Node(_)) => _ = self.failing_since.lock().get_or_insert(start),
            Some(Interruption::Deadline) => self.peer.look_for_restart(),
        }
        Ok(Attempt { progress, stopped })
    }

    async fn drive<O: Operation>(
        &self,
        operation: &O,
        part: Part<'_>,
        progress: &mut Option<Progress<O::Output>>,
    ) -> Result<Option<Interruption>, Error> {
        let turn = self.turns.take::<O>(operation.writes()).await;
        let mut attempts = 0;
        let mut answered = 0;
        let count_withdrawn = || operation.on_gpu().map_or(0, DeviceKeys::count_withdrawn);
        loop {
            let withdrawn = count_withdrawn();
            let error = match self.peer.stream(operation.writes()).await {
                Err(error) => return self.give_up(error).map(Some),
                Ok((connection, mut stream)) => {
                    let tier = match operation.device() {
                        Some(device) => Box::pin(connection.attach(device)).await,
                        None => None,
                    };
                    let tier = tier.as_deref();
                    let progress = progress.get_or_insert_with(|| {
                        self.plan(operation, part.indices, (&connection, tier))
                    });
                    let stamps = (turn.request_id.as_ref(), part);
                    if part.epoch > 0 {
                        stream.sender.queue(&Request::Epoch(part.epoch));
                    }
                    match self
                        .converse(operation, progress, stamps, (&connection, tier), &mut stream)
                        .await
                    {
                        Ok(()) => {
                            connection.put_back(stream);
                            return Ok(None);
                        }
                        Err(Fault::Call(error)) => return Err(error),
                        Err(Fault::Stream(error)) => error,
                    }
                }
            };
            let now_answered = progress.as_ref().map_or(0, |progress| progress.answers.len());
            let withdrew =
                matches!(error, transport::Error::Device(_)) && count_withdrawn() > withdrawn;
            attempts = if now_answered > std::mem::replace(&mut answered, now_answered) || withdrew
            {
                1
            } else {
                attempts + 1
            };
            if attempts == ATTEMPTS
                || !matches!(
                    error,
                    transport::Error::Closed
                        | transport::Error::Io(_)
                        | transport::Error::Device(_)
                )
            {
                return self.give_up(error).map(Some);
            }
            if let Some(Progress { order, answers, sent, resent, .. }) =
                progress.as_mut().filter(|_| operation.writes())
            {
                let unanswered = order.get(answers.len()..*sent).unwrap_or_default().iter();
                resent.extend(unanswered.filter(|&&index| {
                    operation.on_gpu().is_none_or(|keys| !keys.is_withdrawn(index))
                }));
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

    fn plan<O: Operation>(
        &self,
        operation: &O,
        indices: Option<&[u32]>,
        (connection, tier): (&Connection, Option<&Allocation>),
    ) -> Progress<O::Output> {
        let keys = operation.keys();
        let limit = connection.link.welcome().max_value_bytes.min(u64::MAX - 1);
        let too_large =
            |&index: &u32| operation.writes() && operation.size(index as usize) > Some(limit);
        let all = each_index(indices, keys.len());
        let own_keys = all.clone().map(|index| keys[index as usize]);
        let settled =
            all.clone().filter(too_large).map(|index| (index, Status::TooLarge)).collect();
        let sizes = all
            .filter(|index| !too_large(index))
            .map(|index| (index, operation.size(index as usize).unwrap_or(0)));

        let budget =
            self.budget.for_keys_up_to(own_keys.clone().map(<[u8]>::len).max().unwrap_or(0));
        let budget = if tier.is_some() { budget.times(IPC_SPEEDUP) } else { budget };
        let mut groups = pack(sizes.clone(), budget, false);
        if !groups.iter().flat_map(|group| &group.indices).is_sorted() && has_repeats(own_keys) {
            groups = pack(sizes, budget, true);
        }
        let mut order = Vec::with_capacity(indices.map_or(keys.len(), <[u32]>::len));
        let mut requests = Vec::with_capacity(groups.len());
        for group in groups {
            requests.push((order.len()..order.len() + group.indices.len(), group.bytes));
            order.extend(group.indices);
        }
        Progress {
            answers: Vec::with_capacity(order.len()),
            order,
            requests,
            settled,
            sent: 0,
            resent: Vec::new(),
        }
    }

    /// Sends every unanswered request while it reads the answers.
    async fn converse<O: Operation>(
        &self,
        operation: &O,
        progress: &mut Progress<O::Output>,
        (request_id, part): (Option<&RequestId>, Part<'_>),
        (connection, tier): (&Connection, Option<&Allocation>),
        stream: &mut Stream,
    ) -> Result<(), Fault> {
        let Progress { order, requests, answers, sent, .. } = progress;
        let resume_at = answers.len();
        let small = matches!(requests[..], [(_, ..=INLINE_BYTES)])
            && operation.size(0).is_some()
            && tier.is_none();
        let route = match O::MOVES_PAYLOAD && !small && !requests.is_empty() {
            true => connection.link.route(stream).await?,
            false => Route::Inline,
        };
        let route = match operation.device() {
            Some(_) => stream.route_for_gpu(route, self.options.timeout).await?,
            None => route,
        };
        // Taken for the whole call, since the node holds pages once a request has reached it.
        let device = operation.device().filter(|_| route == Route::Inline && !small);
        let mut ring = None;
        let terms = (&self.ring_share, self.options.timeout);
        let mut slot = self.fabric.staging_buffer_for(device, terms, &mut ring).await?;
        // A payload goes one way, so only one direction needs the slot.
        let mut send_stage = Stage::default();
        let mut receive_stage = Stage::default();
        *if operation.writes() { &mut send_stage } else { &mut receive_stage } =
            Stage::on(&mut slot);
        let requests =
            &requests[requests.partition_point(|(positions, _)| positions.end <= resume_at)..];
        let chunk_bytes =
            NonZeroUsize::new(self.options.chunk_bytes).expect("checked on connecting");
        let sender = tokio::sync::Mutex::new(&mut stream.sender);
        let window = Semaphore::new(WINDOW_PARTS as usize);

        let send = async {
            for (positions, bytes) in requests {
                window
                    .acquire_many(self.window_parts(*bytes))
                    .await
                    .expect("never closed")
                    .forget();
                let first = positions.start.max(resume_at);
                let indices = &order[first..positions.end];
                let origin = part.origin.map(|whole| Origin {
                    epoch: part.first_epoch,
                    sequence: whole.sequence.clone(),
                    indices: indices.into(),
                });
                let request_id = RequestId {
                    first: first as u32,
                    origin,
                    ..request_id.cloned().unwrap_or_default()
                };
                let stage = send_stage.reborrow();
                let request = Outgoing { indices, request_id, route, chunk_bytes, stage, tier };
                *sent = positions.end.max(*sent);
                match operation.send(request, *sender.lock().await).await {
                    Ok(()) => {}
                    Err(error @ transport::Error::Device(_)) => return Err(error.into()),
                    // The reader learns why, and may still find answers.
                    Err(_) => break,
                }
            }
            std::future::pending().await
        };
        let receiver = &mut stream.receiver;
        let activity = &stream.activity;
        let rdma = &mut stream.rdma;
        let receive = async {
            let stage = receive_stage;
            let halves = StreamHalves { receiver, sender: &sender, activity, chunk_bytes, stage };
            let mut exchange = Exchange { halves, rdma, connection, route, tier };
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
                failed = send => failed,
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

    /// Enters an attempt's results in the batch.
    pub fn conclude<O: Operation>(
        &self,
        operation: &O,
        indices: Option<&[u32]>,
        attempt: Attempt<O::Output>,
        deadline: Option<Duration>,
        batch: &mut Batch<O::Output>,
    ) {
        let address = self.peer.address();
        let all = each_index(indices, operation.keys().len());
        match attempt.stopped {
            None => {}
            Some(Interruption::Deadline) => batch.expire(all, deadline),
            Some(Interruption::Node(error)) => {
                let (status, cause) = match error {
                    transport::Error::Silent(limit) => {
                        (Status::Timeout, format!("node {address} was silent for {limit:?}"))
                    }
                    error if error.is_local() => (Status::Unavailable, error.to_string()),
                    error => {
                        (Status::Unavailable, format!("node {address} is unreachable: {error}"))
                    }
                };
                all.for_each(|index| batch.results[index as usize] = Err(status));
                batch.cause = Some(cause);
            }
        }
        let Some(Progress { order, settled, answers, sent, .. }) = attempt.progress else { return };
        // A write that went out unanswered may have been applied.
        let unknown =
            order[answers.len()..sent.max(answers.len())].iter().filter(|_| operation.writes());
        for (index, status) in unknown.map(|&index| (index, Status::Timeout)).chain(settled) {
            batch.results[index as usize] = Err(status);
        }
        for (index, answer) in order.into_iter().zip(answers) {
            batch.results[index as usize] = answer;
        }
    }
}

fn has_repeats<'k>(mut keys: impl Iterator<Item = &'k [u8]>) -> bool {
    let mut seen = foldhash::HashSet::default();
    !keys.all(|key| seen.insert(key))
}

/// The error for what no retry and no other key would get past.
pub fn refusal(address: &transport::Address, error: &transport::Error) -> Option<Error> {
    error.is_permanent().then(|| Error::Refused(format!("cannot use {address}: {error}")))
}

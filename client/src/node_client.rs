//! Runs one part of a call at one node, within the deadline and over as many streams as it takes.

use crate::batch::Batch;
use crate::device::DeviceKeys;
use crate::error::{Error, Message};
use crate::limiter::CallLimiter;
use crate::ops::{Fault, Keyless, Operation};
use crate::options::Options;
use crate::pack::RequestLimits;
use crate::peer::Peer;
use crate::pipeline::Pipeline;
use crate::progress::{Part, Progress, each_index};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;
use tensortier_common::Status;
use tensortier_common::wire::{Refusal, Reply, Request};
use tensortier_platform::fork::Process;
use tensortier_transport as transport;
use tensortier_transport::rdma::Fabric;
use tensortier_transport::staging::StagingQuota;
use tokio::time::Instant;

/// A part gives up when this many streams in a row have broken, with no progress between them.
const MAX_BROKEN_STREAMS: u32 = 3;
/// Copies between GPUs are about this much faster than others, so their requests are this much
/// larger.
const GPU_TIER_SPEEDUP: u64 = 16;
/// The shortest and the longest pause between two attempts to reach a node that restarts.
const RESTART_PAUSES: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(100)];

/// What all the calls of one client to one node share. Any number of them may run at once.
///
/// A part takes a permit from the limiter, then a stream from the peer, and then a staging buffer
/// if it needs one. It has the stream to itself, and gives it back only if every key was answered.
/// Dropping the part's future closes the stream, at which the node releases what it held for it.
pub struct NodeClient {
    /// The connection to the node, with its idle streams.
    pub peer: Arc<Peer>,
    /// The client's RDMA devices, and its staging buffers, which every transport uses.
    pub fabric: Arc<Fabric>,
    /// A node takes a call number that it sees twice for a resend. So if a client has several
    /// `NodeClient`s for one node, as it may across a restart, they share one limiter.
    pub limiter: Arc<CallLimiter>,
    staging_quota: StagingQuota,
    options: Options,
    request_limits: RequestLimits,
    /// When the first of the node's unbroken run of failed calls began.
    failing_since: Mutex<Option<Instant>>,
    /// Set while a cache's calls should rather go to another node, since this one has not answered.
    pub is_suspect: AtomicBool,
    process: Process,
}

/// Why keys were left without an answer.
pub enum Interruption {
    /// The caller's deadline passed.
    Deadline,
    /// The node could not be reached, stayed silent or was marked down, or this process had no
    /// staging buffer.
    Transport(transport::Error),
}

/// What one run of a part has achieved. [`NodeClient::record`] turns it into results.
pub struct Attempt<T> {
    /// `None` if the part never got a stream.
    progress: Option<Progress<T>>,
    /// `None` if every key was answered.
    pub interruption: Option<Interruption>,
}

impl<T> Attempt<T> {
    /// The indices of the writes that were sent again after their stream broke. They may have
    /// applied, whatever their second answer says.
    pub fn resent(&self) -> &[u32] {
        self.progress.as_ref().map_or(&[], |progress| &progress.resent)
    }

    /// False after a shortage in this process, which says nothing about the node.
    pub fn node_failed(&self) -> bool {
        matches!(&self.interruption, Some(Interruption::Transport(error)) if !error.is_local())
    }
}

/// A call's results, before a cache turns failures into misses.
pub struct Outcome<T> {
    pub batch: Batch<T>,
    /// Whether the transport, and not the caller's deadline, is to blame for any keys that got no answer.
    pub blames_transport: bool,
}

impl NodeClient {
    pub fn new(
        peer: Arc<Peer>,
        options: Options,
        fabric: Arc<Fabric>,
        limiter: Arc<CallLimiter>,
    ) -> Result<Self, Error> {
        Ok(Self {
            peer,
            fabric,
            limiter,
            staging_quota: StagingQuota::default(),
            request_limits: options.request_limits()?,
            options,
            failing_since: Mutex::default(),
            is_suspect: false.into(),
            process: Process::current(),
        })
    }

    /// Fails in a forked child, and once the client is closed.
    pub fn check_usable(&self) -> Result<(), Error> {
        if !self.process.is_current() {
            Err(Error::Forked)
        } else if self.peer.is_closed() {
            Err(Error::Closed)
        } else {
            Ok(())
        }
    }

    /// For how long every call to this node has failed.
    pub fn failing_for(&self) -> Duration {
        self.failing_since.lock().map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Sends a request that names no key. The reply is of the variant that answers this request.
    pub async fn request(
        &self,
        request: Request<'_>,
        deadline: Option<Duration>,
    ) -> Result<Reply, Error> {
        self.run_alone(&Keyless(request), None, deadline).await?.batch.into_single()
    }

    /// Sends an operation's keys to this node alone: those at `indices`, or else all.
    pub async fn run_alone<O: Operation>(
        &self,
        operation: &O,
        indices: Option<&[u32]>,
        deadline: Option<Duration>,
    ) -> Result<Outcome<O::Output>, Error> {
        let never = std::future::pending();
        let attempt =
            self.run_part(operation, Part { indices, ..Part::default() }, deadline, never).await?;
        let blames_transport = matches!(attempt.interruption, Some(Interruption::Transport(_)));
        let mut batch = Batch::unanswered(operation.keys().len());
        self.record(operation, indices, attempt, deadline, &mut batch);
        Ok(Outcome { batch, blames_transport })
    }

    /// Runs a part until every key is answered, the node fails, the deadline passes, or
    /// `marked_down` resolves. An `Err` fails the call as a whole.
    pub async fn run_part<O: Operation>(
        &self,
        operation: &O,
        part: Part<'_>,
        deadline: Option<Duration>,
        marked_down: impl Future<Output = ()>,
    ) -> Result<Attempt<O::Output>, Error> {
        self.check_usable()?;
        // This lives outside the `select!`, so that an interruption keeps the answers so far.
        let mut progress = None;
        let start = Instant::now();
        let deadline_passed = async {
            match deadline {
                Some(limit) => tokio::time::sleep(limit).await,
                None => std::future::pending().await,
            }
        };
        let interruption = tokio::select! {
            biased;
            () = std::future::ready(()), if operation.keys().is_empty() => None,
            interruption = self.send_and_resend(operation, part, &mut progress) => interruption?,
            never = self.peer.watch_for_restart() => match never {},
            () = deadline_passed => Some(Interruption::Deadline),
            () = marked_down => {
                let error = std::io::Error::other("the cluster has marked it down");
                Some(Interruption::Transport(error.into()))
            }
        };
        match interruption {
            None => *self.failing_since.lock() = None,
            Some(Interruption::Transport(ref error)) if error.is_local() => {}
            Some(Interruption::Transport(_)) => _ = self.failing_since.lock().get_or_insert(start),
            Some(Interruption::Deadline) => self.peer.look_for_restart(),
        }
        Ok(Attempt { progress, interruption })
    }

    /// Runs the part on a stream. If that breaks, it goes on with the unanswered keys on another.
    async fn send_and_resend<O: Operation>(
        &self,
        operation: &O,
        part: Part<'_>,
        progress: &mut Option<Progress<O::Output>>,
    ) -> Result<Option<Interruption>, Error> {
        let permit = self.limiter.acquire(operation).await;
        let count_withdrawn = || operation.on_gpu().map_or(0, DeviceKeys::count_withdrawn);
        let mut broken_streams = 0;
        let mut waiting_since = None;
        loop {
            let withdrawn_before = count_withdrawn();
            let (connection, mut stream) = match self.peer.stream(operation.writes()).await {
                Ok(opened) => opened,
                Err(error) if self.pause_for_restart(&error, &mut waiting_since).await => continue,
                Err(error) => return self.give_up(error).map(Some),
            };
            let gpu_tier = match operation.device() {
                // Boxed, so that the future of a call without a GPU stays small.
                Some(device) => Box::pin(connection.attach(device)).await,
                None => None,
            };
            let progress = progress.get_or_insert_with(|| {
                let speedup = if gpu_tier.is_some() { GPU_TIER_SPEEDUP } else { 1 };
                let limits = self.request_limits.with_bytes_times(speedup);
                Progress::plan(operation, part.indices, limits, connection.link.welcome())
            });
            let answered_before = progress.answers.len();
            let pipeline = Pipeline {
                operation,
                part,
                request_id: permit.request_id.as_ref(),
                options: &self.options,
                connection: &connection,
                gpu_tier: gpu_tier.as_deref(),
                fabric: &self.fabric,
                staging_quota: &self.staging_quota,
            };
            // Boxed, since the futures of a call would be nested too deeply for the compiler.
            let error = match Box::pin(pipeline.run(progress, &mut stream)).await {
                Ok(()) => {
                    connection.put_back(stream);
                    return Ok(None);
                }
                Err(Fault::Call(error)) => return Err(error),
                Err(Fault::Stream(error)) => error,
            };
            drop(stream);

            // Withdrawing the keys that CUDA failed to copy is progress too: the rest can succeed.
            let has_withdrawn = matches!(error, transport::Error::Device(_))
                && count_withdrawn() > withdrawn_before;
            if progress.answers.len() > answered_before || has_withdrawn {
                broken_streams = 0;
                waiting_since = None;
            }
            broken_streams += 1;
            if (broken_streams >= MAX_BROKEN_STREAMS || !is_worth_another_stream(&error))
                && !self.pause_for_restart(&error, &mut waiting_since).await
            {
                return self.give_up(error).map(Some);
            }
            progress.note_resend(operation);
            tracing::debug!("resending to {}: {error}", self.peer.address());
            self.peer.note_failure(&error);
        }
    }

    /// Pauses and returns true if the error is what a restart causes, and the node may still come back
    /// with its values. A node that stays away costs one timeout, after which calls to it fail at once.
    async fn pause_for_restart(
        &self,
        error: &transport::Error,
        since: &mut Option<Instant>,
    ) -> bool {
        use transport::Error::{Closed, Io, Refused};
        let is_restart = matches!(error, Closed | Io(_) | Refused(Refusal::NotMember(_)));
        if !is_restart || error.is_damage() || !self.peer.may_restart() {
            return false;
        }
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        if waited.max(self.failing_for()) >= self.options.timeout {
            return false;
        }
        tokio::time::sleep((waited / 8).clamp(RESTART_PAUSES[0], RESTART_PAUSES[1])).await;
        true
    }

    /// Ends a part. A permanent error fails the call, and any other only the unanswered keys.
    fn give_up(&self, error: transport::Error) -> Result<Interruption, Error> {
        self.peer.note_failure(&error);
        if error.is_permanent() {
            Err(refused_by(self.peer.address(), error))
        } else {
            Ok(Interruption::Transport(error))
        }
    }

    /// Writes the results of the part at `indices` to the batch.
    pub fn record<O: Operation>(
        &self,
        operation: &O,
        indices: Option<&[u32]>,
        attempt: Attempt<O::Output>,
        deadline: Option<Duration>,
        batch: &mut Batch<O::Output>,
    ) {
        // An interruption first fails every key of the part. The answers then overwrite that.
        let all = each_index(indices, operation.keys().len());
        match attempt.interruption {
            None => {}
            Some(Interruption::Deadline) => batch.fail_by_deadline(all, deadline),
            Some(Interruption::Transport(error)) => {
                let (status, cause) = self.describe_failure(error);
                all.for_each(|index| batch.results[index as usize] = Err(status));
                batch.cause = Some(cause);
            }
        }
        if let Some(progress) = attempt.progress {
            progress.record(operation.writes(), batch);
        }
    }

    /// The status of the keys that `error` left unanswered, and the reason to give for it.
    fn describe_failure(&self, error: transport::Error) -> (Status, Message) {
        let address = self.peer.address();
        let (status, text) = match &error {
            transport::Error::Silent(limit) => {
                (Status::Timeout, format!("node {address} was silent for {limit:?}"))
            }
            _ if error.is_local() => (Status::Unavailable, error.to_string()),
            _ => (Status::Unavailable, format!("node {address} is unreachable: {error}")),
        };
        (status, Message::caused_by(text, error))
    }
}

/// Whether the fault may have been that one stream's. Silence and refusals are the node's.
fn is_worth_another_stream(error: &transport::Error) -> bool {
    matches!(
        error,
        transport::Error::Closed | transport::Error::Io(_) | transport::Error::Device(_)
    )
}

/// The call's error for a permanent failure, such as a wrong token, which no retry would get past.
pub fn refused_by(address: &transport::Address, error: transport::Error) -> Error {
    Error::Refused(Message::with_context(format_args!("cannot use {address}"), error))
}

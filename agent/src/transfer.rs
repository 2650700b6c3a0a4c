//! A transfer, from its lists of ranges to its handle.

use crate::ranges::{PinnedRanges, Range};
use crate::shared::unless_set;
use crate::{Agent, Direction, Error, MAX_RANGES, file};
use std::path::Path;
use std::pin::pin;
use std::time::Duration;
use tensortier_common::limits::check_range;
use tensortier_platform::cuda::Fence;
use tensortier_transport::background;
use tokio::sync::watch;
use tokio::task::AbortHandle;

#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Peer<'a> {
    /// A loaded agent's name.
    Agent(&'a str),
    /// A file of this host. A write creates and extends it, and does not sync it.
    File(&'a Path),
}

/// Each local range moves from or to the remote range at its index, which has the same length.
///
/// The ranges that it writes must not overlap each other. It waits for any transfer or
/// [`tensortier_platform::Claim`] that writes what it reads, or that uses what it writes. The peer
/// refuses it once that wait has lasted three of the peer's timeouts.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Transfer<'a> {
    pub direction: Direction,
    pub peer: Peer<'a>,
    pub local: &'a [Range],
    pub remote: &'a [Range],
    /// It reaches the peer after the bytes, and not at all if they fail.
    pub notification: Option<&'a [u8]>,
    /// It starts once those have passed that are on the GPUs of its local ranges.
    pub after: &'a [Fence],
}

impl<'a> Transfer<'a> {
    pub fn new(
        direction: Direction,
        peer: Peer<'a>,
        local: &'a [Range],
        remote: &'a [Range],
    ) -> Self {
        Self { direction, peer, local, remote, notification: None, after: &[] }
    }

    #[must_use]
    pub fn notifying(self, notification: &'a [u8]) -> Self {
        Self { notification: Some(notification), ..self }
    }

    fn check(&self) -> Result<(), Error> {
        let local = self.local.len();
        let remote = self.remote.len();
        check_range("the number of ranges", local.max(remote), 0, MAX_RANGES)?;
        if local != remote {
            return Err(Error::Invalid(format!(
                "got {local} local ranges but {remote} remote ones"
            )));
        }
        let mut pairs = self.local.iter().zip(self.remote).enumerate();
        match pairs.find(|(_, (local, remote))| local.len != remote.len) {
            Some((index, (local, remote))) => Err(Error::Invalid(format!(
                "at index {index}, the local range has {} bytes but the remote one {}",
                local.len, remote.len
            ))),
            None => Ok(()),
        }
    }
}

impl Agent {
    /// Checks a transfer, reserves its notification's place in the queue, and returns a future that
    /// runs it. Once that has ended or been dropped, nothing touches the local ranges.
    pub fn prepare(
        &self,
        transfer: Transfer<'_>,
    ) -> Result<impl Future<Output = Result<(), Error>> + Send + use<>, Error> {
        self.check_open().and(transfer.check())?;
        let Transfer { direction, peer, local, remote: ranges, notification, after } = transfer;
        let held = PinnedRanges::new(&self.shared.fabric, local, direction == Direction::Read)
            .map_err(|why| Error::Invalid(format!("locally, {why}")))?;
        let (target, reservation) = match (peer, notification) {
            (Peer::Agent(name), _) => {
                let remote = self.remote(name)?;
                let reserve =
                    |message: &[u8]| remote.reserve_notification(&self.shared, message.into());
                let reservation = notification.map(reserve).transpose()?;
                (Ok(remote), reservation)
            }
            (Peer::File(path), None) => (Err(path.to_owned()), None),
            (Peer::File(_), Some(_)) => {
                return Err(Error::Invalid("a file takes no notification".into()));
            }
        };
        let ranges = ranges.to_vec();
        let shared = self.shared.clone();
        let concerns = |fence: &&Fence| held.devices().any(|device| device == fence.device());
        let fences: Vec<_> = after.iter().filter(concerns).cloned().collect();
        Ok(async move {
            let moving = async {
                for fence in &fences {
                    fence.passed().await.map_err(|error| Error::Device(error.to_string()))?;
                }
                match &target {
                    Ok(remote) => remote.transfer(&shared, direction, &held, ranges).await,
                    Err(path) => {
                        Box::pin(file::transfer(&shared, direction, &held, path, &ranges)).await
                    }
                }
            };
            unless_set(&shared.closed, pin!(moving)).await.ok_or(Error::Closed)??;
            drop(held);
            match reservation {
                Some(reservation) => reservation.send().await,
                None => Ok(()),
            }
        })
    }

    /// Starts a transfer in the background.
    pub fn submit(&self, transfer: Transfer<'_>) -> Result<Handle, Error> {
        let (report, outcome) = watch::channel(None);
        // A tuple drops in order, so even an aborted transfer releases its memory before the handle
        // sees it end.
        let mut job = (Box::pin(self.prepare(transfer)?), report);
        let task = background().spawn(async move {
            let job = &mut job;
            job.1.send_replace(Some(job.0.as_mut().await));
        });
        Ok(Handle { outcome, task: task.abort_handle() })
    }
}

/// A transfer that runs in the background. Dropping this leaves it running.
#[derive(Debug)]
pub struct Handle {
    outcome: watch::Receiver<Option<Result<(), Error>>>,
    task: AbortHandle,
}

impl Handle {
    /// The transfer's outcome, or `None` while it runs.
    pub fn poll(&self) -> Option<Result<(), Error>> {
        let ended = self.outcome.has_changed().is_err();
        self.outcome.borrow().clone().or(ended.then_some(Err(Error::Cancelled)))
    }

    /// Waits for the outcome. Returns `None` if the transfer still runs after `timeout`, and does
    /// not cancel it.
    pub async fn wait(&self, timeout: Duration) -> Option<Result<(), Error>> {
        let _ = tokio::time::timeout(timeout, self.outcome.clone().wait_for(Option::is_some)).await;
        self.poll()
    }

    /// Cancels the transfer, and resolves once nothing touches its local ranges.
    pub async fn cancel(&self) {
        self.task.abort();
        self.wait(Duration::MAX).await;
    }
}

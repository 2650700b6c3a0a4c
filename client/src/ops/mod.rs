//! What each kind of call says to a node, and how it reads the answers.

mod buffers;
mod get;
mod keys;
mod put;

pub use buffers::Buffers;
pub use get::{Get, Got, Target};
pub use keys::{KeyRequest, Single, StatKeys};
pub use put::Put;

use crate::device::DeviceKeys;
use crate::peer::Connection;
use crate::{Error, Status};
use std::num::NonZeroUsize;
use tensortier_common::wire::{Reply, Request, RequestId, Route};
use tensortier_platform::cuda::{Allocation, Device};
use tensortier_transport::mapped::SharedArena;
use tensortier_transport::rdma::Channel;
use tensortier_transport::{self as transport, Sender, Stage, StreamHalves};

/// Results for the next keys of a request. Any status but `Ok` is an `Err` here.
pub type Answers<T> = Vec<Result<T, Status>>;

pub enum Fault {
    /// Another stream may do better.
    Stream(transport::Error),
    Call(Error),
}

impl From<transport::Error> for Fault {
    fn from(error: transport::Error) -> Self {
        Self::Stream(error)
    }
}

pub struct Outgoing<'a> {
    /// Of the request's keys in the batch.
    pub indices: &'a [u32],
    pub request_id: RequestId,
    pub route: Route,
    pub chunk_bytes: NonZeroUsize,
    pub stage: Stage<'a>,
    /// The node's GPU tier, if this call may use it.
    pub tier: Option<&'a Allocation>,
}

impl Outgoing<'_> {
    fn pick<T>(&self, item: impl Fn(usize) -> T) -> Vec<T> {
        self.indices.iter().map(|&index| item(index as usize)).collect()
    }
}

/// A stream, as the reader of answers has it.
pub struct Exchange<'a, 'stream> {
    pub halves: StreamHalves<'a, 'stream>,
    pub rdma: &'a mut Channel,
    pub connection: &'a Connection,
    pub tier: Option<&'a Allocation>,
    pub route: Route,
}

impl<'a> Exchange<'a, '_> {
    fn arena(&self) -> &'a std::sync::Arc<SharedArena> {
        self.connection.link.arena().expect("only a link with an arena takes the mapped route")
    }

    /// Tells the node that this side has finished with the window.
    async fn acknowledge(&mut self, checksums: Vec<Option<u32>>) -> Result<(), transport::Error> {
        self.halves.send(&Request::Copied { checksums }).await
    }
}

pub trait Operation: Sync {
    type Output: Send;
    const MOVES_PAYLOAD: bool = false;

    fn keys(&self) -> &[&[u8]];

    /// Whether it changes the store, and so needs a stamp.
    fn writes(&self) -> bool {
        false
    }

    fn on_gpu(&self) -> Option<&DeviceKeys> {
        None
    }

    /// The first GPU that any key has bytes on.
    fn device(&self) -> Option<Device> {
        self.on_gpu()?.device
    }

    /// The payload of one key, if the client knows it.
    fn size(&self, _index: usize) -> Option<u64> {
        Some(0)
    }

    fn send(
        &self,
        request: Outgoing<'_>,
        sender: &mut Sender,
    ) -> impl Future<Output = Result<(), transport::Error>> + Send;

    /// Reads the answers to one or more of the `waiting` keys, from the first.
    fn receive(
        &self,
        waiting: &[u32],
        exchange: &mut Exchange<'_, '_>,
    ) -> impl Future<Output = Result<Answers<Self::Output>, Fault>> + Send;
}

/// Refuses an answer that covers no key, or more than were asked about.
fn check_count<T>(answers: Vec<T>, waiting: &[u32]) -> Result<Vec<T>, transport::Error> {
    match (1..=waiting.len()).contains(&answers.len()) {
        true => Ok(answers),
        false => Err(transport::Error::unexpected("one answer for each key")),
    }
}

fn statuses(reply: Reply, waiting: &[u32]) -> Result<Answers<()>, Fault> {
    let Reply::Statuses(statuses) = reply else {
        return Err(transport::Error::unexpected("statuses").into());
    };
    let answer = |status| if status == Status::Ok { Ok(()) } else { Err(status) };
    Ok(check_count(statuses, waiting)?.into_iter().map(answer).collect())
}

//! The interface of a payload route.

use super::halves::StreamHalves;
use super::shared_arena::SharedArena;
use crate::rdma::Channel;
use crate::stream::stripes::Stripes;
use crate::{Error, Receiver};
use tensortier_common::Status;
use tensortier_common::wire::{Found, Reply, Request};
use tensortier_platform::cuda::OpenedTier;
use tensortier_platform::pages::{Block, BlockMut};
use tensortier_platform::{Segment, SegmentMut, SharedView};

/// One way to move the bytes of values between the two sides of a stream.
///
/// The node serves a request in *windows*: runs of consecutive keys that one reply answers. Each
/// method moves one window, and has a counterpart that the other side calls at the same time.
///
/// | | Client | Node |
/// |---|---|---|
/// | Get | [`receive_get`](Self::receive_get) | [`send_get`](Self::send_get) |
/// | Put | [`send_put`](Self::send_put) | [`receive_put`](Self::receive_put) |
///
/// Transfer agents use [`send_direct`](Self::send_direct) and
/// [`receive_direct`](Self::receive_direct), on either side.
///
/// No method has a timeout: run it under [`crate::Activity::watch`]. After an error or a dropped
/// future, the stream is unusable, and nothing touches the caller's memory any more. The one
/// exception is the node's blocks on a route that [shares pages](Self::shares_pages).
pub trait Payload: Copy + Send {
    /// Whether a put's bytes wait for the node's [`Reply::Granted`]. If not, they follow the request
    /// on the stream, and [`Payload::send_put`] is not used.
    fn needs_grant(self) -> bool;

    /// Whether the client itself reads and writes the node's pages. Such a route works only on the
    /// node's host, and allows views and CUDA IPC. The node cannot revoke that access, so after a
    /// failure it must keep the window's blocks until the client has closed the stream.
    fn shares_pages(self) -> bool;

    /// On the node: sends `reply`, which is a [`Reply::Values`], and the values in `blocks`.
    fn send_get(
        self,
        context: &mut RouteContext<'_, '_>,
        reply: &Reply,
        blocks: &[Block],
    ) -> impl Future<Output = Result<(), Error>> + Send;

    /// On the client: receives the values that a [`Reply::Values`] has announced.
    fn receive_get(
        self,
        context: &mut RouteContext<'_, '_>,
        window: GetWindow<'_, '_>,
    ) -> impl Future<Output = Result<Received, Error>> + Send;

    /// On the client: sends the values that a [`Reply::Granted`] has asked for. `from` has their
    /// bytes, back to back, and `lens` has their lengths.
    fn send_put(
        self,
        context: &mut RouteContext<'_, '_>,
        from: &[Segment<'_>],
        lens: &[usize],
        checksums: ChecksumDelivery,
    ) -> impl Future<Output = Result<(), Error>> + Send;

    /// On the node: grants the window if the route needs that, and fills its blocks. Returns each
    /// block's checksum, or `None` if the bytes do not match the checksum that came with them.
    fn receive_put(
        self,
        context: &mut RouteContext<'_, '_>,
        window: PutWindow<'_>,
    ) -> impl Future<Output = Result<Vec<Option<u32>>, Error>> + Send;

    /// Between agents: sends all the bytes of `from`. `lens` has the length of each range, which
    /// only aligns them in staging buffers, and may be empty.
    fn send_direct(
        self,
        context: &mut RouteContext<'_, '_>,
        from: &[Segment<'_>],
        lens: &[usize],
    ) -> impl Future<Output = Result<(), Error>> + Send;

    /// Between agents: fills `to` with what [`Payload::send_direct`] sends.
    fn receive_direct(
        self,
        context: &mut RouteContext<'_, '_>,
        to: Vec<SegmentMut<'_>>,
        lens: &[usize],
    ) -> impl Future<Output = Result<(), Error>> + Send;
}

/// What a route may use to move a payload on one stream.
pub struct RouteContext<'a, 'stream> {
    pub halves: StreamHalves<'a, 'stream>,
    pub rdma: &'a mut Channel,
    pub stripes: &'a mut Stripes,
    /// A client's mapping of the node's arena, if it is connected by shared memory.
    pub arena: Option<&'a SharedArena>,
    /// A client's mapping of the node's GPU tier, if this call may use it.
    pub gpu_tier: Option<&'a OpenedTier>,
}

impl<'a, 'stream> RouteContext<'a, 'stream> {
    /// The context of a side that has mapped none of the other side's memory.
    pub fn new(
        halves: StreamHalves<'a, 'stream>,
        rdma: &'a mut Channel,
        stripes: &'a mut Stripes,
    ) -> Self {
        Self { halves, rdma, stripes, arena: None, gpu_tier: None }
    }
}

/// How the writer's checksums of a put reach the node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ChecksumDelivery {
    /// A client computes them while the bytes move, so the route carries and checks them.
    WithPayload,
    /// Another node already has them, and sends them in its message. The caller checks them.
    InMessage,
}

/// One window of a get, as the client receives it.
pub struct GetWindow<'a, 'memory> {
    /// The contents of the node's [`Reply::Values`].
    pub values: &'a [Result<Found, Status>],
    /// Receives the values that are not views, back to back.
    pub to: &'a mut [SegmentMut<'memory>],
    /// Whether to compute the checksums of the received bytes.
    pub verify: bool,
}

impl GetWindow<'_, '_> {
    pub(super) fn hits(&self) -> impl Iterator<Item = &Found> {
        self.values.iter().flatten()
    }

    /// The size of all the values that were found.
    pub fn bytes(&self) -> u64 {
        self.hits().fold(0, |total, found| total.saturating_add(found.len))
    }

    /// The length of each value that is not a view.
    pub(super) fn copied_lens(&self) -> Vec<usize> {
        let copied = self.hits().filter(|found| found.view_id.is_none());
        copied.map(|found| found.len as usize).collect()
    }
}

/// What [`Payload::receive_get`] returns.
#[derive(Default)]
pub struct Received {
    /// The checksum of each copied value, or `None` if its bytes never passed through a CPU. It is
    /// empty without [`GetWindow::verify`].
    pub checksums: Vec<Option<u32>>,
    /// The pages of each value that is a view.
    pub views: Vec<SharedView>,
}

/// One window of a put, as the node receives it.
pub struct PutWindow<'a> {
    /// Each value's length, and whether the node has reserved a block for it.
    pub values: &'a [(u64, bool)],
    /// The reserved blocks, in order.
    pub blocks: &'a mut [BlockMut],
    pub checksums: ChecksumDelivery,
}

impl PutWindow<'_> {
    pub(super) fn grant(&self) -> Reply {
        Reply::Granted(self.values.iter().map(|&(_, has_block)| has_block).collect())
    }
}

/// The segments of all the blocks, and each block's length.
pub(super) fn targets_of(blocks: &mut [BlockMut]) -> (Vec<SegmentMut<'_>>, Vec<usize>) {
    let lens = blocks.iter().map(|block| block.size() as usize).collect();
    (blocks.iter_mut().flat_map(BlockMut::segments_mut).collect(), lens)
}

/// Waits for the client's [`Request::Copied`], and returns the checksums in it.
pub(super) async fn until_copied(receiver: &mut Receiver) -> Result<Vec<Option<u32>>, Error> {
    let pick = |request: Request<'_>| match request {
        Request::Copied { checksums } => Some(checksums),
        _ => None,
    };
    receiver.next_matching(pick).await
}

impl ChecksumDelivery {
    /// On the node: compares the checksums of the received values with those that a client reports.
    pub(super) async fn check(
        self,
        computed: Vec<u32>,
        receiver: &mut Receiver,
    ) -> Result<Vec<Option<u32>>, Error> {
        if self == Self::InMessage {
            return Ok(computed.into_iter().map(Some).collect());
        }
        let reported = until_copied(receiver).await?;
        check_reported(&reported, computed.len())?;
        // The client has no checksum for a value that was read straight from its GPU.
        let agreed = |(own, theirs): (u32, Option<u32>)| {
            theirs.is_none_or(|theirs| theirs == own).then_some(own)
        };
        Ok(computed.into_iter().zip(reported).map(agreed).collect())
    }
}

/// Refuses a client's report that does not have one checksum for each of `count` values.
pub(super) fn check_reported(checksums: &[Option<u32>], count: usize) -> Result<(), Error> {
    match checksums.len() == count {
        true => Ok(()),
        false => Err(Error::unexpected("one checksum for each value")),
    }
}

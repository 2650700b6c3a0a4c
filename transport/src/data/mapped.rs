//! The mapped route, for clients on the node's host.
//!
//! The node names the extents of its arena that hold a window's values. The client copies them through
//! its own mapping of the arena, and answers with [`Request::Copied`]. No payload byte passes through
//! the stream or the node's process.

pub use super::shared_arena::SharedArena;

use super::halves::StreamHalves;
use super::local_copy::LocalCopy;
use super::payload::{
    ChecksumDelivery, GetWindow, Payload, PutWindow, Received, RouteContext, check_reported,
    until_copied,
};
use crate::{Error, Receiver, Sender};
use tensortier_common::gpu::GPU_OFFSET;
use tensortier_common::wire::{Extent, Reply, Request};
use tensortier_platform::pages::{Block, BlockMut};
use tensortier_platform::{Access, Segment, SegmentMut};

const EXTENTS_PER_FRAME: usize = 16_384;
const HAS_ARENA: &str = "only a link with an arena chooses the mapped route";

#[derive(Clone, Copy)]
pub(super) struct Mapped;

impl Payload for Mapped {
    fn needs_grant(self) -> bool {
        true
    }

    fn shares_pages(self) -> bool {
        true
    }

    async fn send_get(
        self,
        context: &mut RouteContext<'_, '_>,
        reply: &Reply,
        blocks: &[Block],
    ) -> Result<(), Error> {
        if blocks.is_empty() {
            return context.halves.send(reply).await;
        }
        let queue = |sender: &mut Sender| {
            sender.queue(reply);
            queue_extents(sender, blocks.iter().flat_map(Block::shared_extents));
        };
        expose(&mut context.halves, queue).await.map(drop)
    }

    async fn receive_get(
        self,
        context: &mut RouteContext<'_, '_>,
        window: GetWindow<'_, '_>,
    ) -> Result<Received, Error> {
        if window.hits().next().is_none() {
            return Ok(Received::default());
        }
        let halves = &mut context.halves;
        let arena = context.arena.expect(HAS_ARENA);
        let extents = receive_extents(halves.receiver, window.bytes()).await?;
        let SortedExtents { copied, viewed, in_gpu_tier } = sort_extents(&window, extents)?;
        let views =
            viewed.into_iter().map(|extent| arena.view(extent)).collect::<Result<_, _>>()?;
        let pages = arena.claim(&copied, context.gpu_tier, Access::Read)?;
        let lens = window.copied_lens();
        let copy = LocalCopy {
            from: pages.segments(),
            to: window.to,
            lens: &lens,
            chunk_bytes: halves.chunk_bytes,
            checksum: window.verify,
        };
        let checksums = copy.run(halves.activity).await?;
        drop(pages);
        halves.send(&Request::Copied { checksums: Vec::new() }).await?;
        // A value from the GPU tier went from device to device, so no CPU has seen its bytes.
        let pairs = checksums.into_iter().zip(in_gpu_tier);
        let checksums = pairs.map(|(sum, in_gpu_tier)| (!in_gpu_tier).then_some(sum)).collect();
        Ok(Received { checksums, views })
    }

    async fn send_put(
        self,
        context: &mut RouteContext<'_, '_>,
        from: &[Segment<'_>],
        lens: &[usize],
        _checksums: ChecksumDelivery,
    ) -> Result<(), Error> {
        let halves = &mut context.halves;
        let arena = context.arena.expect(HAS_ARENA);
        let bytes = lens.iter().sum::<usize>() as u64;
        let extents = receive_extents(halves.receiver, bytes).await?;
        let mut pages = arena.claim(&extents, context.gpu_tier, Access::Write)?;
        let copy = LocalCopy {
            from,
            to: &mut pages.segments_mut(),
            lens,
            chunk_bytes: halves.chunk_bytes,
            checksum: true,
        };
        let sums = copy.run(halves.activity).await?;
        drop(pages);
        halves.send(&Request::Copied { checksums: sums.into_iter().map(Some).collect() }).await
    }

    async fn receive_put(
        self,
        context: &mut RouteContext<'_, '_>,
        window: PutWindow<'_>,
    ) -> Result<Vec<Option<u32>>, Error> {
        if window.blocks.is_empty() {
            return Ok(Vec::new());
        }
        let queue = |sender: &mut Sender| {
            sender.queue(&window.grant());
            queue_extents(sender, window.blocks.iter().flat_map(BlockMut::shared_extents));
        };
        // The client computes the checksums as it copies. Reading the pages again here would halve
        // the rate, so it is left to their readers to verify them.
        let checksums = expose(&mut context.halves, queue).await?;
        check_reported(&checksums, window.blocks.len())?;
        Ok(checksums)
    }

    async fn send_direct(
        self,
        _context: &mut RouteContext<'_, '_>,
        _from: &[Segment<'_>],
        _lens: &[usize],
    ) -> Result<(), Error> {
        Err(Error::unexpected("a route that agents have"))
    }

    async fn receive_direct(
        self,
        _context: &mut RouteContext<'_, '_>,
        _to: Vec<SegmentMut<'_>>,
        _lens: &[usize],
    ) -> Result<(), Error> {
        Err(Error::unexpected("a route that agents have"))
    }
}

/// Sends the frames that `queue` queues, and waits until the client has copied their extents.
async fn expose(
    halves: &mut StreamHalves<'_, '_>,
    queue: impl FnOnce(&mut Sender),
) -> Result<Vec<Option<u32>>, Error> {
    let sender = halves.sender;
    let sending = async {
        let mut sender = sender.lock().await;
        queue(&mut sender);
        sender.flush().await
    };
    // The client sends its requests before it reads, so both directions must keep moving.
    let ((), checksums) = tokio::try_join!(biased; sending, until_copied(halves.receiver))?;
    Ok(checksums)
}

fn queue_extents(sender: &mut Sender, extents: impl Iterator<Item = Extent>) {
    let mut extents = extents.peekable();
    while extents.peek().is_some() {
        sender.queue(&Reply::Extents(extents.by_ref().take(EXTENTS_PER_FRAME).collect()));
    }
}

/// Reads the extents of a window of `bytes` bytes.
pub async fn receive_extents(
    receiver: &mut Receiver,
    mut bytes: u64,
) -> Result<Vec<Extent>, Error> {
    let mut all = Vec::new();
    while bytes > 0 {
        let Reply::Extents(extents) = receiver.reply().await? else {
            return Err(Error::unexpected("extents"));
        };
        for extent in &extents {
            let rest = bytes.checked_sub(extent.len).filter(|_| extent.len > 0);
            bytes = rest.ok_or_else(|| Error::unexpected("extents that add up to the values"))?;
        }
        all.extend(extents);
    }
    Ok(all)
}

/// The extents of a get's window, sorted by what the client does with them.
struct SortedExtents {
    copied: Vec<Extent>,
    /// The single extent of each view.
    viewed: Vec<Extent>,
    /// For each copied value, whether it is in the node's GPU tier.
    in_gpu_tier: Vec<bool>,
}

fn sort_extents(window: &GetWindow<'_, '_>, extents: Vec<Extent>) -> Result<SortedExtents, Error> {
    let mut copied = Vec::with_capacity(extents.len());
    let mut viewed = Vec::new();
    let mut in_gpu_tier = Vec::with_capacity(window.values.len());
    let mut extents = extents.into_iter().peekable();
    for found in window.hits() {
        let is_view = found.view_id.is_some();
        let mut left = found.len;
        if !is_view {
            in_gpu_tier.push(left > 0 && extents.peek().is_some_and(|it| it.offset >= GPU_OFFSET));
        }
        while left > 0 {
            let fits = |extent: &Extent| extent.len == left || (extent.len < left && !is_view);
            let extent = extents.next().filter(fits);
            let extent = extent.ok_or_else(|| Error::unexpected("the extents of each value"))?;
            left -= extent.len;
            if is_view { &mut viewed } else { &mut copied }.push(extent);
        }
    }
    Ok(SortedExtents { copied, viewed, in_gpu_tier })
}

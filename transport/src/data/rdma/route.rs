//! The steps of the RDMA route on each side.
//!
//! The active side's futures are boxed. A node has thousands of streams, and the future of each would
//! otherwise have room for an RDMA transfer.

use crate::Error;
use crate::data::payload::{
    ChecksumDelivery, GetWindow, Payload, PutWindow, Received, RouteContext, check_reported,
    targets_of, until_copied,
};
use tensortier_common::wire::{Reply, Request};
use tensortier_platform::pages::Block;
use tensortier_platform::{Segment, SegmentMut};

#[derive(Clone, Copy)]
pub(in crate::data) struct Rdma;

impl Payload for Rdma {
    fn needs_grant(self) -> bool {
        true
    }

    fn shares_pages(self) -> bool {
        false
    }

    async fn send_get(
        self,
        context: &mut RouteContext<'_, '_>,
        reply: &Reply,
        blocks: &[Block],
    ) -> Result<(), Error> {
        let RouteContext { halves, rdma, .. } = context;
        let segments: Vec<_> = blocks.iter().flat_map(Block::segments).collect();
        halves.send(reply).await?;
        Box::pin(rdma.push(&segments, halves)).await
    }

    async fn receive_get(
        self,
        context: &mut RouteContext<'_, '_>,
        window: GetWindow<'_, '_>,
    ) -> Result<Received, Error> {
        let RouteContext { halves, rdma, .. } = context;
        let lens = window.copied_lens();
        let checksums = rdma.offer_target(window.to, &lens, window.verify, halves).await?;
        Ok(Received { checksums, views: Vec::new() })
    }

    async fn send_put(
        self,
        context: &mut RouteContext<'_, '_>,
        from: &[Segment<'_>],
        lens: &[usize],
        checksums: ChecksumDelivery,
    ) -> Result<(), Error> {
        let RouteContext { halves, rdma, .. } = context;
        let reports = checksums == ChecksumDelivery::WithPayload;
        let checksums = rdma.offer_source(from, lens, reports, halves).await?;
        if reports {
            halves.send(&Request::Copied { checksums }).await?;
        }
        Ok(())
    }

    async fn receive_put(
        self,
        context: &mut RouteContext<'_, '_>,
        window: PutWindow<'_>,
    ) -> Result<Vec<Option<u32>>, Error> {
        if window.blocks.is_empty() {
            return Ok(Vec::new());
        }
        let RouteContext { halves, rdma, .. } = context;
        halves.send(&window.grant()).await?;
        let (mut targets, lens) = targets_of(window.blocks);
        let computed = Box::pin(rdma.pull(&mut targets, &lens, halves)).await?;
        if window.checksums == ChecksumDelivery::InMessage {
            return Ok(computed.into_iter().map(Some).collect());
        }
        let reported = until_copied(halves.receiver).await?;
        check_reported(&reported, lens.len())?;
        // The client has no checksum for a value that was read straight from its GPU.
        let agreed = |(own, theirs): (u32, Option<u32>)| {
            theirs.is_none_or(|theirs| theirs == own).then_some(own)
        };
        Ok(computed.into_iter().zip(reported).map(agreed).collect())
    }

    async fn send_direct(
        self,
        context: &mut RouteContext<'_, '_>,
        from: &[Segment<'_>],
        lens: &[usize],
    ) -> Result<(), Error> {
        let RouteContext { halves, rdma, .. } = context;
        if rdma.is_passive() {
            return rdma.offer_source(from, lens, false, halves).await.map(drop);
        }
        Box::pin(rdma.push(from, halves)).await
    }

    async fn receive_direct(
        self,
        context: &mut RouteContext<'_, '_>,
        mut to: Vec<SegmentMut<'_>>,
        lens: &[usize],
    ) -> Result<(), Error> {
        let RouteContext { halves, rdma, .. } = context;
        if rdma.is_passive() {
            return rdma.offer_target(&mut to, lens, false, halves).await.map(drop);
        }
        Box::pin(rdma.pull(&mut to, &[], halves)).await.map(drop)
    }
}

//! The steps of the RDMA route on each side.
//!
//! The active side's futures are boxed. A node has thousands of streams, and the future of each would
//! otherwise have room for an RDMA transfer.

use crate::Error;
use crate::data::payload::{
    ChecksumDelivery, GetWindow, Payload, PutWindow, Received, RouteContext, targets_of,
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
        window.checksums.check(computed, halves.receiver).await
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

//! The frames around a striped payload.
//!
//! The futures that move stripes are boxed, so that those of small calls have no room for them.

use super::deal::StripedPayload;
use crate::data::halves::StreamHalves;
use crate::data::payload::{
    ChecksumDelivery, GetWindow, Payload, PutWindow, Received, RouteContext, targets_of,
};
use crate::data::stage::{Sink, Source};
use crate::{Error, TRAILER_BYTES};
use futures_util::FutureExt;
use tensortier_common::wire::{Reply, Request, WireError};
use tensortier_platform::pages::Block;
use tensortier_platform::{Piece, Segment, SegmentMut, Span, SpanMut};

#[derive(Clone, Copy)]
pub(in crate::data) struct Striped;

impl Sink for StripedPayload<'_> {
    async fn send(&mut self, spans: &[Span<'_>]) -> Result<(), Error> {
        self.send(spans).await
    }
}

impl Source for StripedPayload<'_> {
    async fn fill(&mut self, spans: Vec<SpanMut<'_>>) -> Result<(), Error> {
        self.fill(spans).await
    }
}

/// Returns the checksums of the values whose lengths are `lens`.
async fn send(
    context: &mut RouteContext<'_, '_>,
    from: &[Segment<'_>],
    lens: &[usize],
) -> Result<Vec<u32>, Error> {
    let StreamHalves { activity, chunk_bytes, ref mut stage, ref mut receiver, .. } =
        context.halves;
    let gets_heartbeats = context.stripes.are_on_connecting_side();
    let mut payload = StripedPayload::new(context.stripes, lens, activity, chunk_bytes)?;
    // On a slow link, the stripes' full sockets may take nothing for longer than the timeout.
    let sending = async {
        tokio::select! {
            biased;
            sent = stage.send(&mut payload, from) => sent,
            Err(error) = receiver.read_heartbeats(), if gets_heartbeats => Err(error),
        }
    };
    sending.boxed().await?;
    Ok(payload.sums)
}

/// Returns the checksums of the values whose lengths are `lens`.
async fn receive(
    context: &mut RouteContext<'_, '_>,
    to: &mut [SegmentMut<'_>],
    lens: &[usize],
) -> Result<Vec<u32>, Error> {
    let StreamHalves { activity, chunk_bytes, ref mut stage, .. } = context.halves;
    let mut payload = StripedPayload::new(context.stripes, lens, activity, chunk_bytes)?;
    stage.receive(&mut payload, to).boxed().await?;
    Ok(payload.sums)
}

impl Payload for Striped {
    /// The sender must know where the node's windows end, since each is dealt out by itself.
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
        context.halves.send(reply).await?;
        let segments: Vec<_> = blocks.iter().flat_map(Block::segments).collect();
        send(context, &segments, &[]).await.map(drop)
    }

    async fn receive_get(
        self,
        context: &mut RouteContext<'_, '_>,
        window: GetWindow<'_, '_>,
    ) -> Result<Received, Error> {
        let lens = if window.verify { window.copied_lens() } else { Vec::new() };
        let checksums = receive(context, window.to, &lens).await?;
        Ok(Received { checksums: checksums.into_iter().map(Some).collect(), views: Vec::new() })
    }

    async fn send_put(
        self,
        context: &mut RouteContext<'_, '_>,
        from: &[Segment<'_>],
        lens: &[usize],
        checksums: ChecksumDelivery,
    ) -> Result<(), Error> {
        if checksums == ChecksumDelivery::InMessage {
            return send(context, from, &[]).await.map(drop);
        }
        let checksums = send(context, from, lens).await?.into_iter().map(Some).collect();
        context.halves.send(&Request::Copied { checksums }).await
    }

    async fn receive_put(
        self,
        context: &mut RouteContext<'_, '_>,
        window: PutWindow<'_>,
    ) -> Result<Vec<Option<u32>>, Error> {
        if window.blocks.is_empty() {
            return Ok(Vec::new());
        }
        context.halves.send(&window.grant()).await?;
        let (mut targets, lens) = targets_of(window.blocks);
        let computed = receive(context, &mut targets, &lens).await?;
        window.checksums.check(computed, context.halves.receiver).await
    }

    async fn send_direct(
        self,
        context: &mut RouteContext<'_, '_>,
        from: &[Segment<'_>],
        _lens: &[usize],
    ) -> Result<(), Error> {
        // One checksum covers the whole transfer, and follows it as a payload of its own.
        let len = from.iter().map(Piece::len).sum();
        let trailer = send(context, from, &[len]).await?[0].to_le_bytes();
        send(context, &[trailer[..].into()], &[]).await.map(drop)
    }

    async fn receive_direct(
        self,
        context: &mut RouteContext<'_, '_>,
        mut to: Vec<SegmentMut<'_>>,
        _lens: &[usize],
    ) -> Result<(), Error> {
        let len = to.iter().map(Piece::len).sum();
        let sum = receive(context, &mut to, &[len]).await?[0];
        let mut trailer = [0; TRAILER_BYTES];
        receive(context, &mut [(&mut trailer[..]).into()], &[]).await?;
        if trailer == sum.to_le_bytes() { Ok(()) } else { Err(WireError::Damaged.into()) }
    }
}

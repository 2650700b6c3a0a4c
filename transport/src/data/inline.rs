//! The inline route: a payload follows its frame on the stream. It works on every transport.

use super::payload::{
    ChecksumDelivery, GetWindow, Payload, PutWindow, Received, RouteContext, targets_of,
};
use crate::{Error, TRAILER_BYTES};
use tensortier_common::wire::{Reply, WireError};
use tensortier_platform::pages::Block;
use tensortier_platform::{Piece, Segment, SegmentMut};

#[derive(Clone, Copy)]
pub(super) struct Inline;

impl Payload for Inline {
    fn needs_grant(self) -> bool {
        false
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
        let segments: Vec<_> = blocks.iter().flat_map(Block::segments).collect();
        context.halves.sender.lock().await.queue(reply);
        context.halves.send_inline(&segments).await
    }

    async fn receive_get(
        self,
        context: &mut RouteContext<'_, '_>,
        window: GetWindow<'_, '_>,
    ) -> Result<Received, Error> {
        let lens = if window.verify { window.copied_lens() } else { Vec::new() };
        let checksums = context.halves.receive_inline(window.to, &lens).await?;
        Ok(Received { checksums: checksums.into_iter().map(Some).collect(), views: Vec::new() })
    }

    async fn send_put(
        self,
        _context: &mut RouteContext<'_, '_>,
        _from: &[Segment<'_>],
        _lens: &[usize],
        _checksums: ChecksumDelivery,
    ) -> Result<(), Error> {
        // The bytes have already followed their request, so the node had nothing to grant.
        Err(Error::unexpected("statuses"))
    }

    async fn receive_put(
        self,
        context: &mut RouteContext<'_, '_>,
        window: PutWindow<'_>,
    ) -> Result<Vec<Option<u32>>, Error> {
        let halves = &mut context.halves;
        let has_trailers = window.checksums == ChecksumDelivery::WithPayload;
        let trailer_bytes = if has_trailers { TRAILER_BYTES as u64 } else { 0 };
        let mut unfilled = window.blocks;
        let mut checksums = Vec::with_capacity(unfilled.len());
        // The writer has sent every value, so those without a block must be read and discarded.
        let runs: Vec<_> = window.values.chunk_by(|a, b| a.1 == b.1).collect();
        for run in runs {
            let (_, has_blocks) = run[0];
            if !has_blocks {
                let lens = run.iter().map(|(len, _)| len.saturating_add(trailer_bytes));
                let bytes = lens.fold(0, u64::saturating_add);
                halves.receiver.discard(bytes as usize).await?;
                continue;
            }
            let blocks = unfilled.split_off_mut(..run.len()).expect("there is a block for each");
            let (mut targets, lens) = targets_of(blocks);
            if has_trailers {
                checksums.extend(halves.receive_checked(targets, &lens).await?);
            } else {
                let sums = halves.receive_inline(&mut targets, &lens).await?;
                checksums.extend(sums.into_iter().map(Some));
            }
        }
        Ok(checksums)
    }

    async fn send_direct(
        self,
        context: &mut RouteContext<'_, '_>,
        from: &[Segment<'_>],
        _lens: &[usize],
    ) -> Result<(), Error> {
        if context.halves.receiver.is_on_ring() {
            return context.halves.send_inline(from).await;
        }
        // On a network, one checksum covers the whole transfer.
        let len = from.iter().map(Piece::len).sum();
        context.halves.send_summed(from, &[len]).await
    }

    async fn receive_direct(
        self,
        context: &mut RouteContext<'_, '_>,
        mut to: Vec<SegmentMut<'_>>,
        _lens: &[usize],
    ) -> Result<(), Error> {
        if context.halves.receiver.is_on_ring() {
            return context.halves.receive_inline(&mut to, &[]).await.map(drop);
        }
        let len = to.iter().map(Piece::len).sum();
        match context.halves.receive_checked(to, &[len]).await?[0] {
            Some(_) => Ok(()),
            None => Err(WireError::Damaged.into()),
        }
    }
}

//! Inline payloads with bytes on a GPU. They pass through two buffers, so that one is on the stream
//! while the device copies the other.

use crate::checksums::Checksums;
use crate::staging::Slot;
use crate::{Error, Receiver, Sender};
use std::num::NonZeroUsize;
use tensortier_platform::cuda::Copying;
use tensortier_platform::{Cursor, Piece, Segment, SegmentMut, Span, SpanMut};

const HEAP_BYTES: usize = 64 << 10;

/// A pinned slot of the staging ring. The default has none, and is for small payloads and the host's.
#[derive(Debug, Clone, Copy, Default)]
pub struct Stage<'a>(Option<SpanMut<'a>>);

impl<'a> Stage<'a> {
    pub fn on(slot: &'a mut Option<Slot<'_>>) -> Self {
        Self(slot.as_mut().and_then(|slot| slot.place(usize::MAX, true)))
    }

    /// The buffer for each part of a payload, in turn.
    fn buffers<'b>(
        self,
        heap: &'b mut Vec<u8>,
        bytes: usize,
    ) -> impl Iterator<Item = SpanMut<'b>> + Send + use<'b>
    where
        'a: 'b,
    {
        let slot = self.0.unwrap_or_else(|| {
            heap.resize(HEAP_BYTES, 0);
            heap.as_mut_slice().into()
        });
        let half = slot.len() / 2;
        (0..bytes).step_by(half).map(move |at| slot.part(at % (2 * half), half.min(bytes - at)))
    }

    /// [`Sender::send_payload`], from anywhere. With `lens`, each of the values that those cut the
    /// segments into is followed by its checksum.
    pub async fn send(
        self,
        sender: &mut Sender,
        segments: &[Segment<'_>],
        lens: Option<&[usize]>,
        chunk_bytes: NonZeroUsize,
    ) -> Result<(), Error> {
        let mut sums = lens.map(Checksums::new);
        if let Some(spans) =
            segments.iter().map(|segment| segment.host()).collect::<Option<Vec<_>>>()
        {
            return send_spans(sender, &spans, sums.as_mut(), chunk_bytes).await;
        }
        let mut heap = Vec::new();
        let mut unread = Cursor::new(segments);
        let mut buffers =
            self.buffers(&mut heap, segments.iter().map(|segment| segment.len()).sum());
        let mut fill = || {
            let buffer = buffers.next()?;
            Some((
                Copying::next(&mut unread, &mut Cursor::new(&[buffer.into()]), buffer.len()),
                buffer,
            ))
        };
        let mut next = fill();
        while let Some((copying, buffer)) = next {
            next = fill();
            copying.finish()?;
            send_spans(sender, &[buffer.into()], sums.as_mut(), chunk_bytes).await?;
        }
        Ok(())
    }

    /// [`Receiver::receive_payload`], to anywhere.
    pub async fn receive(
        self,
        receiver: &mut Receiver,
        segments: &[SegmentMut<'_>],
        lens: &[usize],
        chunk_bytes: NonZeroUsize,
    ) -> Result<Vec<u32>, Error> {
        if let Some(spans) =
            segments.iter().map(|segment| segment.host()).collect::<Option<Vec<_>>>()
        {
            return receiver.receive_payload(&spans, lens, chunk_bytes).await;
        }
        let mut heap = Vec::new();
        let mut unfilled = Cursor::new(segments);
        let mut sums = Checksums::new(lens);
        let mut copying = None;
        for buffer in self.buffers(&mut heap, segments.iter().map(|segment| segment.len()).sum()) {
            receiver.receive_payload(&[buffer], &[], chunk_bytes).await?;
            let next =
                Copying::next(&mut Cursor::new(&[buffer.into()]), &mut unfilled, buffer.len());
            sums.advance(Cursor::new(&[buffer]), buffer.len());
            copying.replace(next).map_or(Ok(()), Copying::finish)?;
        }
        copying.map_or(Ok(()), Copying::finish)?;
        Ok(sums.done)
    }
}

async fn send_spans(
    sender: &mut Sender,
    spans: &[Span<'_>],
    sums: Option<&mut Checksums<'_>>,
    chunk_bytes: NonZeroUsize,
) -> Result<(), Error> {
    match sums {
        Some(sums) => sums.send(sender, spans, chunk_bytes).await,
        None => sender.send_payload(spans, chunk_bytes).await,
    }
}

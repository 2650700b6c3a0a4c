//! Inline payloads with bytes on a GPU. A socket cannot reach those, so they pass through two
//! buffers in host memory: one is on the stream while the device copies the other.

use crate::checksums::Checksums;
use crate::staging::StagingBuffer;
use crate::{Error, Receiver, Sender};
use std::num::NonZeroUsize;
use tensortier_platform::cuda::{self, Copying};
use tensortier_platform::pages::BlockMut;
use tensortier_platform::{Cursor, CursorMut, InFlight, Piece, Segment, SegmentMut, Span, SpanMut};

const HEAP_BYTES: usize = 64 << 10;

/// The staging buffer of an inline payload, if it has one. The default has none: it moves host
/// memory directly, and GPU memory through a small buffer on the heap.
#[derive(Debug, Default)]
pub struct Stage<'a>(Option<&'a mut BlockMut>);

impl<'a> Stage<'a> {
    pub fn on(buffer: &'a mut Option<StagingBuffer<'_>>) -> Self {
        Self(buffer.as_mut().map(|buffer| &mut buffer.block))
    }

    pub fn reborrow(&mut self) -> Stage<'_> {
        Stage(self.0.as_deref_mut())
    }

    /// The two halves of the staging buffer, or of `heap` if there is none.
    fn buffers<'b>(&'b mut self, heap: &'b mut Vec<u8>) -> [SegmentMut<'b>; 2] {
        let whole = match &mut self.0 {
            Some(block) => block.segments_mut().next().expect("a buffer is not empty"),
            None => {
                heap.resize(HEAP_BYTES, 0);
                heap.as_mut_slice().into()
            }
        };
        let half = whole.len() / 2;
        whole.split_at(half).into()
    }

    /// Like [`Sender::send_payload`], for segments on the host or on a GPU. With `lens`, each of
    /// the values of those lengths is followed by its checksum.
    pub async fn send(
        &mut self,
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
        let [mut first, mut second] = self.buffers(&mut heap).map(|buffer| [buffer]);
        let mut first = InFlight::new(&mut first);
        let mut second = InFlight::new(&mut second);
        let mut unread = Cursor::new(segments);
        let (mut to_first, mut first_len) = start_filling(&mut first, &mut unread);
        while first_len > 0 {
            let (to_second, second_len) = start_filling(&mut second, &mut unread);
            to_first.finish()?;
            let filled = [front(&mut first, first_len)];
            send_spans(sender, &filled, sums.as_mut(), chunk_bytes).await?;
            if second_len == 0 {
                break;
            }
            (to_first, first_len) = start_filling(&mut first, &mut unread);
            to_second.finish()?;
            let filled = [front(&mut second, second_len)];
            send_spans(sender, &filled, sums.as_mut(), chunk_bytes).await?;
        }
        Ok(())
    }

    /// Like [`Receiver::receive_payload`], for segments on the host or on a GPU.
    pub async fn receive(
        &mut self,
        receiver: &mut Receiver,
        segments: &mut [SegmentMut<'_>],
        lens: &[usize],
        chunk_bytes: NonZeroUsize,
    ) -> Result<Vec<u32>, Error> {
        if let Some(spans) = super::local_copy::on_host(segments) {
            return receiver.receive_payload(spans, lens, chunk_bytes).await;
        }
        let mut heap = Vec::new();
        let buffers = self.buffers(&mut heap);
        let [mut first, mut second] = buffers.map(|it| it.host().expect("a buffer is the host's"));
        let left = segments.iter().map(Piece::len).sum();
        let mut targets = InFlight::new(segments);
        let unfilled = CursorMut::new(targets.segments_mut());
        let sums = Checksums::new(lens);
        let mut incoming = Incoming { receiver, chunk_bytes, unfilled, left, sums };
        let mut from_second = Copying::start(Vec::new());
        while incoming.left > 0 {
            let from_first = incoming.pass_through(&mut first).await?;
            from_second.finish()?;
            from_second = incoming.pass_through(&mut second).await?;
            from_first.finish()?;
        }
        from_second.finish()?;
        Ok(incoming.sums.into_sums())
    }
}

/// Starts to copy as many of the next bytes as fit into the buffer, and says how many that is.
fn start_filling<'b, 'from: 'b>(
    buffer: &'b mut InFlight<'_, '_>,
    unread: &mut Cursor<'_, Segment<'from>>,
) -> (Copying<'b>, usize) {
    let buffer = buffer.segments_mut();
    let len = unread.clone().pieces(buffer[0].len()).map(|piece| piece.len()).sum();
    let mut moves = Vec::new();
    cuda::pair(unread, &mut CursorMut::new(buffer), len, &mut moves);
    (Copying::start(moves), len)
}

fn front<'b>(buffer: &'b mut InFlight<'_, '_>, len: usize) -> Span<'b> {
    buffer.segments_mut().remove(0).part(0, len).host().expect("a buffer is the host's").into()
}

/// A payload that is being received through the buffers.
struct Incoming<'a, 'to> {
    receiver: &'a mut Receiver,
    chunk_bytes: NonZeroUsize,
    unfilled: CursorMut<SegmentMut<'to>>,
    left: usize,
    sums: Checksums<'a>,
}

impl<'to> Incoming<'_, 'to> {
    /// Receives the next bytes into the buffer, and starts to copy them to their targets.
    async fn pass_through<'b>(&mut self, buffer: &'b mut SpanMut<'_>) -> Result<Copying<'b>, Error>
    where
        'to: 'b,
    {
        let len = buffer.len().min(self.left);
        let room = vec![buffer.reborrow().part(0, len)];
        self.receiver.receive_payload(room, &[], self.chunk_bytes).await?;
        self.left -= len;
        let received = [Segment::from(buffer.as_span().part(0, len))];
        let mut moves = Vec::new();
        cuda::pair(&mut Cursor::new(&received), &mut self.unfilled, len, &mut moves);
        let copying = Copying::start(moves);
        self.sums.add(received);
        Ok(copying)
    }
}

async fn send_spans(
    sender: &mut Sender,
    spans: &[Span<'_>],
    sums: Option<&mut Checksums<'_>>,
    chunk_bytes: NonZeroUsize,
) -> Result<(), Error> {
    match sums {
        Some(sums) => send_with_trailers(sender, spans, sums, chunk_bytes).await,
        None => sender.send_payload(spans, chunk_bytes).await,
    }
}

/// Sends the next bytes of the values in `sums`, and the trailer of each value that they complete.
async fn send_with_trailers(
    sender: &mut Sender,
    spans: &[Span<'_>],
    sums: &mut Checksums<'_>,
    chunk_bytes: NonZeroUsize,
) -> Result<(), Error> {
    let mut unsent = Cursor::new(spans);
    loop {
        let mut left: usize = unsent.clone().pieces(chunk_bytes.get()).map(|it| it.len()).sum();
        let is_last = left < chunk_bytes.get();
        let first = sums.done.len();
        let mut sent_of_first = sums.summed_bytes;
        sums.add(unsent.clone().pieces(left));
        let trailers: Vec<_> = sums.done[first..].iter().map(|sum| sum.to_le_bytes()).collect();
        let mut chunk = Vec::with_capacity(2 * trailers.len() + 1);
        for (trailer, len) in trailers.iter().zip(&sums.lens[first..]) {
            let rest = len - std::mem::take(&mut sent_of_first);
            unsent.pieces(rest).for_each(|piece| chunk.push(piece));
            chunk.push(Span::from(&trailer[..]));
            left -= rest;
        }
        unsent.pieces(left).for_each(|piece| chunk.push(piece));
        sender.send_payload(&chunk, NonZeroUsize::MAX).await?;
        if is_last {
            return Ok(());
        }
    }
}

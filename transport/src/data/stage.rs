//! Payloads that the CPU sends, and that may have bytes on a GPU. A socket cannot reach those, so they
//! pass through two buffers in host memory: one is on the network while the device copies the other.

use crate::checksums::Checksums;
use crate::staging::StagingBuffer;
use crate::{Error, Receiver, Sender};
use std::num::NonZeroUsize;
use tensortier_platform::cuda::{self, Copying};
use tensortier_platform::pages::BlockMut;
use tensortier_platform::{Cursor, CursorMut, InFlight, Piece, Segment, SegmentMut, Span, SpanMut};

const HEAP_BYTES: usize = 64 << 10;

/// Sends one payload, in any number of consecutive parts.
pub(crate) trait Sink: Send {
    fn send(&mut self, spans: &[Span<'_>]) -> impl Future<Output = Result<(), Error>> + Send;
}

/// Receives one payload, in any number of consecutive parts.
pub(crate) trait Source: Send {
    fn fill(&mut self, spans: Vec<SpanMut<'_>>) -> impl Future<Output = Result<(), Error>> + Send;
}

/// The staging buffer of a payload, if it has one. The default has none: it moves host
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
    pub async fn send_inline(
        &mut self,
        sender: &mut Sender,
        segments: &[Segment<'_>],
        lens: Option<&[usize]>,
        chunk_bytes: NonZeroUsize,
    ) -> Result<(), Error> {
        let sums = lens.map(Checksums::new);
        self.send(&mut InlineSink { sender, sums, chunk_bytes }, segments).await
    }

    pub(crate) async fn send(
        &mut self,
        sink: &mut impl Sink,
        segments: &[Segment<'_>],
    ) -> Result<(), Error> {
        match segments.iter().map(|segment| segment.host()).collect::<Option<Vec<_>>>() {
            Some(spans) => sink.send(&spans).await,
            // Boxed, so that the future of a call without a GPU stays small.
            None => Box::pin(self.send_staged(sink, segments)).await,
        }
    }

    async fn send_staged(
        &mut self,
        sink: &mut impl Sink,
        segments: &[Segment<'_>],
    ) -> Result<(), Error> {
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
            sink.send(&filled).await?;
            if second_len == 0 {
                break;
            }
            (to_first, first_len) = start_filling(&mut first, &mut unread);
            to_second.finish()?;
            let filled = [front(&mut second, second_len)];
            sink.send(&filled).await?;
        }
        Ok(())
    }

    pub(crate) async fn receive(
        &mut self,
        source: &mut impl Source,
        segments: &mut [SegmentMut<'_>],
    ) -> Result<(), Error> {
        if let Some(spans) = super::local_copy::on_host(segments) {
            return source.fill(spans).await;
        }
        Box::pin(self.receive_staged(source, segments)).await
    }

    async fn receive_staged(
        &mut self,
        source: &mut impl Source,
        segments: &mut [SegmentMut<'_>],
    ) -> Result<(), Error> {
        let mut heap = Vec::new();
        let buffers = self.buffers(&mut heap);
        let [mut first, mut second] = buffers.map(|it| it.host().expect("a buffer is the host's"));
        let left = segments.iter().map(Piece::len).sum();
        let mut targets = InFlight::new(segments);
        let unfilled = CursorMut::new(targets.segments_mut());
        let mut incoming = Incoming { source, unfilled, left };
        let mut from_second = Copying::start(Vec::new());
        while incoming.left > 0 {
            let from_first = incoming.pass_through(&mut first).await?;
            from_second.finish()?;
            from_second = incoming.pass_through(&mut second).await?;
            from_first.finish()?;
        }
        Ok(from_second.finish()?)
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
struct Incoming<'a, 'to, S> {
    source: &'a mut S,
    unfilled: CursorMut<SegmentMut<'to>>,
    left: usize,
}

impl<'to, S: Source> Incoming<'_, 'to, S> {
    /// Receives the next bytes into the buffer, and starts to copy them to their targets.
    async fn pass_through<'b>(&mut self, buffer: &'b mut SpanMut<'_>) -> Result<Copying<'b>, Error>
    where
        'to: 'b,
    {
        let len = buffer.len().min(self.left);
        let room = vec![buffer.reborrow().part(0, len)];
        self.source.fill(room).await?;
        self.left -= len;
        let received = [Segment::from(buffer.as_span().part(0, len))];
        let mut moves = Vec::new();
        cuda::pair(&mut Cursor::new(&received), &mut self.unfilled, len, &mut moves);
        Ok(Copying::start(moves))
    }
}

struct InlineSink<'a> {
    sender: &'a mut Sender,
    /// Set if the values have trailers.
    sums: Option<Checksums<'a>>,
    chunk_bytes: NonZeroUsize,
}

impl Sink for InlineSink<'_> {
    async fn send(&mut self, spans: &[Span<'_>]) -> Result<(), Error> {
        match &mut self.sums {
            Some(sums) => send_with_trailers(self.sender, spans, sums, self.chunk_bytes).await,
            None => self.sender.send_payload(spans, self.chunk_bytes).await,
        }
    }
}

pub(super) struct InlineSource<'a> {
    pub receiver: &'a mut Receiver,
    pub sums: Checksums<'a>,
    pub chunk_bytes: NonZeroUsize,
}

impl Source for InlineSource<'_> {
    async fn fill(&mut self, spans: Vec<SpanMut<'_>>) -> Result<(), Error> {
        self.receiver.receive_payload(spans, &mut self.sums, self.chunk_bytes).await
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

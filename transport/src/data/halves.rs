//! A stream whose two directions are in use at once, and inline payloads on it.

use super::stage::{InlineSource, Stage};
use crate::checksums::Checksums;
use crate::stream::ring_set_up;
use crate::{Activity, Error, Receiver, Sender, TRAILER_BYTES, trailer};
use bincode::Encode;
use std::num::NonZeroUsize;
use std::time::Duration;
use tensortier_common::chunks;
use tensortier_common::wire::WireError;
use tensortier_platform::{CursorMut, Segment, SegmentMut};
use tokio::sync::Mutex;

const HEARTBEATS_PER_TIMEOUT: u32 = 4;

/// The borrowed halves of a stream, with what an inline payload needs.
///
/// If a future that moves a payload is dropped, the stream is unusable.
pub struct StreamHalves<'a, 'stream> {
    pub receiver: &'a mut Receiver,
    /// It is locked because another future sends too: a client's pipelined requests, or a node's
    /// heartbeats.
    pub sender: &'a Mutex<&'stream mut Sender>,
    pub activity: &'a Activity,
    /// The most bytes that one system call or copying thread moves.
    pub chunk_bytes: NonZeroUsize,
    pub stage: Stage<'a>,
}

impl<'stream> StreamHalves<'_, 'stream> {
    /// The same halves, with another staging buffer.
    pub fn with_stage<'s>(&'s mut self, stage: Stage<'s>) -> StreamHalves<'s, 'stream> {
        StreamHalves { receiver: self.receiver, stage, ..*self }
    }

    pub fn reborrow(&mut self) -> StreamHalves<'_, 'stream> {
        StreamHalves { receiver: self.receiver, stage: self.stage.reborrow(), ..*self }
    }

    pub async fn send(&mut self, message: &impl Encode) -> Result<(), Error> {
        self.sender.lock().await.send(message).await
    }

    /// Serves a [`Request::Rings`](tensortier_common::wire::Request::Rings), with rings of `capacity`
    /// bytes. The stream must be on a Unix socket.
    pub async fn use_rings(&mut self, capacity: usize) -> Result<(), Error> {
        ring_set_up::grant(*self.sender.lock().await, self.receiver, capacity).await
    }

    /// Sends the queued frames, and then the segments.
    pub async fn send_inline(&mut self, segments: &[Segment<'_>]) -> Result<(), Error> {
        self.stage.send_inline(*self.sender.lock().await, segments, None, self.chunk_bytes).await
    }

    /// Fills the segments, and returns the checksums of the values whose lengths are `lens`.
    pub async fn receive_inline(
        &mut self,
        segments: &mut [SegmentMut<'_>],
        lens: &[usize],
    ) -> Result<Vec<u32>, Error> {
        let Self { receiver, chunk_bytes, stage, .. } = self;
        let sums = Checksums::new(lens);
        let mut source = InlineSource { receiver, sums, chunk_bytes: *chunk_bytes };
        stage.receive(&mut source, segments).await?;
        Ok(source.sums.into_sums())
    }

    /// Sends the values whose lengths are `lens`, each followed by its checksum.
    pub async fn send_summed(
        &mut self,
        segments: &[Segment<'_>],
        lens: &[usize],
    ) -> Result<(), Error> {
        let mut sender = self.sender.lock().await;
        self.stage.send_inline(&mut sender, segments, Some(lens), self.chunk_bytes).await
    }

    /// Receives what [`Self::send_summed`] sent. Returns each value's checksum, or `None` if the
    /// value does not match its trailer.
    pub async fn receive_checked(
        &mut self,
        segments: Vec<SegmentMut<'_>>,
        lens: &[usize],
    ) -> Result<Vec<Option<u32>>, Error> {
        let mut trailers = vec![[0; TRAILER_BYTES]; lens.len()];
        let mut targets = Vec::with_capacity(segments.len() + lens.len());
        let mut unfilled = CursorMut::new(segments);
        for (&len, trailer) in lens.iter().zip(&mut trailers) {
            targets.extend(unfilled.pieces(len));
            targets.push(SegmentMut::from(&mut trailer[..]));
        }
        let cuts: Vec<_> = lens.iter().flat_map(|&len| [len, TRAILER_BYTES]).collect();
        let sums = self.receive_inline(&mut targets, &cuts).await?;
        let pairs = sums.into_iter().step_by(2).zip(trailers);
        Ok(pairs.map(|(sum, trailer)| (sum.to_le_bytes() == trailer).then_some(sum)).collect())
    }

    /// Receives a message of `len` bytes and checks its [`trailer`]. The buffer grows as bytes
    /// arrive, so that a forged length allocates nothing.
    pub async fn receive_bytes(&mut self, len: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        let trailer_bytes = if len == 0 { 0 } else { TRAILER_BYTES };
        for step in chunks(len + trailer_bytes, self.chunk_bytes) {
            bytes.resize(step.end, 0);
            let spans = vec![(&mut bytes[step]).into()];
            self.receiver
                .receive_payload(spans, &mut Checksums::new(&[]), self.chunk_bytes)
                .await?;
        }
        if bytes.split_off(len) == trailer(&bytes) {
            Ok(bytes)
        } else {
            Err(WireError::Damaged.into())
        }
    }
}

/// Sends heartbeats, so that a peer with this `timeout` does not take a busy side for a dead one.
/// It returns only if sending fails. If dropped, the stream stays usable.
pub async fn heartbeat(sender: &Mutex<&mut Sender>, timeout: Duration) -> Error {
    loop {
        tokio::time::sleep(timeout / HEARTBEATS_PER_TIMEOUT).await;
        // If the sender is locked, its holder is sending, and that serves as a heartbeat too.
        if let Ok(mut sender) = sender.try_lock()
            && let Err(error) = sender.heartbeat().await
        {
            return error;
        }
    }
}

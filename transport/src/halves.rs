//! A stream whose two directions are in use at once.

use crate::rdma::Channel;
use crate::{Activity, Error, Receiver, Sender, Stage, TRAILER_BYTES, trailer};
use bincode::Encode;
use std::num::NonZeroUsize;
use std::time::Duration;
use tensortier_common::chunks;
use tensortier_common::wire::{Route, WireError};
use tensortier_platform::{Segment, SegmentMut};
use tokio::sync::Mutex;

const HEARTBEATS_PER_TIMEOUT: u32 = 4;

pub struct StreamHalves<'a, 'stream> {
    pub receiver: &'a mut Receiver,
    pub sender: &'a Mutex<&'stream mut Sender>,
    pub activity: &'a Activity,
    pub chunk_bytes: NonZeroUsize,
    pub stage: Stage<'a>,
}

impl<'stream> StreamHalves<'_, 'stream> {
    pub fn with_stage<'s>(&'s mut self, stage: Stage<'s>) -> StreamHalves<'s, 'stream> {
        StreamHalves { receiver: self.receiver, stage, ..*self }
    }

    pub async fn send(&mut self, message: &impl Encode) -> Result<(), Error> {
        self.sender.lock().await.send(message).await
    }

    pub async fn send_inline(&mut self, segments: &[Segment<'_>]) -> Result<(), Error> {
        self.stage.send(*self.sender.lock().await, segments, None, self.chunk_bytes).await
    }

    pub async fn receive_inline(
        &mut self,
        segments: &mut [SegmentMut<'_>],
        lens: &[usize],
    ) -> Result<Vec<u32>, Error> {
        self.stage.receive(self.receiver, segments, lens, self.chunk_bytes).await
    }

    /// On the side that accepted the stream: sends what is queued, then the spans.
    pub async fn push(
        &mut self,
        route: Route,
        rdma: &mut Channel,
        spans: &[Segment<'_>],
    ) -> Result<(), Error> {
        if route != Route::Rdma {
            return self.send_inline(spans).await;
        }
        self.sender.lock().await.flush().await?;
        Box::pin(rdma.push(spans, self)).await
    }

    /// On that side too: fills the spans. `lens` cuts them into the values whose checksums it returns.
    pub async fn pull(
        &mut self,
        route: Route,
        rdma: &mut Channel,
        spans: &mut [SegmentMut<'_>],
        lens: &[usize],
    ) -> Result<Vec<u32>, Error> {
        match route {
            Route::Rdma => Box::pin(rdma.pull(spans, lens, self)).await,
            _ => self.receive_inline(spans, lens).await,
        }
    }

    /// Receives a message and its [`trailer`]. The buffer grows with the bytes, not with the claimed
    /// length.
    pub async fn receive_bytes(&mut self, len: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        let trailer_bytes = if len == 0 { 0 } else { TRAILER_BYTES };
        for step in chunks(len + trailer_bytes, self.chunk_bytes) {
            bytes.resize(step.end, 0);
            let spans = vec![(&mut bytes[step]).into()];
            self.receiver.receive_payload(spans, &[], self.chunk_bytes).await?;
        }
        if bytes.split_off(len) == trailer(&bytes) {
            Ok(bytes)
        } else {
            Err(WireError::Damaged.into())
        }
    }
}

/// Keeps a peer that bears `timeout` of silence from taking a busy side for a dead one.
pub async fn heartbeat(sender: &Mutex<&mut Sender>, timeout: Duration) -> Error {
    loop {
        tokio::time::sleep(timeout / HEARTBEATS_PER_TIMEOUT).await;
        // Whoever has the sender is sending, which breaks the silence too.
        if let Ok(mut sender) = sender.try_lock()
            && let Err(error) = sender.heartbeat().await
        {
            return error;
        }
    }
}

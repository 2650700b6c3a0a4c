//! The receiving half of a stream.

use super::activity::Progress;
use super::io::{Connection, ReadHalf};
use crate::Error;
use crate::checksums::Checksums;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use tensortier_common::limits::{MAX_PENDING_OFFERS, MAX_PIPELINED_REQUESTS};
use tensortier_common::wire::{
    self, HEADER_BYTES, Header, PREAMBLE_BYTES, Refusal, Reply, Request, Route, WireError,
};
use tensortier_platform::{CursorMut, Piece, Socket, SpanMut, copy};

/// One read takes in a typical frame and a small value. Larger payloads bypass this buffer.
const READ_AHEAD_BYTES: usize = 16 << 10;
const DISCARD_BYTES: usize = 256 << 10;

/// Reads frames, and inline payloads straight into their targets.
#[derive(Debug)]
pub struct Receiver {
    pub(super) half: ReadHalf,
    /// The read-ahead buffer.
    ahead: Box<[u8]>,
    /// The part of `ahead` that has arrived and has not been consumed.
    unread: std::ops::Range<usize>,
    /// What has arrived of the next frame. It grows as bytes arrive, so that a forged length
    /// allocates nothing.
    partial: Vec<u8>,
    /// Frames that arrived while the request before them was still being served.
    backlog: VecDeque<Vec<u8>>,
    progress: Progress,
}

impl Receiver {
    pub(super) fn new(half: ReadHalf, progress: Progress) -> Self {
        Self {
            half,
            ahead: vec![0; READ_AHEAD_BYTES].into(),
            unread: 0..0,
            partial: Vec::new(),
            backlog: VecDeque::new(),
            progress,
        }
    }

    /// Waits until a byte of the next request has arrived. If dropped, nothing is lost.
    pub async fn readable(&mut self) -> Result<(), Error> {
        if let ReadHalf::Ring(ring) = &mut self.half {
            ring.yield_if_due().await;
        }
        if self.backlog.is_empty() { self.fill_ahead().await } else { Ok(()) }
    }

    async fn fill_ahead(&mut self) -> Result<(), Error> {
        if self.unread.is_empty() {
            match self.half.read(&mut [(&mut *self.ahead).into()], false).await? {
                0 => return Err(Error::Closed),
                len => self.unread = 0..len,
            }
            self.progress.activity.note();
        }
        Ok(())
    }

    /// Waits for the next bytes, and takes all that have arrived if they begin with `first`.
    pub(super) async fn take_if_starts_with(&mut self, first: u8) -> Result<Option<&[u8]>, Error> {
        self.fill_ahead().await?;
        let taken = (self.ahead[self.unread.start] == first).then(|| self.take_ahead(usize::MAX));
        Ok(taken.map(|range| &self.ahead[range]))
    }

    /// Whether more has arrived than has been read.
    pub fn has_buffered(&self) -> bool {
        !self.unread.is_empty() || !self.backlog.is_empty()
    }

    pub(crate) fn is_on_ring(&self) -> bool {
        matches!(self.half, ReadHalf::Ring(_))
    }

    /// The stream's connection, for another use.
    pub(crate) fn connection(&self) -> Result<Connection, Error> {
        match &self.half {
            ReadHalf::Connection(connection) if !self.has_buffered() => Ok(connection.clone()),
            _ => Err(Error::unexpected("a connection that has nothing else to carry")),
        }
    }

    fn take_ahead(&mut self, max_bytes: usize) -> std::ops::Range<usize> {
        let start = self.unread.start;
        self.unread.start += self.unread.len().min(max_bytes);
        start..self.unread.start
    }

    async fn gather(&mut self, len: usize) -> Result<(), Error> {
        while self.partial.len() < len {
            self.fill_ahead().await?;
            let arrived = self.take_ahead(len - self.partial.len());
            self.partial.extend_from_slice(&self.ahead[arrived]);
        }
        Ok(())
    }

    /// Reads and checks what the peer sends before its first frame.
    pub async fn preamble(&mut self) -> Result<(), Error> {
        self.gather(PREAMBLE_BYTES).await?;
        let bytes = std::mem::take(&mut self.partial).try_into().expect("gathered");
        Ok(wire::check_preamble(bytes)?)
    }

    /// The next frame's body. If dropped, nothing is lost.
    pub async fn frame(&mut self) -> Result<Vec<u8>, Error> {
        match self.backlog.pop_front() {
            Some(frame) => Ok(frame),
            None => self.read_frame().await,
        }
    }

    /// Returns the first request that `pick` accepts. Pipelined requests that arrived before it are
    /// kept in order, for later calls of [`Receiver::frame`]. If dropped, nothing is lost.
    pub async fn next_matching<T>(
        &mut self,
        pick: impl Fn(Request<'_>) -> Option<T>,
    ) -> Result<T, Error> {
        let mut at = 0;
        loop {
            if at == self.backlog.len() {
                self.extend_backlog().await?;
            }
            if let Some(picked) = pick(wire::decode(&self.backlog[at])?) {
                self.backlog.remove(at);
                return Ok(picked);
            }
            at += 1;
        }
    }

    /// Keeps the arriving requests for later, and returns only when the stream ends. If dropped,
    /// nothing is lost.
    pub(crate) async fn read_ahead(&mut self) -> Error {
        loop {
            if let Err(error) = self.extend_backlog().await {
                return error;
            }
        }
    }

    /// On the connecting side: reads the peer's heartbeats, so that they count as activity, and keeps its
    /// next reply for later. It returns only if the stream ends before that. If dropped, nothing is lost.
    pub(crate) async fn read_heartbeats(&mut self) -> Result<Infallible, Error> {
        while self.backlog.is_empty() {
            let frame = self.read_frame().await?;
            if !matches!(wire::decode(&frame)?, Reply::Working) {
                self.backlog.push_back(frame);
            }
        }
        std::future::pending().await
    }

    async fn extend_backlog(&mut self) -> Result<(), Error> {
        let frame = self.read_frame().await?;
        // The backlog is bounded, and cannot hold a request that is followed by inline bytes, since
        // those would be read as frames. `Continue` and one other modifier may precede each request.
        if self.backlog.len() > 3 * MAX_PIPELINED_REQUESTS + MAX_PENDING_OFFERS
            || matches!(
                wire::decode(&frame)?,
                Request::Put { route: Route::Inline, .. }
                    | Request::Peer { .. }
                    | Request::Agent(_)
            )
        {
            return Err(Error::unexpected("the end of the window"));
        }
        self.backlog.push_back(frame);
        Ok(())
    }

    async fn read_frame(&mut self) -> Result<Vec<u8>, Error> {
        if self.partial.is_empty() {
            self.fill_ahead().await?;
            // Most frames have arrived whole, and are copied only once.
            if let Some((header, rest)) = self.ahead[self.unread.clone()].split_first_chunk()
                && let header = Header::from_bytes(*header)?
                && let Some(body) = rest.get(..header.len)
            {
                header.check(body)?;
                self.unread.start += HEADER_BYTES + header.len;
                return Ok(body.into());
            }
        }
        self.gather(HEADER_BYTES).await?;
        let header = Header::from_bytes(*self.partial.first_chunk().expect("gathered"))?;
        self.gather(HEADER_BYTES + header.len).await?;
        header.check(&self.partial[HEADER_BYTES..])?;
        self.partial.drain(..HEADER_BYTES);
        Ok(std::mem::take(&mut self.partial))
    }

    /// The peer's next reply. It skips heartbeats, and returns a refusal as an error. If dropped,
    /// nothing is lost.
    pub async fn reply(&mut self) -> Result<Reply, Error> {
        loop {
            match wire::decode(&self.frame().await?)? {
                Reply::Working => {}
                Reply::Refused(Refusal::Damaged) => return Err(WireError::Damaged.into()),
                Reply::Refused(refusal) => return Err(refusal.into()),
                reply => return Ok(reply),
            }
        }
    }

    /// Fills the spans, a chunk at a time, and adds their bytes to `sums`. If dropped, the stream is
    /// unusable.
    pub(crate) async fn receive_payload(
        &mut self,
        spans: Vec<SpanMut<'_>>,
        sums: &mut Checksums<'_>,
        chunk_bytes: NonZeroUsize,
    ) -> Result<(), Error> {
        let mut unfilled = CursorMut::new(spans);
        loop {
            let mut batch = unfilled.peek(chunk_bytes.get(), Socket::MAX_SPANS);
            if batch.is_empty() {
                return Ok(());
            }
            let filled = self.fill_some(&mut batch).await?;
            sums.add(unfilled.pieces(filled));
            self.progress.moved(filled).await;
        }
    }

    async fn fill_some(&mut self, spans: &mut [SpanMut<'_>]) -> Result<usize, Error> {
        if self.unread.is_empty() {
            return Some(self.half.read(spans, true).await?)
                .filter(|&len| len > 0)
                .ok_or(Error::Closed);
        }
        let mut filled = 0;
        for span in spans {
            let arrived = self.take_ahead(span.len());
            let len = arrived.len();
            copy::copy(self.ahead[arrived].into(), span.reborrow().part(0, len));
            filled += len;
            if self.unread.is_empty() {
                break;
            }
        }
        Ok(filled)
    }

    /// Reads past a payload that nobody wants. If dropped, the stream is unusable.
    pub async fn discard(&mut self, mut bytes: usize) -> Result<(), Error> {
        let mut scratch = vec![0; bytes.min(DISCARD_BYTES)];
        while bytes > 0 {
            let filled =
                self.fill_some(&mut [(&mut scratch[..bytes.min(DISCARD_BYTES)]).into()]).await?;
            bytes -= filled;
            self.progress.moved(filled).await;
        }
        Ok(())
    }

    /// Resolves once the peer has closed the stream, ignoring whatever it sends.
    pub async fn closed(&mut self) {
        while self.fill_ahead().await.is_ok() {
            self.unread = 0..0;
        }
        // A damaged ring does not show that its peer has gone.
        if let ReadHalf::Ring(ring) = &self.half {
            ring.until_closed().await;
        }
    }

    pub async fn receive_fd(&mut self) -> Result<OwnedFd, Error> {
        let passed = match &self.half {
            ReadHalf::Connection(Connection::Plain(socket)) => {
                socket.receive_with_fd(&mut [0]).await?.1
            }
            ReadHalf::Ring(ring) => ring.receive_fd().await,
            _ => return Err(Error::unexpected("a Unix socket")),
        };
        passed.ok_or_else(|| std::io::Error::other("no descriptor has arrived").into())
    }
}

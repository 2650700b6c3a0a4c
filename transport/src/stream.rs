//! Frames and inline payloads on one ordered stream.

use crate::checksums::Checksums;
use crate::dma::HalfClose;
use crate::io::{ReadHalf, WriteHalf};
use crate::rdma::Channel;
use crate::{Activity, Error};
use bincode::Encode;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use tensortier_common::limits::{MAX_PENDING_OFFERS, MAX_PIPELINED_REQUESTS};
use tensortier_common::wire::{
    self, HEADER_BYTES, Header, PREAMBLE_BYTES, Refusal, Reply, Request, Route, WireError,
};
use tensortier_platform::{Cursor, CursorMut, Piece, Socket, Span, SpanMut, copy};

/// One read takes in a typical frame and a small value. Larger payloads bypass this buffer.
const READ_AHEAD_BYTES: usize = 16 << 10;
const SESSION_KEY_LABEL: &[u8] = b"EXPORTER-tensortier-token";
const DISCARD_BYTES: usize = 256 << 10;
/// After this much, a transfer lets the other tasks of its thread run.
const BYTES_BETWEEN_YIELDS: usize = 1 << 20;

/// One conversation between a client and a node. Dropping it closes it.
#[derive(Debug)]
pub struct Stream {
    pub sender: Sender,
    pub receiver: Receiver,
    pub activity: Activity,
    pub rdma: Channel,
    /// On QUIC, a secret that only the two ends of the TLS session share. Otherwise it is empty.
    pub(crate) session_key: Vec<u8>,
    pub(crate) half_close: Option<HalfClose>,
}

impl Stream {
    fn new(outlet: WriteHalf, inlet: ReadHalf) -> Self {
        let activity = Activity::default();
        let pace = || Pace { activity: activity.clone(), unyielded_bytes: 0 };
        let sender = Sender { outlet, queued: wire::preamble().to_vec(), pace: pace() };
        let ahead = vec![0; READ_AHEAD_BYTES].into();
        let receiver = Receiver {
            inlet,
            ahead,
            unread: 0..0,
            partial: Vec::new(),
            backlog: VecDeque::new(),
            pace: pace(),
        };
        Self {
            sender,
            receiver,
            activity,
            rdma: Channel::default(),
            session_key: Vec::new(),
            half_close: None,
        }
    }

    pub(crate) fn over_socket(socket: Socket) -> Self {
        let socket = Arc::new(socket);
        Self::new(WriteHalf::Socket(socket.clone()), ReadHalf::Socket(socket))
    }

    pub(crate) fn over_quic(
        connection: &quinn::Connection,
        (send, receive): (quinn::SendStream, quinn::RecvStream),
    ) -> Self {
        let mut session_key = vec![0; 32];
        let exported = connection.export_keying_material(&mut session_key, SESSION_KEY_LABEL, &[]);
        exported.expect("the handshake is over, and the key is short");
        Self { session_key, ..Self::new(WriteHalf::Quic(send), ReadHalf::Quic(receive)) }
    }

    pub(crate) fn local_address(&self) -> Result<SocketAddr, Error> {
        let address = self.socket().map(|socket| socket.options().local_addr()).transpose()?;
        address.and_then(|it| it.as_socket()).ok_or_else(|| Error::unexpected("a TCP connection"))
    }

    pub(crate) fn socket(&self) -> Option<&Arc<Socket>> {
        if let ReadHalf::Socket(socket) = &self.receiver.inlet { Some(socket) } else { None }
    }

    /// The user at the other end of a Unix socket.
    pub fn peer_user(&self) -> Result<u32, Error> {
        let socket = self.socket().ok_or_else(|| Error::unexpected("a Unix socket"))?;
        Ok(socket.peer_user()?)
    }

    /// Whether the peer is known to have closed the stream. It does not wait.
    pub fn is_closed(&self) -> bool {
        self.socket().is_some_and(|socket| socket.is_closed())
    }
}

#[derive(Debug)]
struct Pace {
    activity: Activity,
    unyielded_bytes: usize,
}

impl Pace {
    async fn moved(&mut self, bytes: usize) {
        self.activity.note();
        self.unyielded_bytes += bytes;
        if self.unyielded_bytes >= BYTES_BETWEEN_YIELDS {
            self.unyielded_bytes = 0;
            tokio::task::yield_now().await;
        }
    }
}

#[derive(Debug)]
pub struct Sender {
    outlet: WriteHalf,
    /// Encoded and not yet sent. On a new stream it starts with the preamble.
    queued: Vec<u8>,
    pace: Pace,
}

impl Sender {
    /// The frame leaves with the next flush or payload.
    pub fn queue(&mut self, message: &impl Encode) {
        wire::encode(message, &mut self.queued);
    }

    pub async fn send(&mut self, message: &impl Encode) -> Result<(), Error> {
        self.queue(message);
        self.flush().await
    }

    /// If dropped, the rest stays queued.
    pub async fn flush(&mut self) -> Result<(), Error> {
        while self.write_queued().await? {
            self.pace.activity.note();
        }
        self.queued.shrink_to(READ_AHEAD_BYTES);
        Ok(())
    }

    /// Tells the client that the node is alive, which says nothing of the client and so does not
    /// count as activity. If dropped, the rest stays queued.
    pub async fn heartbeat(&mut self) -> Result<(), Error> {
        self.queue(&Reply::Working);
        while self.write_queued().await? {}
        Ok(())
    }

    async fn write_queued(&mut self) -> Result<bool, Error> {
        if self.queued.is_empty() {
            return Ok(false);
        }
        let sent = self.outlet.write(&[self.queued.as_slice().into()]).await?;
        self.queued.drain(..sent);
        Ok(true)
    }

    /// Sends what is queued, then the spans, a chunk at a time. If dropped, the stream is unusable.
    pub async fn send_payload(
        &mut self,
        spans: &[Span<'_>],
        chunk_bytes: NonZeroUsize,
    ) -> Result<(), Error> {
        let mut unsent = Cursor::new(spans);
        loop {
            let mut batch = Vec::with_capacity(Socket::MAX_SPANS.min(spans.len() + 1));
            batch.extend((!self.queued.is_empty()).then(|| Span::from(self.queued.as_slice())));
            batch.extend(unsent.clone().pieces(chunk_bytes.get()).take(Socket::MAX_SPANS - 1));
            if batch.is_empty() {
                return self.flush().await;
            }
            let sent = self.outlet.write(&batch).await?;
            let of_frames = self.queued.drain(..sent.min(self.queued.len())).len();
            unsent.advance(sent - of_frames);
            self.pace.moved(sent).await;
        }
    }

    pub async fn send_fd(&mut self, fd: BorrowedFd<'_>) -> Result<(), Error> {
        let WriteHalf::Socket(socket) = &self.outlet else {
            return Err(Error::unexpected("a Unix socket"));
        };
        Ok(socket.send_fd(fd).await?)
    }
}

#[derive(Debug)]
pub struct Receiver {
    inlet: ReadHalf,
    ahead: Box<[u8]>,
    unread: std::ops::Range<usize>,
    /// What has arrived of the next frame. It grows with the bytes, not with the claimed length.
    partial: Vec<u8>,
    /// Frames that arrived while the request before them was still being served.
    backlog: VecDeque<Vec<u8>>,
    pace: Pace,
}

impl Receiver {
    /// Waits until a byte has arrived. If dropped, nothing is lost.
    pub async fn readable(&mut self) -> Result<(), Error> {
        if self.backlog.is_empty() { self.fill_ahead().await } else { Ok(()) }
    }

    async fn fill_ahead(&mut self) -> Result<(), Error> {
        if self.unread.is_empty() {
            match self.inlet.read(&mut [(&mut *self.ahead).into()], false).await? {
                0 => return Err(Error::Closed),
                len => self.unread = 0..len,
            }
            self.pace.activity.note();
        }
        Ok(())
    }

    /// Whether more has arrived than has been read.
    pub fn has_buffered(&self) -> bool {
        !self.unread.is_empty() || !self.backlog.is_empty()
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

    /// The first frame that `pick` takes. The requests that came before it keep their turn.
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

    /// Takes in frames for later until the stream ends. If dropped, nothing is lost.
    pub(crate) async fn read_ahead(&mut self) -> Error {
        loop {
            if let Err(error) = self.extend_backlog().await {
                return error;
            }
        }
    }

    async fn extend_backlog(&mut self) -> Result<(), Error> {
        let frame = self.read_frame().await?;
        // An inline payload would be taken for frames.
        if self.backlog.len() > MAX_PIPELINED_REQUESTS + MAX_PENDING_OFFERS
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
        self.gather(HEADER_BYTES).await?;
        let header = Header::from_bytes(*self.partial.first_chunk().expect("gathered"))?;
        self.gather(HEADER_BYTES + header.len).await?;
        header.check(&self.partial[HEADER_BYTES..])?;
        self.partial.drain(..HEADER_BYTES);
        Ok(std::mem::take(&mut self.partial))
    }

    /// The node's next answer, with a refusal as an error. If dropped, nothing is lost.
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

    /// Fills the spans, a chunk at a time. `lens` cuts them into the values whose checksums are
    /// returned; leave it empty for none. If dropped, the stream is unusable.
    pub async fn receive_payload(
        &mut self,
        spans: Vec<SpanMut<'_>>,
        lens: &[usize],
        chunk_bytes: NonZeroUsize,
    ) -> Result<Vec<u32>, Error> {
        let mut unfilled = CursorMut::new(spans);
        let mut sums = Checksums::new(lens);
        loop {
            let mut batch = unfilled.peek(chunk_bytes.get(), Socket::MAX_SPANS);
            if batch.is_empty() {
                return Ok(sums.into_sums());
            }
            let filled = self.fill_some(&mut batch).await?;
            sums.add(unfilled.pieces(filled));
            self.pace.moved(filled).await;
        }
    }

    async fn fill_some(&mut self, spans: &mut [SpanMut<'_>]) -> Result<usize, Error> {
        if self.unread.is_empty() {
            return Some(self.inlet.read(spans, true).await?)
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
            self.pace.moved(filled).await;
        }
        Ok(())
    }

    /// Resolves once the peer has closed the stream, ignoring whatever it sends.
    pub async fn closed(&mut self) {
        while self.fill_ahead().await.is_ok() {
            self.unread = 0..0;
        }
    }

    pub async fn receive_fd(&mut self) -> Result<OwnedFd, Error> {
        let ReadHalf::Socket(socket) = &self.inlet else {
            return Err(Error::unexpected("a Unix socket"));
        };
        Ok(socket.receive_fd().await?)
    }
}

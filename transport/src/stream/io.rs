//! The two directions of a stream, as vectored reads and writes. This is all that differs between
//! transports once a stream is open.

use super::ring::{RingReader, RingWriter};
use super::tls::TlsSocket;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use tensortier_platform::{Piece, Socket, Span, SpanMut};

/// A Unix socket or a TCP connection, with or without TLS. Both halves of its stream have a clone.
#[derive(Debug, Clone)]
pub enum Connection {
    Plain(Arc<Socket>),
    Tls(Arc<TlsSocket>),
}

#[derive(Debug)]
pub enum WriteHalf {
    Connection(Connection),
    Ring(RingWriter),
    Quic(quinn::SendStream),
    /// The connection has become another stream's stripe.
    Gone,
}

#[derive(Debug)]
pub enum ReadHalf {
    Connection(Connection),
    Ring(RingReader),
    Quic(quinn::RecvStream),
    Gone,
}

/// These calls fail with `WouldBlock` instead of waiting.
impl Connection {
    pub fn socket(&self) -> &Arc<Socket> {
        match self {
            Self::Plain(socket) => socket,
            Self::Tls(tls) => &tls.socket,
        }
    }

    pub fn try_write(&self, spans: &[Span<'_>]) -> io::Result<usize> {
        match self {
            Self::Plain(socket) => socket.try_write(spans),
            Self::Tls(tls) => tls.try_write(spans),
        }
    }

    pub fn try_flush(&self) -> io::Result<()> {
        if let Self::Tls(tls) = self { tls.try_flush() } else { Ok(()) }
    }

    pub fn try_read(&self, spans: &mut [SpanMut<'_>]) -> io::Result<usize> {
        match self {
            Self::Plain(socket) => socket.try_read(spans),
            Self::Tls(tls) => tls.try_read(spans),
        }
    }
}

impl WriteHalf {
    /// Sends what TLS has kept back of the earlier writes.
    pub async fn flush(&mut self) -> io::Result<()> {
        if let Self::Connection(Connection::Tls(tls)) = self { tls.flush().await } else { Ok(()) }
    }

    /// Takes a prefix of the spans and returns its length. If dropped, it has taken nothing.
    pub async fn write(&mut self, spans: &[Span<'_>]) -> io::Result<usize> {
        match self {
            Self::Connection(Connection::Plain(socket)) => socket.write(spans).await,
            Self::Connection(Connection::Tls(tls)) => tls.write(spans).await,
            Self::Ring(ring) => ring.write(spans).await,
            Self::Gone => Err(io::ErrorKind::NotConnected.into()),
            Self::Quic(stream) => {
                poll_fn(|cx| {
                    poll_each(spans.iter().copied(), |span| {
                        span.with_slice(|bytes| Pin::new(&mut *stream).poll_write(cx, bytes))
                            .map_err(Into::into)
                    })
                })
                .await
            }
        }
    }
}

impl ReadHalf {
    pub fn socket(&self) -> Option<&Arc<Socket>> {
        match self {
            Self::Connection(connection) => Some(connection.socket()),
            Self::Ring(ring) => Some(ring.socket()),
            Self::Quic(_) | Self::Gone => None,
        }
    }

    /// Fills a prefix of the spans and returns its length, which is 0 at the end of the stream.
    /// `expects_all` says that the peer will send enough to fill them all.
    /// If dropped, it has read nothing.
    pub async fn read(
        &mut self,
        spans: &mut [SpanMut<'_>],
        expects_all: bool,
    ) -> io::Result<usize> {
        match self {
            Self::Connection(Connection::Plain(socket)) => socket.read(spans, expects_all).await,
            Self::Connection(Connection::Tls(tls)) => tls.read(spans).await,
            Self::Ring(ring) => ring.read(spans, expects_all).await,
            Self::Gone => Ok(0),
            Self::Quic(stream) => {
                poll_fn(|cx| {
                    poll_each(spans.iter_mut().map(SpanMut::reborrow), |mut span| {
                        span.with_buffer(|buffer| {
                            ready!(stream.poll_read_buf(cx, buffer))?;
                            Poll::Ready(Ok(buffer.filled().len()))
                        })
                    })
                })
                .await
            }
        }
    }
}

/// Makes a vectored call out of single ones. An error after some bytes shows at the next call.
fn poll_each<P: Piece>(
    spans: impl Iterator<Item = P>,
    mut poll: impl FnMut(P) -> Poll<io::Result<usize>>,
) -> Poll<io::Result<usize>> {
    let mut total = 0;
    for span in spans {
        let len = span.len();
        match poll(span) {
            Poll::Ready(Ok(moved)) if moved == len => total += moved,
            Poll::Ready(Ok(moved)) => return Poll::Ready(Ok(total + moved)),
            stopped if total == 0 => return stopped,
            _ => break,
        }
    }
    Poll::Ready(Ok(total))
}

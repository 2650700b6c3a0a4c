//! The two directions of a stream, as vectored reads and writes. This is all that differs between
//! transports once a stream is open.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use tensortier_platform::{Piece, Socket, Span, SpanMut};

#[derive(Debug)]
pub enum WriteHalf {
    Socket(Arc<Socket>),
    Quic(quinn::SendStream),
}

#[derive(Debug)]
pub enum ReadHalf {
    Socket(Arc<Socket>),
    Quic(quinn::RecvStream),
}

impl WriteHalf {
    /// Sends a prefix of the spans and returns its length. If dropped, it has sent nothing.
    pub async fn write(&mut self, spans: &[Span<'_>]) -> io::Result<usize> {
        match self {
            Self::Socket(socket) => socket.write(spans).await,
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
    /// Fills a prefix of the spans and returns its length, which is 0 at the end of the stream.
    /// `expects_all` says that the peer will send enough to fill them all.
    /// If dropped, it has read nothing.
    pub async fn read(
        &mut self,
        spans: &mut [SpanMut<'_>],
        expects_all: bool,
    ) -> io::Result<usize> {
        match self {
            Self::Socket(socket) => socket.read(spans, expects_all).await,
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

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
    /// `owed` says that enough is coming to fill them all. If dropped, it has read nothing.
    pub async fn read(&mut self, spans: &mut [SpanMut<'_>], owed: bool) -> io::Result<usize> {
        match self {
            Self::Socket(socket) => socket.read(spans, owed).await,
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

/// Sends small frames at once, and notices within a minute that the peer's host is gone.
pub fn tune_tcp(socket: Socket) -> io::Result<Socket> {
    let ten_seconds = std::time::Duration::from_secs(10);
    let probes = socket2::TcpKeepalive::new()
        .with_time(3 * ten_seconds)
        .with_interval(ten_seconds)
        .with_retries(3);
    socket.options().set_tcp_nodelay(true)?;
    socket.options().set_tcp_keepalive(&probes)?;
    let ip = |address: io::Result<socket2::SockAddr>| Some(address.ok()?.as_socket()?.ip());
    let near = ip(socket.options().local_addr());
    let far = ip(socket.options().peer_addr());
    if near == far || far.is_some_and(|far| far.to_canonical().is_loopback()) {
        // Within a host nothing is congested, and BBR's pacing would halve the rate.
        let _ = socket.options().set_tcp_congestion(b"reno");
    }
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_connection_within_the_host_is_not_paced() {
        let listener = std::net::TcpListener::bind("127.0.0.2:0").unwrap();
        let dialled = Socket::connect(&listener.local_addr().unwrap().into()).await.unwrap();
        for socket in [dialled, Socket::adopt(listener.accept().unwrap().0.into()).unwrap()] {
            let name = tune_tcp(socket).unwrap().options().tcp_congestion().unwrap();
            assert!(name.starts_with(b"reno"), "{name:?}");
        }
    }
}

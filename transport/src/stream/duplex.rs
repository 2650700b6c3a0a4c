//! A stream with both its halves.

use super::activity::{Activity, Progress};
use super::half_close::HalfClose;
use super::io::{Connection, ReadHalf, WriteHalf};
use super::receiver::Receiver;
use super::sender::Sender;
use super::stripes::Stripes;
use super::tls::{FIRST_BYTE_OF_TLS, TlsSocket};
use crate::rdma::Channel;
use crate::{Error, Transport};
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, Once};
use std::time::Duration;
use tensortier_common::gpu::Locality;
use tensortier_common::wire::{Reply, Request, Route};
use tensortier_platform::Socket;
use tensortier_platform::exit::own_pidfd;

const SESSION_KEY_LABEL: &[u8] = b"EXPORTER-tensortier-token";

/// An ordered byte stream between two processes, which carries frames and inline payloads.
///
/// One caller uses it at a time, and may drive its two halves at once. Nothing here has a timeout:
/// run an exchange under [`Activity::watch`]. Dropping the stream closes it, which is how a request
/// is cancelled.
#[derive(Debug)]
pub struct Stream {
    pub sender: Sender,
    pub receiver: Receiver,
    pub activity: Activity,
    /// The queue pairs that move this stream's payloads over RDMA, if it has any.
    pub rdma: Channel,
    /// The further connections that move this stream's payloads over TCP, if it has any.
    pub stripes: Stripes,
    /// What carries the frames, which is never `Auto` or `Rdma`. On the accepting side, TLS is told from
    /// TCP only by [`crate::greet`].
    pub transport: Transport,
    /// The size of the latest payload, from which the connecting side guesses that of the next.
    pub last_payload_bytes: u64,
    /// On the connecting side: what the node has last been told by [`Stream::set_locality`].
    locality: Option<Locality>,
    /// With encryption, a secret that only the two ends of the TLS session share. Otherwise it is empty.
    pub(crate) session_key: Vec<u8>,
    /// Set on a TCP connection that has been accepted, until its first byte shows whether it has TLS.
    pub(crate) offered_tls: Option<Arc<rustls::ServerConfig>>,
    /// Set once a GPU may copy the node's pages for this stream.
    half_close: Option<HalfClose>,
}

impl Stream {
    fn new(transport: Transport, write_half: WriteHalf, read_half: ReadHalf) -> Self {
        let activity = Activity::default();
        let sender = Sender::new(write_half, Progress::new(&activity));
        let receiver = Receiver::new(read_half, Progress::new(&activity));
        Self {
            sender,
            receiver,
            activity,
            rdma: Channel::default(),
            stripes: Stripes::default(),
            transport,
            last_payload_bytes: 0,
            locality: None,
            session_key: Vec::new(),
            offered_tls: None,
            half_close: None,
        }
    }

    pub(crate) fn over_socket(transport: Transport, socket: Socket) -> Self {
        let connection = Connection::Plain(Arc::new(socket));
        let write_half = WriteHalf::Connection(connection.clone());
        Self::new(transport, write_half, ReadHalf::Connection(connection))
    }

    /// Encrypts all that follows on a new TCP stream. The TLS handshake must be over.
    pub(crate) fn use_tls(&mut self, tls: TlsSocket) {
        self.session_key = tls.export_key(SESSION_KEY_LABEL).into();
        let connection = Connection::Tls(Arc::new(tls));
        self.sender.half = WriteHalf::Connection(connection.clone());
        self.receiver.half = ReadHalf::Connection(connection);
        self.transport = Transport::Tls;
    }

    /// On the accepting side: makes a TLS handshake if the peer has begun with one.
    pub(crate) async fn accept_tls(&mut self) -> Result<(), Error> {
        let Some((config, socket)) = self.offered_tls.take().zip(self.socket().cloned()) else {
            return Ok(());
        };
        if let Some(received) = self.receiver.take_if_starts_with(FIRST_BYTE_OF_TLS).await? {
            let tls = TlsSocket::accept(socket, config, received).await?;
            self.use_tls(tls);
        }
        Ok(())
    }

    pub(crate) fn over_quic(
        connection: &quinn::Connection,
        (send, receive): (quinn::SendStream, quinn::RecvStream),
    ) -> Self {
        let mut session_key = vec![0; 32];
        let exported = connection.export_keying_material(&mut session_key, SESSION_KEY_LABEL, &[]);
        exported.expect("the handshake is over, and the key is short");
        let stream = Self::new(Transport::Quic, WriteHalf::Quic(send), ReadHalf::Quic(receive));
        Self { session_key, ..stream }
    }

    pub(crate) fn local_address(&self) -> Result<SocketAddr, Error> {
        let address = self.socket().map(|socket| socket.options().local_addr()).transpose()?;
        address.and_then(|it| it.as_socket()).ok_or_else(|| Error::unexpected("a TCP connection"))
    }

    pub(crate) fn socket(&self) -> Option<&Arc<Socket>> {
        self.receiver.half.socket()
    }

    /// Tells a node on this host where the buffers of the next requests are, unless it knows.
    pub fn set_locality(&mut self, locality: Locality) {
        if self.locality.replace(locality) != Some(locality) {
            self.sender.queue(&Request::Near(locality));
        }
    }

    /// The user at the other end of a Unix socket.
    pub fn peer_user(&self) -> Result<u32, Error> {
        let socket = self.socket().ok_or_else(|| Error::unexpected("a Unix socket"))?;
        Ok(socket.peer_user()?)
    }

    /// Whether the peer is known to have closed the stream. It does not wait.
    pub fn is_closed(&self) -> bool {
        match &self.receiver.half {
            ReadHalf::Ring(ring) if ring.has_just_heard_peer() => false,
            half => half.socket().is_some_and(|socket| socket.is_closed()),
        }
    }

    /// Prepares the stream for a payload in GPU memory that would take `route`, and returns the
    /// route to use. On the mapped route, it first sends the node a pidfd of this process: see
    /// [`HalfClose`].
    ///
    /// The caller must wait for its copies before it drops the stream. If this future is dropped,
    /// the stream is unusable.
    pub async fn route_for_gpu(&mut self, route: Route, timeout: Duration) -> Result<Route, Error> {
        if route != Route::Mapped || self.half_close.is_some() {
            return Ok(route);
        }
        let pidfd = match own_pidfd() {
            Ok(pidfd) => pidfd,
            Err(error) => {
                static WARNING: Once = Once::new();
                WARNING.call_once(|| {
                    tracing::warn!("GPU memory is staged, since pidfd_open has failed: {error}")
                });
                return Ok(Route::Inline);
            }
        };
        let passing = async {
            self.sender.send(&Request::Process).await?;
            // The pidfd travels with one byte. If that were sent before the node's answer, the node
            // could read it ahead as ordinary data, and the pidfd would be lost.
            match self.receiver.reply().await? {
                Reply::Statuses(_) => self.sender.send_fd(pidfd).await,
                _ => Err(Error::unexpected("a call for the pidfd")),
            }
        };
        self.activity.watch(timeout, pin!(passing)).await?;
        self.half_close = self.socket().cloned().map(HalfClose);
        Ok(route)
    }

    /// On the node: whether the client has ended the stream itself, and so has waited for its copies.
    pub fn was_ended_by_client(&self) -> bool {
        self.socket().is_some_and(|socket| socket.is_half_closed())
    }
}

/// Takes the connection out of a stream that has nothing left to send or to read.
pub(crate) fn take_connection(
    sender: &mut Sender,
    receiver: &mut Receiver,
) -> Result<Connection, Error> {
    let connection = receiver.connection()?;
    sender.half = WriteHalf::Gone;
    receiver.half = ReadHalf::Gone;
    Ok(connection)
}

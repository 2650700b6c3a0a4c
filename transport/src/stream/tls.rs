//! TLS on a TCP connection. Unlike the usual adapters for tokio, it can also be driven without a runtime,
//! which the threads that move stripes need.

use crate::{Error, Trust, Unusable};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection};
use std::io::{self, BufRead, ErrorKind::WouldBlock, IoSlice, Write};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::wire::WireError;
use tensortier_platform::{Piece, Socket, Span, SpanMut, copy};
use tokio::io::Interest;

/// The type of a record of the handshake. The preamble of a plain stream begins with another byte.
pub const FIRST_BYTE_OF_TLS: u8 = 22;
/// The most encrypted bytes that one system call moves, and that a connection keeps in each direction.
const BUFFER_BYTES: usize = 128 << 10;
/// How long a peer whose handshake has failed has to read why.
const ALERT_TIMEOUT: Duration = Duration::from_secs(1);

/// Which host the connecting side expects, and how it verifies that.
#[derive(Debug, Clone)]
pub struct Client {
    host: ServerName<'static>,
    config: Arc<ClientConfig>,
}

impl Client {
    pub fn new(host: &str, trust: Option<&Trust>) -> io::Result<Self> {
        let host = host.to_owned().try_into().map_err(io::Error::other)?;
        Ok(Self { host, config: Arc::new(crate::tls::client_config(trust)) })
    }
}

#[derive(Debug)]
pub struct TlsSocket {
    pub socket: Arc<Socket>,
    session: Mutex<Session>,
}

#[derive(Debug)]
struct Session {
    tls: rustls::Connection,
    /// rustls would read only a few kilobytes at a time from the socket itself.
    received: Vec<u8>,
    /// The part of `received` that rustls has not taken.
    unread: Range<usize>,
}

struct SocketWriter<'a>(&'a Socket);

impl Write for SocketWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.try_write(&[bytes.into()])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.try_write(&slices.iter().map(|slice| slice[..].into()).collect::<Vec<_>>())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Session {
    /// Decrypts more bytes, and returns false at the end of the connection.
    fn receive(&mut self, socket: &Socket) -> io::Result<bool> {
        if self.unread.is_empty() {
            // The buffer grows only for a connection that has filled it.
            if self.unread.end == self.received.len() {
                self.received.resize((2 * self.received.len()).clamp(4096, BUFFER_BYTES), 0);
            }
            self.unread = 0..socket.try_read(&mut [self.received.as_mut_slice().into()])?;
        }
        let len = self.tls.read_tls(&mut &self.received[self.unread.clone()])?;
        self.unread.start += len;
        self.tls.process_new_packets().map_err(|error| match error {
            rustls::Error::DecryptError => io::Error::other(WireError::Damaged),
            error => io::Error::other(error),
        })?;
        Ok(len > 0)
    }

    fn flush(&mut self, socket: &Socket) -> io::Result<()> {
        while self.tls.wants_write() {
            self.tls.write_tls(&mut SocketWriter(socket))?;
        }
        Ok(())
    }
}

fn tls_cause(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

/// Explains the failure of a stream's first read. In TLS 1.3, a client learns only then that the node has
/// rejected its certificate.
pub fn explain_rejection(error: Error) -> Error {
    match &error {
        Error::Io(cause)
            if let Some(alert @ rustls::Error::AlertReceived(_)) = tls_cause(cause) =>
        {
            Unusable::ClientCertificate(alert.clone().into()).into()
        }
        _ => error,
    }
}

impl TlsSocket {
    fn new(socket: Arc<Socket>, mut tls: rustls::Connection, received: &[u8]) -> Self {
        tls.set_buffer_limit(Some(BUFFER_BYTES));
        let session = Session { tls, received: received.into(), unread: 0..received.len() };
        Self { socket, session: Mutex::new(session) }
    }

    pub async fn connect(socket: Arc<Socket>, client: &Client) -> Result<Self, Error> {
        let tls = ClientConnection::new(client.config.clone(), client.host.clone());
        let this = Self::new(socket, tls.map_err(io::Error::other)?.into(), &[]);
        this.handshake().await.map_err(|error| match tls_cause(&error) {
            Some(cause @ rustls::Error::InvalidCertificate(_)) => {
                let host = client.host.to_str().into();
                Unusable::ServerCertificate { host, cause: cause.clone().into() }.into()
            }
            _ => Error::from(error),
        })?;
        Ok(this)
    }

    /// `received` is what has been read from the socket already.
    pub async fn accept(
        socket: Arc<Socket>,
        config: Arc<ServerConfig>,
        received: &[u8],
    ) -> io::Result<Self> {
        let tls = ServerConnection::new(config).map_err(io::Error::other)?;
        let this = Self::new(socket, tls.into(), received);
        let Err(error) = this.handshake().await else { return Ok(this) };
        // Closing with unread input would reset the connection, and lose the alert.
        let alerting = async {
            let mut unwanted = [0; 1024];
            this.flush().await?;
            while this.socket.read(&mut [(&mut unwanted[..]).into()], false).await? > 0 {}
            io::Result::Ok(())
        };
        let _ = tokio::time::timeout(ALERT_TIMEOUT, alerting).await;
        Err(error)
    }

    async fn handshake(&self) -> io::Result<()> {
        loop {
            self.flush().await?;
            if !self.session.lock().tls.is_handshaking() {
                return Ok(());
            }
            if !self.when_readable(|| self.session.lock().receive(&self.socket)).await? {
                return Err(io::Error::other("the connection was closed in its TLS handshake"));
            }
        }
    }

    /// A secret that only the two ends of the session share.
    pub fn export_key(&self, label: &[u8]) -> [u8; 32] {
        let exported = self.session.lock().tls.export_keying_material([0; 32], label, None);
        exported.expect("the handshake is over, and the key is short")
    }

    /// Bytes may be waiting in the session although the socket has none, so it tries before it waits.
    async fn when_readable<R>(&self, mut attempt: impl FnMut() -> io::Result<R>) -> io::Result<R> {
        match attempt() {
            Err(error) if error.kind() == WouldBlock => {}
            outcome => return outcome,
        }
        self.socket.when_readable(attempt).await
    }

    /// Encrypts a prefix of the spans, which is sent by the next write or flush.
    pub fn try_write(&self, spans: &[Span<'_>]) -> io::Result<usize> {
        let mut session = self.session.lock();
        session.flush(&self.socket)?;
        Span::with_io_slices(spans, |slices| session.tls.writer().write_vectored(slices))
    }

    pub fn try_flush(&self) -> io::Result<()> {
        self.session.lock().flush(&self.socket)
    }

    pub fn try_read(&self, spans: &mut [SpanMut<'_>]) -> io::Result<usize> {
        let mut session = self.session.lock();
        let mut filled = 0;
        for span in spans {
            let mut unfilled = span.reborrow();
            while !unfilled.is_empty() {
                let mut reader = session.tls.reader();
                if let Ok(plain @ [_, ..]) = reader.fill_buf() {
                    let len = plain.len().min(unfilled.len());
                    copy::copy(plain[..len].into(), unfilled.take_front(len));
                    reader.consume(len);
                    filled += len;
                } else if (filled > 0 && session.unread.is_empty())
                    || !session.receive(&self.socket)?
                {
                    return Ok(filled);
                }
            }
        }
        Ok(filled)
    }

    pub async fn write(&self, spans: &[Span<'_>]) -> io::Result<usize> {
        self.socket.when_ready(Interest::WRITABLE, || self.try_write(spans)).await
    }

    pub async fn flush(&self) -> io::Result<()> {
        self.socket.when_ready(Interest::WRITABLE, || self.try_flush()).await
    }

    pub async fn read(&self, spans: &mut [SpanMut<'_>]) -> io::Result<usize> {
        self.when_readable(|| self.try_read(spans)).await
    }
}

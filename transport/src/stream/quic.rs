//! QUIC endpoints. A client has one QUIC connection to a node, which carries all its streams.

use crate::{Error, Trust, Unusable, tls};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{ConnectionError, Endpoint, EndpointConfig, TransportConfig};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::limits::{MAX_CONCURRENT_CALLS, MAX_CONCURRENT_WAITS};
use tensortier_platform::malloc;

/// Ten of these must fit one segmented send of 64 KiB, or quinn stalls.
const MAX_DATAGRAM_BYTES: u16 = 6500;
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
const SEND_WINDOW_BYTES: u32 = 4 * STREAM_WINDOW_BYTES;
const SOCKET_BUFFER_BYTES: usize = 8 << 20;
/// Only silence shows that a QUIC client has vanished, so its pins outlive it by the idle timeout.
const MIN_IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a dropped connection stays open, so that the ends of its streams can arrive.
const LINGER: Duration = Duration::from_secs(1);
/// The QUIC error codes that carry a TLS alert.
const TLS_ALERTS: std::ops::Range<u64> = 0x100..0x200;

fn transport_config(incoming_streams: u32, idle_timeout: Duration) -> TransportConfig {
    let mut discovery = quinn::MtuDiscoveryConfig::default();
    discovery.upper_bound(MAX_DATAGRAM_BYTES);
    let mut config = TransportConfig::default();
    config
        .mtu_discovery_config(Some(discovery))
        .max_concurrent_bidi_streams(incoming_streams.into())
        .max_concurrent_uni_streams(0u32.into())
        .datagram_receive_buffer_size(None)
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        .send_window(SEND_WINDOW_BYTES.into())
        .max_idle_timeout(idle_timeout.try_into().ok());
    config
}

fn endpoint(address: SocketAddr, server: Option<quinn::ServerConfig>) -> io::Result<Endpoint> {
    let socket = UdpSocket::bind(address)?;
    // The kernel caps both at its own limits.
    socket2::SockRef::from(&socket).set_recv_buffer_size(SOCKET_BUFFER_BYTES)?;
    socket2::SockRef::from(&socket).set_send_buffer_size(SOCKET_BUFFER_BYTES)?;
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(MAX_DATAGRAM_BYTES).map_err(io::Error::other)?;
    Endpoint::new(config, server, socket, Arc::new(quinn::TokioRuntime))
}

pub fn listen(address: SocketAddr, tls: rustls::ServerConfig) -> io::Result<Endpoint> {
    let crypto = QuicServerConfig::try_from(tls).map_err(io::Error::other)?;
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(crypto));
    // The limit is twice the number of calls, since the streams of cancelled calls take a moment to
    // close.
    config.transport_config(Arc::new(transport_config(
        (2 * MAX_CONCURRENT_CALLS + MAX_CONCURRENT_WAITS) as u32,
        MAX_IDLE_TIMEOUT,
    )));
    config.max_incoming(1024);
    endpoint(address, Some(config))
}

/// A client's connection.
#[derive(Debug)]
pub struct Connection(pub quinn::Connection);

impl Connection {
    /// The error to report if the node has rejected this client's certificate. In TLS 1.3, a client
    /// learns of that only after its own handshake has completed.
    pub fn rejection(&self) -> Option<Error> {
        rejection_in(&self.0.close_reason()?)
    }
}

fn rejection_in(error: &ConnectionError) -> Option<Error> {
    let ConnectionError::ConnectionClosed(close) = error else { return None };
    let is_tls_alert = TLS_ALERTS.contains(&close.error_code.into());
    is_tls_alert.then(|| Unusable::ClientCertificate(close.to_string().into()).into())
}

impl Drop for Connection {
    /// quinn sends its close at most once, and not at all behind a full congestion window. The
    /// ends of the streams are retransmitted, so they get time to arrive first.
    fn drop(&mut self) {
        let connection = self.0.clone();
        crate::background()
            .spawn(async move { tokio::time::timeout(LINGER, connection.closed()).await });
    }
}

pub async fn connect(
    address: SocketAddr,
    host: &str,
    trust: Option<&Trust>,
    timeout: Duration,
) -> Result<Connection, Error> {
    // quinn copies all that is in flight into blocks of the heap, and frees them as they arrive.
    malloc::keep_free(SEND_WINDOW_BYTES as usize);
    let crypto = QuicClientConfig::try_from(tls::client_config(trust)).map_err(io::Error::other)?;
    let idle_timeout = (3 * timeout).clamp(MIN_IDLE_TIMEOUT, MAX_IDLE_TIMEOUT);
    let mut transport = transport_config(0, idle_timeout);
    transport.keep_alive_interval(Some(idle_timeout / 3));
    let mut config = quinn::ClientConfig::new(Arc::new(crypto));
    config.transport_config(Arc::new(transport));
    let connecting = {
        // The endpoint's tasks must keep running between calls, when the caller's runtime may be
        // idle.
        let _background = crate::background().enter();
        let any = if address.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        endpoint(SocketAddr::new(any, 0), None)?
            .connect_with(config, address, host)
            .map_err(io::Error::other)?
    };
    connecting.await.map(Connection).map_err(|error| match error {
        ConnectionError::TransportError(_) => {
            Unusable::ServerCertificate { host: host.into(), cause: error.into() }.into()
        }
        error => rejection_in(&error).unwrap_or_else(|| io::Error::from(error).into()),
    })
}

//! The admin port's connections: HTTP or HTTPS, bounded in number and in time.

use super::Admin;
use super::failure::{self, Failure};
use super::guard::Certified;
use anyhow::{Context, Result};
use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tensortier_platform::owner::{Connection, Protocol};
use tensortier_transport::{HandshakeLimiter, PAUSE_AFTER_ACCEPT_ERROR};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

/// For a TLS handshake, and for the head of the next request.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_HEAD_BYTES: usize = 64 << 10;

pub struct Port(TcpListener);

/// Where a request comes from. Each has one among its extensions.
#[derive(Clone, Copy)]
pub struct Origin(pub Connection);

impl Port {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let listener = tensortier_transport::listen_tcp(address);
        listener.map(Self).with_context(|| format!("cannot listen on {address} (admin)"))
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.0.local_addr()?)
    }

    /// Past `connections`, the oldest is closed, so that a health check always gets in.
    pub async fn serve(self, admin: Arc<Admin>, connections: usize) {
        let router = admin.router();
        let lobby = HandshakeLimiter::new(connections);
        let credentials = &admin.credentials;
        let tls =
            credentials.identity.as_ref().map(|it| it.for_https(credentials.clients.as_ref()));
        let tls = tls.map(|config| TlsAcceptor::from(Arc::new(config)));
        loop {
            match lobby.when_clear(self.0.accept()).await {
                Ok((stream, peer)) => {
                    let Ok(own) = stream.local_addr() else { continue };
                    let origin = Origin(Connection { protocol: Protocol::Tcp, own, peer });
                    let connection = connect(stream, origin, tls.clone(), router.clone());
                    tokio::spawn(lobby.enter().hold(connection));
                    // A crowd must not keep the connection that was just accepted from running.
                    tokio::task::yield_now().await;
                }
                Err(_) => sleep(PAUSE_AFTER_ACCEPT_ERROR).await,
            }
        }
    }
}

async fn connect(stream: TcpStream, origin: Origin, tls: Option<TlsAcceptor>, router: Router) {
    let _ = stream.set_nodelay(true);
    let Some(tls) = tls else { return converse(stream, origin, None, router).await };
    if let Ok(Ok(stream)) = timeout(HEAD_TIMEOUT, tls.accept(stream)).await {
        let certified = stream.get_ref().1.peer_certificates().map(|_| Certified);
        converse(stream, origin, certified, router).await;
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    origin: Origin,
    certified: Option<Certified>,
    router: Router,
) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: Request<Incoming>| {
        request.extensions_mut().insert(origin);
        if let Some(certified) = certified {
            request.extensions_mut().insert(certified);
        }
        answer(router.call(request))
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
    let _ = http.serve_connection(TokioIo::new(stream), service).await;
}

async fn answer(
    routed: impl Future<Output = Result<Response, Infallible>>,
) -> Result<Response, Infallible> {
    let mut response = match timeout(REQUEST_TIMEOUT, routed).await {
        Ok(response) => failure::reshape(response?).await,
        Err(_) => {
            let message = format_args!("a request may take up to {REQUEST_TIMEOUT:?}");
            Failure::new(StatusCode::REQUEST_TIMEOUT, message).into_response()
        }
    };
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Ok(response)
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::time::Instant;

    /// What a client that sends no more than this is told, and how long it stays connected.
    async fn stall_after(sent: &str) -> (String, Duration) {
        let (mut client, server) = tokio::io::duplex(4096);
        let router = Router::new().route("/", axum::routing::post(async |body: String| body));
        let own = ([127, 0, 0, 1], 1).into();
        let origin = Origin(Connection { protocol: Protocol::Tcp, own, peer: own });
        tokio::spawn(converse(server, origin, None, router));
        let began = Instant::now();
        let mut told = String::new();
        client.write_all(sent.as_bytes()).await.unwrap();
        client.read_to_string(&mut told).await.unwrap();
        (told, began.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_that_stalls_is_ended() {
        let (told, took) = stall_after("POST / HTTP/1.1\r\ncontent-length: 2\r\n\r\nx").await;
        assert!(told.starts_with("HTTP/1.1 408") && told.contains("up to 60s"), "{told}");
        assert_eq!(took.as_secs(), 60);
        let (told, took) = stall_after("POST / HTTP/1.1\r\n").await;
        assert_eq!((&*told, took.as_secs()), ("", 10));
    }
}

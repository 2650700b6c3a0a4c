//! The options of TCP sockets.

use std::io;
use tensortier_platform::Socket;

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
        let connected = Socket::connect(&listener.local_addr().unwrap().into()).await.unwrap();
        for socket in [connected, Socket::adopt(listener.accept().unwrap().0.into()).unwrap()] {
            let name = tune_tcp(socket).unwrap().options().tcp_congestion().unwrap();
            assert!(name.starts_with(b"reno"), "{name:?}");
        }
    }
}

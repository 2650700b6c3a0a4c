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
    if is_within_host(&socket) {
        // Within a host nothing is congested, and BBR's pacing would halve the rate.
        let _ = socket.options().set_tcp_congestion(b"reno");
    }
    Ok(socket)
}

pub fn is_within_host(socket: &Socket) -> bool {
    let ip = |address: io::Result<socket2::SockAddr>| Some(address.ok()?.as_socket()?.ip());
    let near = ip(socket.options().local_addr());
    let far = ip(socket.options().peer_addr());
    near == far || far.is_some_and(|far| far.to_canonical().is_loopback())
}

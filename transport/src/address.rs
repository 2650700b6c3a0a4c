//! The address of a node or an agent, as users write it.

use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

pub const DEFAULT_PORT: u16 = 7400;
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7400";
const MAX_HOST_BYTES: usize = 253;

/// A host and a port.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Address {
    host: String,
    port: u16,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not an address such as {DEFAULT_ADDRESS} or [::1]:7400: {reason}")]
pub struct AddressError {
    text: String,
    reason: &'static str,
}

impl Address {
    /// Reads `host:port`, or a host alone, which gets `default_port`.
    pub fn parse(text: &str, default_port: u16) -> Result<Self, AddressError> {
        let refuse = |reason| AddressError { text: text.chars().take(300).collect(), reason };
        let trimmed = text.trim();
        if let Ok(socket) = trimmed.parse::<SocketAddr>() {
            return Ok(socket.into());
        }
        let bare =
            trimmed.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(trimmed);
        if let Ok(ip) = bare.parse::<IpAddr>() {
            return Ok(SocketAddr::new(ip, default_port).into());
        }
        if trimmed.contains("://") {
            return Err(refuse("leave out the scheme"));
        }
        let (host, port) = match trimmed.rsplit_once(':') {
            Some((host, port)) => {
                (host, port.parse().map_err(|_| refuse("a port is a number up to 65535"))?)
            }
            None => (trimmed, default_port),
        };
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        // The resolver would read a lone number, which is likely a port, as an IPv4 address.
        if host.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(refuse("the host is missing"));
        }
        if host.len() > MAX_HOST_BYTES {
            return Err(refuse("the host is longer than 253 bytes"));
        }
        if !host.bytes().all(allowed) {
            return Err(refuse("the host is neither a name nor an IP address"));
        }
        Ok(Self { host: host.into(), port })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    /// Looks the host up. The result is never empty.
    pub async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        if let Ok(ip) = self.host.parse() {
            return Ok(vec![SocketAddr::new(ip, self.port)]);
        }
        let name = (self.host.clone(), self.port);
        let found: Vec<_> =
            crate::background().spawn_blocking(move || name.to_socket_addrs()).await??.collect();
        if found.is_empty() { Err(io::Error::other("the name has no address")) } else { Ok(found) }
    }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Self {
        Self { host: socket.ip().to_string(), port: socket.port() }
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        Self::parse(text, DEFAULT_PORT)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_hosts_with_and_without_ports() {
        for (text, read) in [
            (" node-1.local:9 ", "node-1.local:9"),
            ("localhost", "localhost:7400"),
            ("::1", "[::1]:7400"),
            ("[::1]", "[::1]:7400"),
            ("[::1]:9", "[::1]:9"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), read);
        }
        for (text, cause) in [
            ("", "missing"),
            ("7400", "missing"),
            (":7400", "missing"),
            ("tcp://a:1", "scheme"),
            ("a:70000", "65535"),
            ("a b:1", "neither"),
        ] {
            assert!(text.parse::<Address>().unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}

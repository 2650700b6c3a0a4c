//! The transports that a user can choose from.

use std::fmt;
use std::str::FromStr;
use tensortier_common::KeywordError;

/// How a client reaches a node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory if the node's socket opens, else TLS if that is called for, else RDMA if
    /// it works, else TCP. QUIC takes the place of TLS where only UDP gets through.
    #[default]
    Auto,
    Shm,
    Tcp,
    Quic,
    Rdma,
    /// TLS over TCP.
    Tls,
}

impl Transport {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Quic => "quic",
            Self::Rdma => "rdma",
            Self::Tls => "tls",
        }
    }

    pub fn is_encrypted(self) -> bool {
        matches!(self, Self::Tls | Self::Quic)
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Transport {
    type Err = KeywordError;

    fn from_str(text: &str) -> Result<Self, KeywordError> {
        let all = [Self::Auto, Self::Shm, Self::Tcp, Self::Tls, Self::Quic, Self::Rdma];
        let found = all.into_iter().find(|transport| transport.name() == text);
        found.ok_or_else(|| {
            KeywordError::new("transport", "auto, shm, tcp, tls, quic or rdma", text)
        })
    }
}

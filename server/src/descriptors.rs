//! Divides the process's file descriptors among the kinds of connection, so that no kind can use
//! them all up.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tensortier_transport::MAX_PENDING_HANDSHAKES;

const ADMIN_CONNECTIONS: usize = 256;
/// The descriptors that are set aside for files, and for connections to peers, etcd and the object
/// store. The idle streams to peers alone may be 2,048.
const RESERVED: usize = 3072;

/// How many connections of each kind may be open at once.
#[derive(Debug, PartialEq, Eq)]
pub struct Budget {
    /// Established streams of clients and other nodes.
    pub streams: u32,
    /// Connections that have not finished their handshake.
    pub handshakes: usize,
    /// Connections to the admin port.
    pub admin: usize,
}

impl Budget {
    /// Raises the soft limit on open files to the hard limit, and divides the result. The budget
    /// allows at most `streams` streams.
    pub fn raise_limit_and_divide(streams: u32) -> Self {
        let limit = getrlimit(Resource::Nofile).maximum;
        // The usual soft limit of 1,024 is only there for programs that use `select`.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
        Self::within(getrlimit(Resource::Nofile).current, streams)
    }

    fn within(limit: Option<u64>, streams: u32) -> Self {
        let limit = limit.map_or(usize::MAX, |limit| limit as usize);
        let handshakes = MAX_PENDING_HANDSHAKES.min(limit / 8);
        let admin = ADMIN_CONNECTIONS.min(limit / 16);
        let left = limit - handshakes - admin - RESERVED.min(limit / 4);
        Self { streams: left.min(streams as usize) as u32, handshakes, admin }
    }
}

#[test]
fn a_low_limit_shrinks_every_share() {
    assert_eq!(Budget::within(None, 8192), Budget { streams: 8192, handshakes: 1024, admin: 256 });
    assert_eq!(
        Budget::within(Some(1024), 8192),
        Budget { streams: 576, handshakes: 128, admin: 64 }
    );
}

//! Shares the process's file descriptors out, so that no kind of connection can take them all.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tensortier_transport::MAX_PENDING_HANDSHAKES;

const ADMIN_CONNECTIONS: usize = 256;
/// For files, and connections to peers, etcd and the object store.
const RESERVED: usize = 1024;

#[derive(Debug, PartialEq, Eq)]
pub struct Budget {
    pub streams: u32,
    pub handshakes: usize,
    pub admin: usize,
}

impl Budget {
    pub fn claim(streams: u32) -> Self {
        let limit = getrlimit(Resource::Nofile).maximum;
        // The usual soft limit of 1,024 is only there for programs that use `select`.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
        Self::within(getrlimit(Resource::Nofile).current, streams)
    }

    pub fn within(limit: Option<u64>, streams: u32) -> Self {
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

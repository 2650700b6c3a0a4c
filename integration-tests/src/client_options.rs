//! The options, timeouts and value sizes that tests give their clients.

use crate::units::{MIB, MINUTE};
use std::time::Duration;
use tensortier_client::{NamespaceKind, Options, Transport};

/// A client's timeout in tests that wait for it to expire.
pub const SHORT: Duration = Duration::from_millis(500);

/// [`SHORT`], or longer for RDMA, which is tested on a slow emulated machine.
pub fn short(transport: Transport) -> Duration {
    if transport == Transport::Rdma { 3 * SHORT } else { SHORT }
}

/// A value size that takes a client more than two polls to move, so that a test can stop a call
/// halfway.
pub fn large(transport: Transport) -> usize {
    if transport == Transport::Rdma { 16 * MIB } else { 72 * MIB }
}

/// Options with a long timeout, for the namespace that is named after its kind.
pub fn options(transport: Transport, kind: NamespaceKind) -> Options {
    let mut options = Options::default();
    options.transport = transport;
    options.kind = Some(kind);
    options.namespace = kind.to_string();
    options.timeout = MINUTE;
    options
}

/// Like [`options`], with the timeout of [`short`].
pub fn short_timeout_options(transport: Transport, kind: NamespaceKind) -> Options {
    let mut options = options(transport, kind);
    options.timeout = short(transport);
    options
}

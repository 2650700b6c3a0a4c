//! Loopback addresses that no other test uses.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU16, Ordering};

/// An address at a loopback IP that is unique to this process. The kernel never assigns its port by
/// itself, so the port is still free when a node restarts.
pub fn free_address() -> SocketAddr {
    free_addresses(1)
}

/// Reserves `count` consecutive ports, and returns the address with the first.
pub fn free_addresses(count: u16) -> SocketAddr {
    static NEXT_PORT: AtomicU16 = AtomicU16::new(0);
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    // SeaweedFS names sockets after its ports, so those differ between processes too.
    let port = 4000 + 100 * u16::from(low) + NEXT_PORT.fetch_add(count, Ordering::Relaxed);
    ([127, high + 1, middle, low], port).into()
}

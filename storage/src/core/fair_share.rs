//! The one rule by which clients share a limit, whether that is on pins, views or transfers.

/// Whether a client may hold `own` while all clients, that one included, hold `all` of `limit`.
///
/// A client may take three quarters of what the others leave. That caps each client and all of them
/// together, and unlike two fixed caps it leaves something for a client that comes after others
/// have stalled.
pub fn is_fair_share(own: u64, all: u64, limit: u64) -> bool {
    limit.checked_sub(all).is_some_and(|left| own <= left.saturating_mul(3))
}

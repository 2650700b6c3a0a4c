//! The id of a value lease, which keeps a client's values alive while the client renews it.

use crate::limits::{self, LimitError};
use bincode::{Decode, Encode};
use serde::{Deserialize, Serialize};
use std::time::Duration;

const MARK: u64 = 1 << 63;
const TTL_SHIFT: u32 = 51;
/// Marks a bound lease. A lease of format 1 may have this bit by chance, and then ends at its first
/// review, since it has no record.
const BOUND: u64 = 1 << 50;

/// Identifies a value lease and carries its ttl, so that a value alone tells a node how long to
/// wait for a renewal.
///
/// From the highest bit down, an id has a set bit, the ttl in seconds, whether it is bound, and random
/// bits. No expiry time before the year 2262 has that first bit, so one field can hold either an id or an expiry.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode, Serialize, Deserialize,
)]
pub struct LeaseId(u64);

impl LeaseId {
    /// `ttl` is rounded up to whole seconds.
    pub fn new(ttl: Duration, random: u64) -> Result<Self, LimitError> {
        limits::check_lease_ttl(ttl)?;
        let seconds = ttl.as_nanos().div_ceil(1_000_000_000) as u64;
        Ok(Self(MARK | seconds << TTL_SHIFT | (random % BOUND)))
    }

    /// The same id for a bound lease, which [`crate::binding`] describes.
    #[must_use]
    pub fn bound(self) -> Self {
        Self(self.0 | BOUND)
    }

    pub fn is_bound(self) -> bool {
        self.0 & BOUND != 0
    }

    /// Returns `None` if the bits are not a lease's id, as an ordinary expiry time is not.
    pub fn from_bits(bits: u64) -> Option<Self> {
        // This runs for every put, so it avoids `check`, which formats a message when it fails.
        let ttls = limits::MIN_LEASE_TTL..=limits::MAX_LEASE_TTL;
        Some(Self(bits)).filter(|lease| ttls.contains(&lease.ttl()))
    }

    pub fn bits(self) -> u64 {
        self.0
    }

    pub fn ttl(self) -> Duration {
        Duration::from_secs(self.0.saturating_sub(MARK) >> TTL_SHIFT)
    }

    pub fn check(self) -> Result<(), LimitError> {
        limits::check_lease_ttl(self.ttl())
    }
}

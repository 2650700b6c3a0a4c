//! Points in time, and when a value ends.

use std::time::Duration;
use tensortier_common::LeaseId;

/// Nanoseconds since the Unix epoch. The node reads the wall clock once, at its start, and counts
/// monotonic time from there, so a step of the wall clock expires nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
// Without padding, a pin is four bytes smaller in each of its three sets.
#[repr(Rust, packed(4))]
pub struct Timestamp(u64);

impl Timestamp {
    /// Earlier than any time, so work that is due at it is due at once.
    pub const EPOCH: Self = Self(0);
    pub const NEVER: Self = Self(u64::MAX);

    #[must_use]
    pub fn after(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }

    /// Zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    pub(crate) fn nanos(self) -> u64 {
        self.0
    }
}

/// When a value ends: never, at a time, or with a value lease.
///
/// All three fit one word, in the index and in stored records. The bits of a lease's id lie above
/// every time that a ttl can reach, so expiries sort by time first, and then by lease.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
// Without padding, the set of expiries takes 12 bytes for each value.
#[repr(Rust, packed(4))]
pub struct Expiry(u64);

impl Expiry {
    pub const NEVER: Self = Self(u64::MAX);

    pub fn at(time: Timestamp) -> Self {
        Self(time.0)
    }

    pub fn with_lease(lease: LeaseId) -> Self {
        Self(lease.bits())
    }

    pub fn lease(self) -> Option<LeaseId> {
        LeaseId::from_bits(self.0)
    }

    /// `None` for a value that has a lease, or that never ends.
    pub fn time(self) -> Option<Timestamp> {
        (self != Self::NEVER && self.lease().is_none()).then_some(Timestamp(self.0))
    }

    /// It is never true of a lease, since the store removes a lease's values when that ends.
    #[inline]
    pub fn has_passed(self, now: Timestamp) -> bool {
        self <= Self::at(now)
    }

    /// The form that records on disk and objects in a bucket have.
    pub fn stored(self) -> Option<u64> {
        (self != Self::NEVER).then_some(self.0)
    }

    pub fn from_stored(bits: Option<u64>) -> Self {
        bits.map_or(Self::NEVER, Self)
    }
}

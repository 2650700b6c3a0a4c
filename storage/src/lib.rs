//! Where a node keeps values: a page allocator, an index, eviction, pins and the lower tiers.
//!
//! [`Store`] decides. It is handed the time and does no I/O, so tests drive it with virtual time.
//! [`Storage`] gives it memory, disks, an object store and a clock.

mod envelope;
mod eviction;
mod fair_share;
mod file;
mod gpu;
mod heap;
mod index;
mod leases;
mod lru;
mod namespaces;
mod object;
mod pins;

mod quota;
mod storage;
mod store;
mod views;

pub use eviction::Policy;
pub use fair_share::is_fair_share;
#[cfg(feature = "simulation")]
pub use file::fake::FakeDisk;
pub use file::format::CrashFlags;
#[cfg(feature = "fuzz")]
pub use file::fuzz::fuzz_records;
pub use file::{Backend, FileSettings, MAX_PATHS, MIN_PATH_BYTES, Sharding, create_private_dir};
pub use gpu::GpuSettings;
pub use namespaces::{Namespace, NamespaceError};
pub use object::{ObjectSettings, PresenceSettings};
pub use pins::Owner;
pub use quota::Claim;
pub use storage::{OpenError, StallTimeout, Storage};
pub use store::{
    Admission, Loading, Lookup, Move, RetainedKey, Store, StoreGuard, Value, WouldBlock,
};
pub use tensortier_platform::pages::{Block, BlockMut, PAGE_BYTES, Pool};
pub use views::View;

use std::time::Duration;
use tensortier_common::LeaseId;

/// Nanoseconds since the Unix epoch: the wall clock's at the start, and monotonic from there.
/// As an expiry, one far in the future stands for a lease.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
// Unpadded beside an entry id, which the index has one of for every value with a ttl.
#[repr(Rust, packed(4))]
pub struct Timestamp(u64);

impl Timestamp {
    const NEVER: Self = Self(u64::MAX);

    #[must_use]
    pub fn after(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }

    fn of_lease(lease: LeaseId) -> Self {
        Self(lease.bits())
    }

    fn lease(self) -> Option<LeaseId> {
        LeaseId::from_bits(self.0)
    }

    fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// An expiry, as records hold it.
    fn stored(self) -> Option<u64> {
        (self != Self::NEVER).then_some(self.0)
    }

    fn from_stored(nanos: Option<u64>) -> Self {
        nanos.map_or(Self::NEVER, Self)
    }
}

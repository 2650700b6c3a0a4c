//! Where a node keeps values: a page allocator, an index, eviction and pins.
//!
//! The store is handed the time and does no I/O, so tests drive it with virtual time.

mod allocator;
mod index;
mod lru;
mod namespaces;
mod pins;
mod pool;
mod store;

pub use allocator::PAGE_BYTES;
pub use namespaces::{Namespace, NamespaceError};
pub use pins::Owner;
pub use pool::{Block, Pool};
pub use store::{Admission, Delay, Store, Turn, Value};

use std::time::Duration;

/// A point on the node's monotonic clock.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
// Unpadded beside an entry id, which the index has one of for every value with a ttl.
#[repr(Rust, packed(4))]
pub struct Moment(u64);

impl Moment {
    const NEVER: Self = Self(u64::MAX);

    #[must_use]
    pub fn after(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

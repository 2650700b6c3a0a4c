//! The async client of tensortier. It runs on any tokio runtime with I/O and time enabled.
//!
//! ```no_run
//! use tensortier_client::{Buffer, Client, Options, PutOptions, Status, Value};
//!
//! # async fn example() -> Result<(), tensortier_client::Error> {
//! let client = Client::connect(&["127.0.0.1:7400"], Options::default()).await?;
//! let values = [Value::new(b"first"), Value::new(b"other")];
//! client.batch_put(&["a", "b"], &values, PutOptions::default()).await?.check()?;
//!
//! let mut bytes = [0; 5];
//! let statuses = client.batch_get_into(&["a"], &mut [Buffer::new(&mut bytes)]).await?.check()?;
//! assert_eq!((statuses, &bytes), (vec![Status::Ok], b"first"));
//! # Ok(()) }
//! ```
//!
//! # Cancellation
//!
//! Any call's future may be dropped at any point. From then on nothing touches its buffers, and
//! the node frees what the call held. A dropped write may or may not apply, but never after a
//! write that this client starts later.
//!
//! Leaking a future, as with `mem::forget`, is safe too. The buffers that it was filling are then
//! unusable, and so is registered memory that a device may still write to.
//!
//! # Stability
//!
//! What these pages show keeps working in later releases, apart from the traits of bincode and
//! utoipa that some types implement. The other crates of tensortier are internal.

mod batch;
mod buffer;
mod call;
mod client;
mod cluster;
mod device;
mod error;
mod lease;
mod namespace_lease;
mod operate;
mod ops;
mod options;
mod pack;
mod peer;
mod router;
mod seeds;
mod split;
mod transfers;
mod turns;
mod view;

pub use batch::Batch;
pub use buffer::{Allocator, Buffer, Fetched, Registered, Segments, Value};
pub use client::{Client, ClientStats, Key};
pub use error::Error;
pub use lease::Lease;
pub use options::{Options, PutOptions};
#[doc(inline)]
pub use tensortier_agent as agent;
pub use tensortier_common::cluster::{ClusterReport, LossReport, NodeReport, NodeState};
pub use tensortier_common::{
    Counters, Framework, KeyInfo, KeyPage, Layout, LayoutError, NamespaceKind, NodeStats, Stat,
    Status, Tier, TierStats,
};
pub use tensortier_platform::cuda::{Device, Error as CudaError, Fence};
pub use tensortier_platform::{Access, Claim, ClaimError, Memory, Piece, Segment, SegmentMut};
pub use tensortier_transport::rdma::Registration;
pub use tensortier_transport::{DEFAULT_ADDRESS, Transport};
pub use view::View;

/// The bounds on a call's arguments. A later release may raise them.
pub mod limits {
    pub use tensortier_common::limits::{
        MAX_ADDRESSES, MAX_BATCH_KEYS, MAX_KEY_BYTES, MAX_LEASE_TTL, MAX_LEASES,
        MAX_NAMESPACE_BYTES, MAX_REQUEST_KEYS, MAX_TIMEOUT, MAX_TTL, MIN_LEASE_TTL, MIN_TIMEOUT,
    };
}

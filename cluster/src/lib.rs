//! The cluster's logic: its map, where keys go, how a client routes a call, and how nodes replicate.
//!
//! Nothing here does I/O or has a clock other than tokio's, so the tests run all of it under virtual
//! time. `docs/replication.md` explains the design.

#[cfg(feature = "history")]
pub mod history;
pub mod map;
#[cfg(feature = "node")]
pub mod node;
mod rendezvous;
pub mod routing;

pub use map::Map;
pub use rendezvous::Rendezvous;

//! The data of the cache directory, which says for each cache key which nodes hold it.
//!
//! `node/cache` has the protocol, and `docs/internals/directory.md` explains it.

mod table;
mod views;

pub use table::{Pointer, SHARDS, Table};
pub use views::{View, Views, first_stamp};

//! Divides memory, or a disk's space, into blocks that free themselves.
//!
//! No two live blocks of a pool overlap, and a pool alone gives access to its memory. That is why a
//! [`BlockMut`] can safely be written, and a [`Block`] be read by any number of threads.

mod allocator;
mod free_runs;
mod pool;

pub use allocator::{Extents, PAGE_BYTES, footprint};
pub use pool::{Block, BlockMut, Pool};

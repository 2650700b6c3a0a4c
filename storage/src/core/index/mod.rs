//! Finds a key's entry. An entry keeps its id for life, so other structures refer to it by that.
//!
//! The index is sharded twice over, and each shard has a read-write lock of its own:
//!
//! - *Tables* map a key's hash to its entry's id. The hash picks the table.
//! - *Segments* hold the entries. The id picks the segment, so ids stay dense, and the vectors that
//!   other parts of the store keep by id have no gaps.
//!
//! There is one writer, [`Index`], which belongs to the store. It reads without locking, and locks
//! one shard at a time for each change. Any number of threads look keys up through an
//! [`IndexReader`] meanwhile. A reader holds several shards at once, which cannot deadlock, since the
//! writer never waits for one shard while it holds another.

mod entry;
mod reader;
mod shards;
mod writer;

pub use entry::{Entry, EntryId, Expects, GenerationId};
pub use reader::{Found, IndexReader, LOOKUP_GROUP};
pub use writer::Index;

//! What a store records in memory that outlives its process, so that the next process can adopt its DRAM.
//!
//! `table` keeps records and changes them atomically. `format` says what the records are, and `recorder`
//! which of them the store has. `docs/internals/restart.md` explains the design.

mod format;
mod recorder;
mod table;
mod value_record;

pub use format::{DiskPairing, Found, FoundValue, NoteKind, RunState, Topic};
pub use format::{Removal, lies_within};
pub use recorder::Recorder;
pub use table::{FORMAT, Header, RecordId, RecordTable};
pub use value_record::ValueRecord;

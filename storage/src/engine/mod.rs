//! [`Storage`]: the store behind its lock, with a clock and its tiers.
//!
//! `storage` has the type and its locking. The other modules add the operations that requests are made
//! of, so that no request handler has to know which tiers there are.

mod bindings;
mod gate;
mod lifecycle;
mod ranges;
mod reads;
mod scrub;
mod stall_timeout;
mod storage;
mod watch;
mod writes;

pub use bindings::{Asker, Verdict};
pub use gate::{Gate, KeyCheck, OpenGate};
pub use ranges::SectionTables;
pub use reads::Reservation;
pub use stall_timeout::StallTimeout;
pub use storage::{Clock, Storage};
pub use writes::BegunClear;

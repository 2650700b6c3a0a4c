//! The order in which a cache evicts its entries. `docs/internals/eviction.md` explains it.
//!
//! It has two parts, which in a cluster concern different keys:
//!
//! - The *history* (`history`) remembers the last use of keys, whether or not they are stored, and
//!   learns from it what a use is worth. A cluster's node has that of the keys which hash to it.
//! - An *order* (`order`) has the entries that a tier of this node holds, each with its last use. A
//!   [`Ranking`] compares them by what the history has learned.
//!
//! Time is a logical clock that counts requests.

pub mod class;
mod cohorts;
mod curves;
mod estimates;
mod fallback;
mod history;
mod order;
mod policy;
mod run;
pub mod saved;
mod simulation;
mod table;
mod usage;

pub use history::{Capacity, History};
pub use order::{Order, Scope};
pub use policy::{Policy, Ranking, UnknownPolicy, Worth};
pub use run::Run;
pub use table::Table;
pub use usage::UsageFields;

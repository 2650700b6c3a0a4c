//! The order in which a cache evicts its entries.

mod adaptive;
mod order;
mod policy;
mod recency;

pub use order::Order;
pub use policy::{Access, Policy, UnknownPolicy};

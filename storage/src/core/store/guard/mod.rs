//! The operations on the keys of one namespace.

mod get;
mod holder;
mod keys;
mod prefixes;
mod put;
mod store_guard;

pub use store_guard::StoreGuard;

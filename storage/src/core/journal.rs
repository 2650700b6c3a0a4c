//! The recent gains and losses of cache entries, for subscribers to read.

#[derive(Debug, Default)]
pub struct Journal {}

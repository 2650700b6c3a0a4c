//! The units of the adaptive policy's clock.
//!
//! The clock counts new entries, not time, so that ages are in proportion to the size of the cache.
//! A *turnover* is the arrival of as many new entries as the cache holds. Marks record *ticks*, and
//! reuse is learned by *epochs*.

pub const TICKS_PER_TURNOVER: u64 = 1024;
pub const TICKS_PER_EPOCH: u64 = TICKS_PER_TURNOVER / 16;

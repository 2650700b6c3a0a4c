//! Least recently used: one class.

use super::policy::{Access, EvictionPolicy, KeyHash, Mark};
use crate::core::index::EntryId;

#[derive(Debug, Default)]
pub struct Recency {
    /// When it took over from another policy.
    pub since: u64,
}

impl EvictionPolicy for Recency {
    fn add(&mut self, _: KeyHash<'_>, _: Access, _: u64) -> Mark {
        Mark::PLAIN
    }

    fn touch(&mut self, _: EntryId, _: Mark, _: Access) -> Mark {
        Mark::PLAIN
    }

    fn remove(&mut self, _: EntryId, _: Mark, _: Option<KeyHash<'_>>) {}

    /// What that policy has marked has not been used since, and goes first.
    fn rank(&self, mark: Mark) -> (u32, u32) {
        ((mark == Mark::PLAIN).into(), !(mark.age(self.since) as u32))
    }

    fn now(&self) -> u64 {
        self.since
    }
}

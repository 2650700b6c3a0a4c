//! The LRU policy. It puts every entry in one class, and a class is already kept in order of last
//! access.

use super::policy::{Access, EvictionPolicy, KeyHash, Mark};
use crate::core::index::EntryId;

#[derive(Debug, Default)]
pub struct Recency {
    /// The previous policy's clock at the time when this one replaced it. This policy's clock stays
    /// there.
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

    /// An entry that still has a mark of the previous policy has not been accessed since the
    /// change. So such entries are evicted first, the oldest of them first.
    fn rank(&self, mark: Mark) -> (u32, u32) {
        ((mark == Mark::PLAIN).into(), !(mark.age(self.since) as u32))
    }

    fn now(&self) -> u64 {
        self.since
    }
}

//! Making room: first from what has expired or been cleared, then by eviction.

use super::Store;
use crate::allocator::footprint;
use crate::{Block, Moment};

/// Evictions and clean-ups in one turn: about a millisecond of them.
const STEPS_PER_TURN: u32 = 2048;
/// Looking at this many entries costs about as much as removing one.
const ENTRIES_PER_STEP: u32 = 32;

/// Why a put cannot go on in this turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delay {
    /// The turn's work is spent. Let others at the store, then try again.
    Yield,
    /// Transfers hold the space. Try again after [`crate::Pool::change`].
    Transfers,
}

impl Store {
    /// There are no timers: each turn first ends what is due, so an idle store does no work.
    pub(super) fn begin(&mut self, now: Moment) {
        self.now = self.now.max(now);
        self.steps_left = STEPS_PER_TURN;
        while self.steps_left > STEPS_PER_TURN / 2 && self.end_one_due() {
            self.steps_left -= 1;
        }
    }

    /// Does one turn of clean-up. Returns whether none is left.
    pub fn tidy(&mut self, now: Moment) -> bool {
        self.begin(now);
        while self.spend_step().is_ok() {
            if !self.reclaim_one() {
                return true;
            }
        }
        false
    }

    /// `None` means that the store is full. Nothing is evicted for a value that cannot fit.
    pub(super) fn find_space(&mut self, len: u64) -> Result<Option<Block>, Delay> {
        loop {
            if let Some(block) = self.pool.allocate(len) {
                return Ok(Some(block));
            }
            self.spend_step()?;
            if self.reclaim_one() {
                continue;
            }
            let reachable = self.pool.capacity_bytes() - self.usage.kept;
            let in_flight = self.in_flight_bytes();
            if footprint(len) > reachable {
                return Ok(None);
            }
            if footprint(len) <= reachable - in_flight && self.evict_one() {
                continue;
            }
            // A reader may have let go since the attempt above.
            return if in_flight > 0 { Err(Delay::Transfers) } else { Ok(self.pool.allocate(len)) };
        }
    }

    /// Whether the index can take one more entry.
    pub(super) fn find_index_room(&mut self) -> Result<bool, Delay> {
        while self.index.count() >= self.max_objects {
            self.spend_step()?;
            if !self.reclaim_one() && !self.evict_one() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn spend_step(&mut self) -> Result<(), Delay> {
        self.steps_left = self.steps_left.checked_sub(1).ok_or(Delay::Yield)?;
        Ok(())
    }

    fn evict_one(&mut self) -> bool {
        let Some(id) = self.lru.candidate() else { return false };
        if self.index[id].pins > 0 {
            self.lru.pass_over(id);
        } else {
            self.discard(id);
            self.counters.evictions += 1;
        }
        true
    }

    fn reclaim_one(&mut self) -> bool {
        self.end_one_due() || self.sweep_cleared()
    }

    fn end_one_due(&mut self) -> bool {
        if let Some(pin) = self.pins.any_expired(self.now) {
            self.unpin(pin);
        } else if let Some(&owner) = self.departed.last() {
            match self.pins.any_of(owner) {
                Some(pin) => self.unpin(pin),
                None => drop(self.departed.pop()),
            }
        } else if let Some(&(_, id)) =
            self.expiries.first().filter(|(expiry, _)| *expiry <= self.now)
        {
            self.discard(id);
            self.counters.expirations += 1;
        } else {
            return false;
        }
        true
    }

    fn sweep_cleared(&mut self) -> bool {
        if !self.namespaces.has_cleared_objects() {
            return false;
        }
        for _ in 0..ENTRIES_PER_STEP {
            let id = self.sweep_cursor;
            self.sweep_cursor = (id + 1) % self.index.id_limit();
            if self.index.get(id).is_some_and(|entry| self.namespaces.is_cleared(entry.generation))
            {
                self.discard(id);
                break;
            }
        }
        true
    }
}

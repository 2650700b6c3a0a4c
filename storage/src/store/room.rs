//! Making room in DRAM: first from what has expired or been cleared, then by eviction.

use super::filer::State;
use super::index_budget::CACHE_SHARE;
use super::{DRAM, Residence, Store};
use crate::{BlockMut, Timestamp};
use std::time::Duration;
use tensortier_platform::pages::{PAGE_BYTES, footprint};

/// Evictions and clean-ups in one turn: about a millisecond of them.
const STEPS_PER_TURN: u32 = 2048;
/// Looking at this many entries costs about as much as removing one.
const ENTRIES_PER_STEP: u32 = 32;

/// Why a call cannot go on in this turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WouldBlock {
    /// The turn's work is spent. Let others at the store, then try again.
    Yield,
    /// Transfers, or values on their way to a file, hold the space. Try again after
    /// [`crate::Pool::change`].
    Transfers,
    /// The same, but after this long the store stops waiting for the disk.
    Disk(Duration),
}

/// Who needs the room.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    CachePut,
    RetainedPut,
    Load,
}

impl Store {
    /// There are no timers: each turn first ends what is due, so an idle store does no work.
    pub(super) fn begin(&mut self, now: Timestamp) {
        self.now = self.now.max(now);
        self.steps_left = STEPS_PER_TURN;
        self.budget.begin_turn();
        while self.steps_left > STEPS_PER_TURN / 2 && self.end_one_due() {
            self.steps_left -= 1;
        }
    }

    /// Does one turn of clean-up. Returns whether none is left.
    pub fn tidy(&mut self, now: Timestamp) -> bool {
        self.begin(now);
        while self.spend_step().is_ok() {
            if !self.reclaim_one() {
                return true;
            }
        }
        false
    }

    /// `None` means that the store is full, and then nothing has been evicted.
    pub(super) fn find_space(
        &mut self,
        len: u64,
        need: Need,
    ) -> Result<Option<BlockMut>, WouldBlock> {
        let bytes = footprint(len);
        let capacity = self.pool.capacity_bytes();
        loop {
            let Store { usage, filer, .. } = &*self;
            // With a full file tier, DRAM must still have room to read from it.
            let reserve = if need == Need::RetainedPut { filer.read_reserve(capacity) } else { 0 };
            let kept =
                if bytes + reserve < PAGE_BYTES { usage.kept } else { usage.kept_pages.bytes() };
            let fits = |held: u64| held + bytes + reserve <= capacity || held == 0;
            if (reserve == 0 || fits(kept + self.in_flight_bytes()))
                && let Some(block) = self.pool.allocate(len)
            {
                return Ok(Some(block));
            }
            self.spend_step()?;
            if self.reclaim_one() {
                continue;
            }
            if !fits(kept) {
                return self.await_spill(need).map(|()| None);
            }
            let in_flight = self.in_flight_bytes();
            if fits(kept + in_flight) && self.evict_one()? {
                continue;
            }
            if in_flight > 0 {
                // A view may hold its pages for long, while spilling makes room as well.
                self.filer.press();
                return Err(WouldBlock::Transfers);
            }
            // A reader may have let go since the attempt above.
            return self
                .pool
                .allocate(len)
                .map_or_else(|| self.await_spill(need).map(|()| None), |block| Ok(Some(block)));
        }
    }

    /// The values that only their removal or a file can take out of DRAM.
    pub(super) fn retained_objects(&self) -> u64 {
        self.usage.kept_objects - self.usage.objects_kept_by_pins
    }

    /// Retained values may take all of `max_objects`, so caches always have a share beside them.
    pub(super) fn object_limit(&self) -> u64 {
        self.max_objects.max(self.retained_objects() + self.max_objects / CACHE_SHARE)
    }

    /// With a file tier, retained values reach the limit only until they have been written.
    pub(super) fn objects_warning(&self) -> Option<String> {
        (self.retained_objects() >= self.max_objects && !self.filer.is_on()).then(|| {
            format!(
                "retained keys have filled dram.max_objects of {}, so new ones get FULL; remove \
                 keys, or start the node with a higher limit",
                self.max_objects
            )
        })
    }

    /// Whether DRAM can take one more entry, after `promised` others.
    pub(super) fn find_index_room(
        &mut self,
        need: Need,
        promised: u64,
    ) -> Result<bool, WouldBlock> {
        loop {
            let eviction_helps =
                need != Need::RetainedPut || self.retained_objects() + promised < self.max_objects;
            if eviction_helps && self.usage.objects + promised < self.object_limit() {
                return Ok(true);
            }
            self.spend_step()?;
            if !(self.reclaim_one() || eviction_helps && self.evict_one()?) {
                return self.await_spill(need).map(|()| false);
            }
        }
    }

    /// Waits if the file tier may yet make room. A cache put does so only briefly.
    fn await_spill(&mut self, need: Need) -> Result<(), WouldBlock> {
        match self.filer.press() {
            false => Ok(()),
            true if need == Need::CachePut => self.filer.brief_wait(self.now),
            true => Err(WouldBlock::Transfers),
        }
    }

    pub(super) fn spend_step(&mut self) -> Result<(), WouldBlock> {
        self.steps_left = self.steps_left.checked_sub(1).ok_or(WouldBlock::Yield)?;
        Ok(())
    }

    fn evict_one(&mut self) -> Result<bool, WouldBlock> {
        let unwritten = |id| matches!(self.filer.filing(id).state, State::Queued | State::Writing);
        let Some(id) = self.order.candidate(DRAM, unwritten) else { return Ok(false) };
        let residence = self.standing(id).residence;
        let state = self.filer.filing(id).state;
        if residence != Residence::Kept && unwritten(id) {
            self.filer.press();
            self.filer.brief_wait(self.now)?;
        }
        if residence != Residence::Evictable {
            self.order.pass_over(DRAM, id);
            return Ok(true);
        }
        self.order.condemn(id);
        if state == State::Filed {
            self.update(id, |entry, _| entry.block = None);
            self.counters.demotions += 1;
        } else if self.gpu.block(id).is_some() {
            self.keep_only_on_gpu(id);
        } else {
            self.discard(id);
            self.counters.evictions += 1;
            self.counters.spill_drops += u64::from(self.filer.is_on());
        }
        Ok(true)
    }

    pub(super) fn reclaim_one(&mut self) -> bool {
        self.end_one_due() || self.sweep_cleared()
    }

    pub(super) fn end_one_due(&mut self) -> bool {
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
            return self.end_one_leased() || self.trim_one() || self.trim_index();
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

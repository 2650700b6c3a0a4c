//! The adaptive policy. It evicts the entry with the lowest *hit density*: the hits that the entry
//! can still expect, divided by the time for which it would stay. It does so only as far as that
//! proves better than LRU. `docs/internals/eviction.md` explains it.
//!
//! - `class` sorts keys into classes that tend to be reused alike.
//! - `reuse` learns the hit density of each class at each age, in the units of `clock`.
//! - `history` remembers evicted keys, so that one which returns counts as reused.
//! - `lru_simulation` and `density_simulation` model the cache under pure LRU and under pure hit
//!   density.
//! - `fallback` compares their hits, and limits how far the real cache may differ from LRU.
//!
//! A key is *tracked* from each access until its next access or its removal. An eviction does not
//! end that.

mod class;
mod clock;
mod density_simulation;
mod fallback;
mod history;
mod lru_simulation;
mod reuse;

use super::policy::{Access, EvictionPolicy, KeyHash, Mark};
use crate::core::index::EntryId;
use clock::{TICKS_PER_EPOCH, TICKS_PER_TURNOVER};
use density_simulation::DensitySimulation;
use fallback::{Fallback, SimulatedHit};
use foldhash::HashMap;
use history::History;
use lru_simulation::LruSimulation;
use reuse::{EPOCHS, Reuse};

/// The clock of a smaller cache runs as if it had this many entries, which bounds how often an
/// epoch ends.
const MIN_CLOCK_LEN: u64 = 64;

#[derive(Debug)]
pub struct Adaptive {
    /// The tick at which this policy took over. Any earlier mark is from another policy.
    started: u64,
    /// The current tick.
    now: u64,
    /// The progress towards the next tick, in units of `1 / len`.
    tick_fraction: u64,
    /// The number of entries in the cache.
    len: u64,
    history: History,
    reuse: Reuse,
    density_simulation: DensitySimulation,
    lru_simulation: LruSimulation,
    fallback: Fallback,
    /// For each entry that waits for an announced access, the mark that it had before.
    announced: HashMap<EntryId, Mark>,
}

impl Adaptive {
    /// Takes over from a policy whose clock is at `since`. The new clock starts so much later that
    /// all existing marks are older than the ages which this policy tracks.
    pub fn after(since: u64) -> Self {
        let now = since + EPOCHS * TICKS_PER_EPOCH;
        Self {
            started: now,
            now,
            tick_fraction: 0,
            len: 0,
            history: History::default(),
            reuse: Reuse::new(now / TICKS_PER_EPOCH),
            density_simulation: DensitySimulation::new(now / TICKS_PER_EPOCH),
            lru_simulation: LruSimulation::new(now),
            fallback: Fallback::new(),
            announced: HashMap::default(),
        }
    }

    /// Advances the clock by one new entry.
    fn count_new_entry(&mut self) {
        let parts = self.tick_fraction + TICKS_PER_TURNOVER;
        let len = self.len.max(MIN_CLOCK_LEN);
        self.now += (parts / len).min(TICKS_PER_EPOCH);
        self.tick_fraction = parts % len;
        if self.reuse.epoch() < self.now / TICKS_PER_EPOCH {
            self.reuse.next_epoch();
            self.density_simulation.start_epoch(self.reuse.epoch());
        }
        self.lru_simulation.advance(self.now, self.len);
    }

    /// The tick at which `mark` was given, or `None` if an earlier policy gave it.
    fn marked_at(&self, mark: Mark) -> Option<u64> {
        let time = self.now.checked_sub(mark.age(self.now))?;
        (mark != Mark::PLAIN && time >= self.started).then_some(time)
    }

    /// Like [`Adaptive::marked_at`], but also `None` unless the mark is that of a tracked key.
    fn last_access(&self, mark: Mark) -> Option<u64> {
        self.marked_at(mark).filter(|_| class::LEARNED.contains(&mark.class()))
    }

    /// Ends an entry's wait for an announced access, if it is waiting, and returns the mark of its
    /// last real access.
    fn take_announcement(&mut self, id: EntryId, mark: Mark) -> Mark {
        match mark.class() {
            class::ANNOUNCED => self.announced.remove(&id).unwrap_or(Mark::PLAIN),
            _ => mark,
        }
    }

    /// Starts to track a key that has just been accessed, and returns its mark.
    fn begin(&mut self, class: usize) -> Mark {
        self.reuse.begin(class);
        self.density_simulation.begin(class, self.len, &self.reuse);
        self.lru_simulation.begin(self.now);
        Mark::new(class, self.now)
    }

    /// Stops tracking a key, because it is `accessed` again or else removed. `resident` says
    /// whether the real cache had it. Returns whether the simulated caches did, or `None` if it was
    /// not tracked.
    fn end(&mut self, mark: Mark, accessed: bool, resident: bool) -> Option<SimulatedHit> {
        let time = self.last_access(mark)?;
        let class = mark.class();
        let epoch = time / TICKS_PER_EPOCH;
        let waiting = self.reuse.end(class, epoch, accessed);
        self.lru_simulation.end(time, !resident);
        Some(SimulatedHit {
            lru: self.lru_simulation.holds(time),
            density: self.density_simulation.end(class, epoch, waiting),
        })
    }

    /// Learns from an access, and returns the key's new mark. `before` is its previous mark, which
    /// is `None` if the key is neither in the cache nor in the history.
    fn count_access(&mut self, before: Option<Mark>, access: Access, resident: bool) -> Mark {
        let differs_from_lru = self.lru_simulation.early_evictions() > 0;
        let simulated =
            before.map_or(Some(SimulatedHit::NOWHERE), |mark| self.end(mark, true, resident));
        if let Some(simulated) = simulated.filter(|_| self.reuse.is_learning()) {
            self.fallback.score(access, simulated, resident, differs_from_lru, self.len);
        }
        self.begin(before.map_or_else(|| class::first(access), |mark| class::next(mark.class())))
    }
}

impl EvictionPolicy for Adaptive {
    fn add(&mut self, key: KeyHash<'_>, access: Access, len: u64) -> Mark {
        self.len = len;
        self.count_new_entry();
        let before = self.history.take(key());
        self.count_access(before, access, false)
    }

    fn touch(&mut self, id: EntryId, mark: Mark, access: Access) -> Mark {
        let mark = self.take_announcement(id, mark);
        if access == Access::Announced {
            self.announced.insert(id, mark);
            return Mark::new(class::ANNOUNCED, self.now);
        }
        self.count_access(Some(mark), access, true)
    }

    fn remove(&mut self, id: EntryId, mark: Mark, evicted: Option<KeyHash<'_>>) {
        let mark = self.take_announcement(id, mark);
        let Some(key) = evicted else {
            self.end(mark, false, true);
            return;
        };
        // Learning starts with the first eviction. While the cache is filling, its size grows, so
        // the clock does not run evenly.
        self.reuse.start_learning();
        if let Some(time) = self.last_access(mark) {
            self.history.record(key(), mark, self.len);
            self.lru_simulation.note_eviction(time);
        }
    }

    fn rank(&self, mark: Mark) -> (u32, u32) {
        // The entries that an earlier policy has marked are evicted first.
        let Some(time) = self.marked_at(mark) else {
            return (0, if mark == Mark::PLAIN { 0 } else { !(mark.age(self.now) as u32) / 2 });
        };
        let announced = !class::LEARNED.contains(&mark.class());
        let max_early_evictions = self.fallback.max_early_evictions(self.len);
        let lru_would_keep = self.lru_simulation.holds(time);
        let is_at_limit = f64::from(self.lru_simulation.early_evictions()) >= max_early_evictions;
        // Entries of equal density are ranked by age, so among infinite ones the order is LRU.
        let density =
            if max_early_evictions <= 0.0 || (lru_would_keep && (announced || is_at_limit)) {
                f32::INFINITY
            } else if announced {
                0.0
            } else {
                self.reuse.density(mark.class(), time / TICKS_PER_EPOCH)
            };
        // The bits of floats that are not negative sort like the floats. The age is inverted so
        // that the oldest entry ranks lowest.
        (density.to_bits(), !((self.now - time) as u32))
    }

    fn now(&self) -> u64 {
        self.now
    }
}

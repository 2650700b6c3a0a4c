//! Evicts the entry that promises the fewest hits for the time that it would stay, as far as that
//! proves better than LRU. `docs/internals/eviction.md` explains it.
//!
//! Its clock counts new entries, so that ages are in proportion to the cache: a turnover is as many
//! as the cache holds.

mod class;
mod guard;
mod history;
mod reuse;
mod shadow;
mod trial;

use super::policy::{Access, EvictionPolicy, KeyHash, Mark};
use crate::core::index::EntryId;
use foldhash::HashMap;
use guard::{Guard, Held};
use history::History;
use reuse::{EPOCHS, Reuse};
use shadow::Shadow;
use trial::Trial;

const TICKS_PER_TURNOVER: u64 = 1024;
const TICKS_PER_EPOCH: u64 = TICKS_PER_TURNOVER / 16;
/// A smaller cache has the clock of this size, which bounds how often epochs end.
const LEAST_LEN: u64 = 64;

#[derive(Debug)]
pub struct Adaptive {
    started: u64,
    now: u64,
    /// Of the next tick, in `len`ths.
    fraction: u64,
    len: u64,
    history: History,
    reuse: Reuse,
    trial: Trial,
    shadow: Shadow,
    guard: Guard,
    /// The marks that entries had before they were noticed.
    noticed: HashMap<EntryId, Mark>,
}

impl Adaptive {
    /// Its clock starts so late that any mark up to `since` is older than all that it follows.
    pub fn after(since: u64) -> Self {
        let now = since + EPOCHS * TICKS_PER_EPOCH;
        Self {
            started: now,
            now,
            fraction: 0,
            len: 0,
            history: History::default(),
            reuse: Reuse::new(now / TICKS_PER_EPOCH),
            trial: Trial::new(now / TICKS_PER_EPOCH),
            shadow: Shadow::new(now),
            guard: Guard::new(),
            noticed: HashMap::default(),
        }
    }

    fn count_new_entry(&mut self) {
        let parts = self.fraction + TICKS_PER_TURNOVER;
        let len = self.len.max(LEAST_LEN);
        self.now += (parts / len).min(TICKS_PER_EPOCH);
        self.fraction = parts % len;
        if self.reuse.epoch() < self.now / TICKS_PER_EPOCH {
            self.reuse.next_epoch();
            self.trial.start_epoch(self.reuse.epoch());
        }
        self.shadow.advance(self.now, self.len);
    }

    /// `None` for a mark of an earlier policy.
    fn time(&self, mark: Mark) -> Option<u64> {
        let time = self.now.checked_sub(mark.age(self.now))?;
        (mark != Mark::PLAIN && time >= self.started).then_some(time)
    }

    /// The same, if the key is being followed.
    fn last_use(&self, mark: Mark) -> Option<u64> {
        self.time(mark).filter(|_| class::LEARNED.contains(&mark.class()))
    }

    fn without_notice(&mut self, id: EntryId, mark: Mark) -> Mark {
        match mark.class() {
            class::NOTICED => self.noticed.remove(&id).unwrap_or(Mark::PLAIN),
            _ => mark,
        }
    }

    /// Starts to follow a key, until its next use.
    fn begin(&mut self, class: usize) -> Mark {
        self.reuse.begin(class);
        self.trial.begin(class, self.len, &self.reuse);
        self.shadow.begin(self.now);
        Mark::new(class, self.now)
    }

    fn end(&mut self, mark: Mark, used: bool, resident: bool) -> Option<Held> {
        let time = self.last_use(mark)?;
        let class = mark.class();
        let epoch = time / TICKS_PER_EPOCH;
        let waiting = self.reuse.end(class, epoch, used);
        self.shadow.end(time, !resident);
        Some(Held { lru: self.shadow.holds(time), trial: self.trial.end(class, epoch, waiting) })
    }

    /// `before` is `None` for a key that is neither here nor in the history.
    fn count_use(&mut self, before: Option<Mark>, access: Access, resident: bool) -> Mark {
        let departed = self.shadow.evicted() > 0;
        let held = before.map_or(Some(Held::NOWHERE), |mark| self.end(mark, true, resident));
        if let Some(held) = held.filter(|_| self.reuse.is_learning()) {
            self.guard.score(access, held, resident, departed, self.len);
        }
        self.begin(before.map_or_else(|| class::first(access), |mark| class::next(mark.class())))
    }
}

impl EvictionPolicy for Adaptive {
    fn add(&mut self, key: KeyHash<'_>, access: Access, len: u64) -> Mark {
        self.len = len;
        self.count_new_entry();
        let before = self.history.take(key());
        self.count_use(before, access, false)
    }

    fn touch(&mut self, id: EntryId, mark: Mark, access: Access) -> Mark {
        let mark = self.without_notice(id, mark);
        if access == Access::Announced {
            self.noticed.insert(id, mark);
            return Mark::new(class::NOTICED, self.now);
        }
        self.count_use(Some(mark), access, true)
    }

    fn remove(&mut self, id: EntryId, mark: Mark, evicted: Option<KeyHash<'_>>) {
        let mark = self.without_notice(id, mark);
        let Some(key) = evicted else {
            self.end(mark, false, true);
            return;
        };
        // While the cache was filling, a turnover was no fixed time.
        self.reuse.start_learning();
        if let Some(time) = self.last_use(mark) {
            self.history.record(key(), mark, self.len);
            self.shadow.evict(time);
        }
    }

    fn rank(&self, mark: Mark) -> (u32, u32) {
        let Some(time) = self.time(mark) else {
            return (0, if mark == Mark::PLAIN { 0 } else { !(mark.age(self.now) as u32) / 2 });
        };
        let noticed = !class::LEARNED.contains(&mark.class());
        let stake = self.guard.stake(self.len);
        let density = match self.shadow.holds(time) {
            _ if stake <= 0.0 => f32::INFINITY,
            true if noticed || f64::from(self.shadow.evicted()) >= stake => f32::INFINITY,
            _ if noticed => 0.0,
            _ => self.reuse.density(mark.class(), time / TICKS_PER_EPOCH),
        };
        // Numbers that are not negative are in the order of their bits.
        (density.to_bits(), !((self.now - time) as u32))
    }

    fn now(&self) -> u64 {
        self.now
    }
}

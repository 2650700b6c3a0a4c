//! Simulates what the cache would hold under LRU.
//!
//! LRU holds exactly the keys that were last accessed at some tick or later. So it is enough to
//! count the keys of each tick, and no key is stored.

use super::clock::TICKS_PER_TURNOVER;

/// LRU keeps a key for one turnover, or somewhat longer if it misses less often than the real
/// cache.
const MAX_AGE_TICKS: u64 = 4 * TICKS_PER_TURNOVER;

#[derive(Debug, Clone, Copy, Default)]
struct KeyCounts {
    /// The keys that LRU would hold.
    held: u32,
    /// Those of them that the real cache has evicted.
    evicted: u32,
}

#[derive(Debug)]
pub struct LruSimulation {
    /// A ring that is indexed by the tick of the last access.
    by_tick: Vec<KeyCounts>,
    /// The earliest tick whose keys LRU would still hold.
    oldest: u64,
    total: KeyCounts,
}

impl LruSimulation {
    pub fn new(now: u64) -> Self {
        Self {
            by_tick: vec![KeyCounts::default(); MAX_AGE_TICKS as usize],
            oldest: now,
            total: KeyCounts::default(),
        }
    }

    /// Whether LRU would hold a key that was last accessed at the tick `time`.
    pub fn holds(&self, time: u64) -> bool {
        time >= self.oldest
    }

    /// How many keys LRU would hold that the real cache has evicted.
    pub fn early_evictions(&self) -> u32 {
        self.total.evicted
    }

    /// Evicts the keys of the oldest ticks, for as long as `len` keys remain without them.
    pub fn advance(&mut self, now: u64, len: u64) {
        while self.oldest < now {
            let tick = &mut self.by_tick[(self.oldest % MAX_AGE_TICKS) as usize];
            if u64::from(self.total.held - tick.held) < len && now - self.oldest < MAX_AGE_TICKS {
                return;
            }
            let KeyCounts { held, evicted } = std::mem::take(tick);
            self.total.held -= held;
            self.total.evicted -= evicted;
            self.oldest += 1;
        }
    }

    /// Adds a key that is accessed now.
    pub fn begin(&mut self, now: u64) {
        self.change(now, 1, 0);
    }

    /// Notes that the real cache has evicted a key that was last accessed at `time`.
    pub fn note_eviction(&mut self, time: u64) {
        self.change(time, 0, 1);
    }

    /// Takes out a key that was last accessed at `time`. `evicted` says whether the real cache had
    /// evicted it.
    pub fn end(&mut self, time: u64, evicted: bool) {
        self.change(time, -1, -i32::from(evicted));
    }

    /// Adds to the counts of a tick, unless one would become negative. That can happen if a mark's
    /// time has wrapped around, or if the history has confused two keys.
    fn change(&mut self, time: u64, held: i32, evicted: i32) {
        let changed = |keys: KeyCounts| {
            let held = keys.held.checked_add_signed(held)?;
            Some(KeyCounts { held, evicted: keys.evicted.checked_add_signed(evicted)? })
        };
        let at = (time % MAX_AGE_TICKS) as usize;
        if self.holds(time)
            && let Some(both) = changed(self.by_tick[at]).zip(changed(self.total))
        {
            (self.by_tick[at], self.total) = both;
        }
    }
}

//! What the cache would hold under LRU: the keys that were last used from some tick on. So it is
//! enough to count the keys of each tick.

use super::TICKS_PER_TURNOVER;

/// LRU keeps a key for a turnover, or somewhat longer if it misses less than the real cache.
const SPAN: u64 = 4 * TICKS_PER_TURNOVER;

#[derive(Debug, Clone, Copy, Default)]
struct Keys {
    held: u32,
    /// Those of them that the real cache has evicted.
    evicted: u32,
}

#[derive(Debug)]
pub struct Shadow {
    by_tick: Vec<Keys>,
    oldest: u64,
    total: Keys,
}

impl Shadow {
    pub fn new(now: u64) -> Self {
        Self { by_tick: vec![Keys::default(); SPAN as usize], oldest: now, total: Keys::default() }
    }

    pub fn holds(&self, time: u64) -> bool {
        time >= self.oldest
    }

    /// How far the real cache has departed from this.
    pub fn evicted(&self) -> u32 {
        self.total.evicted
    }

    /// Evicts down to `len`, a tick at a time.
    pub fn advance(&mut self, now: u64, len: u64) {
        while self.oldest < now {
            let tick = &mut self.by_tick[(self.oldest % SPAN) as usize];
            if u64::from(self.total.held - tick.held) < len && now - self.oldest < SPAN {
                return;
            }
            let Keys { held, evicted } = std::mem::take(tick);
            self.total.held -= held;
            self.total.evicted -= evicted;
            self.oldest += 1;
        }
    }

    pub fn begin(&mut self, now: u64) {
        self.change(now, 1, 0);
    }

    pub fn evict(&mut self, time: u64) {
        self.change(time, 0, 1);
    }

    pub fn end(&mut self, time: u64, evicted: bool) {
        self.change(time, -1, -i32::from(evicted));
    }

    /// A mark that has wrapped, or another key's, must not make a count negative.
    fn change(&mut self, time: u64, held: i32, evicted: i32) {
        let changed = |keys: Keys| {
            let held = keys.held.checked_add_signed(held)?;
            Some(Keys { held, evicted: keys.evicted.checked_add_signed(evicted)? })
        };
        let at = (time % SPAN) as usize;
        if self.holds(time)
            && let Some(both) = changed(self.by_tick[at]).zip(changed(self.total))
        {
            (self.by_tick[at], self.total) = both;
        }
    }
}

//! What a get or a put means for the eviction orders and for the counts of hits.

use super::state::Store;
use crate::core::copies::disk::DiskState;
use crate::core::copies::dram::DRAM;
use crate::core::copies::gpu::scope_of;
use crate::core::eviction::{Run, Scope, UsageFields, class};
use crate::core::index::{EntryId, Expects};
use crate::core::reader::Accesses;
use tensortier_common::Tier;
use tensortier_common::cache::Usage;

impl Store {
    /// A call that only records the gets of a reader. It ends what is due, as every call does, so a node
    /// that is only read from still frees expired values and pins.
    pub fn finish_reading(&mut self, accesses: &Accesses) -> Run {
        let run = self.record_accesses(accesses);
        self.begin_call(accesses.now);
        run
    }

    /// Records the gets that a [`crate::core::StoreReader`] has answered, and returns their run.
    pub fn record_accesses(&mut self, accesses: &Accesses) -> Run {
        self.call.now = self.call.now.max(accesses.now);
        if self.counts_misses(Some(accesses.generation)) {
            self.stats.counters.misses += accesses.misses;
        }
        self.count_hits(Tier::Dram, accesses.hits.len() as u64, accesses.hit_bytes);
        let mut run = accesses.run.clone();
        for &id in &accesses.hits {
            // The entry may have gone since the get. If another key of the namespace has its id by
            // now, that key stays a little longer than it has earned, which is harmless.
            if self.index.get(id).is_some_and(|entry| entry.generation == accesses.generation) {
                self.access(id, &mut run, Tier::Dram);
            }
        }
        run
    }

    pub(super) fn count_hits(&mut self, tier: Tier, gets: u64, bytes: u64) {
        self.stats.hits.add(tier, gets);
        self.stats.counters.hits += gets;
        self.stats.counters.hit_bytes += bytes;
    }

    /// Corrects for bytes of hits that were not sent.
    pub fn discount_hit_bytes(&mut self, bytes: u64) {
        self.stats.counters.hit_bytes = self.stats.counters.hit_bytes.saturating_sub(bytes);
    }

    /// The entry's last use.
    #[inline]
    pub(super) fn usage(&self, id: EntryId) -> Usage {
        // A second copy in DRAM is left to age, so its usage may be an earlier one.
        let order = if self.gpu.block(id).is_some() { &self.gpu.order } else { &self.dram.order };
        order.usage(id)
    }

    /// The time and the depth of a run's next key, whose last use was `before`. The run starts anew
    /// rather than make the key older than it is, or than is fair to a key that is used now.
    #[inline]
    pub(super) fn next_in(&mut self, run: &mut Run, before: Option<Usage>) -> (u64, u32) {
        let history = &mut self.learning.history;
        let now = history.now();
        let fits = |&time: &u64| {
            time <= now && history.is_recent(time) && before.is_none_or(|it| it.time(now) <= time)
        };
        let time = run.time.filter(fits).unwrap_or_else(|| {
            history.advance_to(now + 1);
            *run = Run { time: Some(history.now()), ..Run::default() };
            history.now()
        });
        run.skip(1);
        (time, run.depth - 1)
    }

    /// The usage of a run's next key, for a get or a put that no match has planned.
    #[inline]
    pub(super) fn next_usage(&mut self, run: &mut Run, before: Option<Usage>) -> Usage {
        let (time, depth) = self.next_in(run, before);
        let count = before.map_or(0, Usage::count) + 1;
        let class = run.matched_class.unwrap_or_else(|| class::plain(count, depth));
        Usage::new(time, depth, count, class)
    }

    /// Retained keys form no prefixes, and nothing is learned from them.
    pub(super) fn retained_usage(&mut self, run: &mut Run) -> Usage {
        // Only a disk tier orders them. Without one, they need not age the cache entries.
        if !self.disk.is_enabled() && !self.gpu.is_enabled() {
            return Usage::default();
        }
        Usage::new(self.next_in(run, None).0, 0, 0, class::UNKNOWN)
    }

    /// Counts a get or a put of an entry, which is served from `tier`.
    #[inline]
    pub(super) fn access(&mut self, id: EntryId, run: &mut Run, tier: Tier) {
        if !self.is_cache_entry(id) {
            let usage = self.retained_usage(run);
            return self.set_usage(id, usage, tier);
        }
        let before = self.usage(id);
        let entry = &self.index[id];
        if self.is_counted_by_match(id, before) {
            entry.set_expects(Expects::Repeats);
            return *run = Run::after(before, self.clock());
        }
        let was_announced = entry.expects() == Expects::Announced;
        entry.set_expects(Expects::Nothing);
        if was_announced {
            let (time, depth) = self.next_in(run, Some(before));
            self.move_use(id, Usage::new(time, depth, before.count(), before.class()), tier);
        } else {
            let usage = self.next_usage(run, Some(before));
            self.use_entry(id, usage, None, tier);
        }
    }

    /// Whether a get or a put that comes now belongs to the match that has given the entry its usage.
    #[inline]
    fn is_counted_by_match(&self, id: EntryId, usage: Usage) -> bool {
        let history = &self.learning.history;
        match self.index[id].expects() {
            Expects::Match => history.is_recent(history.time_of(usage)),
            Expects::Repeats => history.is_in_short_stay(usage),
            Expects::Nothing | Expects::Announced => false,
        }
    }

    /// Keeps an entry for a get or a put that is about to come. The two count as one use.
    pub(super) fn announce(&mut self, id: EntryId, run: &mut Run) {
        let usage = self.usage(id);
        if self.is_counted_by_match(id, usage) {
            return self.learning.history.protect(usage);
        }
        self.access(id, run, Tier::Dram);
        self.index[id].set_expects(Expects::Announced);
    }

    /// Moves the entry in every order that has it. If the use is served from the GPU, a second copy in
    /// DRAM is left to age.
    #[inline]
    pub(super) fn set_usage(&mut self, id: EntryId, usage: Usage, tier: Tier) {
        let is_cache_entry = self.is_cache_entry(id);
        if let Some(recorder) = &self.recorder {
            recorder.value(id).inspect(|&record| recorder.table.set_hint(record, usage.0));
        }
        let mut moves_in_dram = true;
        if let Some(copy) = self.gpu.copies.get_mut(&id) {
            copy.demotion_tried = false;
            self.gpu.order.touch(scope_of(&copy.block), id, usage);
            moves_in_dram = tier != Tier::Gpu;
        }
        if !self.is_in_dram_order(&self.index[id], is_cache_entry) {
            self.dram.order.set_usage(id, usage);
        } else if moves_in_dram {
            self.dram.order.touch(DRAM, id, usage);
        }
        if !is_cache_entry {
            return;
        }
        if self.caches.is_ordered(id) {
            self.caches.order.touch(Scope::of(self.index[id].generation), id, usage);
        }
        if self.disk.is_enabled() {
            let copy = self.disk.copy(id);
            match copy.state {
                DiskState::Written => {
                    self.disk.order.touch(Scope::of(copy.volume.into()), id, usage)
                }
                _ => self.queue_if_absent_from_disk(id),
            }
        }
    }
}

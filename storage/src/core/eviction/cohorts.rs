//! Counts the keys that wait for their next use, by the class and the time of their last.
//!
//! A *cohort* is the keys whose last use lies in one span of time. Each epoch starts a cohort, and
//! cohorts are merged as they age, so their number grows only with the logarithm of the clock.

use super::usage::CLASSES;

/// Two cohorts are merged once their age is so many times their span.
const AGE_OVER_SPAN: u64 = 8;

pub type ByClass<T = f32> = [T; CLASSES];

#[derive(Debug, Clone)]
pub struct Cohort {
    /// The span begins here, and ends where the next cohort's begins.
    pub start: u64,
    /// How much its keys count in what is learned. It fades with time.
    pub weight: f32,
    pub waiting: Box<ByClass<u32>>,
    pub total: u32,
}

impl Cohort {
    fn new(start: u64) -> Self {
        Self { start, weight: 1.0, waiting: Box::new([0; CLASSES]), total: 0 }
    }
}

#[derive(Debug)]
pub struct Cohorts {
    /// The oldest comes first, and starts at 0.
    all: Vec<Cohort>,
    /// The position of the cohort that was last looked up. The keys of a run share it.
    recent: usize,
    /// A bit for each class that has ever had a key.
    classes: u128,
}

impl Default for Cohorts {
    fn default() -> Self {
        Self { all: vec![Cohort::new(0)], recent: 0, classes: 0 }
    }
}

impl Cohorts {
    #[inline]
    fn at(&mut self, time: u64) -> &mut Cohort {
        let last = self.all.len() - 1;
        if time >= self.all[last].start {
            return &mut self.all[last];
        }
        if !(self.all[self.recent].start..self.all[self.recent + 1].start).contains(&time) {
            self.recent = self.all.partition_point(|cohort| cohort.start <= time) - 1;
        }
        &mut self.all[self.recent]
    }

    #[inline]
    pub fn add(&mut self, class: usize, time: u64) {
        self.classes |= 1 << class;
        let cohort = self.at(time);
        if let Some(total) = cohort.total.checked_add(1) {
            cohort.total = total;
            cohort.waiting[class] += 1;
        }
    }

    /// Returns the key's weight, or `None` if no such key is counted.
    #[inline]
    pub fn remove(&mut self, class: usize, time: u64) -> Option<f32> {
        let cohort = self.at(time);
        cohort.waiting[class] = cohort.waiting[class].checked_sub(1)?;
        cohort.total -= 1;
        Some(cohort.weight)
    }

    pub fn classes(&self) -> Vec<usize> {
        (0..CLASSES).filter(|class| self.classes & 1 << class != 0).collect()
    }

    /// Each cohort with the end of its span, from the newest to the oldest.
    pub fn newest_first(&self, now: u64) -> impl Iterator<Item = (&Cohort, u64)> {
        let mut end = now + 1;
        let with_end = move |it: &Cohort| std::mem::replace(&mut end, it.start).max(it.start + 1);
        self.all.iter().rev().zip(self.all.iter().rev().map(with_end))
    }

    /// The cohort that has `time`, with the end of its span.
    pub fn containing(&self, time: u64, now: u64) -> (&Cohort, u64) {
        let next = self.all.partition_point(|cohort| cohort.start <= time);
        (&self.all[next - 1], self.all.get(next).map_or(now + 1, |cohort| cohort.start))
    }

    /// The time since which `keys` keys have been used, which is what LRU would hold. It is `None` if
    /// there are fewer.
    pub fn time_holding(&self, keys: f64, now: u64) -> Option<f64> {
        let mut left = keys;
        for (cohort, end) in self.newest_first(now) {
            let total = f64::from(cohort.total);
            if total > left {
                return Some(end as f64 - (end - cohort.start) as f64 * left / total);
            }
            left -= total;
        }
        None
    }

    /// Starts a cohort for the uses after `now`, and multiplies the weights of the others by `fade`.
    pub fn start_epoch(&mut self, now: u64, fade: f32) {
        let mut end = now + 1;
        let mut newer = self.all.len() - 1;
        while newer > 0 {
            let start = self.all[newer - 1].start;
            if end.saturating_sub(start).saturating_mul(AGE_OVER_SPAN) > (now + 1) - end {
                end = self.all[newer].start.min(now + 1);
            } else {
                let merged = self.all.remove(newer);
                let older = &mut self.all[newer - 1];
                let room = u32::MAX - older.total;
                if merged.total <= room {
                    older.total += merged.total;
                    older.waiting.iter_mut().zip(*merged.waiting).for_each(|(sum, it)| *sum += it);
                }
                older.weight = f32::midpoint(older.weight, merged.weight);
            }
            newer -= 1;
        }
        // Subnormal numbers are slow, so a weight does not fade to nothing.
        self.all.iter_mut().for_each(|cohort| cohort.weight = (cohort.weight * fade).max(1e-9));
        if self.all.last().is_some_and(|last| last.start <= now) {
            self.all.push(Cohort::new(now + 1));
        }
        self.recent = 0;
    }
}

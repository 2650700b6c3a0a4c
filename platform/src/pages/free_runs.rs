//! The free pages of an allocator, as runs of adjacent ones.

use std::collections::{BTreeMap, BTreeSet};

/// The pages are divided into zones, which no run crosses.
#[derive(Debug)]
pub struct FreePages {
    /// Each zone's runs, and the page at which the zone ends.
    zones: Vec<(FreeRuns, u64)>,
}

impl FreePages {
    /// No page is free yet. The last zone has no end, and so is not among the `borders`.
    pub fn new(borders: &[u64]) -> Self {
        let ends = borders.iter().copied().chain([u64::MAX]);
        Self { zones: ends.map(|end| (FreeRuns::default(), end)).collect() }
    }

    pub fn count(&self) -> u64 {
        self.zones.iter().map(|(runs, _)| runs.pages).sum()
    }

    pub fn count_in(&self, zone: usize) -> u64 {
        self.zones[zone].0.pages
    }

    pub fn longest_run(&self) -> u64 {
        let longest = self.zones.iter().filter_map(|(runs, _)| runs.by_length.last());
        longest.map(|&(pages, _)| pages).max().unwrap_or(0)
    }

    /// Takes up to `wanted` pages from the zone if that has so many, and otherwise from the emptiest.
    /// Returns the first page and the number taken.
    pub fn take(&mut self, wanted: u64, mut zone: usize) -> Option<(u64, u64)> {
        if self.count_in(zone) < wanted {
            zone = (0..self.zones.len()).max_by_key(|&zone| self.count_in(zone))?;
        }
        self.zones[zone].0.take(wanted)
    }

    /// Takes exactly these pages, if they are all free and lie in one zone.
    pub fn claim(&mut self, start: u64, pages: u64) -> bool {
        let zone = self.zones.partition_point(|&(_, end)| end <= start);
        self.zones[zone].0.claim(start, pages)
    }

    pub fn free(&mut self, mut start: u64, pages: u64) {
        let last = start + pages;
        for (runs, end) in &mut self.zones {
            if start < last.min(*end) {
                runs.free(start, last.min(*end) - start);
                start = *end;
            }
        }
    }
}

/// The runs of free pages. Adjacent runs are always merged.
#[derive(Debug, Default)]
struct FreeRuns {
    /// The length of each run, by its first page.
    by_start: BTreeMap<u64, u64>,
    /// The length and the first page of each run.
    by_length: BTreeSet<(u64, u64)>,
    pages: u64,
}

impl FreeRuns {
    /// Takes `wanted` pages from the shortest run that has them, or else the whole longest run. Returns
    /// the first page and the number taken.
    fn take(&mut self, wanted: u64) -> Option<(u64, u64)> {
        let fitting = self.by_length.range((wanted, 0)..).next();
        let &(pages, start) = fitting.or_else(|| self.by_length.last())?;
        let taken = pages.min(wanted);
        self.remove(start, pages);
        self.insert(start + taken, pages - taken);
        Some((start, taken))
    }

    fn claim(&mut self, start: u64, pages: u64) -> bool {
        let preceding =
            self.by_start.range(..=start).next_back().map(|(&first, &length)| (first, length));
        let Some((first, length)) =
            preceding.filter(|(first, length)| first + length >= start + pages)
        else {
            return false;
        };
        self.remove(first, length);
        self.insert(first, start - first);
        self.insert(start + pages, first + length - start - pages);
        true
    }

    fn free(&mut self, mut start: u64, mut pages: u64) {
        if let Some(&after) = self.by_start.get(&(start + pages)) {
            self.remove(start + pages, after);
            pages += after;
        }
        if let Some((&before, &length)) = self.by_start.range(..start + pages).next_back() {
            assert!(before + length <= start, "pages were freed twice");
            if before + length == start {
                self.remove(before, length);
                start = before;
                pages += length;
            }
        }
        self.insert(start, pages);
    }

    fn insert(&mut self, start: u64, pages: u64) {
        if pages > 0 {
            self.by_start.insert(start, pages);
            self.by_length.insert((pages, start));
            self.pages += pages;
        }
    }

    fn remove(&mut self, start: u64, pages: u64) {
        self.by_start.remove(&start);
        self.by_length.remove(&(pages, start));
        self.pages -= pages;
    }
}

//! Allocates offsets in a flat address space. It never touches that space, so it serves DRAM, GPU
//! memory and disks alike.
//!
//! A value of a page or more takes whole pages: the shortest run of free pages that fits it, or several
//! runs if none does. It therefore fits whenever enough pages are free. Smaller values share slabs,
//! which are single pages cut into cells.

use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};
use std::collections::{BTreeMap, BTreeSet};
use tensortier_common::limits::{ALIGNMENT, aligned};
use tensortier_common::wire::Extent;

pub const PAGE_BYTES: u64 = 4096;
const CELLS_PER_SLAB: u32 = (PAGE_BYTES / ALIGNMENT) as u32;

/// The parts of one value, in order. Their lengths add up to the value's.
pub type Extents = SmallVec<[Extent; 1]>;

/// The space that a value of `len` bytes takes.
#[inline]
pub fn footprint(len: u64) -> u64 {
    if len < PAGE_BYTES {
        aligned(len)
    } else {
        len.div_ceil(PAGE_BYTES).saturating_mul(PAGE_BYTES)
    }
}

#[derive(Debug)]
pub struct Allocator {
    runs: FreeRuns,
    slabs: Slabs,
    used_bytes: u64,
}

impl Allocator {
    /// Creates an allocator with all pages free. A partial last page is not used.
    pub fn new(capacity_bytes: u64) -> Self {
        let mut runs = FreeRuns::default();
        runs.insert(0, capacity_bytes / PAGE_BYTES);
        Self { runs, slabs: Slabs::default(), used_bytes: 0 }
    }

    /// An allocator that has given out exactly these values. Returns `None` if two overlap, or if one
    /// is not as `allocate` could have returned it. The time depends on their number alone.
    pub fn with_values(capacity_bytes: u64, values: &[Extents]) -> Option<Self> {
        let mut allocator = Self::new(0);
        let mut ranges = Vec::with_capacity(values.len());
        for extents in values {
            let len = extents.iter().try_fold(0, |len: u64, it| len.checked_add(it.len))?;
            let is_small = footprint(len) < PAGE_BYTES;
            for (at, &Extent { offset, len }) in extents.iter().enumerate() {
                let unit = if is_small { ALIGNMENT } else { PAGE_BYTES };
                let end = offset.checked_add(len.checked_next_multiple_of(unit)?)?;
                let is_valid = len > 0
                    && offset.is_multiple_of(unit)
                    && end <= capacity_bytes / PAGE_BYTES * PAGE_BYTES
                    && (at + 1 == extents.len() || len.is_multiple_of(PAGE_BYTES))
                    && (!is_small || offset / PAGE_BYTES == (end - 1) / PAGE_BYTES);
                ranges.push(is_valid.then_some((offset, end))?);
            }
            allocator.used_bytes = allocator.used_bytes.saturating_add(footprint(len));
        }
        ranges.sort_unstable_by_key(|&(start, _)| start);
        if ranges.windows(2).any(|pair| pair[1].0 < pair[0].1) {
            return None;
        }
        let mut next_page = 0;
        for in_page in ranges.chunk_by(|a, b| a.0 / PAGE_BYTES == b.0 / PAGE_BYTES) {
            let (start, end) = in_page[0];
            let page = start / PAGE_BYTES;
            allocator.runs.insert(next_page, page - next_page);
            next_page = end.div_ceil(PAGE_BYTES);
            if end - start < PAGE_BYTES {
                let cells = |bytes| (bytes % PAGE_BYTES / ALIGNMENT) as u32;
                let used =
                    in_page.iter().map(|&(start, end)| mask(cells(start), cells(end - start)));
                allocator.slabs.insert(page, used.sum());
            }
        }
        allocator.runs.insert(next_page, capacity_bytes / PAGE_BYTES - next_page);
        Some(allocator)
    }

    /// The sum of the footprints of all allocated values.
    pub fn used_bytes(&self) -> u64 {
        self.used_bytes
    }

    pub fn allocate(&mut self, len: u64) -> Option<Extents> {
        let extents = match footprint(len) {
            0 => Extents::new(),
            bytes if bytes < PAGE_BYTES => {
                let offset = self.slabs.take((bytes / ALIGNMENT) as u32, &mut self.runs)?;
                smallvec![Extent { offset, len }]
            }
            _ => self.allocate_pages(len)?,
        };
        self.used_bytes += footprint(len);
        Some(extents)
    }

    fn allocate_pages(&mut self, len: u64) -> Option<Extents> {
        if len.div_ceil(PAGE_BYTES) > self.runs.pages {
            return None;
        }
        let mut extents = Extents::new();
        let mut left = len;
        while left > 0 {
            let (start, pages) = self.runs.take(left.div_ceil(PAGE_BYTES))?;
            let len = left.min(pages * PAGE_BYTES);
            extents.push(Extent { offset: start * PAGE_BYTES, len });
            left -= len;
        }
        Some(extents)
    }

    pub fn longest_run_bytes(&self) -> u64 {
        self.runs.by_length.last().map_or(0, |&(pages, _)| pages * PAGE_BYTES)
    }

    /// Allocates exactly these pages if they are all free, and otherwise nothing.
    pub fn claim(&mut self, extents: &[Extent]) -> bool {
        for (at, extent) in extents.iter().enumerate() {
            if !self.runs.claim(extent.offset / PAGE_BYTES, extent.len / PAGE_BYTES) {
                self.free(&extents[..at]);
                return false;
            }
            self.used_bytes += extent.len;
        }
        true
    }

    /// Frees the extents that one call of `allocate` returned.
    pub fn free(&mut self, extents: &[Extent]) {
        let bytes = footprint(extents.iter().map(|extent| extent.len).sum());
        self.used_bytes -= bytes;
        for extent in extents {
            if bytes < PAGE_BYTES {
                self.slabs.free(extent.offset, (bytes / ALIGNMENT) as u32, &mut self.runs);
            } else {
                self.runs.free(extent.offset / PAGE_BYTES, extent.len.div_ceil(PAGE_BYTES));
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

/// Pages that are cut into 256-byte cells. A slab holds values of any size, so evicting one small value
/// can make room for any other.
#[derive(Debug, Default)]
struct Slabs {
    /// A bit mask of the used cells of each slab that is partly full, by page. A full slab has no
    /// entry.
    partial: HashMap<u64, u16>,
    /// The same slabs, by their longest run of free cells and then by page.
    by_gap: BTreeSet<(u32, u64)>,
}

impl Slabs {
    fn take(&mut self, cells: u32, runs: &mut FreeRuns) -> Option<u64> {
        let (page, used) = match self.by_gap.range((cells, 0)..).next() {
            Some(&(_, page)) => (page, self.remove(page)),
            None => (runs.take(1)?.0, 0),
        };
        let first = (0..=CELLS_PER_SLAB - cells).find(|&first| used & mask(first, cells) == 0);
        let first = first.expect("the slab is indexed under a gap of this length");
        self.insert(page, used | mask(first, cells));
        Some(page * PAGE_BYTES + u64::from(first) * ALIGNMENT)
    }

    fn free(&mut self, offset: u64, cells: u32, runs: &mut FreeRuns) {
        let page = offset / PAGE_BYTES;
        let freed = mask((offset % PAGE_BYTES / ALIGNMENT) as u32, cells);
        let used = self.remove(page);
        assert!(used & freed == freed, "cells were freed twice");
        match used & !freed {
            0 => runs.free(page, 1),
            used => self.insert(page, used),
        }
    }

    /// Records a slab's used cells, unless the slab is full.
    fn insert(&mut self, page: u64, used: u16) {
        if used != u16::MAX {
            self.partial.insert(page, used);
            self.by_gap.insert((longest_gap(used), page));
        }
    }

    /// Removes a slab's record, and returns its used cells.
    fn remove(&mut self, page: u64) -> u16 {
        let Some(used) = self.partial.remove(&page) else { return u16::MAX };
        self.by_gap.remove(&(longest_gap(used), page));
        used
    }
}

fn mask(first: u32, cells: u32) -> u16 {
    (((1u32 << cells) - 1) << first) as u16
}

/// The length of the longest run of free cells. Each step shortens every run by one.
fn longest_gap(used: u16) -> u32 {
    let shortened = std::iter::successors(Some(!used), |free| Some(free & (free << 1)));
    shortened.take_while(|&free| free != 0).count() as u32
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const CAPACITY: u64 = 64 * PAGE_BYTES;

    fn sizes() -> impl Strategy<Value = u64> {
        prop_oneof![0..600u64, 0..2 * PAGE_BYTES, 0..CAPACITY / 2]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..Default::default() })]

        #[test]
        #[cfg_attr(miri, ignore = "it is slow, and the allocator has no unsafe code")]
        fn never_overlaps_refuses_needlessly_or_leaks(
            steps in prop::collection::vec((sizes(), any::<Option<prop::sample::Index>>()), 0..200),
        ) {
            let mut allocator = Allocator::new(CAPACITY);
            let mut cells = vec![false; (CAPACITY / ALIGNMENT) as usize];
            let mut live: Vec<Extents> = Vec::new();
            let mark = |cells: &mut [bool], extents: &[Extent], to: bool| {
                let whole_pages = footprint(extents.iter().map(|e| e.len).sum()) >= PAGE_BYTES;
                let unit = if whole_pages { PAGE_BYTES } else { ALIGNMENT };
                for extent in extents {
                    assert_eq!(extent.offset % unit, 0);
                    let end = extent.offset + extent.len.next_multiple_of(unit);
                    for cell in extent.offset / ALIGNMENT..end / ALIGNMENT {
                        assert_eq!(std::mem::replace(&mut cells[cell as usize], to), !to);
                    }
                }
            };
            for (len, victim) in steps {
                if let Some(victim) = victim.filter(|_| !live.is_empty()) {
                    let extents = live.swap_remove(victim.index(live.len()));
                    mark(&mut cells, &extents, false);
                    allocator.free(&extents);
                }
                let free: Vec<bool> = cells.chunks(16).map(|page| !page.contains(&true)).collect();
                let pages = len.div_ceil(PAGE_BYTES) as usize;
                match allocator.allocate(len) {
                    Some(extents) => {
                        prop_assert_eq!(extents.iter().map(|e| e.len).sum::<u64>(), len);
                        let had_run = free.split(|free| !free).any(|run| run.len() >= pages);
                        prop_assert!(extents.len() <= 1 || !had_run);
                        mark(&mut cells, &extents, true);
                        live.push(extents);
                    }
                    None => prop_assert!(free.iter().filter(|free| **free).count() < pages),
                }
                let used = cells.iter().filter(|used| **used).count() as u64 * ALIGNMENT;
                prop_assert_eq!(allocator.used_bytes(), used);
            }
            live.iter().for_each(|extents| allocator.free(extents));
            prop_assert_eq!(allocator.allocate(CAPACITY).unwrap().len(), 1);
        }
    }

    #[test]
    fn small_values_share_a_page() {
        let mut allocator = Allocator::new(PAGE_BYTES);
        let offsets = [100, 300, 3000, 1].map(|len| allocator.allocate(len).unwrap()[0].offset);
        assert_eq!(offsets, [0, 256, 768, 3840]);
        assert!(allocator.allocate(1).is_none() && allocator.allocate(u64::MAX).is_none());
    }

    #[test]
    fn lmcache_values_fill_the_space() {
        let mut allocator = Allocator::new(2 << 30);
        let len = (32 << 20) + 28;
        assert_eq!(std::iter::from_fn(|| allocator.allocate(len)).count(), 63);
    }
}

//! Allocates offsets in a flat address space. It never touches that space, so it serves DRAM, GPU
//! memory and disks alike.
//!
//! A value of a page or more takes whole pages: the shortest run of free pages that fits it, or several
//! runs if none does. It therefore fits whenever enough pages are free. Smaller values share slabs,
//! which are single pages cut into cells.
//!
//! The space may be divided into zones, of which an allocation prefers one.

use super::free_runs::FreePages;
use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};
use std::collections::BTreeSet;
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
    runs: FreePages,
    slabs: Slabs,
    used_bytes: u64,
}

impl Allocator {
    /// Creates an allocator with all pages free. A partial last page is not used.
    /// `borders` are the pages at which the zones after the first begin.
    pub fn new(capacity_bytes: u64, borders: &[u64]) -> Self {
        let mut runs = FreePages::new(borders);
        runs.free(0, capacity_bytes / PAGE_BYTES);
        Self { runs, slabs: Slabs::default(), used_bytes: 0 }
    }

    /// An allocator that has given out exactly these values. Returns `None` if two overlap, or if one
    /// is not as `allocate` could have returned it. The time depends on their number alone.
    pub fn with_values(capacity_bytes: u64, borders: &[u64], values: &[Extents]) -> Option<Self> {
        let mut allocator = Self::new(0, borders);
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
            allocator.runs.free(next_page, page - next_page);
            next_page = end.div_ceil(PAGE_BYTES);
            if end - start < PAGE_BYTES {
                let cells = |bytes| (bytes % PAGE_BYTES / ALIGNMENT) as u32;
                let used =
                    in_page.iter().map(|&(start, end)| mask(cells(start), cells(end - start)));
                allocator.slabs.insert(page, used.sum());
            }
        }
        allocator.runs.free(next_page, capacity_bytes / PAGE_BYTES - next_page);
        Some(allocator)
    }

    /// The sum of the footprints of all allocated values.
    pub fn used_bytes(&self) -> u64 {
        self.used_bytes
    }

    pub fn free_bytes_in(&self, zone: usize) -> u64 {
        self.runs.count_in(zone) * PAGE_BYTES
    }

    pub fn allocate(&mut self, len: u64, zone: usize) -> Option<Extents> {
        let extents = match footprint(len) {
            0 => Extents::new(),
            bytes if bytes < PAGE_BYTES => {
                let offset = self.slabs.take((bytes / ALIGNMENT) as u32, &mut self.runs, zone)?;
                smallvec![Extent { offset, len }]
            }
            _ => self.allocate_pages(len, zone)?,
        };
        self.used_bytes += footprint(len);
        Some(extents)
    }

    fn allocate_pages(&mut self, len: u64, zone: usize) -> Option<Extents> {
        if len.div_ceil(PAGE_BYTES) > self.runs.count() {
            return None;
        }
        let mut extents = Extents::new();
        let mut left = len;
        while left > 0 {
            let (start, pages) = self.runs.take(left.div_ceil(PAGE_BYTES), zone)?;
            let len = left.min(pages * PAGE_BYTES);
            extents.push(Extent { offset: start * PAGE_BYTES, len });
            left -= len;
        }
        Some(extents)
    }

    pub fn longest_run_bytes(&self) -> u64 {
        self.runs.longest_run() * PAGE_BYTES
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
    fn take(&mut self, cells: u32, runs: &mut FreePages, zone: usize) -> Option<u64> {
        let (page, used) = match self.by_gap.range((cells, 0)..).next() {
            Some(&(_, page)) => (page, self.remove(page)),
            None => (runs.take(1, zone)?.0, 0),
        };
        let first = (0..=CELLS_PER_SLAB - cells).find(|&first| used & mask(first, cells) == 0);
        let first = first.expect("the slab is indexed under a gap of this length");
        self.insert(page, used | mask(first, cells));
        Some(page * PAGE_BYTES + u64::from(first) * ALIGNMENT)
    }

    fn free(&mut self, offset: u64, cells: u32, runs: &mut FreePages) {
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
            let mut allocator = Allocator::new(CAPACITY, &[]);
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
                match allocator.allocate(len, 0) {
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
            prop_assert_eq!(allocator.allocate(CAPACITY, 0).unwrap().len(), 1);
        }
    }

    #[test]
    fn small_values_share_a_page() {
        let mut allocator = Allocator::new(PAGE_BYTES, &[]);
        let offsets = [100, 300, 3000, 1].map(|len| allocator.allocate(len, 0).unwrap()[0].offset);
        assert_eq!(offsets, [0, 256, 768, 3840]);
        assert!(allocator.allocate(1, 0).is_none() && allocator.allocate(u64::MAX, 0).is_none());
    }

    #[test]
    fn a_value_lies_in_its_zone_until_that_is_full_and_then_wherever_there_is_room() {
        let mut allocator = Allocator::new(12 * PAGE_BYTES, &[4, 8]);
        let mut pages = |count, zone| -> Vec<_> {
            let extents = allocator.allocate(count * PAGE_BYTES, zone).unwrap();
            extents.iter().map(|it| (it.offset / PAGE_BYTES, it.len / PAGE_BYTES)).collect()
        };
        assert_eq!(pages(3, 1), [(4, 3)]);
        assert_eq!(pages(1, 2), [(8, 1)]);
        assert_eq!(pages(2, 1), [(0, 2)]);
        assert_eq!(pages(6, 1), [(9, 3), (2, 2), (7, 1)]);
    }

    #[test]
    fn a_value_from_before_a_restart_may_cross_a_border() {
        let value: Extents = smallvec![Extent { offset: 2 * PAGE_BYTES, len: 3 * PAGE_BYTES }];
        let values = std::slice::from_ref(&value);
        let mut allocator = Allocator::with_values(8 * PAGE_BYTES, &[4], values).unwrap();
        let free = |it: &Allocator| [0, 1].map(|zone| it.free_bytes_in(zone) / PAGE_BYTES);
        assert_eq!(free(&allocator), [2, 3]);
        allocator.free(&value);
        assert_eq!(free(&allocator), [4, 4]);
    }

    #[test]
    fn lmcache_values_fill_the_space() {
        let mut allocator = Allocator::new(2 << 30, &[]);
        let len = (32 << 20) + 28;
        assert_eq!(std::iter::from_fn(|| allocator.allocate(len, 0)).count(), 63);
    }
}

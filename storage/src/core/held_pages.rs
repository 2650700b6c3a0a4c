//! Counts the whole pages that a set of values occupies.
//!
//! Small values share a page, which is called a slab. One value that cannot be evicted keeps its
//! whole slab from large values, so the sum of the sizes would overstate the room that is left.

use super::totals::Adjust;
use tensortier_platform::pages::{Block, PAGE_BYTES};

#[derive(Debug, PartialEq, Eq)]
pub struct HeldPages {
    /// The pages of values that have whole pages.
    pages: u64,
    slabs: u64,
    /// How many of the values each slab has, by page.
    in_slab: Vec<u8>,
}

fn slab_of(block: &Block) -> Option<usize> {
    let is_small = (1..PAGE_BYTES).contains(&block.footprint());
    is_small.then(|| (block.extents()[0].offset / PAGE_BYTES) as usize)
}

impl HeldPages {
    pub fn new(capacity_bytes: u64) -> Self {
        Self { pages: 0, slabs: 0, in_slab: vec![0; (capacity_bytes / PAGE_BYTES) as usize] }
    }

    pub fn bytes(&self) -> u64 {
        (self.pages + self.slabs) * PAGE_BYTES
    }

    pub fn slab_bytes(&self) -> u64 {
        self.slabs * PAGE_BYTES
    }

    /// What counting this block too would add to [`HeldPages::bytes`].
    pub fn growth(&self, block: &Block) -> u64 {
        match slab_of(block) {
            Some(slab) if self.in_slab[slab] > 0 => 0,
            Some(_) => PAGE_BYTES,
            None => block.footprint(),
        }
    }

    #[inline]
    pub fn count(&mut self, block: &Block, adjust: Adjust) {
        match slab_of(block) {
            Some(slab) => {
                let before = self.in_slab[slab];
                self.in_slab[slab] = adjust(before.into(), 1) as u8;
                self.slabs = adjust(self.slabs, u64::from(before == 0 || self.in_slab[slab] == 0));
            }
            None => self.pages = adjust(self.pages, block.footprint() / PAGE_BYTES),
        }
    }
}

//! The values whose pages clients read in place.

use crate::{Block, PAGE_BYTES};
use foldhash::HashMap;
use parking_lot::Mutex;
use std::sync::Arc;

#[derive(Debug, Default, Clone)]
pub struct Views(Arc<Mutex<Viewed>>);

#[derive(Debug, Default)]
struct Viewed {
    /// How many views each block has, by its offset.
    counts: HashMap<u64, u64>,
    /// A block counts once, since further views of it hold no more pages.
    bytes: u64,
}

/// Keeps a value's pages allocated, and counted against the cap on views.
#[derive(Debug)]
pub struct View {
    block: Block,
    views: Views,
}

/// A small value keeps its whole page from larger ones.
fn held_bytes(block: &Block) -> u64 {
    block.footprint().max(PAGE_BYTES)
}

impl Views {
    pub fn bytes(&self) -> u64 {
        self.0.lock().bytes
    }

    /// `allows` is asked with the bytes of this view, and with those of all views if it adds to them.
    /// Only a value in one piece can be viewed.
    pub fn add(
        &self,
        block: &Block,
        allows: impl FnOnce(u64, Option<u64>) -> bool,
    ) -> Option<View> {
        let [extent] = block.extents() else { return None };
        let mut viewed = self.0.lock();
        let is_new = !viewed.counts.contains_key(&extent.offset);
        let new_total = is_new.then(|| viewed.bytes + held_bytes(block));
        if !allows(held_bytes(block), new_total) {
            return None;
        }
        viewed.bytes = new_total.unwrap_or(viewed.bytes);
        *viewed.counts.entry(extent.offset).or_default() += 1;
        Some(View { block: block.clone(), views: self.clone() })
    }
}

impl View {
    /// What it counts against its client's share.
    pub fn bytes(&self) -> u64 {
        held_bytes(&self.block)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        let offset = self.block.extents()[0].offset;
        let mut viewed = self.views.0.lock();
        let count = viewed.counts.get_mut(&offset).expect("it was counted when it was made");
        *count -= 1;
        if *count == 0 {
            viewed.counts.remove(&offset);
            viewed.bytes -= self.bytes();
        }
    }
}

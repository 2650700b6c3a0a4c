//! Views: values that clients on this host read in place, in the node's shared memory.

use foldhash::HashMap;
use parking_lot::Mutex;
use std::sync::Arc;
use tensortier_platform::pages::{Block, PAGE_BYTES};

/// The total that views hold. It has a lock of its own, so that dropping a view does not take the
/// store's.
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

/// A small value counts as a page, since it keeps that from larger values.
fn held_bytes(block: &Block) -> u64 {
    block.footprint().max(PAGE_BYTES)
}

impl Views {
    pub fn bytes(&self) -> u64 {
        self.0.lock().bytes
    }

    /// Adds a view if `allows` agrees. That is given the view's bytes, and the new total of all views
    /// unless the block has a view already. Only a value in one extent can be viewed.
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
    /// What the view counts against its client's share.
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

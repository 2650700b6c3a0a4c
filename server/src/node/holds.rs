//! Records the pages that a session's client may touch, for the node's next process. It does nothing
//! unless DRAM outlives the process.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use tensortier_common::gpu::GPU_OFFSET;
use tensortier_common::wire::{Extent, Refusal, hold_ids};
use tensortier_platform::{Arena, hold_lock};
use tensortier_storage::Block;
use tensortier_storage::dram::{Hold, Holds, Use};

#[derive(Clone)]
pub struct SessionHolds {
    table: Option<Arc<Holds>>,
    ids: Range<u64>,
}

impl SessionHolds {
    pub fn new(table: Option<Arc<Holds>>, session: u64) -> Self {
        Self { table, ids: hold_ids(session) }
    }

    /// The descriptor that a client keeps for as long as it has holds.
    pub fn lock(&self, arena: &Arena) -> io::Result<Option<OwnedFd>> {
        self.table.as_ref().map(|_| hold_lock::lock(arena, self.ids.clone())).transpose()
    }

    /// The id of the session's view with this number.
    pub fn view_id(&self, number: u64) -> u64 {
        self.ids.start + 1 + number % (self.ids.end - self.ids.start - 1)
    }

    /// Returns `None` if there is no room to record the view.
    pub fn add_view(&self, id: u64, block: &Block) -> Option<Hold> {
        self.add(id, Use::View, block.shared_extents())
    }

    pub fn add_copy(
        &self,
        extents: impl Iterator<Item = Extent>,
        by_dma: bool,
    ) -> Result<Hold, Refusal> {
        let hold = self.add(self.ids.start, if by_dma { Use::Dma } else { Use::Copy }, extents);
        hold.ok_or_else(|| Refusal::Busy("the file system of its dram.path is full".into()))
    }

    fn add(&self, id: u64, purpose: Use, extents: impl Iterator<Item = Extent>) -> Option<Hold> {
        let Some(table) = &self.table else { return Some(Hold::default()) };
        let in_arena: Vec<_> = extents.filter(|extent| extent.offset < GPU_OFFSET).collect();
        if in_arena.is_empty() { Some(Hold::default()) } else { table.add(id, purpose, in_arena) }
    }

    /// Call it once the client has let go, and before the pages are freed.
    pub fn end(&self, hold: Hold) {
        if let Some(table) = &self.table {
            table.end(hold);
        }
    }
}

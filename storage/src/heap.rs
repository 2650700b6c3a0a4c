//! How the heap that the node's limits leave is divided.

use crate::FileSettings;
use tensortier_platform::memory;

/// The stacks of threads that start later, and the buffers of a few connections.
const BASE_BYTES: u64 = 32 << 20;
/// The stacks of sled's threads, which all paths share.
const FILE_TIER_BYTES: u64 = 32 << 20;
/// A path's threads, its sled with that one's cache, and the buffers of a round.
const PATH_BYTES: u64 = 72 << 20;
/// The parts that the uploaders hold, and the buffers of downloads.
const OBJECT_TIER_BYTES: u64 = 80 << 20;

#[derive(Debug, Clone, Copy)]
pub struct HeapBudget {
    pub index_bytes: u64,
    /// For each of the presence cache and the queue of uploads.
    pub object_bytes: u64,
}

impl HeapBudget {
    /// Call it once the arena has been allocated, and before the file tier is opened.
    pub fn measure(file: Option<&FileSettings>, has_objects: bool) -> Self {
        let Some(room) = memory::heap_room_bytes() else {
            return Self { index_bytes: u64::MAX, object_bytes: u64::MAX };
        };
        let files = file.map_or(0, |file| FILE_TIER_BYTES + file.paths.len() as u64 * PATH_BYTES);
        let reserved = BASE_BYTES + files + u64::from(has_objects) * OBJECT_TIER_BYTES;
        // A quarter stays for connections and fragmentation. The reserves are those of a node under
        // full load, so one that has less than them still gets a small index.
        let bytes = (room.saturating_sub(reserved) / 4 * 3).max(room / 16);
        let object_bytes = if has_objects { bytes / 8 } else { 0 };
        Self { index_bytes: bytes - 2 * object_bytes, object_bytes }
    }
}

/// Whether a start that has built an index of this size may go on without running out of memory.
pub fn can_grow(index_bytes: u64) -> bool {
    // The vectors are half of the index, and grow by an eighth at a time.
    memory::heap_room_bytes().is_none_or(|room| room > BASE_BYTES + index_bytes / 16)
}

/// What a vector of this length grows by. Doubling would count twice against a limit on the heap.
pub fn growth(len: usize) -> usize {
    len / 8 + 64
}

/// Lengthens a vector that has an item for each entry, so that it has one for `id`.
#[inline]
pub fn extend_to<T: Clone>(items: &mut Vec<T>, id: u32, filler: T) {
    let len = id as usize + 1;
    if len > items.capacity() {
        items.reserve_exact(len - items.len() + growth(len));
    }
    if len > items.len() {
        items.resize(len, filler);
    }
}

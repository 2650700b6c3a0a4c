//! How the heap that the node's memory limits leave is divided between the index and the tiers.

use tensortier_platform::memory;

/// The stacks of threads that start later, and the buffers of a few connections.
const BASE_BYTES: u64 = 32 << 20;

#[derive(Debug, Clone, Copy)]
pub struct HeapBudget {
    pub index_bytes: u64,
    /// For each of the object tier's two tables: its presence cache and its queue of uploads.
    pub object_table_bytes: u64,
}

impl HeapBudget {
    /// Call it once the arena has been allocated, and before any tier is opened. `tier_bytes` is what
    /// the tiers' threads and buffers take under full load.
    pub fn measure(tier_bytes: u64, has_object_tier: bool) -> Self {
        let Some(room) = memory::heap_room_bytes() else {
            return Self { index_bytes: u64::MAX, object_table_bytes: u64::MAX };
        };
        // A quarter stays for connections and fragmentation. A node that has less than the reserves
        // still gets a small index, since it need not come under full load.
        let bytes = (room.saturating_sub(BASE_BYTES + tier_bytes) / 4 * 3).max(room / 16);
        let object_table_bytes = if has_object_tier { bytes / 8 } else { 0 };
        Self { index_bytes: bytes - 2 * object_table_bytes, object_table_bytes }
    }
}

/// Whether a start that has built an index of this size may go on without running out of memory.
pub fn can_grow(index_bytes: u64) -> bool {
    // At most half of the index is in vectors, which grow by an eighth at a time.
    memory::heap_room_bytes().is_none_or(|room| room > BASE_BYTES + index_bytes / 16)
}

//! What a node and its clients tell each other about GPU memory.

use crate::Status;
use bincode::{Decode, Encode};

/// An extent at or above this offset lies in the node's GPU tier, and not in its arena.
pub const GPU_OFFSET: u64 = 1 << 62;
/// The GPU tier has a pool for each of its devices.
pub const MAX_GPU_POOLS: usize = 16;
const POOL_OFFSET_BITS: u32 = 48;

/// The offset of a pool's first byte.
pub fn pool_offset(pool: u8) -> u64 {
    GPU_OFFSET + (u64::from(pool) << POOL_OFFSET_BITS)
}

/// The pool that an offset lies in, and the offset within that. `None` for an offset in the arena.
pub fn find_pool(offset: u64) -> Option<(usize, u64)> {
    let offset = offset.checked_sub(GPU_OFFSET)?;
    Some(((offset >> POOL_OFFSET_BITS) as usize, offset % (1 << POOL_OFFSET_BITS)))
}

/// Identifies a GPU on its host. Unlike its ordinal, it is the same in every process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct PciAddress {
    pub domain: u32,
    pub bus: u8,
    pub device: u8,
}

impl std::fmt::Display for PciAddress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.0", self.domain, self.bus, self.device)
    }
}

/// Which of a node's memory suits a client's buffers best.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Encode, Decode)]
pub struct Locality {
    pub numa_node: Option<u16>,
    /// The pool for values that go to the GPU tier. It is taken modulo the number of pools.
    pub gpu_pool: u8,
    /// A bit for each pool that the client cannot reach by CUDA IPC.
    pub unopened_pools: u16,
}

/// Which kind of memory holds the client's side of a value.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Encode, Decode)]
pub enum Placement {
    #[default]
    Host,
    /// CUDA memory. The bytes pass through the node's DRAM, and go on to its GPU tier.
    Device,
    /// CUDA memory of a client that has mapped the node's GPU tier through CUDA IPC, and so may be
    /// given extents in that tier.
    Ipc,
    /// CUDA failed to copy this item, and the client is resending the request without it. The item
    /// moves no bytes, and stays only so that the other items keep their positions.
    Withdrawn,
    /// The client believes that a cache has this put's key already, and sends no bytes. If it does not,
    /// the status is `NotFound`.
    Omitted,
}

impl Placement {
    /// Fails with the item's status if the node must not serve the item.
    pub fn check(self) -> Result<(), Status> {
        if self == Self::Withdrawn { Err(Status::Unavailable) } else { Ok(()) }
    }
}

/// What a client on the node's host needs to map one pool of its GPU tier.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct GpuShare {
    /// A `CUipcMemHandle`.
    pub handle: [u8; 64],
    pub bytes: u64,
    pub device: PciAddress,
}

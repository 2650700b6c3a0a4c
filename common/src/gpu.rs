//! What a node and its clients tell each other about GPU memory.

use crate::Status;
use bincode::{Decode, Encode};

/// An extent at or above this offset lies in the node's GPU tier, and not in its arena.
pub const GPU_OFFSET: u64 = 1 << 62;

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

/// What a client on the node's host needs to map its GPU tier.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct GpuShare {
    /// A `CUipcMemHandle`.
    pub handle: [u8; 64],
    pub bytes: u64,
}

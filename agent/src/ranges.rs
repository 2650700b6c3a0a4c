//! Ranges of addresses, and the registered memory behind them.

use crate::{Error, MAX_RANGES};
use std::sync::Arc;
use tensortier_common::limits::check_range;
use tensortier_common::wire::Route;
use tensortier_platform::cuda::{self, Device};
use tensortier_platform::{Access, Claim, ClaimError, MemoryRange};
use tensortier_transport as transport;
use tensortier_transport::rdma::{Fabric, Pinned};

const ENCODED_BYTES: usize = 16;

/// The direction of a transfer, as the agent that starts it sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, bincode::Encode, bincode::Decode)]
pub enum Direction {
    /// From the peer into local memory.
    Read,
    Write,
}

/// Bytes of a process's memory, or of a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, bincode::Encode, bincode::Decode)]
pub struct Range {
    /// In a file, the offset.
    pub address: u64,
    pub len: u64,
}

impl Range {
    /// `len` bytes from `offset` into this range.
    #[must_use]
    pub fn part(self, offset: u64, len: u64) -> Self {
        Self { address: self.address.saturating_add(offset), len }
    }
}

impl std::fmt::Display for Range {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the range of {} bytes at {:#x}", self.len, self.address)
    }
}

pub fn encode(ranges: &[Range]) -> Vec<u8> {
    ranges.iter().flat_map(|range| [range.address, range.len]).flat_map(u64::to_le_bytes).collect()
}

pub fn check_list_bytes(bytes: u32) -> Result<usize, transport::Error> {
    check_range("a list of ranges in bytes", bytes as usize, 0, MAX_RANGES * ENCODED_BYTES)?;
    Ok(bytes as usize)
}

pub fn decode(bytes: &[u8]) -> Vec<Range> {
    let pairs = bytes.as_chunks::<ENCODED_BYTES>().0.iter().map(|pair| u128::from_le_bytes(*pair));
    pairs.map(|pair| Range { address: pair as u64, len: (pair >> 64) as u64 }).collect()
}

/// A range of a transfer, at this index in its list, cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum RangeError {
    #[error("{range}, at index {index}, is read-only")]
    ReadOnly { range: Range, index: usize },
    #[error("{range}, at index {index}, is outside registered memory")]
    Unregistered { range: Range, index: usize },
}

/// Ranges that stay registered while this lives. Their bytes are reached through [`Self::claim`].
pub struct PinnedRanges(Vec<(Range, Arc<Pinned>)>);

impl PinnedRanges {
    /// The error names the first range that no one registration holds.
    pub fn new(fabric: &Fabric, ranges: &[Range], writable: bool) -> Result<Self, RangeError> {
        let mut held = Vec::<(Range, Arc<Pinned>)>::with_capacity(ranges.len());
        for (index, &range) in ranges.iter().enumerate().filter(|(_, range)| range.len > 0) {
            let near = held.last().map(|(_, pinned)| pinned);
            let pinned =
                fabric.find_near(near, range.address, range.len, writable).ok_or_else(|| {
                    match fabric.find(range.address, range.len, false) {
                        Some(_) => RangeError::ReadOnly { range, index },
                        None => RangeError::Unregistered { range, index },
                    }
                })?;
            held.push((range, pinned));
        }
        Ok(Self(held))
    }

    pub fn ranges(&self) -> Vec<Range> {
        self.0.iter().map(|(range, _)| *range).collect()
    }

    pub fn lens(&self) -> Vec<usize> {
        self.0.iter().map(|(range, _)| range.len as usize).collect()
    }

    pub fn pinned(&self) -> impl Iterator<Item = &Arc<Pinned>> {
        self.0.iter().map(|(_, pinned)| pinned)
    }

    /// The GPU of each range that is on one.
    pub fn devices(&self) -> impl Iterator<Item = Device> {
        self.pinned().filter_map(|pinned| pinned.memory.device())
    }

    /// A GPU whose bytes need the staging ring on this route.
    pub fn staged_device(&self, route: Route) -> Option<Device> {
        self.devices().next().filter(|_| route.is_sent_by_cpu())
    }

    /// Waits until no transfer or claim in this process conflicts with this access to the ranges.
    /// Drop the claim before `self`, since a deregistration waits only for that.
    pub async fn claim(&self, access: Access) -> Result<Claim, ClaimError> {
        let mut ranges = Vec::with_capacity(self.0.len());
        for (Range { address, len }, pinned) in &self.0 {
            ranges.push(MemoryRange { memory: &pinned.memory, address: *address, len: *len });
        }
        Claim::of_ranges(&ranges, access).await
    }
}

/// Copies the claimed bytes of a small transfer, which has `len` of them.
pub fn gather(claim: &Claim, len: usize) -> Result<Vec<u8>, transport::Error> {
    if let Some(bytes) = claim.bytes() {
        return Ok(bytes.into());
    }
    let mut bytes = vec![0; len];
    cuda::copy_all(claim.segments(), [bytes.as_mut_slice().into()])?;
    Ok(bytes)
}

/// Fills the claimed ranges of a small transfer, which has `len` bytes.
pub fn scatter(bytes: &[u8], claim: &mut Claim, len: usize) -> Result<(), transport::Error> {
    if bytes.len() != len {
        return Err(transport::Error::unexpected("as many bytes as the ranges have"));
    }
    match claim.bytes_mut() {
        Some(target) => target.copy_from_slice(bytes),
        None => cuda::copy_all(&[bytes.into()], claim.segments_mut())?,
    }
    Ok(())
}

/// Claims the local ranges of a transfer that this agent has started.
pub async fn claim_local(local: &PinnedRanges, direction: Direction) -> Result<Claim, Error> {
    let access = if direction == Direction::Read { Access::Write } else { Access::Read };
    local.claim(access).await.map_err(|error| Error::Invalid(format!("locally, {error}")))
}

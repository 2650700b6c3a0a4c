//! Verbs, from a library that is loaded at run time: devices, regions and queue pairs.
//!
//! Without the `rdma` feature the same types exist, and no device can be listed.

#[cfg_attr(feature = "rdma", path = "verbs/mod.rs")]
#[cfg_attr(not(feature = "rdma"), path = "absent.rs")]
mod backend;

pub use backend::{Device, QueuePair, Region, ports};

use crate::{Segment, SegmentMut};
use bincode::{Decode, Encode};
use rustix::mm::{self, MapFlags, MlockFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use std::net::Ipv6Addr;
use std::time::Duration;

/// In order of preference.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum Network {
    InfiniBand,
    RoceV2,
    RoceV1,
}

/// An active port of a device, under one of its GIDs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Port {
    pub device: String,
    pub number: u8,
    pub gid_index: u8,
    pub gid: Ipv6Addr,
    pub network: Network,
}

impl std::fmt::Display for Port {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { device, number, gid_index, gid, network } = self;
        write!(f, "{device}:{number}:{gid_index} ({network:?}, {})", gid.to_canonical())
    }
}

/// What the other end needs to connect to a queue pair.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct Endpoint {
    pub network: Network,
    pub gid: Ipv6Addr,
    pub lid: u16,
    pub queue_pair: u32,
    /// Random, so that late packets of an earlier queue pair with this number are ignored.
    pub first_packet: u32,
    /// As verbs number it.
    pub mtu: u8,
    /// How many READs it answers at once.
    pub reads: u8,
    pub probe: Probe,
}

/// Memory of a device that holds nobody's data, for its peers to try a path and to flush with.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct Probe {
    /// The address and key of zeros, which peers can only read.
    pub source: (u64, u32),
    /// The address and key of memory that peers can only write, and that nobody reads.
    pub sink: (u64, u32),
}

/// The largest payload of one packet that verbs know, in bytes.
pub const MAX_MTU: u16 = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It posts work, and its peer can reach no memory through it.
    Active,
    Passive,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

#[derive(Debug, Clone, Copy)]
pub struct Tuning {
    pub traffic_class: u8,
    /// About how long a peer may leave a packet unanswered, over all retries.
    pub timeout: Duration,
}

/// The local side of a transfer.
#[derive(Debug)]
pub enum Local<'s, 'a> {
    /// The segments are written to the peer.
    Sources(&'s [Segment<'a>]),
    /// The segments are filled from the peer. Each must allow RDMA writes.
    Targets(&'s mut [SegmentMut<'a>]),
}

/// The region that a local segment lies in, and the segment's counterpart at the peer.
#[derive(Debug, Clone, Copy)]
pub struct Work<'a> {
    pub region: &'a Region,
    pub address: u64,
    pub key: u32,
}

/// The bytes that this process may register, if that is limited.
pub fn lock_limit() -> Option<u64> {
    let limit = getrlimit(Resource::Memlock).current?;
    // CAP_IPC_LOCK lifts the limit, but not inside a user namespace, so only a try tells.
    let beyond = (limit as usize).checked_add(rustix::param::page_size());
    (!beyond.is_some_and(can_lock)).then_some(limit)
}

/// It allocates no memory, since pages are locked only once they are touched.
fn can_lock(len: usize) -> bool {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: the kernel picks the range, and nothing else learns of it before it is unmapped.
    unsafe {
        mm::mmap_anonymous(std::ptr::null_mut(), len, ProtFlags::READ, flags).is_ok_and(|start| {
            let locked = mm::mlock_with(start, len, MlockFlags::ONFAULT);
            let _ = mm::munmap(start, len);
            locked.is_ok()
        })
    }
}

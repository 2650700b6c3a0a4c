//! The descriptions of ports, endpoints and transfers, which exist with and without the `rdma` feature.

use crate::{Segment, SegmentMut};
use bincode::{Decode, Encode};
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

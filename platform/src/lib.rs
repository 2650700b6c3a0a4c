//! The unsafe code of tensortier, behind safe interfaces: mappings, pages, sockets, disks, CUDA,
//! verbs, and the copy and checksum kernels.
//!
//! Bytes are reached through spans and segments, which follow the rules of Rust's references. They
//! come from a slice, from a block of a [`pages::Pool`], or from a claim that is checked at run time.
//!
//! Safety never depends on a destructor running. A disk operation blocks until the device has
//! finished. A GPU copy or an RDMA transfer that outlasts its call takes its targets by value, and
//! tells their owner: see [`InFlight`].

#![allow(unsafe_code, reason = "this crate is where it is confined")]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("tensortier needs 64-bit Linux");

mod arena;
mod buffers;
pub mod checksum;
mod claims;
pub mod copy;
pub mod cuda;
mod cuda_driver;
pub mod disk;
pub mod exit;
pub mod fork;
#[cfg(feature = "heap")]
pub mod heap;
mod kernels;
pub mod memory;
pub mod owner;
pub mod pages;
pub mod parallel;
pub mod rdma;
mod segment;
mod shared;
pub mod single_writer;
mod socket;
mod span;
mod spin;

pub use arena::{Arena, huge_page_bytes};
pub use buffers::{Claim, Memory, MemoryRange, Owned};
pub use claims::{Access, ClaimError};
pub use segment::{InFlight, Segment, SegmentMut};
pub use shared::{SharedMapping, SharedPages, SharedView};
pub use socket::Socket;
pub use span::{Cursor, CursorMut, Piece, Span, SpanMut};

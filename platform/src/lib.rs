//! The unsafe code of tensortier, behind safe interfaces: mappings, sockets, disks, CUDA, verbs, and
//! the copy and checksum kernels.

#![allow(unsafe_code, reason = "this crate is where it is confined")]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("tensortier needs 64-bit Linux");

mod arena;
pub mod checksum;
pub mod copy;
pub mod cuda;
pub mod disk;
pub mod exit;
pub mod fork;
mod held;
pub mod memory;
pub mod owner;
pub mod parallel;
pub mod rdma;
mod segment;
mod socket;
mod span;
mod spin;

pub use arena::{Arena, Mapping, huge_page_bytes};
pub use held::{Memory, Owned};
pub use segment::{Segment, SegmentMut};
pub use socket::Socket;
pub use span::{Cursor, Piece, Span, SpanMut};

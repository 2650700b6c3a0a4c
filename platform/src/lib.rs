//! The unsafe code of tensortier, behind safe interfaces: memory mappings, pages, the heap, sockets,
//! disks, CUDA, RDMA verbs, and the copy and checksum kernels.
//!
//! Other crates reach bytes through these types, which follow the rules of Rust's references:
//!
//! | Type | What it is |
//! |---|---|
//! | [`Span`], [`SpanMut`] | A borrowed range of host memory |
//! | [`Segment`], [`SegmentMut`] | A borrowed range of host or GPU memory |
//! | [`pages::Block`], [`pages::BlockMut`] | The memory of one stored value, from a [`pages::Pool`] |
//! | [`Memory`] | A shared owner of memory that can be registered with a device |
//! | [`Claim`] | A borrow of a `Memory` that is checked at run time |
//! | [`Arena`], [`SharedMapping`] | A node's shared-memory region, and a client's mapping of it |
//!
//! Safety never depends on a destructor running. A disk operation blocks until the device has
//! finished. A GPU copy or an RDMA transfer that outlasts its call takes its targets by value, and
//! tells their owner: see [`InFlight`].

#![allow(unsafe_code, reason = "the workspace confines its unsafe code to this crate")]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("tensortier needs 64-bit Linux");

mod arena;
mod buffers;
mod cell_file;
pub mod checksum;
mod claims;
pub mod compare;
pub mod copy;
pub mod cuda;
mod cuda_driver;
pub mod disk;
pub mod exit;
pub mod fork;
#[cfg(feature = "heap")]
pub mod heap;
pub mod hold_lock;
mod kernels;
pub mod malloc;
pub mod memory;
pub mod owner;
pub mod pages;
pub mod parallel;
pub mod rdma;
pub mod ring;
mod segment;
mod shared;
pub mod single_writer;
mod socket;
mod span;
mod spin;
pub mod topology;
mod zero_copy;

pub use arena::{Arena, block_bytes, huge_page_bytes};
pub use buffers::{Claim, Memory, MemoryRange, Owned};
pub use cell_file::{CELL_BYTES, CELL_WORDS, CellFile};
pub use claims::{Access, ClaimError};
pub use segment::{InFlight, Segment, SegmentMut};
pub use shared::{SharedMapping, SharedPages, SharedView};
pub use socket::Socket;
pub use span::{Cursor, CursorMut, Piece, Span, SpanMut};
pub use spin::MemorySpinner;
pub use zero_copy::ZeroCopy;

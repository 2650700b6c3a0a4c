//! Presents Python's memory to the client as segments, and the client's memory to Python as
//! objects.
//!
//! For the caller's values and buffers, from the smallest unit up:
//!
//! - A `Part` is the memory of one array, which may be strided and may be on a GPU.
//! - A `Region` is one value or buffer: one part, or several if the caller passed a list or a
//!   structure.
//! - [`Exports`] finds the regions of Python objects, and keeps the objects alive and in place.
//! - [`Regions`] is all the regions of a call, with the [`Owner`] that shares their exports.
//!
//! For results, [`PythonHeap`] and [`DeviceHeap`] make the objects that a get fills.
//!
//! [`Regions`] owns the objects behind its addresses, so their memory is neither freed nor moved
//! while Rust uses it. Python has no borrow checker, so nothing here can keep another thread from
//! using a buffer during a call. As with `socket.recv_into`, that is the caller's duty.

#![allow(unsafe_code, reason = "the buffer protocol is raw pointers")]

mod address;
mod allocation;
mod autograd;
mod device;
mod export;
mod owner;
mod part;
mod region;
mod regions;
mod storage;
mod torch;
mod view;

pub use address::memory_at;
pub use allocation::{NewObject, PythonHeap};
pub use autograd::TrackedTensors;
pub use device::{CudaStreams, DeviceHeap};
pub use export::Exports;
pub use owner::Owner;
pub use region::Identity;
pub use regions::Regions;
pub use view::{typed_view_object, view_object};

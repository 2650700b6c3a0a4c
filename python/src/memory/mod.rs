//! The buffer glue: Python's memory as spans, and the client's memory as Python objects.
//!
//! [`Regions`] owns the objects behind its addresses, so their memory is neither freed nor moved
//! while Rust uses it. Python has no borrow checker, so nothing here can keep another thread from
//! using a buffer during a call. As with `socket.recv_into`, that is the caller's duty.

#![allow(unsafe_code, reason = "the buffer protocol is raw pointers")]

mod autograd;
mod device;
mod export;
mod fresh;
mod kept;
mod region;
mod regions;
mod storage;
mod view;

pub use autograd::Tracked;
pub use device::{DeviceHeap, Streams};
pub use export::Exports;
pub use fresh::{Fresh, PythonHeap};
pub use kept::Kept;
pub use region::Identity;
pub use regions::Regions;
pub use view::view_object;

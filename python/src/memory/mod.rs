//! The buffer glue: Python's memory as spans, and the client's memory as Python objects.

#![allow(unsafe_code, reason = "the buffer protocol is raw pointers")]

mod autograd;
mod device;
mod export;
mod fresh;
mod kept;
mod region;
mod storage;
mod view;

pub use autograd::Tracked;
pub use device::{DeviceHeap, Streams};
pub use export::{Access, Exports};
pub use fresh::{Fresh, PythonHeap};
pub use kept::Kept;
pub use region::{Identity, Region};
pub use view::view_object;

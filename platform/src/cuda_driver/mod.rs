//! The CUDA driver's library and its devices.
//!
//! The memory types name the device that their bytes are on, and [`crate::cuda`] works on those types.
//! This module is therefore beneath both.

mod device;
mod error;
mod library;

pub use device::{Device, Handle, driver};
pub use error::{Error, ErrorKind};
pub(crate) use library::call;
pub use library::{NOT_READY, check, library};

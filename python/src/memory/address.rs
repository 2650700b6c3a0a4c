//! Memory that the caller names by its address, as libraries in C do.

use crate::errors::bad_argument;
use pyo3::prelude::*;
use std::sync::Arc;
use tensortier_client::agent::Range;
use tensortier_client::{Access, Memory};
use tensortier_platform::{cuda, memory};

/// It fails unless the range is mapped now, or with `on_gpu` lies in one CUDA allocation.
pub fn memory_at(py: Python<'_>, range: Range, on_gpu: bool) -> PyResult<Memory> {
    let refuse = |why: String| bad_argument(py, format!("cannot register {range}: {why}"));
    let len = range.len as usize;
    let (device, access) = if on_gpu {
        let device = cuda::locate(range.address as usize, len);
        (Some(device.map_err(|error| refuse(error.to_string()))?), Access::Write)
    } else {
        let access = memory::access_to(range.address, range.len)?;
        let why = "it is not all in this process's memory; for CUDA memory, give device=\"cuda\"";
        (None, access.ok_or_else(|| refuse(why.into()))?)
    };
    let writable = access == Access::Write;
    // SAFETY: the range is valid now, and `Agent.register` makes it the caller's duty to keep it so.
    Ok(unsafe { Memory::on_device(device, (range.address, len), writable, Arc::new(())) })
}

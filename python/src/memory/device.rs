//! The CUDA streams that a call waits for, and the CUDA tensors that a get allocates.

use super::allocation::NewObject;
use crate::errors::bad_argument;
use pyo3::prelude::*;
use tensortier_client::{Allocator, Device, Fence, Layout, SegmentMut};

/// `tensortier._interchange.TORCH_STREAM`.
const TORCH_STREAM: isize = -1;

/// The CUDA streams whose queued work must end before a call touches its arrays.
#[derive(Default, Clone)]
pub struct CudaStreams(Vec<(Device, isize)>);

impl CudaStreams {
    pub fn add(&mut self, device: Device, stream: isize) {
        if !self.0.contains(&(device, stream)) {
            self.0.push((device, stream));
        }
    }

    /// For memory that names no CUDA stream: adds torch's current one, or without torch the default
    /// one.
    pub fn add_current(&mut self, device: Device) {
        self.add(device, TORCH_STREAM);
    }

    /// Records a fence on each CUDA stream, which passes when the work queued so far has ended.
    ///
    /// Call it on the caller's thread, since torch's current stream is per thread. Call it after
    /// all arrays have been exported, since exporting may queue work.
    pub fn record(&self, py: Python<'_>) -> PyResult<Vec<Fence>> {
        let record = |&(device, stream): &(Device, isize)| {
            let stream = match stream {
                TORCH_STREAM => py
                    .import("tensortier._cuda")?
                    .call_method1("current_stream", (device.ordinal(),))?
                    .extract()?,
                named => named as usize,
            };
            // SAFETY: torch never destroys a CUDA stream, and any other array keeps its own alive.
            Ok(unsafe { Fence::record(device, stream) })
        };
        self.0.iter().map(record).collect()
    }
}

/// Allocates a get's values as torch tensors on a GPU, through `tensortier._cuda.DeviceHeap`.
pub struct DeviceHeap {
    heap: Py<PyAny>,
    device: Device,
    stream: usize,
}

impl DeviceHeap {
    /// The heap for the `device` argument of a get, or `None` if that is absent or names the CPU.
    pub fn on(device: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        if device.is_none() {
            return Ok(None);
        }
        let py = device.py();
        let heap = py.import("tensortier._cuda")?.call_method1("heap_for", (device,))?;
        if heap.is_none() {
            return Ok(None);
        }
        let device = Device::open(heap.getattr("ordinal")?.extract()?);
        let device = device.map_err(|error| bad_argument(py, format!("device: {error}")))?;
        Ok(Some(Self { device, stream: heap.getattr("stream")?.extract()?, heap: heap.unbind() }))
    }
}

impl Allocator for DeviceHeap {
    type Memory = NewObject;

    fn allocate(&self, values: &[(usize, &Layout)]) -> Option<Vec<NewObject>> {
        let lens: Vec<_> = values.iter().map(|&(len, _)| len).collect();
        let tensors: Vec<(Py<PyAny>, u64)> = Python::try_attach(|py| {
            self.heap.call_method1(py, "allocate", (&lens,)).ok()?.extract(py).ok()
        })??;
        // SAFETY: the tensor is new, and has this size.
        let wrap = |((object, address), len)| unsafe {
            NewObject::from_raw(object, address, len, Some(self.device))
        };
        Some(tensors.into_iter().zip(lens).map(wrap).collect())
    }

    fn segment(memory: &mut NewObject) -> SegmentMut<'_> {
        memory.content()
    }

    fn device(&self) -> Option<Device> {
        Some(self.device)
    }

    /// torch hands out memory that earlier work on the CUDA stream may still be using.
    fn fence(&self) -> Option<Fence> {
        // SAFETY: torch never destroys a CUDA stream.
        Some(unsafe { Fence::record(self.device, self.stream) })
    }
}

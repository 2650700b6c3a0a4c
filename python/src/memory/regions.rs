//! The memory of a call or a registration, together with the Python objects that own it.

use super::device::CudaStreams;
use super::export::Exports;
use super::owner::Owner;
use super::region::{Identity, Region};
use crate::inputs::try_collect;
use pyo3::prelude::*;
use std::ops::Range;
use std::sync::Arc;
use tensortier_client::{Access, Buffer, Client, CudaError, Error, Memory, Value};

/// No region ever leaves this type. Each value, buffer or `Memory` that it returns either borrows
/// it or shares its owner, so no address is used after its object has been released.
pub struct Regions {
    regions: Vec<Region>,
    owner: Arc<Owner>,
}

impl Regions {
    /// One region for each object, and the CUDA streams that the objects have named.
    pub fn of_batch(
        what: &str,
        objects: &Bound<'_, PyAny>,
        access: Access,
    ) -> PyResult<(Self, CudaStreams)> {
        let mut exports = Exports::default();
        // SAFETY: the regions are kept beside the exports.
        let regions = unsafe { exports.batch(what, objects, access) }?;
        let streams = std::mem::take(&mut exports.cuda_streams);
        Ok((Self { regions, owner: Arc::new(Owner::new(exports)) }, streams))
    }

    /// The one region of a buffer that is to be registered. It is writable if the buffer is.
    pub fn to_register(buffer: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut exports = Exports::default();
        exports.is_registration = true;
        // SAFETY: the region is kept beside the exports.
        let mut export = |access| unsafe { exports.region(buffer, access) };
        let region = export(Access::Write).or_else(|_| export(Access::Read))?;
        Ok(Self { regions: vec![region], owner: Arc::new(Owner::new(exports)) })
    }

    /// Whoever keeps the last clone decides on which thread, and when, the objects are released.
    pub fn owner(&self) -> Arc<Owner> {
        self.owner.clone()
    }

    pub fn values(&mut self, client: &Client) -> Result<Vec<Value<'_>>, Error> {
        try_collect(self.regions.iter_mut().map(|region| region.as_value(client)))
    }

    /// After each hit, call [`Regions::scatter`].
    pub fn buffers(&mut self, client: &Client) -> Result<Vec<Buffer<'_>>, Error> {
        try_collect(self.regions.iter_mut().map(|region| region.as_buffer(client)))
    }

    /// Copies what a get has left in this buffer's bounce buffers, if it has any, to its strided
    /// arrays.
    pub fn scatter(&mut self, index: usize) -> Result<(), CudaError> {
        self.regions[index].scatter()
    }

    pub fn identity(&self) -> Identity {
        self.regions.iter().flat_map(Region::identity).collect()
    }

    /// The smallest range of addresses that holds every byte of every part.
    pub fn hull(&self) -> Range<usize> {
        let ranges = self.regions.iter().flat_map(Region::hulls);
        let ranges = ranges.map(|(start, len)| start..start.saturating_add(len));
        ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
    }

    pub fn is_contiguous(&self) -> bool {
        self.regions.iter().all(|region| region.contiguous_range().is_some())
    }

    /// The contiguous parts, each of which keeps the objects alive.
    pub fn into_memories(self) -> Vec<Memory> {
        // SAFETY: the exports keep each part valid for its access, and the memory keeps them.
        let keep = |(start, len, access, device): (*mut u8, _, _, _)| unsafe {
            Memory::on_device(device, (start as u64, len), access == Access::Write, self.owner())
        };
        self.regions.iter().flat_map(Region::contiguous_parts).map(keep).collect()
    }
}

//! Python objects for a get to fill, so that its values are not copied a second time.

use pyo3::ffi;
use pyo3::prelude::*;
use tensortier_client::{Allocator, Device, Layout, SegmentMut};
use tensortier_platform::memory;

/// A `bytes`, a `bytearray` or a tensor that no Python code has seen yet, and so may still be
/// filled.
pub struct NewObject {
    object: Py<PyAny>,
    address: u64,
    len: usize,
    device: Option<Device>,
}

impl NewObject {
    /// # Safety
    /// `object` must own `len` writable bytes at `address`, and nothing else may have it.
    pub(super) unsafe fn from_raw(
        object: Py<PyAny>,
        address: u64,
        len: usize,
        device: Option<Device>,
    ) -> Self {
        Self { object, address, len, device }
    }

    pub fn into_object(self) -> Py<PyAny> {
        self.object
    }

    pub(super) fn content(&mut self) -> SegmentMut<'_> {
        // SAFETY: the object is alive and unshared, and no call of this module is ever leaked while
        // it runs.
        unsafe { SegmentMut::from_raw(self.address, self.len, self.device) }
    }

    /// An uninitialised `bytearray` if `mutable`, and otherwise `bytes`. `None` if memory is short.
    fn new(py: Python<'_>, len: usize, mutable: bool) -> Option<Self> {
        let size = isize::try_from(len).ok()?;
        // SAFETY: with a null source, both constructors allocate `len` bytes for the caller to
        // fill, which stay in place while `object` lives and nobody resizes it.
        let mut created = unsafe {
            let object = match mutable {
                true => ffi::PyByteArray_FromStringAndSize(std::ptr::null(), size),
                false => ffi::PyBytes_FromStringAndSize(std::ptr::null(), size),
            };
            let object = Bound::from_owned_ptr_or_err(py, object).ok()?;
            let start = if mutable {
                ffi::PyByteArray_AsString(object.as_ptr())
            } else {
                ffi::PyBytes_AsString(object.as_ptr())
            };
            Self::from_raw(object.unbind(), start.expose_provenance() as u64, len, None)
        };
        memory::prefer_huge_pages(created.content().host()?);
        Some(created)
    }
}

/// Allocates a get's values on the host. It takes the GIL once for each window, which is the group
/// of values that a node sends at once.
pub struct PythonHeap;

impl Allocator for PythonHeap {
    type Memory = NewObject;

    fn allocate(&self, values: &[(usize, &Layout)]) -> Option<Vec<NewObject>> {
        // A value that was put as an array or a tensor gets a `bytearray`, so that the result is
        // writable.
        Python::try_attach(|py| {
            values
                .iter()
                .map(|(len, layout)| NewObject::new(py, *len, layout.framework().is_some()))
                .collect()
        })?
    }

    fn segment(memory: &mut NewObject) -> SegmentMut<'_> {
        memory.content()
    }
}

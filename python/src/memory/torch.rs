//! Reads where a torch tensor's bytes are without running Python code, which takes over a microsecond for
//! each tensor. A block of a paged KV cache has dozens of them.
//!
//! It uses the C functions that torch keeps stable for compiled models. They serve only for a tensor of
//! the same [`Kind`] as one that `describe` in `_arrays.py` has accepted.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use std::ffi::c_void;
use std::ops::Range;

/// Takes the address of a pointer to a `c10::TensorImpl`, and returns 0 once it has set its result.
type Getter<T> = unsafe extern "C" fn(*const c_void, *mut T) -> i32;

/// What `find_tensor_access` in `_storage.py` has found.
pub struct TensorAccess {
    /// Where a tensor's Python object has its pointer to the `c10::TensorImpl`.
    pointer_offset: usize,
    /// Where that has its dispatch keys.
    keys_offset: usize,
    dtype: Getter<i32>,
    device_index: Getter<i32>,
    dim: Getter<i64>,
    sizes: Getter<*const i64>,
    strides: Getter<*const i64>,
    storage_offset: Getter<i64>,
    storage_size: Getter<i64>,
    data_ptr: Getter<usize>,
}

/// All that decides whether a tensor of some class is usable, and how its items are to be read.
#[derive(PartialEq, Eq)]
pub struct Kind {
    /// They tell its layout and its type of device, and whether it is negated, conjugated or a wrapper.
    dispatch_keys: u64,
    dtype: i32,
    device_index: i32,
}

/// Where a tensor's items are. Strides count items.
pub struct Geometry<'a> {
    pub start: usize,
    pub shape: &'a [u64],
    pub strides: &'a [i64],
    /// The addresses of its storage's bytes.
    pub storage: Range<usize>,
}

impl TensorAccess {
    /// `None` if this build of torch is not as expected.
    pub fn get(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        static FOUND: PyOnceLock<Option<TensorAccess>> = PyOnceLock::new();
        let find = || {
            let found = py.import("tensortier._storage")?.call_method0("find_tensor_access")?;
            let found: Option<(usize, usize, [usize; 8])> = found.extract()?;
            // SAFETY: the addresses are those of the functions that the fields are named after.
            PyResult::Ok(found.map(|(pointer_offset, keys_offset, functions)| unsafe {
                Self {
                    pointer_offset,
                    keys_offset,
                    dtype: getter(functions[0]),
                    device_index: getter(functions[1]),
                    dim: getter(functions[2]),
                    sizes: getter(functions[3]),
                    strides: getter(functions[4]),
                    storage_offset: getter(functions[5]),
                    storage_size: getter(functions[6]),
                    data_ptr: getter(functions[7]),
                }
            }))
        };
        FOUND.get_or_try_init(py, find).map(Option::as_ref)
    }

    fn handle(&self, tensor: &Bound<'_, PyAny>) -> *const c_void {
        tensor.as_ptr().wrapping_byte_add(self.pointer_offset).cast()
    }

    /// # Safety
    /// `tensor` must be a torch tensor.
    pub unsafe fn kind(&self, tensor: &Bound<'_, PyAny>) -> Option<Kind> {
        let handle = self.handle(tensor);
        // SAFETY: every tensor has both fields at these offsets, and the GIL keeps them as they are.
        unsafe {
            let keys = handle.cast::<*const u64>().read().byte_add(self.keys_offset);
            Some(Kind {
                dispatch_keys: keys.read(),
                dtype: call(self.dtype, handle)?,
                device_index: call(self.device_index, handle)?,
            })
        }
    }

    /// `None` for a tensor without items or without memory.
    ///
    /// # Safety
    /// `tensor` must be a strided torch tensor whose items have this size. No Python code may run while the
    /// result is in use.
    pub unsafe fn geometry<'a>(
        &self,
        tensor: &'a Bound<'_, PyAny>,
        item_bytes: usize,
    ) -> Option<Geometry<'a>> {
        let handle = self.handle(tensor);
        // SAFETY: the tensor has a size and a stride for each axis, and no size is negative.
        unsafe {
            let storage_bytes =
                call(self.storage_size, handle).filter(|&bytes| bytes > 0)? as usize;
            let start = call(self.data_ptr, handle).filter(|&start| start != 0)?;
            let offset = (call(self.storage_offset, handle)? as usize).checked_mul(item_bytes)?;
            let storage_start = start.checked_sub(offset)?;
            let axes = call(self.dim, handle)? as usize;
            Some(Geometry {
                start,
                shape: std::slice::from_raw_parts(call(self.sizes, handle)?.cast(), axes),
                strides: std::slice::from_raw_parts(call(self.strides, handle)?, axes),
                storage: storage_start..storage_start.checked_add(storage_bytes)?,
            })
        }
    }
}

/// # Safety
/// The address must be that of a function of this type.
unsafe fn getter<T>(address: usize) -> Getter<T> {
    // SAFETY: as the caller promises.
    unsafe { std::mem::transmute(std::ptr::with_exposed_provenance::<c_void>(address)) }
}

/// # Safety
/// `handle` must be that of a living tensor.
unsafe fn call<T: Default>(getter: Getter<T>, handle: *const c_void) -> Option<T> {
    let mut result = T::default();
    // SAFETY: as the caller promises, and the result is a local of the right type.
    (unsafe { getter(handle, &mut result) } == 0).then_some(result)
}

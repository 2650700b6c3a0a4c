//! A view of the node's pages, as a read-only `memoryview` or as the type that was put.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyMemoryView;
use pyo3::{IntoPyObjectExt, ffi};
use tensortier_client::{Framework, View};

/// The object behind a view's `memoryview`. Every slice of that, and every array over it, refers to
/// this object, so the node keeps the pages until the last of them is gone.
#[pyclass(frozen, module = "tensortier._native")]
struct Pages(View);

#[pymethods]
impl Pages {
    /// # Safety
    /// `buffer` must be valid, as Python's buffer protocol guarantees.
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        buffer: *mut ffi::Py_buffer,
        flags: i32,
    ) -> PyResult<()> {
        let bytes: &[u8] = &this.get().0;
        let start = bytes.as_ptr().cast_mut().cast();
        let len = bytes.len() as isize;
        // SAFETY: the buffer is marked read-only, and holds a reference to the bytes' owner.
        match unsafe { ffi::PyBuffer_FillInfo(buffer, this.as_ptr(), start, len, 1, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

pub fn view_object(py: Python<'_>, view: Option<View>) -> PyResult<Py<PyAny>> {
    view.map(|view| PyMemoryView::from(Bound::new(py, Pages(view))?.as_any()))
        .transpose()?
        .into_py_any(py)
}

/// The view as a read-only array, tensor or structure if the value was put as one.
pub fn typed_view_object(py: Python<'_>, view: Option<View>) -> PyResult<Py<PyAny>> {
    static TYPED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let Some(view) = view else { return Ok(py.None()) };
    let layout = view.layout().clone();
    let address = view.as_ptr().expose_provenance();
    let memory = view_object(py, Some(view))?;
    let Some(framework) = layout.framework() else { return Ok(memory) };
    Ok(TYPED
        .import(py, "tensortier._results", "typed_view")?
        .call1((memory, address, framework == Framework::Torch, layout.dtype(), layout.shape()))?
        .unbind())
}

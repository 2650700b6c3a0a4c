//! Results, as Python's types.

use crate::errors::raise;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyTuple};
use tensortier_client::{Batch, Fetched, Framework, Stat, Status};

pub fn status_object(py: Python<'_>, status: Status) -> PyResult<Py<PyAny>> {
    static MEMBERS: [PyOnceLock<Py<PyAny>>; 16] = [const { PyOnceLock::new() }; 16];
    let look_up = || {
        py.import("tensortier._types")?.getattr("Status")?.getattr(status.name()).map(Bound::unbind)
    };
    Ok(MEMBERS[status as usize].get_or_try_init(py, look_up)?.clone_ref(py))
}

/// A list with each failure's status in its key's place. With `check`, a failure raises it.
pub fn batch_list<T>(
    py: Python<'_>,
    batch: Batch<T>,
    check: bool,
    convert: impl Fn(Python<'_>, T) -> PyResult<Py<PyAny>>,
) -> PyResult<Py<PyAny>> {
    let failure = batch.failure().filter(|_| check);
    let items = batch.into_results().into_iter().map(|result| {
        result.map_or_else(|status| status_object(py, status), |item| convert(py, item))
    });
    let list = PyList::new(py, items.collect::<PyResult<Vec<_>>>()?)?;
    match failure {
        Some(failure) => Err(raise(py, "BatchError", (failure.to_string(), list))),
        None => list.into_py_any(py),
    }
}

pub fn stat_object(py: Python<'_>, stat: Option<Stat>) -> PyResult<Py<PyAny>> {
    static CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let Some(Stat { size, layout, tier, .. }) = stat else { return Ok(py.None()) };
    let shape = layout.shape().map(|shape| PyTuple::new(py, shape)).transpose()?;
    Ok(CLASS
        .import(py, "tensortier._types", "Stat")?
        .call1((size, layout.dtype(), shape, tier.name()))?
        .unbind())
}

/// A flat CUDA tensor of bytes, viewed as the dtype and shape that it was put with.
pub fn tensor_object(
    py: Python<'_>,
    fetched: Option<Fetched<crate::memory::Fresh>>,
) -> PyResult<Py<PyAny>> {
    static TYPED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let Some(Fetched { bytes, layout, .. }) = fetched else { return Ok(py.None()) };
    let Some(dtype) = layout.dtype() else { return Ok(bytes.into_object()) };
    Ok(TYPED
        .import(py, "tensortier._cuda", "as_typed")?
        .call1((bytes.into_object(), dtype, layout.shape()))?
        .unbind())
}

/// Bytes as they are, and anything else as the array or tensor that it was put as.
pub fn value_object(
    py: Python<'_>,
    fetched: Option<Fetched<crate::memory::Fresh>>,
) -> PyResult<Py<PyAny>> {
    static NDARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static TENSOR: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let Some(Fetched { bytes, layout, .. }) = fetched else { return Ok(py.None()) };
    let wrap = match layout.framework() {
        Some(Framework::Numpy) => NDARRAY.import(py, "tensortier._arrays", "as_ndarray")?,
        Some(Framework::Torch) => TENSOR.import(py, "tensortier._arrays", "as_tensor")?,
        _ => return Ok(bytes.into_object()),
    };
    Ok(wrap.call1((bytes.into_object(), layout.dtype(), layout.shape()))?.unbind())
}

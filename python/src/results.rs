//! Turns the results of a finished call into Python objects.

use crate::errors::exception;
use crate::inputs::try_collect;
use crate::memory::NewObject;
use crate::status::status_object;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyTuple};
use tensortier_client::{Batch, Fetched, Framework, Stat};

/// A list of each key's converted result, or of its `Status` if it failed. With `check`, any
/// failure raises a `BatchError` that carries this list.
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
    let list = PyList::new(py, try_collect(items)?)?;
    match failure {
        Some(failure) => Err(exception(py, "BatchError", (failure.to_string(), list))),
        None => list.into_py_any(py),
    }
}

pub fn stat_object(py: Python<'_>, stat: Option<Stat>) -> PyResult<Py<PyAny>> {
    static CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let Some(Stat { size, layout, tier, nodes, version, .. }) = stat else { return Ok(py.None()) };
    let shape = layout.shape().map(|shape| PyTuple::new(py, shape)).transpose()?;
    Ok(CLASS
        .import(py, "tensortier._types", "Stat")?
        .call1((size, layout.dtype(), shape, tier.name(), PyTuple::new(py, nodes)?, version))?
        .unbind())
}

/// The result of a get to a GPU: its flat tensor of bytes, viewed with the dtype and shape that the
/// value was put with. A miss is `None`.
pub fn tensor_object(py: Python<'_>, fetched: Option<Fetched<NewObject>>) -> PyResult<Py<PyAny>> {
    static TYPED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let Some(Fetched { bytes, layout, .. }) = fetched else { return Ok(py.None()) };
    let Some(dtype) = layout.dtype() else { return Ok(bytes.into_object()) };
    Ok(TYPED
        .import(py, "tensortier._results", "on_device")?
        .call1((bytes.into_object(), dtype, layout.shape()))?
        .unbind())
}

/// The result of a get to the host: an array, a tensor or a structure over the fetched bytes if
/// the value was put as one, and otherwise the `bytes` themselves. A miss is `None`.
pub fn value_object(py: Python<'_>, fetched: Option<Fetched<NewObject>>) -> PyResult<Py<PyAny>> {
    static NDARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static TENSOR: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let Some(Fetched { bytes, layout, .. }) = fetched else { return Ok(py.None()) };
    let wrap = match layout.framework() {
        Some(Framework::Numpy) => {
            NDARRAY.import(py, "tensortier._results", "array_or_structure")?
        }
        Some(Framework::Torch) => TENSOR.import(py, "tensortier._arrays", "as_tensor")?,
        _ => return Ok(bytes.into_object()),
    };
    Ok(wrap.call1((bytes.into_object(), layout.dtype(), layout.shape()))?.unbind())
}

//! `tensortier.Lease`, which wraps the client's value lease.

use crate::blocking::block_on;
use crate::call::{Call, Handle, coroutine};
use pyo3::prelude::*;
use tensortier_platform::fork::Process;

/// Keeps the values that were put with it. It is renewed until it is closed or collected, its
/// client is closed, or the process dies.
#[pyclass(frozen, module = "tensortier")]
pub struct Lease {
    pub inner: tensortier_client::Lease,
    process: Process,
}

impl From<tensortier_client::Lease> for Lease {
    fn from(inner: tensortier_client::Lease) -> Self {
        Self { inner, process: Process::current() }
    }
}

#[pymethods]
impl Lease {
    #[getter]
    fn ttl(&self) -> f64 {
        self.inner.ttl().as_secs_f64()
    }

    /// False once it is closed, or a node has said that a ttl passed without a renewal.
    #[getter]
    fn alive(&self) -> bool {
        self.process.is_current() && self.inner.is_alive()
    }

    /// Removes its values. In a forked child it does nothing, since they are the parent's.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        if self.process.is_current() { block_on(py, self.inner.end()) } else { Ok(()) }
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) -> PyResult<()> {
        self.close(py)
    }

    /// Starts `close` in the background.
    fn _submit_close(&self, py: Python<'_>) -> PyResult<Handle> {
        let ending = self.process.is_current().then(|| self.inner.end());
        let work = async move {
            if let Some(ending) = ending {
                ending.await;
            }
        };
        Call::without_result(work).spawn(py)
    }

    /// `close` as a coroutine, which does not block the event loop.
    fn aclose(this: Bound<'_, Self>) -> PyResult<Bound<'_, PyAny>> {
        coroutine("close_lease", this.as_any())
    }

    fn __await__(this: Bound<'_, Self>) -> PyResult<Bound<'_, PyAny>> {
        Self::__aenter__(this)?.call_method0("__await__")
    }

    fn __aenter__(this: Bound<'_, Self>) -> PyResult<Bound<'_, PyAny>> {
        coroutine("at_once", this.as_any())
    }

    #[pyo3(signature = (*_exception))]
    fn __aexit__<'py>(
        this: Bound<'py, Self>,
        _exception: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        Self::aclose(this)
    }
}

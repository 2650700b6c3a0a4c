//! Python's memory, kept alive for as long as other threads may use it.

use super::autograd::TrackedTensors;
use super::export::Exports;
use pyo3::prelude::*;
use tensortier_client::agent::Range;

/// Finished [`Exports`], for sharing between threads in an `Arc`. The objects are released when the
/// last reference goes, on whichever thread that happens.
pub struct Owner(
    /// `None` only during the drop.
    Option<Exports>,
);

impl Owner {
    pub(super) fn new(exports: Exports) -> Self {
        Self(Some(exports))
    }

    fn exports(&self) -> &Exports {
        self.0.as_ref().expect("it is not being dropped")
    }

    /// Has `tracked` tell autograd of writes to the range, if this owns a writable torch tensor.
    pub fn track(&self, py: Python<'_>, range: Range, tracked: &TrackedTensors) -> PyResult<()> {
        self.exports()
            .writable_tensors
            .first()
            .map_or(Ok(()), |tensor| tracked.add(py, range, tensor))
    }

    /// Tells autograd of the tensors that have been exported for writing.
    pub fn mark_tensors_written(&self, py: Python<'_>) -> PyResult<()> {
        self.exports().mark_tensors_written(py)
    }

    /// Whether a tensor's memory has moved, so that a registration of it names freed memory.
    pub fn has_moved(&self, py: Python<'_>) -> bool {
        self.exports().has_moved(py)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // Releasing may run Python code that uses the client, which must not happen on a runtime's
        // own thread.
        if let Some(exports) = self.0.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn_blocking(move || drop(exports));
        }
    }
}

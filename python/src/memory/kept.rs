//! Python's memory, kept alive for as long as other threads may use it.

use super::{Access, Exports, Region, Tracked};
use parking_lot::Mutex;
use pyo3::prelude::*;
use std::sync::Arc;
use tensortier_client::agent::Range;
use tensortier_platform::Memory;

/// Exports that any thread may be the last to let go of.
pub struct Kept(Mutex<Option<Exports>>);

impl Kept {
    pub fn new(exports: Exports) -> Self {
        Self(Mutex::new(Some(exports)))
    }

    /// A buffer's memory, writable if it can be.
    pub fn region(buffer: &Bound<'_, PyAny>) -> PyResult<(Region, Arc<Self>)> {
        let mut exports = Exports::default();
        exports.lasting = true;
        let region = exports
            .region(buffer, Access::Write)
            .or_else(|_| exports.region(buffer, Access::Read))?;
        Ok((region, Arc::new(Self::new(exports))))
    }

    /// The contiguous parts of the region that came with this.
    pub fn memories(self: &Arc<Self>, region: &Region) -> Vec<Memory> {
        // SAFETY: the exports keep each part valid for its access, and the memory keeps them.
        let keep = |(start, len, access, device): (*mut u8, _, _, _)| unsafe {
            Memory::on_device(device, (start as u64, len), access == Access::Write, self.clone())
        };
        region.contiguous_parts().map(keep).collect()
    }

    /// Has `tracked` tell autograd of writes to the range, if this keeps a writable torch tensor.
    pub fn track(&self, py: Python<'_>, range: Range, tracked: &Tracked) -> PyResult<()> {
        let tensor = self.0.lock().as_ref().and_then(|it| Some(it.targets.first()?.clone_ref(py)));
        tensor.map_or(Ok(()), |tensor| tracked.add(py, range, &tensor))
    }

    /// Ends a call that has run in the background, and releases its objects. Autograd is told again,
    /// since a forward pass may have read them meanwhile. No [`Memory`] may have been made from them.
    pub fn finish(&self, py: Python<'_>) -> PyResult<()> {
        // Both may run Python code, so they happen outside the lock.
        let exports = self.0.lock().take();
        exports.map_or(Ok(()), |exports| exports.mark_tensors_written(py))
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        // Releasing may run Python code that uses the client, which would block a worker.
        if let Some(exports) = self.0.get_mut().take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn_blocking(move || drop(exports));
        }
    }
}

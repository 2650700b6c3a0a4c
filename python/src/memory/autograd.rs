//! Tells autograd of writes into torch tensors, as torch's own in-place operations do.

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use std::collections::HashMap;
use std::sync::Arc;
use tensortier_client::agent::Range;

/// Increments the tensors' versions. A backward pass that needs their earlier content then raises.
pub fn mark_written<'a>(
    py: Python<'_>,
    tensors: impl IntoIterator<Item = &'a Py<PyAny>>,
) -> PyResult<()> {
    static MARK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let tensors: Vec<_> = tensors.into_iter().collect();
    if !tensors.is_empty() {
        MARK.import(py, "tensortier._arrays", "mark_written")?.call1((tensors,))?;
    }
    Ok(())
}

/// The registered tensors of an agent that autograd tracks, by their ranges. A transfer names only
/// addresses, so this is how the tensors that it writes to are found.
#[derive(Default)]
pub struct TrackedTensors(Mutex<HashMap<Range, Tensors>>);

type Tensors = Vec<Arc<Py<PyAny>>>;

impl TrackedTensors {
    pub fn add(&self, py: Python<'_>, range: Range, tensor: &Py<PyAny>) -> PyResult<()> {
        if tensor.call_method0(py, "is_inference")?.is_truthy(py)? {
            return Ok(());
        }
        let mut all = self.0.lock();
        let tensors = all.entry(range).or_default();
        if !tensors.iter().any(|known| known.is(tensor)) {
            tensors.push(Arc::new(tensor.clone_ref(py)));
        }
        Ok(())
    }

    /// Forgets a range whose last registration has ended.
    pub fn remove(&self, range: Range) {
        // Releasing may run Python code, so it happens outside the lock.
        let tensors = self.0.lock().remove(&range);
        drop(tensors);
    }

    pub fn clear(&self) {
        let all = std::mem::take(&mut *self.0.lock());
        drop(all);
    }

    /// The work of marking each tensor that a range overlaps, which takes the GIL. `None` if there is no
    /// such tensor.
    pub fn marking(&self, ranges: &[Range]) -> Option<impl FnOnce() -> PyResult<()> + use<>> {
        let tensors = Some(self.overlapping(ranges)).filter(|tensors| !tensors.is_empty())?;
        let mark = move |py: Python<'_>| mark_written(py, tensors.iter().map(|tensor| &**tensor));
        Some(|| Python::try_attach(mark).unwrap_or(Ok(())))
    }

    fn overlapping(&self, ranges: &[Range]) -> Tensors {
        let all = self.0.lock();
        if all.is_empty() {
            return Vec::new();
        }
        let end = |range: &Range| range.address.saturating_add(range.len);
        let written = ranges.iter().filter(|range| range.len > 0);
        let mut written: Vec<_> = written.map(|range| (range.address, end(range))).collect();
        written.sort_unstable();
        // Each end becomes the highest so far, so that one search answers for a registration.
        for at in 1..written.len() {
            written[at].1 = written[at].1.max(written[at - 1].1);
        }
        let is_written = |range: &Range| {
            let earlier = &written[..written.partition_point(|&(start, _)| start < end(range))];
            earlier.last().is_some_and(|&(_, end)| end > range.address)
        };
        let tensors = all.iter().filter(|(range, _)| is_written(range));
        tensors.flat_map(|(_, tensors)| tensors).cloned().collect()
    }
}

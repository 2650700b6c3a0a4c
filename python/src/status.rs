//! Statuses, as the members of `tensortier.Status`.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use tensortier_client::Status;

pub fn status_object(py: Python<'_>, status: Status) -> PyResult<Py<PyAny>> {
    // A batch needs one for each key, so each member is looked up only once.
    static MEMBERS: [PyOnceLock<Py<PyAny>>; 16] = [const { PyOnceLock::new() }; 16];
    let look_up = || {
        py.import("tensortier._types")?.getattr("Status")?.getattr(status.name()).map(Bound::unbind)
    };
    Ok(MEMBERS[status as usize].get_or_try_init(py, look_up)?.clone_ref(py))
}

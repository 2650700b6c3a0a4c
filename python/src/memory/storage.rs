//! Keeps the memory of a torch storage in place while a call or a registration uses it.
//!
//! A reference keeps a storage alive, but `resize_` and `share_memory_` still free its memory.
//! While the storage has a [`StorageGuard`], both raise instead, as a `bytearray` does while it is
//! exported.

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

/// By the address of each guarded `c10::StorageImpl`. It is locked only with the GIL, and never
/// around Python code, so nobody ever waits for it.
static GUARDED: Mutex<BTreeMap<usize, Guards>> = Mutex::new(BTreeMap::new());

struct Guards {
    count: usize,
    /// The address of the storage's `resizable` flag, if the first guard found it set and cleared
    /// it.
    cleared_flag: Option<usize>,
}

/// The methods of a storage that replace its memory. Only the first obeys its `resizable` flag, and
/// torch's own message for that names no cause.
fn moving_methods(py: Python<'_>) -> [&Bound<'_, PyString>; 3] {
    [intern!(py, "resize_"), intern!(py, "_share_fd_cpu_"), intern!(py, "_share_filename_cpu_")]
}

/// Stops a `torch.UntypedStorage` from moving. Guards are counted, and the last to be released lets
/// it move again.
pub struct StorageGuard {
    storage: Py<PyAny>,
    /// The address of its `c10::StorageImpl`.
    implementation: usize,
    bytes: Option<Range<usize>>,
}

impl StorageGuard {
    pub fn new(storage: &Bound<'_, PyAny>) -> PyResult<Self> {
        static FLAG_OFFSET: PyOnceLock<Option<usize>> = PyOnceLock::new();
        static REFUSE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        const MODULE: &str = "tensortier._storage";
        let py = storage.py();
        let flag_offset = *FLAG_OFFSET.get_or_try_init(py, || {
            py.import(MODULE)?.call_method0("find_resizable_flag")?.extract()
        })?;
        let refuse = REFUSE.import(py, MODULE, "refuse_to_move")?;
        let implementation: usize = storage.getattr(intern!(py, "_cdata"))?.extract()?;
        // Sharing does not move what is shared already.
        let is_shared = storage.call_method0(intern!(py, "is_shared"))?.is_truthy()?;

        let is_first = !GUARDED.lock().contains_key(&implementation);
        if is_first {
            let methods = moving_methods(py);
            for &method in if is_shared { &methods[..1] } else { &methods[..] } {
                storage.setattr(method, refuse)?;
            }
        }
        let first = || {
            // SAFETY: the storage is alive, and its implementation has a `bool` at that offset.
            let clear = |&flag: &usize| unsafe { (flag as *mut bool).replace(false) };
            let flag = flag_offset.map(|offset| implementation + offset);
            Guards { count: 0, cleared_flag: flag.filter(clear) }
        };
        GUARDED.lock().entry(implementation).or_insert_with(first).count += 1;
        Ok(Self { storage: storage.clone().unbind(), implementation, bytes: None })
    }

    pub fn is(&self, storage: &Bound<'_, PyAny>) -> bool {
        self.storage.is(storage)
    }

    /// The addresses of its bytes. It fails for a storage without memory, such as a fake tensor's.
    pub fn bytes(&mut self, py: Python<'_>) -> PyResult<Range<usize>> {
        if let Some(known) = &self.bytes {
            return Ok(known.clone());
        }
        let ask = |method| self.storage.call_method0(py, method)?.extract::<usize>(py);
        let start = ask(intern!(py, "data_ptr"))?;
        let len = if start == 0 { 0 } else { ask(intern!(py, "nbytes"))? };
        Ok(self.bytes.insert(start..start.saturating_add(len)).clone())
    }

    /// Whether its bytes are no longer where [`StorageGuard::bytes`] found them. Native code, and
    /// torch's private methods, can move them in spite of the guard.
    pub fn has_moved(&self, py: Python<'_>) -> bool {
        let Some(known) = self.bytes.as_ref().filter(|known| !known.is_empty()) else {
            return false;
        };
        let start = self.storage.call_method0(py, intern!(py, "data_ptr"));
        start.and_then(|start| start.extract::<usize>(py)).ok() != Some(known.start)
    }

    /// Ends the guard. Dropping it instead, as when the interpreter shuts down, leaves it in force.
    pub fn release(self, py: Python<'_>) {
        let mut guarded = GUARDED.lock();
        let Entry::Occupied(mut guards) = guarded.entry(self.implementation) else { return };
        guards.get_mut().count -= 1;
        if guards.get().count > 0 {
            return;
        }
        if let Some(flag) = guards.remove().cleared_flag {
            // SAFETY: `self.storage` has kept the flag's owner alive.
            unsafe { (flag as *mut bool).write(true) };
        }
        drop(guarded);
        for method in moving_methods(py) {
            // Of a shared storage, only the first method was replaced.
            if self.storage.bind(py).delattr(method).is_err() {
                break;
            }
        }
    }
}

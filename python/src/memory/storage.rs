//! Keeps the memory of a torch storage in place while a call or a registration uses it.
//!
//! A reference keeps a storage alive, but `resize_` and `share_memory_` still free its memory. While
//! it is held, torch raises for both instead, as a `bytearray` does while it is exported.

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

/// By the address of each held `c10::StorageImpl`. It is locked only with the GIL, and never around
/// Python code, so nobody ever waits for it.
static HELD: Mutex<BTreeMap<usize, Holders>> = Mutex::new(BTreeMap::new());

struct Holders {
    count: usize,
    /// The address of the flag that the first of them has cleared, if it was set.
    cleared_flag: Option<usize>,
}

/// The methods of a storage that replace its memory. Only the first obeys its `resizable` flag, and
/// torch's own message for that names no cause.
fn moving_methods(py: Python<'_>) -> [&Bound<'_, PyString>; 3] {
    [intern!(py, "resize_"), intern!(py, "_share_fd_cpu_"), intern!(py, "_share_filename_cpu_")]
}

/// One hold on a `torch.UntypedStorage`.
pub struct HeldStorage {
    storage: Py<PyAny>,
    implementation: usize,
    bytes: Option<Range<usize>>,
}

impl HeldStorage {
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

        let is_first = !HELD.lock().contains_key(&implementation);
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
            Holders { count: 0, cleared_flag: flag.filter(clear) }
        };
        HELD.lock().entry(implementation).or_insert_with(first).count += 1;
        Ok(Self { storage: storage.clone().unbind(), implementation, bytes: None })
    }

    pub fn is(&self, storage: &Bound<'_, PyAny>) -> bool {
        self.storage.is(storage)
    }

    /// The addresses of its bytes. It fails for a storage that only stands for some.
    pub fn bytes(&mut self, py: Python<'_>) -> PyResult<Range<usize>> {
        if let Some(known) = &self.bytes {
            return Ok(known.clone());
        }
        let ask = |method| self.storage.call_method0(py, method)?.extract::<usize>(py);
        let start = ask(intern!(py, "data_ptr"))?;
        let len = if start == 0 { 0 } else { ask(intern!(py, "nbytes"))? };
        Ok(self.bytes.insert(start..start.saturating_add(len)).clone())
    }

    /// Whether its bytes are no longer where [`HeldStorage::bytes`] found them. Native code, and
    /// torch's private methods, can move them in spite of the hold.
    pub fn has_moved(&self, py: Python<'_>) -> bool {
        let Some(known) = self.bytes.as_ref().filter(|known| !known.is_empty()) else {
            return false;
        };
        let start = self.storage.call_method0(py, intern!(py, "data_ptr"));
        start.and_then(|start| start.extract::<usize>(py)).ok() != Some(known.start)
    }

    /// Ends the hold. Dropping it instead, as when the interpreter shuts down, leaves it held.
    pub fn release(self, py: Python<'_>) {
        let mut held = HELD.lock();
        let Entry::Occupied(mut holders) = held.entry(self.implementation) else { return };
        holders.get_mut().count -= 1;
        if holders.get().count > 0 {
            return;
        }
        if let Some(flag) = holders.remove().cleared_flag {
            // SAFETY: `self.storage` has kept the flag's owner alive.
            unsafe { (flag as *mut bool).write(true) };
        }
        drop(held);
        for method in moving_methods(py) {
            // A shared storage has only the first.
            if self.storage.bind(py).delattr(method).is_err() {
                break;
            }
        }
    }
}

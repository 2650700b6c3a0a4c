//! A connection that each process makes for itself.

use crate::errors::to_exception;
use parking_lot::Mutex;
use pyo3::prelude::*;
use tensortier_client::Error;
use tensortier_platform::fork::Process;

/// A forked child, and an unpickled copy, connects at first use. The lock has `None` once closed.
pub struct PerProcess<T>(Mutex<Option<Owned<T>>>);

/// A connection, and the process that made it. A forked child leaks the connection, since its locks and
/// threads are the parent's.
struct Owned<T> {
    /// `None` before the first use, and during the drop.
    connection: Option<T>,
    process: Process,
}

impl<T> Owned<T> {
    fn unconnected() -> Self {
        Self { connection: None, process: Process::current() }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.process.is_current() {
            std::mem::forget(self.connection.take());
        }
    }
}

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self(Mutex::new(Some(Owned::unconnected())))
    }
}

impl<T: Clone> PerProcess<T> {
    /// A clone of this process's connection. If there is none yet, `connect` makes it.
    pub fn get_or_connect(
        &self,
        py: Python<'_>,
        connect: impl FnOnce() -> PyResult<Result<T, Error>>,
    ) -> PyResult<T> {
        let own = self.with_own(|own| own.clone());
        if let Some(connection) = own.map_err(|error| to_exception(py, error))? {
            return Ok(connection);
        }
        // Another thread may close or connect meanwhile. All threads must use one connection, since pins and
        // leases belong to it.
        let kept = connect()?
            .and_then(|new| self.with_own(|own| own.get_or_insert_with(|| new.clone()).clone()));
        kept.map_err(|error| to_exception(py, error))
    }

    fn with_own<R>(&self, work: impl FnOnce(&mut Option<T>) -> R) -> Result<R, Error> {
        let mut guard = self.0.lock();
        let owned = guard.as_mut().ok_or(Error::Closed)?;
        if !owned.process.is_current() {
            *owned = Owned::unconnected();
        }
        Ok(work(&mut owned.connection))
    }

    /// Calls that have begun keep their own clones, and finish.
    pub fn close(&self) {
        let owned = self.0.lock().take();
        drop(owned);
    }
}

//! Reads the arguments of a call from Python objects: keys, lists, flags and times.

use crate::errors::{bad_argument, type_name};
use crate::settings::{Any, read_duration, read_flag};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyList, PyMemoryView, PyString};
use std::time::Duration;
use tensortier_common::limits::{MAX_BATCH_KEYS, check_key};

/// Visits a batch's items, each of which is a `what`, such as "key". An exception from `visit`
/// becomes an `ArgumentError` with the item's index, but a `KeyboardInterrupt` passes through.
pub fn for_each_item<'py>(
    what: &str,
    items: &Bound<'py, PyAny>,
    mut visit: impl FnMut(&Bound<'py, PyAny>) -> PyResult<()>,
) -> PyResult<()> {
    let py = items.py();
    // These are iterable too, but their items would be characters or numbers.
    let is_single_value = items.is_instance_of::<PyString>()
        || items.is_instance_of::<PyBytes>()
        || items.is_instance_of::<PyByteArray>()
        || items.is_instance_of::<PyMemoryView>();
    let Some(items) = items.try_iter().ok().filter(|_| !is_single_value) else {
        return Err(bad_argument(py, format!("{what}s must be a list, not {}", type_name(items))));
    };
    for (index, item) in items.enumerate() {
        if index == MAX_BATCH_KEYS {
            return Err(bad_argument(py, format!("a batch holds up to {MAX_BATCH_KEYS} {what}s")));
        }
        visit(&item?).map_err(|error| {
            match error.is_instance_of::<pyo3::exceptions::PyException>(py) {
                true => bad_argument(py, format!("{what} at index {index}: {}", error.value(py))),
                false => error,
            }
        })?;
    }
    Ok(())
}

/// `collect` would ignore the iterator's length, and move the items each time that their list grows.
pub fn try_collect<T, E>(
    results: impl ExactSizeIterator<Item = Result<T, E>>,
) -> Result<Vec<T>, E> {
    let mut items = Vec::with_capacity(results.len());
    for result in results {
        items.push(result?);
    }
    Ok(items)
}

pub fn key_bytes<'a>(key: &'a Bound<'_, PyAny>) -> PyResult<&'a [u8]> {
    if let Ok(text) = key.cast::<PyString>() {
        return text.to_str().map(str::as_bytes).map_err(|error| bad_argument(key.py(), error));
    }
    let bytes = key.cast::<PyBytes>().map(|bytes| bytes.as_bytes());
    bytes.map_err(|_| {
        bad_argument(key.py(), format!("expected str or bytes, not {}", type_name(key)))
    })
}

/// A boolean argument, which is true if Python's `if` says so. Text is the exception: it is read as
/// in a configuration, so that "false" is false.
#[derive(Clone, Copy)]
pub struct Flag(pub bool);

impl FromPyObject<'_, '_> for Flag {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match object.is_instance_of::<PyString>() {
            true => read_flag("a flag", &object).map(Self),
            false => object.is_truthy().map(Self),
        }
    }
}

/// A batch's keys, copied out of Python into one allocation.
pub struct Keys {
    bytes: Vec<u8>,
    /// Where each key ends in `bytes`.
    ends: Vec<usize>,
}

impl Keys {
    pub fn read(objects: Any) -> PyResult<Self> {
        let count = objects.cast::<PyList>().map_or(0, |list| list.len().min(MAX_BATCH_KEYS));
        let mut keys =
            Self { bytes: Vec::with_capacity(count * 64), ends: Vec::with_capacity(count) };
        for_each_item("key", objects, |key| {
            let bytes = key_bytes(key)?;
            check_key(bytes).map_err(|error| bad_argument(key.py(), error))?;
            keys.bytes.extend_from_slice(bytes);
            keys.ends.push(keys.bytes.len());
            Ok(())
        })?;
        Ok(keys)
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    pub fn slices(&self) -> Vec<&[u8]> {
        let mut start = 0;
        self.ends.iter().map(|&end| &self.bytes[std::mem::replace(&mut start, end)..end]).collect()
    }
}

/// A time, given as a number of seconds or as text such as "30s".
pub fn seconds(what: &str, value: Any) -> PyResult<Duration> {
    if value.is_instance_of::<PyString>() {
        return read_duration(what, value);
    }
    let duration =
        value.extract().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or_else(|| {
        bad_argument(
            value.py(),
            format!("{what} must be a finite number of seconds, 0 or more, not {value:?}"),
        )
    })
}

pub fn optional_seconds(what: &str, value: Any) -> PyResult<Option<Duration>> {
    if value.is_none() { Ok(None) } else { seconds(what, value).map(Some) }
}

/// The `timeout` of a wait, which by default has no end.
pub fn wait_limit(timeout: Any) -> PyResult<Duration> {
    Ok(optional_seconds("timeout", timeout)?.unwrap_or(Duration::MAX))
}

pub fn whole_number(what: &str, value: Any) -> PyResult<u64> {
    let why = || format!("{what} must be a whole number from 0 to 2**64 - 1, not {value:?}");
    value.extract().map_err(|_| bad_argument(value.py(), why()))
}

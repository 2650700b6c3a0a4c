//! Reads a client's options by the rules of a node's configuration, so that "30s" and "64MiB" work.
//!
//! Each Python object first becomes a JSON value, which is what the configuration's readers take.

use crate::errors::{bad_argument, type_name};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PySequence, PyString};
use serde_json::{Map, Value};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tensortier::{ClientConfig, Input, InputError, Variables};
use tensortier_client::Options;
use tensortier_common::limits::MAX_ADDRESSES;

/// A borrowed Python object of any class.
pub type Any<'a, 'py> = &'a Bound<'py, PyAny>;

fn scalar(object: Any) -> PyResult<Value> {
    if let Ok(text) = object.cast::<PyString>() {
        return Ok(text.to_str()?.into());
    }
    if object.hasattr("__fspath__")? {
        return scalar(&object.call_method0("__fspath__")?);
    }
    let flag = || object.extract::<bool>().map(Value::from);
    let integer = |_| object.extract::<i64>().map(Value::from);
    // JSON has no infinite number, so a float is passed as text.
    let float = |_| object.extract::<f64>().map(|number| number.to_string().into());
    flag().or_else(integer).or_else(float).map_err(|_| {
        bad_argument(object.py(), format!("expected text or a number, not {}", type_name(object)))
    })
}

fn to_value(object: Any) -> PyResult<Value> {
    let is_text = object.is_instance_of::<PyString>()
        || object.is_instance_of::<PyBytes>()
        || object.is_instance_of::<PyByteArray>();
    match object.cast::<PySequence>() {
        // No option takes a longer list, and one item too many is enough to have it refused.
        Ok(items) if !is_text => {
            items.try_iter()?.take(MAX_ADDRESSES + 1).map(|item| scalar(&item?)).collect()
        }
        _ if object.is_none() => Ok(Value::Null),
        _ => scalar(object),
    }
}

fn named_value(name: &str, object: Any) -> PyResult<Value> {
    let py = object.py();
    to_value(object).map_err(|error| bad_argument(py, format!("{name}: {}", error.value(py))))
}

/// Reads one argument with `read`. If that fails, the `ArgumentError` names the argument.
pub fn read<T: Send>(
    name: &str,
    object: Any,
    read: impl FnOnce(Input<'_>) -> Result<T, InputError> + Send,
) -> PyResult<T> {
    let value = named_value(name, object)?;
    // The GIL is released because a reader may wait for DNS.
    let outcome = object.py().detach(|| read(Input::from(&value)));
    outcome.map_err(|why| bad_argument(object.py(), format!("{name}: {why}")))
}

/// Warns of `TENSORTIER_*` variables that mean nothing, once in a process and not for each client.
fn warn_of_unknown(py: Python<'_>, variables: &Variables) -> PyResult<()> {
    static WARNED: AtomicBool = AtomicBool::new(false);
    let unknown = variables.unknown();
    if unknown.is_empty() || WARNED.swap(true, Ordering::Relaxed) {
        return Ok(());
    }
    let logger = py.import("logging")?.call_method1("getLogger", ("tensortier",))?;
    for warning in unknown {
        logger.call_method1("warning", ("%s", warning.to_string()))?;
    }
    Ok(())
}

/// Reads the arguments of a client or an agent, and takes those that are `None` from the
/// environment.
pub fn client_config(arguments: &Bound<'_, PyDict>) -> PyResult<ClientConfig> {
    let py = arguments.py();
    let mut values = Map::new();
    for (name, object) in arguments {
        let name: String = name.extract()?;
        let value = named_value(&name, &object)?;
        values.insert(name, value);
    }
    let variables = Variables::of_this_process();
    warn_of_unknown(py, &variables)?;
    py.detach(|| ClientConfig::read(&values, &variables)).map_err(|why| bad_argument(py, why))
}

/// The inverse of [`client_config`], without the token. A file that is not set becomes an empty
/// text, so that no variable replaces it.
pub fn client_arguments<'py>(
    py: Python<'py>,
    addresses: &[String],
    options: &Options,
) -> PyResult<Bound<'py, PyDict>> {
    let arguments = PyDict::new(py);
    arguments.set_item("address", addresses)?;
    arguments.set_item("namespace", &options.namespace)?;
    arguments.set_item("kind", options.kind.map(|kind| kind.to_string()))?;
    arguments.set_item("transport", options.transport.name())?;
    arguments.set_item("timeout", options.timeout.as_secs_f64())?;
    arguments.set_item("verify", options.verify)?;
    for (name, path) in [
        ("ca_file", &options.ca_file),
        ("cert_file", &options.cert_file),
        ("key_file", &options.key_file),
    ] {
        arguments.set_item(name, path.clone().unwrap_or_default().into_os_string())?;
    }
    arguments.set_item("device", options.device)?;
    arguments.set_item("rdma_devices", &options.rdma_devices)?;
    // As a number, a size past `i64::MAX` would be rounded.
    arguments.set_item("request_bytes", options.request_bytes.to_string())?;
    arguments.set_item("in_flight_bytes", options.in_flight_bytes.to_string())?;
    arguments.set_item("request_items", options.request_items)?;
    arguments.set_item("chunk_bytes", options.chunk_bytes)?;
    Ok(arguments)
}

/// Checks one argument of a client that is made later, or in another process.
#[pyfunction]
pub fn check_option(name: &str, value: Any) -> PyResult<()> {
    let checked = ClientConfig::check(name, &named_value(name, value)?);
    checked.map_err(|why| bad_argument(value.py(), format!("{name}: {why}")))
}

/// The text of a `TENSORTIER_*` variable without its quotes and line end, or `None` if it is not
/// set.
#[pyfunction]
pub fn read_variable(py: Python<'_>, name: &str) -> PyResult<Option<String>> {
    let text = Variables::of_this_process().read(name, |input| Ok(input.text()?.into()));
    text.map_err(|why| bad_argument(py, why))
}

pub fn read_flag(name: &str, value: Any) -> PyResult<bool> {
    read(name, value, |input| input.flag())
}

#[pyfunction]
pub fn read_size(name: &str, value: Any) -> PyResult<u64> {
    read(name, value, |input| Ok(input.size(0..=u64::MAX)?.0))
}

pub fn read_duration(name: &str, value: Any) -> PyResult<Duration> {
    read(name, value, |input| input.duration(Duration::ZERO..=Duration::MAX))
}

#[pyfunction]
pub fn read_seconds(name: &str, value: Any) -> PyResult<f64> {
    Ok(read_duration(name, value)?.as_secs_f64())
}

//! `tensortier._native`: the Rust client for the typed package in `python/tensortier`.
//!
//! # The path of a get
//!
//! `Client.batch_get`, in `_client.py`, is `self._connection.get(...).run()`:
//!
//! 1. `connection.rs`: `Connection::get` holds the GIL. It copies the keys out of Python
//!    (`inputs.rs`), picks an allocator, and returns a `Call`. Nothing has been sent yet.
//! 2. `call.rs`: `Call::run` releases the GIL, and polls the call on this thread (`blocking.rs`).
//!    On the main thread, a call that takes over 50 ms moves to the background runtime, and the
//!    thread waits for it while it looks for Ctrl-C.
//! 3. The call is `tensortier_client::Client::batch_get_with`. That crate's top comment follows it
//!    to the node and back.
//! 4. `memory/allocation.rs`: whenever a node has said how large the next values are, `PythonHeap`
//!    takes the GIL to make an empty `bytes` or `bytearray` for each, which the client then fills.
//!    For a CUDA device, `DeviceHeap` makes tensors instead.
//! 5. `results.rs`: with the GIL again, `batch_list` makes the list of values, and `value_object`
//!    wraps an array, a tensor or a structure around each `bytearray`. A failed key raises
//!    `BatchError` here.
//!
//! The `submit_*` methods and `AsyncClient` use the same `Call`, with `Call::submit` in step 2.
//!
//! # Locks and forks
//!
//! No lock of this module is held while Python code runs, since that code may call the client again
//! or give up the GIL. Releasing a Python object may run such code.
//!
//! A forked child has its parent's objects, but not the threads behind them. So each object notes
//! the `Process` that made it, and a child never uses what its parent made. It leaks the parent's
//! client, agent and runtime, since dropping them could wait for those threads.

mod agent;
mod blocking;
mod call;
mod connection;
mod errors;
mod inputs;
mod lease;
mod memory;
mod per_process;
mod results;
mod settings;
mod status;
mod subscription;
mod weights;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use super::*;

    #[pymodule_export]
    use super::{
        call::Call, call::Completions, call::Handle, connection::Connection, lease::Lease,
    };

    #[pymodule_export]
    use super::{agent::Agent, agent::RangeLists};

    #[pymodule_export]
    use super::{subscription::Subscription, weights::Model, weights::OpenVersion};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    use super::settings::{check_option, read_seconds, read_size, read_variable};

    /// Runs the `tensortier` command and returns its exit status.
    #[pyfunction]
    fn main(py: Python<'_>, args: Vec<std::ffi::OsString>) -> u8 {
        py.detach(|| tensortier::main(args))
    }
}

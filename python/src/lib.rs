//! `tensortier._native`: the Rust client for the typed package in `python/tensortier`.

mod agent;
mod blocking;
mod call;
mod connection;
mod errors;
mod inputs;
mod lease;
mod memory;
mod results;
mod settings;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use super::*;

    #[pymodule_export]
    use super::{
        call::Call, call::Completions, call::Handle, connection::Connection, lease::Lease,
    };

    #[pymodule_export]
    use super::agent::Agent;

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

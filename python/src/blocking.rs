//! Waiting without the GIL, while still answering Ctrl-C.

use pyo3::prelude::*;
use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;
use tensortier_platform::fork::Process;
use tokio::runtime::{Builder, Runtime};

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// Each thread polls its own sockets, so an answer wakes the caller and nobody else.
struct Waiter {
    runtime: Runtime,
    /// Python runs signal handlers on its main thread only.
    handles_signals: bool,
    process: Process,
}

thread_local! {
    static WAITER: RefCell<Option<Arc<Waiter>>> = const { RefCell::new(None) };
}

fn waiter(py: Python<'_>) -> PyResult<Arc<Waiter>> {
    if let Some(waiter) =
        WAITER.with_borrow(Clone::clone).filter(|waiter| waiter.process.is_current())
    {
        return Ok(waiter);
    }
    let threading = py.import("threading")?;
    let handles_signals = threading
        .call_method0("main_thread")?
        .getattr("ident")?
        .eq(threading.call_method0("get_ident")?)?;
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let waiter = Arc::new(Waiter { runtime, handles_signals, process: Process::current() });
    // One that came through a fork shares its epoll instance with the parent.
    std::mem::forget(WAITER.replace(Some(waiter.clone())));
    Ok(waiter)
}

/// Runs `work` until it ends, or until it is time to look for signals.
pub fn block_briefly<T: Send>(
    py: Python<'_>,
    work: impl Future<Output = T> + Send,
) -> PyResult<Option<T>> {
    let waiter = waiter(py)?;
    Ok(py.detach(|| match waiter.handles_signals {
        true => waiter
            .runtime
            .block_on(async { tokio::time::timeout(SIGNAL_INTERVAL, work).await.ok() }),
        false => Some(waiter.runtime.block_on(work)),
    }))
}

/// If a signal handler raises, `work` is dropped before this returns.
pub fn block_on<T: Send>(py: Python<'_>, work: impl Future<Output = T> + Send) -> PyResult<T> {
    let mut work = std::pin::pin!(work);
    loop {
        match block_briefly(py, &mut work)? {
            Some(output) => return Ok(output),
            None => py.check_signals()?,
        }
    }
}

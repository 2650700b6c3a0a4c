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

/// If a signal handler raises, `work` is dropped before this returns.
pub fn block_on<T: Send>(py: Python<'_>, work: impl Future<Output = T> + Send) -> PyResult<T> {
    let (waiter, mut work) = (waiter(py)?, std::pin::pin!(work));
    if !waiter.handles_signals {
        return Ok(py.detach(|| waiter.runtime.block_on(work)));
    }
    loop {
        let slice = async { tokio::time::timeout(SIGNAL_INTERVAL, &mut work).await };
        match py.detach(|| waiter.runtime.block_on(slice)) {
            Ok(output) => return Ok(output),
            Err(_) => py.check_signals()?,
        }
    }
}

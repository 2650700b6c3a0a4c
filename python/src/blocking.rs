//! Runs a future on the calling thread without the GIL, while still reacting to Ctrl-C.

use pyo3::prelude::*;
use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;
use tensortier_platform::fork::Process;
use tokio::runtime::{Builder, Runtime};

/// How long the main thread goes without running Python's signal handlers.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// The tokio runtime of one Python thread. Each thread polls its own sockets, so an answer wakes
/// the caller and no other thread.
struct ThreadRuntime {
    runtime: Runtime,
    /// Python runs signal handlers on its main thread only.
    handles_signals: bool,
    process: Process,
}

thread_local! {
    static RUNTIME: RefCell<Option<Arc<ThreadRuntime>>> = const { RefCell::new(None) };
}

fn thread_runtime(py: Python<'_>) -> PyResult<Arc<ThreadRuntime>> {
    if let Some(thread) =
        RUNTIME.with_borrow(Clone::clone).filter(|thread| thread.process.is_current())
    {
        return Ok(thread);
    }
    let threading = py.import("threading")?;
    let handles_signals = threading
        .call_method0("main_thread")?
        .getattr("ident")?
        .eq(threading.call_method0("get_ident")?)?;
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let thread = Arc::new(ThreadRuntime { runtime, handles_signals, process: Process::current() });
    // A runtime that came through a fork is leaked, since it shares its epoll instance with the
    // parent.
    std::mem::forget(RUNTIME.replace(Some(thread.clone())));
    Ok(thread)
}

/// Runs `work` until it ends. On the main thread it returns `None` if it is time to run signal
/// handlers before that.
pub fn block_briefly<T: Send>(
    py: Python<'_>,
    work: impl Future<Output = T> + Send,
) -> PyResult<Option<T>> {
    let thread = thread_runtime(py)?;
    Ok(py.detach(|| match thread.handles_signals {
        true => thread
            .runtime
            .block_on(async { tokio::time::timeout(SIGNAL_INTERVAL, work).await.ok() }),
        false => Some(thread.runtime.block_on(work)),
    }))
}

/// Runs `work` to its end. If a signal handler raises, `work` is dropped before this returns.
pub fn block_on<T: Send>(py: Python<'_>, work: impl Future<Output = T> + Send) -> PyResult<T> {
    let mut work = std::pin::pin!(work);
    loop {
        match block_briefly(py, &mut work)? {
            Some(output) => return Ok(output),
            None => py.check_signals()?,
        }
    }
}

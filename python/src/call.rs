//! A prepared call, which either runs on the caller's thread or is submitted to the background.
//!
//! A [`Call`] has two halves. Its [`Work`] is a future that runs without the GIL. That yields its
//! [`Finish`], which makes the Python result on the thread that asks for it, with the GIL.
//!
//! Cancelling a call drops its future. `run` does not return, and a [`Handle`] is not done, until
//! the future has ended or been dropped. From then on nothing touches the caller's buffers.

use crate::blocking::{block_briefly, block_on};
use crate::errors::{exception, to_exception};
use crate::inputs::optional_seconds;
use crate::memory::Owner;
use futures_util::FutureExt;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use rustix::event::{EventfdFlags, eventfd};
use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use tensortier_client::Error;
use tensortier_platform::fork::Process;
use tokio::sync::watch;

/// Turns a call's output into Python objects.
type Finish = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
type Work = Pin<Box<dyn Future<Output = Finish> + Send>>;
/// The owner of a call's buffers, if it has any. The work has a reference of its own. This second
/// one outlives it, so that the objects are released on the caller's thread when that sees the call
/// end.
type Objects = Option<Arc<Owner>>;

/// A call that has not started. Running or submitting it empties it.
#[pyclass(frozen, generic, module = "tensortier._native")]
pub struct Call(Mutex<Option<(Work, Objects)>>);

impl Call {
    pub fn new<T: Send + 'static>(
        objects: Objects,
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
        finish: impl FnOnce(Python<'_>, T) -> PyResult<Py<PyAny>> + Send + 'static,
    ) -> Self {
        // An `async` block would store the future twice, and it takes several kilobytes.
        let work = work.map(|output| {
            Box::new(move |py: Python<'_>| {
                finish(py, output.map_err(|error| to_exception(py, error))?)
            }) as Finish
        });
        Self(Mutex::new(Some((Box::pin(work), objects))))
    }

    /// A call that cannot fail, and whose result is `None`.
    pub fn without_result(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self::new(None, work.map(Ok), |py, ()| Ok(py.None()))
    }

    /// Like `submit`, but only the handle learns of the call's end.
    pub fn spawn(&self, py: Python<'_>) -> PyResult<Handle> {
        Ok(Handle::spawn(self.take(py)?, None, None))
    }

    /// [`Call::spawn`] for a short call without buffers of its own. That begins on this thread, since it
    /// often ends in less time than another thread takes to wake.
    pub fn begin_here(&self, py: Python<'_>) -> PyResult<Handle> {
        let (mut work, objects) = self.take(py)?;
        let runtime = tensortier_transport::background().enter();
        let polled = work.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        drop(runtime);
        let Poll::Ready(finish) = polled else {
            return Ok(Handle::spawn((work, objects), None, None));
        };
        let result = PyOnceLock::new();
        let _ = result.set(py, finish(py).map_err(|error| without_traceback(py, &error)));
        Ok(Handle { background: None, result, process: Process::current() })
    }

    fn take(&self, py: Python<'_>) -> PyResult<(Work, Objects)> {
        let taken = self.0.lock().take();
        taken.ok_or_else(|| exception(py, "Error", ("a call runs only once",)))
    }
}

#[pymethods]
impl Call {
    /// Runs the call, and blocks until it ends. Ctrl-C cancels it.
    fn run(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        // The two stay in one tuple, which drops the work before the objects.
        let mut call = self.take(py)?;
        if let Some(finish) = block_briefly(py, &mut call.0)? {
            return finish(py);
        }
        // This is the main thread, and it is time to run signal handlers. A handler may use the
        // client too, and wait for something that this call holds. So the call goes on in the
        // background.
        let handle = Handle::spawn(call, None, None);
        handle.wait(py, None).or_else(|error| handle.cancel(py).and(Err(error)))
    }

    /// Starts the call in the background. At its end `completions` becomes readable, and reports
    /// the `ticket`, which is any number by which the caller knows this call.
    #[pyo3(signature = (completions, ticket=None))]
    fn submit(
        &self,
        py: Python<'_>,
        completions: &Completions,
        ticket: Option<u64>,
    ) -> PyResult<Handle> {
        Ok(Handle::spawn(self.take(py)?, Some(completions.0.clone()), ticket))
    }
}

/// Calls the coroutine function of this name in `tensortier._asyncio`.
pub fn coroutine<'py>(name: &str, argument: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    argument.py().import("tensortier._asyncio")?.call_method1(name, (argument,))
}

/// What a background call and its handle share.
struct Submitted {
    done: watch::Sender<bool>,
    /// Set when the work ends. It stays empty if the call is cancelled.
    finish: Mutex<Option<Finish>>,
    objects: Mutex<Objects>,
}

/// The task of a background call. Whether it finishes or is aborted, its fields drop in order. So
/// by the time that `signal` announces the end, the work has stopped using its buffers.
struct Job {
    work: Work,
    signal: DoneSignal,
}

impl Job {
    async fn run(mut self) {
        let finish = self.work.as_mut().await;
        *self.signal.shared.finish.lock() = Some(finish);
    }
}

/// Announces the end of a call when it is dropped.
struct DoneSignal {
    shared: Arc<Submitted>,
    completions: Option<Arc<CompletionQueue>>,
    ticket: Option<u64>,
}

impl Drop for DoneSignal {
    fn drop(&mut self) {
        self.shared.done.send_replace(true);
        let Some(completions) = &self.completions else { return };
        completions.tickets.lock().extend(self.ticket);
        // It can only fail with the counter full, when the descriptor is readable anyway.
        let _ = rustix::io::write(&completions.fd, &1u64.to_ne_bytes());
        completions.running.send_modify(|count| *count -= 1);
    }
}

/// A call that runs in the background. Dropping the handle leaves it running.
#[pyclass(frozen, generic, module = "tensortier")]
pub struct Handle {
    /// `None` if the call has ended before it reached the background.
    background: Option<(Arc<Submitted>, tokio::task::AbortHandle)>,
    result: PyOnceLock<PyResult<Py<PyAny>>>,
    process: Process,
}

/// A copy of the exception, with no traceback. A handle keeps only such copies. A traceback refers
/// to frames, which may refer to the handle, and Python's collector could not see that cycle.
fn without_traceback(py: Python<'_>, error: &PyErr) -> PyErr {
    let copy = py.import("copy").and_then(|copy| copy.call_method1("copy", (error.value(py),)));
    copy.map_or_else(|error| error, PyErr::from_value)
}

impl Handle {
    fn spawn(
        (work, objects): (Work, Objects),
        completions: Option<Arc<CompletionQueue>>,
        ticket: Option<u64>,
    ) -> Self {
        let done = watch::Sender::new(false);
        let finish = Mutex::default();
        let objects = Mutex::new(objects);
        let shared = Arc::new(Submitted { done, finish, objects });
        completions.iter().for_each(|queue| queue.running.send_modify(|count| *count += 1));
        let job = Job { work, signal: DoneSignal { shared: shared.clone(), completions, ticket } };
        let task = tensortier_transport::background().spawn(job.run()).abort_handle();
        Self {
            background: Some((shared, task)),
            result: PyOnceLock::new(),
            process: Process::current(),
        }
    }

    fn check_process(&self, py: Python<'_>) -> PyResult<()> {
        if self.process.is_current() { Ok(()) } else { Err(to_exception(py, Error::Forked)) }
    }

    fn until_done(&self) -> impl Future<Output = ()> + use<> {
        let done = self.background.as_ref().map(|(shared, _)| shared.done.subscribe());
        async move {
            if let Some(mut done) = done {
                let _ = done.wait_for(|done| *done).await;
            }
        }
    }
}

#[pymethods]
impl Handle {
    /// Whether the call has ended, and so has released its buffers.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        self.check_process(py)?;
        let Some((shared, _)) = &self.background else { return Ok(true) };
        let done = *shared.done.borrow();
        if done {
            // Marking and releasing may run Python code, so they happen outside the lock. Autograd
            // is told again, since a forward pass may have read the tensors meanwhile.
            let objects = shared.objects.lock().take();
            objects.map_or(Ok(()), |objects| objects.mark_tensors_written(py))?;
        }
        Ok(done)
    }

    /// The call's result. If `timeout` expires, it raises `WaitTimeout` and the call goes on.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<&Bound<'_, PyAny>>) -> PyResult<Py<PyAny>> {
        let limit =
            timeout.map(|timeout| optional_seconds("timeout", timeout)).transpose()?.flatten();
        if !self.done(py)? {
            let limit = limit.unwrap_or(std::time::Duration::MAX);
            block_on(py, async { tokio::time::timeout(limit, self.until_done()).await.ok() })?;
            if !self.done(py)? {
                return Err(exception(
                    py,
                    "WaitTimeout",
                    (format!("the call is still running after {limit:?}"),),
                ));
            }
        }
        let result = self.result.get_or_init(py, || {
            let finish = self.background.as_ref().and_then(|(it, _)| it.finish.lock().take());
            finish.ok_or_else(|| exception(py, "CancelledError", ("the call was cancelled",)))?(py)
                .map_err(|error| without_traceback(py, &error))
        });
        result
            .as_ref()
            .map(|value| value.clone_ref(py))
            .map_err(|error| without_traceback(py, error))
    }

    /// Prepares a call that ends when this one does, by which an event loop learns of that.
    fn _ended(&self, py: Python<'_>) -> PyResult<Call> {
        self.check_process(py)?;
        Ok(Call::without_result(self.until_done()))
    }

    fn __await__(this: Bound<'_, Self>) -> PyResult<Bound<'_, PyAny>> {
        coroutine("result_of", this.as_any())?.call_method0("__await__")
    }

    /// Ends the call, and returns once it has released its buffers. A write may have applied.
    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        self.check_process(py)?;
        self.background.iter().for_each(|(_, task)| task.abort());
        // Not even Ctrl-C may end the wait early. It lasts at most for one step of a copy.
        let mut interrupted = Ok(());
        while !self.done(py)? {
            interrupted = interrupted.and(block_on(py, self.until_done()));
        }
        interrupted
    }
}

struct CompletionQueue {
    fd: OwnedFd,
    /// Of the calls that have ended since the last `take`.
    tickets: Mutex<Vec<u64>>,
    /// How many submitted calls have not ended.
    running: watch::Sender<usize>,
}

/// An eventfd that turns readable when a submitted call is done.
#[pyclass(frozen, module = "tensortier._native")]
pub struct Completions(Arc<CompletionQueue>);

#[pymethods]
impl Completions {
    #[new]
    fn new() -> PyResult<Self> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(std::io::Error::from)?;
        Ok(Self(Arc::new(CompletionQueue {
            fd,
            tickets: Mutex::default(),
            running: watch::Sender::new(0),
        })))
    }

    fn fileno(&self) -> i32 {
        self.0.fd.as_raw_fd()
    }

    /// Resets the descriptor, and returns the tickets of the calls that have ended.
    fn take(&self) -> Vec<u64> {
        let _ = rustix::io::read(&self.0.fd, &mut [0; 8]);
        std::mem::take(&mut self.0.tickets.lock())
    }

    /// Waits until no submitted call is running.
    fn join(&self, py: Python<'_>) -> PyResult<()> {
        block_on(py, async { _ = self.0.running.subscribe().wait_for(|count| *count == 0).await })
    }
}

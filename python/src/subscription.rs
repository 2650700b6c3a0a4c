//! The native object behind the iterators of `Client.events` and `AsyncClient.events`.

use crate::call::Call;
use crate::errors::{bad_argument, to_exception, type_name};
use crate::inputs::optional_seconds;
use crate::settings::Any;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyList, PyString};
use std::sync::{Arc, Weak};
use std::time::Duration;
use tensortier_client::{Client, Error, EventBatch, EventOptions, Events};
use tensortier_platform::fork::Process;
use tokio::sync::watch;

enum State {
    /// The first call subscribes, so that making an asynchronous iterator does not block.
    New(Client, EventOptions),
    Subscribed(Box<Events>),
    Closed,
}

struct Shared {
    state: tokio::sync::Mutex<State>,
    is_closed: watch::Sender<bool>,
    process: Process,
}

impl Shared {
    /// The next batch, or `None` once the subscription is closed.
    async fn next(&self, wait: Option<Duration>) -> Result<Option<EventBatch>, Error> {
        let next = async {
            let mut state = self.state.lock().await;
            if let State::New(client, options) = &*state {
                *state = State::Subscribed(client.events(options.clone()).await?.into());
            }
            let State::Subscribed(events) = &mut *state else { return Ok(None) };
            events.next(wait).await.map(Some)
        };
        let mut is_closed = self.is_closed.subscribe();
        tokio::select! {
            biased;
            _ = is_closed.wait_for(|is_closed| *is_closed) => Ok(None),
            batch = next => batch,
        }
    }

    /// Ends a call that waits, and then lets go of the client, which would keep its pins otherwise.
    fn close(self: Arc<Self>) {
        if self.process.is_current() && !self.is_closed.send_replace(true) {
            let release = async move { *self.state.lock().await = State::Closed };
            tensortier_transport::background().spawn(release);
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.process.is_current() {
            std::mem::forget(std::mem::replace(self.state.get_mut(), State::Closed));
        }
    }
}

#[pyclass(frozen, module = "tensortier._native")]
pub struct Subscription {
    shared: Arc<Shared>,
    wait: Option<Duration>,
}

#[pymethods]
impl Subscription {
    /// Prepares a call whose result is the next batch, or `None` once this has been closed.
    fn next(&self, py: Python<'_>) -> PyResult<Call> {
        if !self.shared.process.is_current() {
            return Err(to_exception(py, Error::Forked));
        }
        let shared = self.shared.clone();
        let wait = self.wait;
        Ok(Call::new(None, async move { shared.next(wait).await }, batch_object))
    }

    fn close(&self) {
        self.shared.clone().close();
    }
}

/// The subscriptions of one connection, which end with it.
#[derive(Default)]
pub struct Subscriptions(Mutex<Vec<Weak<Shared>>>);

impl Subscriptions {
    /// The arguments are those of `Client.events`.
    pub fn add(&self, client: Client, node: Any, cursor: Any, wait: Any) -> PyResult<Subscription> {
        let mut options = EventOptions::default();
        options.node = optional_text("node", node)?;
        let parsed = optional_text("cursor", cursor)?.map(|text| text.parse()).transpose();
        options.cursor = parsed.map_err(|error| to_exception(cursor.py(), error))?;
        let wait = optional_seconds("wait", wait)?;
        let shared = Arc::new(Shared {
            state: State::New(client, options).into(),
            is_closed: watch::Sender::new(false),
            process: Process::current(),
        });
        let mut all = self.0.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&shared));
        Ok(Subscription { shared, wait })
    }

    pub fn close(&self) {
        let all = std::mem::take(&mut *self.0.lock());
        all.iter().filter_map(Weak::upgrade).for_each(Shared::close);
    }
}

fn optional_text(what: &str, value: Any) -> PyResult<Option<String>> {
    value.extract().map_err(|_| {
        bad_argument(value.py(), format!("{what} must be str or None, not {}", type_name(value)))
    })
}

fn batch_object(py: Python<'_>, batch: Option<EventBatch>) -> PyResult<Py<PyAny>> {
    static EVENT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static BATCH: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let Some(EventBatch { events, cursor, .. }) = batch else { return Ok(py.None()) };
    let event_class = EVENT.import(py, "tensortier._types", "Event")?;
    let objects = PyList::empty(py);
    for of_one_node in events.chunk_by(|a, b| a.node == b.node) {
        let node = PyString::new(py, &of_one_node[0].node);
        for kind in of_one_node.iter().map(|event| &event.kind) {
            let key = kind.key().map(|key| PyBytes::new(py, key));
            objects.append(event_class.call1((&node, kind.name(), key, kind.cause_name()))?)?;
        }
    }
    let batch_class = BATCH.import(py, "tensortier._types", "EventBatch")?;
    Ok(batch_class.call1((objects, cursor.to_string()))?.unbind())
}

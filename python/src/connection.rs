//! The native object behind `Client` and `AsyncClient`.
//!
//! A method that talks to a node only prepares its call: it reads the arguments with the GIL, and
//! returns a [`Call`]. The blocking, the submitted and the asyncio form then each run that their
//! way.

use crate::blocking::block_on;
use crate::call::Call;
use crate::errors::{bad_argument, exception, to_exception, type_name};
use crate::inputs::{
    Flag, Keys, for_each_item, key_bytes, optional_seconds, seconds, wait_limit, whole_number,
};
use crate::lease::Lease;
use crate::memory::{
    DeviceHeap, Identity, Owner, PythonHeap, Regions, typed_view_object, view_object,
};
use crate::per_process::PerProcess;
use crate::results::{batch_list, stat_object, tensor_object, value_object};
use crate::settings::{Any, client_arguments, client_config};
use crate::status::status_object;
use crate::subscription::{Subscription, Subscriptions};
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use std::collections::HashMap;
use std::sync::Arc;
use tensortier::ClientConfig;
use tensortier_client::{Access, Allocator, Batch, Client, Error, Options, PutOptions, Status};

/// One `register` of a buffer. The fields drop in order, so that the memory is unregistered before
/// its objects are released.
struct Registration {
    _parts: Vec<tensortier_client::Registration>,
    owner: Arc<Owner>,
}

/// Owns a Rust client and the buffers that are registered with it. Each call takes a clone of the
/// client, so it outlives `close`. Its locks are never held together.
#[pyclass(frozen, module = "tensortier._native")]
pub struct Connection {
    addresses: Vec<String>,
    options: Options,
    client: PerProcess<Client>,
    /// A buffer has one entry in its list for each time that it is registered.
    registrations: Mutex<HashMap<Identity, Vec<Registration>>>,
    subscriptions: Subscriptions,
}

/// The arguments `ttl`, `durable`, `lease` and `pin_ttl` of a put.
type WriteOptions<'py> = (Bound<'py, PyAny>, Flag, Bound<'py, PyAny>, Bound<'py, PyAny>);

fn put_options((ttl, durable, lease, pin_ttl): WriteOptions<'_>) -> PyResult<PutOptions> {
    let mut options = PutOptions::default();
    if let Some(pin_ttl) = optional_seconds("pin_ttl", &pin_ttl)? {
        options = options.pin(pin_ttl);
    }
    options.ttl = optional_seconds("ttl", &ttl)?;
    options.durable = durable.0;
    match lease.cast::<Lease>() {
        Ok(lease) => Ok(options.lease(&lease.get().inner)),
        Err(_) if lease.is_none() => Ok(options),
        Err(_) => Err(bad_argument(
            lease.py(),
            format!("lease must come from client.lease(), and not be {}", type_name(&lease)),
        )),
    }
}

fn read_offsets(objects: Any, keys: usize) -> PyResult<Option<Vec<u64>>> {
    if objects.is_none() {
        return Ok(None);
    }
    let mut offsets = Vec::new();
    for_each_item("offset", objects, |it| whole_number("it", it).map(|it| offsets.push(it)))?;
    match offsets.len() {
        count if count == keys => Ok(Some(offsets)),
        count => Err(bad_argument(objects.py(), format!("got {keys} keys but {count} offsets"))),
    }
}

impl Connection {
    fn client(&self, py: Python<'_>) -> PyResult<Client> {
        let connect = || block_on(py, Client::connect(&self.addresses, self.options.clone()));
        self.client.get_or_connect(py, connect)
    }

    fn client_with_deadline(&self, deadline: Any) -> PyResult<Client> {
        let client = self.client(deadline.py())?;
        Ok(match optional_seconds("deadline", deadline)? {
            Some(deadline) => client.with_deadline(deadline),
            None => client,
        })
    }

    /// Ends each registration near these regions whose tensor has moved. Other memory may have its
    /// addresses by now, and RDMA would still reach the pages that were registered.
    fn end_moved_registrations(&self, py: Python<'_>, client: &Client, regions: &Regions) {
        let mut near = Vec::new();
        let registrations = self.registrations.lock();
        if registrations.is_empty() || client.stats().rdma_registrations == 0 {
            return;
        }
        let used = regions.hull();
        for (identity, entries) in registrations.iter() {
            if identity.iter().any(|&(start, len)| start < used.end && used.start < start + len) {
                near.extend(entries.iter().map(|entry| entry.owner.clone()));
            }
        }
        // Asking torch and releasing run Python code, so they happen outside the lock.
        drop(registrations);
        near.retain(|owner| owner.has_moved(py));
        if !near.is_empty() {
            let has_moved =
                |entry: &Registration| near.iter().any(|owner| Arc::ptr_eq(owner, &entry.owner));
            self.registrations.lock().retain(|_, entries| {
                entries.retain(|registration| !has_moved(registration));
                !entries.is_empty()
            });
        }
    }

    /// Prepares a call that has keys and no buffers. `work` makes its future, and `convert` turns
    /// each key's result into a Python object. With `check`, a failed key raises.
    fn call_on_keys<
        T: Send + 'static,
        F: Future<Output = Result<Batch<T>, Error>> + Send + 'static,
    >(
        &self,
        (keys, check, deadline): (Any, Flag, Any),
        work: impl FnOnce(Client, Keys) -> F,
        convert: impl Fn(Python<'_>, T) -> PyResult<Py<PyAny>> + Send + 'static,
    ) -> PyResult<Call> {
        let work = work(self.client_with_deadline(deadline)?, Keys::read(keys)?);
        Ok(Call::new(None, work, move |py, batch| batch_list(py, batch, check.0, convert)))
    }
}

/// A call whose output PyO3 can convert by itself.
fn simple_call<T: for<'py> IntoPyObject<'py> + Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Call {
    Call::new(None, work, |py, output| output.into_py_any(py))
}

/// A call whose output becomes the dictionary that the REST API would give as JSON.
fn json_call<T: serde::Serialize + Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Call {
    Call::new(None, work, |py, report| {
        let json = serde_json::to_string(&report).expect("a report is plain data");
        Ok(py.import("json")?.call_method1("loads", (json,))?.unbind())
    })
}

#[pymethods]
impl Connection {
    /// Reads the arguments. The first use connects.
    #[new]
    fn new(arguments: &Bound<'_, PyDict>) -> PyResult<Self> {
        let ClientConfig { addresses, options, .. } = client_config(arguments)?;
        Ok(Self {
            addresses,
            options,
            client: PerProcess::default(),
            registrations: Mutex::default(),
            subscriptions: Subscriptions::default(),
        })
    }

    /// The arguments that give the same options in any environment, apart from the token.
    fn arguments<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        client_arguments(py, &self.addresses, &self.options)
    }

    /// The token, or an empty text if there is none.
    fn token(&self) -> &str {
        self.options.token.as_deref().unwrap_or_default()
    }

    #[getter]
    fn namespace(&self) -> &str {
        &self.options.namespace
    }

    #[getter]
    fn transport(&self, py: Python<'_>) -> PyResult<&'static str> {
        Ok(self.client(py)?.transport().name())
    }

    #[getter]
    fn address(&self, py: Python<'_>) -> PyResult<String> {
        Ok(self.client(py)?.address())
    }

    #[getter]
    fn kind(&self, py: Python<'_>) -> PyResult<String> {
        Ok(self.client(py)?.kind().to_string())
    }

    #[getter]
    fn max_value_bytes(&self, py: Python<'_>) -> PyResult<u64> {
        Ok(self.client(py)?.max_value_bytes())
    }

    fn lease(&self, py: Python<'_>, ttl: Any) -> PyResult<Lease> {
        let lease = self.client(py)?.lease(seconds("ttl", ttl)?);
        lease.map(Lease::from).map_err(|error| to_exception(py, error))
    }

    fn lease_namespace(&self, py: Python<'_>, ttl: Any) -> PyResult<()> {
        let client = self.client(py)?;
        let ttl = seconds("ttl", ttl)?;
        block_on(py, client.lease_namespace(ttl))?.map_err(|error| to_exception(py, error))
    }

    #[getter]
    fn fallback(&self, py: Python<'_>) -> PyResult<Option<String>> {
        Ok(self.client(py)?.describe_fallback())
    }

    fn stats(&self, py: Python<'_>) -> PyResult<HashMap<&'static str, u64>> {
        let stats = self.client(py)?.stats();
        Ok([
            ("unreachable_misses", stats.unreachable_misses),
            ("corrupt_misses", stats.corrupt_misses),
            ("rdma_bytes", stats.rdma_bytes),
            ("rdma_staged_bytes", stats.rdma_staged_bytes),
            ("rdma_work_requests", stats.rdma_work_requests),
            ("rdma_registrations", stats.rdma_registrations),
            ("rdma_failed_paths", stats.rdma_failed_paths),
        ]
        .into())
    }

    /// Calls that other threads have begun keep their own reference, and finish. Subscriptions end.
    fn close(&self) {
        self.client.close();
        self.subscriptions.close();
        let registrations = std::mem::take(&mut *self.registrations.lock());
        // Releasing may run Python code, so it happens outside the lock.
        drop(registrations);
    }

    fn register(&self, py: Python<'_>, buffer: Any) -> PyResult<()> {
        let client = self.client(py)?;
        let regions = Regions::to_register(buffer)?;
        let identity = regions.identity();
        let owner = regions.owner();
        let memories = regions.into_memories();
        let registered: Result<_, _> = py
            .detach(|| memories.into_iter().map(|memory| client.register_shared(memory)).collect());
        let parts = registered.map_err(|error| to_exception(py, error))?;
        let registration = Registration { _parts: parts, owner };
        self.registrations.lock().entry(identity).or_default().push(registration);
        Ok(())
    }

    fn unregister(&self, py: Python<'_>, buffer: Any) -> PyResult<()> {
        let identity = Regions::to_register(buffer)?.identity();
        let mut registrations = self.registrations.lock();
        let undone = registrations.get_mut(&identity).and_then(Vec::pop);
        if registrations.get(&identity).is_some_and(Vec::is_empty) {
            registrations.remove(&identity);
        }
        // Releasing may run Python code, so it happens outside the lock.
        drop(registrations);
        undone.map(drop).ok_or_else(|| bad_argument(py, "this buffer is not registered"))
    }

    /// With `single` this is `Client.put`, which fails if a cache has another value under its one key. That
    /// is a tuple of its `if_version`.
    #[pyo3(signature = (keys, values, write_options, check, deadline, single = None))]
    fn put(
        &self,
        keys: Any,
        values: Any,
        write_options: WriteOptions<'_>,
        check: Flag,
        deadline: Any,
        single: Option<(Bound<'_, PyAny>,)>,
    ) -> PyResult<Call> {
        let client = self.client_with_deadline(deadline)?;
        let keys = Keys::read(keys)?;
        let (mut regions, cuda_streams) = Regions::of_batch("value", values, Access::Read)?;
        self.end_moved_registrations(values.py(), &client, &regions);
        let objects = Some(regions.owner());
        let mut options = put_options(write_options)?;
        if let Some((version,)) = single.as_ref().filter(|(version,)| !version.is_none()) {
            options = options.if_version(whole_number("if_version", version)?);
        }
        let single = single.is_some();
        let fences = cuda_streams.record(values.py())?;
        let work = async move {
            let client = client.after(&fences).await;
            let values = regions.values(&client)?;
            match (&keys.slices()[..], &values[..]) {
                ([key], [value]) if single => client.put_with(key, value.clone(), options).await,
                (keys, values) => client.batch_put(keys, values, options).await,
            }
        };
        Ok(Call::new(objects, work, move |py, batch| batch_list(py, batch, check.0, status_object)))
    }

    fn get_into(
        &self,
        keys: Any,
        buffers: Any,
        offsets: Any,
        check: Flag,
        deadline: Any,
    ) -> PyResult<Call> {
        let client = self.client_with_deadline(deadline)?;
        let keys = Keys::read(keys)?;
        let offsets = read_offsets(offsets, keys.count())?;
        let (mut regions, cuda_streams) = Regions::of_batch("buffer", buffers, Access::Write)?;
        self.end_moved_registrations(buffers.py(), &client, &regions);
        let objects = Some(regions.owner());
        let fences = cuda_streams.record(buffers.py())?;
        let work = async move {
            let client = client.after(&fences).await;
            let mut buffers = regions.buffers(&client)?;
            if let Some(offsets) = offsets.filter(|it| it.len() == buffers.len()) {
                buffers =
                    buffers.into_iter().zip(offsets).map(|(it, offset)| it.at(offset)).collect();
            }
            let mut batch = client.batch_get_into(&keys.slices(), &mut buffers).await?;
            drop(buffers);
            // A value for a finely strided array has arrived in a bounce buffer, and is copied on
            // here.
            for index in 0..batch.results().len() {
                if batch.results()[index] == Ok(Status::Ok)
                    && let Err(error) = regions.scatter(index)
                {
                    batch.fail(index, Status::Unavailable, error);
                }
            }
            Ok(batch)
        };
        Ok(Call::new(objects, work, move |py, batch| batch_list(py, batch, check.0, status_object)))
    }

    /// Prepares `batch_get`. Its values go into new Python objects, on `device` if that is a GPU.
    fn get(&self, keys: Any, device: Any, check: Flag, deadline: Any) -> PyResult<Call> {
        if let Some(heap) = DeviceHeap::on(device)? {
            // A new tensor may be filled only after the work already queued on the CUDA stream. The
            // call waits for that before it sends anything, so that the node holds no pages
            // meanwhile.
            let fence = heap.fence();
            let work = async move |client: Client, keys: Keys| {
                client.after(fence.as_slice()).await.batch_get_with(&keys.slices(), &heap).await
            };
            return self.call_on_keys(
                (keys, check, deadline),
                |client, keys| async move { work(client, keys).await },
                tensor_object,
            );
        }
        self.call_on_keys(
            (keys, check, deadline),
            async |client, keys| client.batch_get_with(&keys.slices(), &PythonHeap).await,
            value_object,
        )
    }

    fn view(&self, keys: Any, typed: Flag, check: Flag, deadline: Any) -> PyResult<Call> {
        self.call_on_keys(
            (keys, check, deadline),
            async |client, keys| client.batch_view(&keys.slices()).await,
            if typed.0 { typed_view_object } else { view_object },
        )
    }

    fn remove(&self, keys: Any, check: Flag, deadline: Any) -> PyResult<Call> {
        self.call_on_keys(
            (keys, check, deadline),
            async |client, keys| client.batch_remove(&keys.slices()).await,
            status_object,
        )
    }

    fn exists(&self, keys: Any, check: Flag, deadline: Any) -> PyResult<Call> {
        self.call_on_keys(
            (keys, check, deadline),
            async |client, keys| client.batch_exists(&keys.slices()).await,
            |py, found| found.into_py_any(py),
        )
    }

    fn stat(&self, keys: Any, check: Flag, deadline: Any) -> PyResult<Call> {
        self.call_on_keys(
            (keys, check, deadline),
            async |client, keys| client.batch_stat(&keys.slices()).await,
            stat_object,
        )
    }

    fn pin(&self, keys: Any, ttl: Any, check: Flag, deadline: Any) -> PyResult<Call> {
        let ttl = seconds("ttl", ttl)?;
        self.call_on_keys(
            (keys, check, deadline),
            async move |client, keys| client.batch_pin(&keys.slices(), ttl).await,
            status_object,
        )
    }

    fn unpin(&self, keys: Any, check: Flag, deadline: Any) -> PyResult<Call> {
        self.call_on_keys(
            (keys, check, deadline),
            async |client, keys| client.batch_unpin(&keys.slices()).await,
            status_object,
        )
    }

    fn match_prefix(&self, keys: Any, pin_ttl: Any, deadline: Any) -> PyResult<Call> {
        let client = self.client_with_deadline(deadline)?;
        let keys = Keys::read(keys)?;
        let pin_ttl = optional_seconds("pin_ttl", pin_ttl)?;
        Ok(simple_call(async move { client.match_prefix(&keys.slices(), pin_ttl).await }))
    }

    fn prefetch(&self, keys: Any, deadline: Any) -> PyResult<Call> {
        let client = self.client_with_deadline(deadline)?;
        let keys = Keys::read(keys)?;
        let work = async move { client.prefetch(&keys.slices()).await };
        Ok(Call::new(None, work, |py, ()| Ok(py.None())))
    }

    fn wait(&self, keys: Any, timeout: Any) -> PyResult<Call> {
        let (client, keys, limit) =
            (self.client(keys.py())?, Keys::read(keys)?, wait_limit(timeout)?);
        Ok(Call::new(
            None,
            async move { client.wait(&keys.slices(), limit).await },
            move |py, exist| {
                let why = format!("some of the keys were still missing after {limit:?}");
                exist.then(|| py.None()).ok_or_else(|| exception(py, "WaitTimeout", (why,)))
            },
        ))
    }

    fn remove_prefix(&self, prefix: Any, deadline: Any) -> PyResult<Call> {
        let client = self.client_with_deadline(deadline)?;
        let prefix = key_bytes(prefix)?.to_vec();
        Ok(simple_call(async move { client.remove_prefix(&prefix).await }))
    }

    fn events(&self, py: Python<'_>, node: Any, cursor: Any, wait: Any) -> PyResult<Subscription> {
        let subscription = self.subscriptions.add(self.client(py)?, node, cursor, wait)?;
        // Another thread may have closed the connection before the subscription was added.
        self.client(py).map(|_| subscription)
    }

    fn clear(&self, delete: bool, deadline: Any) -> PyResult<Call> {
        let client = self.client_with_deadline(deadline)?;
        let work = async move {
            if delete { client.drop_namespace().await } else { client.clear().await }
        };
        Ok(Call::new(None, work, |py, ()| Ok(py.None())))
    }

    fn list_keys(&self, prefix: Any, deadline: Any) -> PyResult<Call> {
        let client = self.client_with_deadline(deadline)?;
        let prefix = key_bytes(prefix)?.to_vec();
        Ok(simple_call(async move {
            Ok(client
                .list_keys(&prefix)
                .await?
                .into_iter()
                .map(|info| info.key)
                .collect::<Vec<_>>())
        }))
    }

    fn node_stats(&self, deadline: Any) -> PyResult<Call> {
        let client = self.client_with_deadline(deadline)?;
        Ok(json_call(async move { client.node_stats().await }))
    }

    fn cluster(&self, deadline: Any) -> PyResult<Call> {
        let client = self.client_with_deadline(deadline)?;
        Ok(json_call(async move { client.cluster().await }))
    }
}

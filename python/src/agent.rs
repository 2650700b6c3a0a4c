//! The native object behind `tensortier.Agent`, which moves bytes directly between processes.

use crate::blocking::block_on;
use crate::call::{Call, Handle};
use crate::errors::{bad_argument, exception};
use crate::inputs::{for_each_item, seconds};
use crate::memory::{CudaStreams, Exports, Owner, Regions, TrackedTensors, memory_at};
use crate::settings::{Any, client_config, read};
use futures_util::FutureExt;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyFrozenSet, PyInt, PyList, PySet, PyString, PyTuple};
use std::borrow::Cow;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use tensortier_client::agent::{self, Direction, Error, Options, Peer, Range, Transfer};
use tensortier_client::{Access, Memory};
use tensortier_common::limits::INLINE_BYTES;
use tensortier_platform::fork::Process;
use tensortier_transport::Transport;

const NOT_CONTIGUOUS: &str = "it is not contiguous";

/// Owns a Rust agent, and the Python objects of its registered buffers. Its locks are never held
/// together. `deregister` and `close` wait until no transfer uses a buffer, and then release it.
#[pyclass(frozen, module = "tensortier._native")]
pub struct Agent {
    /// A forked child leaks it, since its locks and threads are the parent's.
    agent: Option<agent::Agent>,
    /// One owner for each registration of a range, or `None` for one that was given by its address. The
    /// Rust agent has references too. These outlive those, so that the objects are released by the call
    /// that ends their registration.
    owners: Mutex<HashMap<Range, Vec<Option<Arc<Owner>>>>>,
    /// The current CUDA stream of each GPU on which memory has been registered. Transfers wait for
    /// them.
    cuda_streams: Mutex<CudaStreams>,
    tracked: Arc<TrackedTensors>,
    process: Process,
}

impl Drop for Agent {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.tracked.clear();
        } else {
            std::mem::forget(self.agent.take());
        }
    }
}

fn to_exception(py: Python<'_>, error: Error) -> PyErr {
    let class = match error {
        Error::Invalid(_) => "ArgumentError",
        Error::Refused(_) => "RefusedError",
        Error::Unreachable(_) => "UnreachableError",
        _ => "Error",
    };
    exception(py, class, (error.to_string(),))
}

fn checked<T>(py: Python<'_>, outcome: Result<T, Error>) -> PyResult<T> {
    outcome.map_err(|error| to_exception(py, error))
}

fn as_call(work: impl Future<Output = Result<(), Error>> + Send + 'static) -> Call {
    let finish = |py: Python<'_>, outcome| checked(py, outcome).map(|()| py.None());
    Call::new(None, work.map(Ok), finish)
}

/// Two lists of ranges that have been read once, for many transfers.
#[pyclass(frozen, module = "tensortier._native")]
pub struct RangeLists {
    local: Vec<Range>,
    remote: Vec<Range>,
}

#[pymethods]
impl RangeLists {
    #[new]
    fn new(local: Any, remote: Any) -> PyResult<Self> {
        let mut exports = Exports::default();
        let local =
            read_ranges("local range", local, |it| local_range(it, &mut exports, Access::Read))?;
        Ok(Self { local, remote: read_ranges("remote range", remote, read_range)? })
    }
}

/// The ranges at `indices`, or all if that is `None`.
fn select<'a>(what: &str, all: &'a [Range], indices: Any) -> PyResult<Cow<'a, [Range]>> {
    if indices.is_none() {
        return Ok(all.into());
    }
    if indices.is_instance_of::<PySet>() || indices.is_instance_of::<PyFrozenSet>() {
        return Err(bad_argument(
            indices.py(),
            format!("{what}s are paired in order, so give no set"),
        ));
    }
    // An array's own items convert to numbers even if it is a mask.
    let listed = match indices.is_instance_of::<PyList>() {
        true => None,
        false => indices.getattr_opt("tolist")?.map(|method| method.call0()).transpose()?,
    };
    let indices = listed.as_ref().unwrap_or(indices);
    let at = |index: Any| {
        let is_truth_value =
            !index.is_exact_instance_of::<PyInt>() && index.extract::<bool>().is_ok();
        let number = index.extract::<usize>().ok().filter(|_| !is_truth_value);
        let range = number.and_then(|index| all.get(index).copied());
        let why = || format!("{index:?} is no index into a list of {} ranges", all.len());
        range.ok_or_else(|| bad_argument(index.py(), why()))
    };
    read_ranges(what, indices, at).map(Cow::Owned)
}

/// Reads an address and a size.
fn read_range(item: Any) -> PyResult<Range> {
    let [address, len] = item.extract().map_err(|_| {
        bad_argument(item.py(), "expected two numbers: where it starts, and its size")
    })?;
    Ok(Range { address, len })
}

/// Reads an address and a size, or finds those of a contiguous buffer.
fn local_range(item: Any, exports: &mut Exports, access: Access) -> PyResult<Range> {
    if item.is_instance_of::<PyTuple>() {
        return read_range(item);
    }
    let range = exports.contiguous_range(item, access)?;
    let (address, len) = range.ok_or_else(|| bad_argument(item.py(), NOT_CONTIGUOUS))?;
    Ok(Range { address, len })
}

fn read_ranges(
    what: &str,
    items: Any,
    mut read: impl FnMut(Any) -> PyResult<Range>,
) -> PyResult<Vec<Range>> {
    let mut ranges = Vec::new();
    for_each_item(what, items, |item| read(item).map(|range| ranges.push(range)))?;
    Ok(ranges)
}

fn argument<'py, T: FromPyObjectOwned<'py>>(what: &str, value: Any<'_, 'py>) -> PyResult<T> {
    value.extract::<T>().map_err(|error| {
        let error: PyErr = error.into();
        bad_argument(value.py(), format!("{what}: {}", error.value(value.py())))
    })
}

fn bytes<'a>(what: &str, value: Any<'a, '_>) -> PyResult<&'a [u8]> {
    let wrong = |_| bad_argument(value.py(), format!("{what} must be bytes"));
    value.cast::<PyBytes>().map(|bytes| bytes.as_bytes()).map_err(wrong)
}

impl Agent {
    /// Refuses ranges in a registered tensor whose memory has moved, since they name freed memory.
    fn check_not_moved(&self, py: Python<'_>, local: &[Range]) -> PyResult<()> {
        let lowest = local.iter().map(|range| range.address).min().unwrap_or(u64::MAX);
        let highest = local.iter().map(|range| range.address).max().unwrap_or(0);
        let mut near = Vec::new();
        for (&whole, owners) in self.owners.lock().iter() {
            if whole.address <= highest && lowest < whole.address + whole.len {
                near.extend(owners.iter().flatten().map(|owner| (whole, owner.clone())));
            }
        }
        // Asking torch runs Python code, so it happens outside the lock.
        let is_used = |whole: Range| {
            local.iter().any(|range| range.address.wrapping_sub(whole.address) < whole.len)
        };
        match near.iter().find(|(whole, owner)| is_used(*whole) && owner.has_moved(py)) {
            Some((whole, _)) => Err(bad_argument(
                py,
                format!(
                    "the tensor that was registered as {whole} has moved; deregister that range"
                ),
            )),
            None => Ok(()),
        }
    }

    fn register_memory(
        &self,
        py: Python<'_>,
        memory: Memory,
        owner: Option<Arc<Owner>>,
    ) -> PyResult<Range> {
        let agent = self.inner(py)?;
        memory.device().inspect(|&device| self.cuda_streams.lock().add_current(device));
        let range = checked(py, py.detach(|| agent.register(memory)))?;
        self.owners.lock().entry(range).or_default().push(owner);
        Ok(range)
    }

    /// Starts a transfer, which waits for the work that is queued on `streams`.
    fn start(
        &self,
        (writes, peer, notification): (bool, Any, Any),
        (local, remote): (&[Range], &[Range]),
        streams: &CudaStreams,
    ) -> PyResult<Handle> {
        let py = peer.py();
        let path;
        let peer = match peer.cast::<PyString>() {
            Ok(name) => Peer::Agent(name.to_str().map_err(|error| bad_argument(py, error))?),
            Err(_) => {
                path = argument::<PathBuf>("peer", peer)?;
                Peer::File(&path)
            }
        };
        self.check_not_moved(py, local)?;
        let fences = streams.record(py)?;
        let direction = if writes { Direction::Write } else { Direction::Read };
        let mut transfer = Transfer::new(direction, peer, local, remote);
        transfer.after = &fences;
        if !notification.is_none() {
            transfer = transfer.notifying(bytes("a notification", notification)?);
        }
        let call = as_call(checked(py, self.inner(py)?.prepare(transfer))?);
        if !writes && let Some(mark) = self.tracked.marking(local) {
            mark()?;
        }
        let is_short = matches!(peer, Peer::Agent(_))
            && fences.is_empty()
            && local.iter().map(|range| range.len).sum::<u64>() <= INLINE_BYTES;
        if is_short { call.begin_here(py) } else { call.spawn(py) }
    }

    /// The Rust agent. It fails in a forked child.
    fn inner(&self, py: Python<'_>) -> PyResult<&agent::Agent> {
        let own = self.agent.as_ref().filter(|_| self.process.is_current());
        own.ok_or_else(|| {
            exception(
                py,
                "Error",
                ("this agent belongs to the parent process; make another after a fork",),
            )
        })
    }
}

#[pymethods]
impl Agent {
    #[new]
    fn new(name: Any, listen: Any, advertise: Any, shared: &Bound<'_, PyDict>) -> PyResult<Self> {
        let py = name.py();
        let client = client_config(shared)?.options;
        let names_transport = shared.get_item("transport")?.is_some_and(|it| !it.is_none());
        let mut options = Options::default();
        options.listen = read("listen", listen, |input| input.socket_address(0))?;
        if !advertise.is_none() {
            options.advertise =
                Some(read("advertise", advertise, |input| Ok(input.text()?.into()))?);
        }
        // A variable that demands shared memory is meant for clients, whose node is on their host.
        if names_transport || client.transport != Transport::Shm {
            options.transport = client.transport;
        }
        options.timeout = client.timeout;
        options.rdma_devices = client.rdma_devices;
        options.token = client.token;
        let tracked = Arc::<TrackedTensors>::default();
        let observer = tracked.clone();
        options.on_write = Some(Arc::new(move |ranges| {
            let mark = observer.marking(ranges)?;
            Some(Box::new(|| drop(mark())))
        }));
        let agent = block_on(py, agent::Agent::new(&argument::<String>("name", name)?, options))?;
        Ok(Self {
            agent: Some(checked(py, agent)?),
            owners: Mutex::default(),
            cuda_streams: Mutex::default(),
            tracked,
            process: Process::current(),
        })
    }

    fn connection_info(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        Ok(self.inner(py)?.connection_info())
    }

    #[getter]
    fn rdma_fallback(&self, py: Python<'_>) -> PyResult<Option<&str>> {
        Ok(self.inner(py)?.rdma_fallback())
    }

    fn register_address(&self, py: Python<'_>, range: Any, on_gpu: bool) -> PyResult<(u64, u64)> {
        let memory = memory_at(py, read_range(range)?, on_gpu)?;
        self.register_memory(py, memory, None).map(|range| (range.address, range.len))
    }

    fn register(&self, py: Python<'_>, buffer: Any) -> PyResult<(u64, u64)> {
        let regions = Regions::to_register(buffer)?;
        let owner = regions.owner();
        let memory = regions.is_contiguous().then(|| regions.into_memories().pop()).flatten();
        let memory = memory.ok_or_else(|| bad_argument(py, NOT_CONTIGUOUS))?;
        let range = self.register_memory(py, memory, Some(owner.clone()))?;
        owner.track(py, range, &self.tracked)?;
        Ok((range.address, range.len))
    }

    fn deregister(&self, py: Python<'_>, buffer: Any) -> PyResult<()> {
        let range = local_range(buffer, &mut Exports::default(), Access::Read)?;
        let released = checked(py, self.inner(py)?.deregister(range))?;
        let mut all = self.owners.lock();
        let owner = all.get_mut(&range).and_then(Vec::pop);
        let was_last = all.get(&range).is_some_and(Vec::is_empty) && all.remove(&range).is_some();
        drop(all);
        if was_last {
            self.tracked.remove(range);
        }
        block_on(py, released).map(|()| drop(owner))
    }

    fn load(&self, py: Python<'_>, info: Any) -> PyResult<String> {
        checked(py, block_on(py, self.inner(py)?.load(bytes("connection info", info)?))?)
    }

    fn invalidate(&self, py: Python<'_>, name: Any) -> PyResult<()> {
        checked(py, self.inner(py)?.invalidate(&argument::<String>("name", name)?))
    }

    fn transport_to(&self, py: Python<'_>, name: Any) -> PyResult<&'static str> {
        Ok(checked(py, self.inner(py)?.transport_to(&argument::<String>("name", name)?))?.name())
    }

    fn is_registered(&self, py: Python<'_>, name: Any, remote: Any) -> PyResult<bool> {
        let name = argument::<String>("name", name)?;
        let remote = read_ranges("range", remote, read_range)?;
        checked(py, block_on(py, self.inner(py)?.is_registered(&name, &remote))?)
    }

    fn transfer(
        &self,
        writes: bool,
        peer: Any,
        local: Any,
        remote: Any,
        notification: Any,
    ) -> PyResult<Handle> {
        let mut exports = Exports::default();
        exports.cuda_streams = self.cuda_streams.lock().clone();
        let access = if writes { Access::Read } else { Access::Write };
        let local =
            read_ranges("local range", local, |item| local_range(item, &mut exports, access))?;
        let remote = read_ranges("remote range", remote, read_range)?;
        let handle =
            self.start((writes, peer, notification), (&local, &remote), &exports.cuda_streams)?;
        exports.mark_tensors_written(peer.py()).map(|()| handle)
    }

    fn transfer_prepared(
        &self,
        writes: bool,
        peer: Any,
        lists: &RangeLists,
        local_indices: Any,
        remote_indices: Any,
        notification: Any,
    ) -> PyResult<Handle> {
        let local = select("local number", &lists.local, local_indices)?;
        let remote = select("remote number", &lists.remote, remote_indices)?;
        let streams = self.cuda_streams.lock().clone();
        self.start((writes, peer, notification), (&local, &remote), &streams)
    }

    fn notify(&self, py: Python<'_>, name: Any, message: Any) -> PyResult<Handle> {
        let name = argument::<String>("name", name)?;
        let message = bytes("a notification", message)?;
        as_call(checked(py, self.inner(py)?.notify(&name, message))?).spawn(py)
    }

    fn notifications<'py>(&self, timeout: Any<'_, 'py>) -> PyResult<Bound<'py, PyDict>> {
        let py = timeout.py();
        block_on(py, self.inner(py)?.notifications(seconds("timeout", timeout)?))?.into_pyobject(py)
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Ok(agent) = self.inner(py) else { return Ok(()) };
        let owners = std::mem::take(&mut *self.owners.lock());
        self.tracked.clear();
        block_on(py, agent.close()).map(|()| drop(owners))
    }
}

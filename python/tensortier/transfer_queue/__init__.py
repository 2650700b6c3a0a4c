"""Importing this module adds the storage backend `TensorTier` to TransferQueue.

A job lasts from the first `tq.init` to that process's `tq.close`. It keeps its samples in a
retained namespace of its own. Its options are under `backend.TensorTier`:

    address: The node to use. Without one, the first process starts a local node.
    dram, config: The DRAM size and the configuration file of that local node.
    namespace: The start of the namespace's name. A random suffix follows.
    lease_ttl: The seconds, from 1 to 3,600, for which the namespace is kept once every process of
        the job is dead, stopped or cut off. The default is 600.
    job_name: Makes a named job. It takes the place of the random suffix. The samples then outlive
        the controller, and the next `tq.init` with that name attaches to them.
    secret_file: The file with a named job's secret, from which its signing key is derived.
    durable: Whether a put returns only once its samples are on the nodes' file tier.
    output_device: Where a get puts its tensors. The default is "cpu".
    Any other argument of `Client` except `kind`.

Errors: a put into a full store raises `BatchError`, since nothing is evicted. If the job's
namespace is gone, a put, a get and a checkpoint's save raise an `Error` that says so. So do
the calls of a named job's processes once a newer controller has attached.

Threads: each process has one client. Calls to the store run in the event loop's executor.

Fork: a forked child that exits does not end its parent's job.

Cancellation: a cancelled coroutine raises only once its call to the store has ended, so nothing is
written later.

Closing: the first process drops the namespace at `tq.close()` or at exit. Every process renews a
lease on the namespace, so a node drops it `lease_ttl` after the last of them has fallen silent. A
local node stops with the first process instead. A named job's namespace stays until it is dropped.
"""

from transfer_queue.storage.bootstrap import StorageBootstrapProvider
from transfer_queue.storage.managers.base import StorageManagerFactory

from tensortier.transfer_queue._job import BACKEND, start_job
from tensortier.transfer_queue._manager import Manager

__all__ = ["load"]

StorageBootstrapProvider.register_provider(BACKEND)(start_job)
StorageManagerFactory.register(BACKEND)(Manager)


def load() -> None:
    """Do nothing. As Ray's `worker_process_setup_hook`, it makes workers import the backend."""

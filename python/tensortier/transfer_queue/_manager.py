"""TransferQueue's storage interface, which runs the blocking `Samples` calls in threads."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy
import ray
import torch
from tensordict import NonTensorData, TensorDict
from transfer_queue.client import AsyncTransferQueueClient
from transfer_queue.metadata import BatchMeta, extract_field_schema
from transfer_queue.storage.managers.base import StorageManager

from tensortier._devices import with_current_index
from tensortier._errors import ArgumentError, Error
from tensortier._options import connect
from tensortier.transfer_queue import _checkpoint, _controller
from tensortier.transfer_queue._closing import save_descriptions
from tensortier.transfer_queue._layout import Description, Layout, PlainLayout
from tensortier.transfer_queue._liveness import NamespaceGoneError
from tensortier.transfer_queue._named_layout import NamedLayout
from tensortier.transfer_queue._samples import Samples
from tensortier.transfer_queue._signing import Signer

T = TypeVar("T")

CHECKPOINT_FILE = "tensortier.zip"

logger = logging.getLogger("tensortier")


def _rows(data: TensorDict, field: str) -> list[Any]:
    """Return a field's value for each sample.

    As in TransferQueue's own backends, a list or an array has one item for each sample. Any other
    single non-tensor value belongs to every sample.
    """
    column = data[field]
    count = data.batch_size[0]
    if isinstance(column, list | numpy.ndarray):
        if len(column) != count:
            raise ArgumentError(f"field {field!r} has {len(column)} values for {count} samples")
        return list(column)
    if isinstance(data.get(field), NonTensorData):
        return [column] * count
    return list(column.unbind() if isinstance(column, torch.Tensor) else column)


async def _in_thread(work: Callable[..., T], *arguments: Any) -> T:
    """Run `work` in a thread. If cancelled, wait for it to end before raising.

    Otherwise a late write could reach a sample index that TransferQueue has since reused.
    """
    running = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        while not running.done():
            with contextlib.suppress(asyncio.CancelledError, Exception):
                await asyncio.shield(running)
        raise


class Manager(StorageManager):
    """One process's access to a job's samples. The package's docstring has the contract."""

    _save_descriptions: Callable[[], None] | None = None

    def __init__(self, controller_info: Any, config: Any, zmq_context: object = None) -> None:
        if (job := config.get("job")) is None:
            raise ArgumentError("TensorTier needs the configuration that tq.init has completed")
        self._client = connect(job.options, "retained")
        if job.lease_ttl is not None:
            self._client._lease_namespace(job.lease_ttl)
        self._signer = Signer(job.secret)
        self._layout: Layout
        self._is_named = job.generation is not None
        if self._is_named:
            self._layout = NamedLayout(self._client, self._signer, job.generation, job.durable)
        else:
            self._layout = PlainLayout(self._client, self._signer, job.durable)
        # This is the only call that TransferQueue makes on the user's thread.
        device = with_current_index(job.output_device)
        self._samples = Samples(self._client, self._signer, self._layout, device)
        super().__init__(controller_info, config)
        if self._is_named:
            # A named job records its samples' keys, which only the controller knows.
            self._controller_client = AsyncTransferQueueClient(
                f"{self.storage_manager_id}-keys", controller_info, zmq_io_threads=1
            )
            self._save_descriptions = functools.partial(
                save_descriptions,
                self._client,
                self._signer,
                job.generation,
                _controller.find(),
                job.durable,
            )

    async def put_data(
        self, data: TensorDict, metadata: BatchMeta, data_parser: Callable[[Any], Any] | None = None
    ) -> None:
        """Store each field of each sample, then tell the controller that they are ready.

        Raises `BatchError` if the store is full or fails, `Error` if the job's namespace is gone
        or has a newer controller, `ArgumentError` if `data` does not match `metadata`, and
        `NotImplementedError` for a `data_parser`.
        """
        if data_parser is not None:
            raise NotImplementedError("TensorTier has no data_parser: its nodes run no Python")
        indexes = metadata.global_indexes
        if data.batch_size[0] != len(indexes):
            raise ArgumentError(f"got {data.batch_size[0]} samples for {len(indexes)} indexes")
        if not indexes:
            return
        schema = extract_field_schema(data)
        columns = {field: _rows(data, field) for field in schema}
        partition = metadata.partition_ids[0]
        descriptions: dict[int, Description] = {}
        if self._is_named:
            keys = await self._controller_client.async_kv_retrieve_keys(indexes, partition)
            descriptions = _controller.describe_batch(metadata, keys, schema)
        await _in_thread(self._samples.put, indexes, columns, descriptions)
        await self.notify_data_update(partition, indexes, schema)

    async def get_data(self, metadata: BatchMeta) -> TensorDict:
        """Return the samples and fields that `metadata` names, with tensors on `output_device`.

        Raises `Error` if the job's namespace is gone, or if a value is missing, unreadable, or a
        pickle that this job did not sign.
        """
        indexes = metadata.global_indexes
        fields = sorted(metadata.field_names)
        columns = await _in_thread(self._samples.get, indexes, fields) if indexes else {}
        return TensorDict(columns, batch_size=len(indexes))

    async def clear_data(self, metadata: BatchMeta) -> None:
        """Remove every field of the samples. A failure is logged, but raised in a named job."""
        if self._is_named:
            # Raising keeps the controller from giving the indexes to new samples, which a later
            # controller would find mixed with these.
            await _in_thread(self._layout.clear, metadata.global_indexes)
            return
        try:
            await _in_thread(self._layout.clear, metadata.global_indexes)
        # Raising would leave the samples half cleared in the controller.
        except NamespaceGoneError as error:
            logger.error("%s", error)
        except Error as error:
            logger.error("cleared samples stay in the store until the job is closed: %s", error)

    async def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Write the job's samples to `tensortier.zip` in `checkpoint_dir`."""
        path = Path(checkpoint_dir, CHECKPOINT_FILE)
        await _in_thread(_checkpoint.save, self._client, self._signer, self._layout, path)

    async def load_checkpoint(self, checkpoint_dir: str) -> None:
        """Replace the job's samples with a checkpoint's. Raises `Error` if that is damaged."""
        path = Path(checkpoint_dir, CHECKPOINT_FILE)
        descriptions: dict[int, Description] = {}
        if self._is_named:
            descriptions = await _in_thread(_controller.describe_checkpoint, Path(checkpoint_dir))
        await _in_thread(_checkpoint.load, self._layout, path, descriptions)

    def close(self) -> None:
        """Disconnect this process, which ends its renewals. The samples stay until the job ends."""
        # `tq.close` calls this just before it ends the controller. After `ray.shutdown`, a call to
        # the controller would start Ray again.
        if self._save_descriptions and ray.is_initialized():
            self._save_descriptions()
        self._save_descriptions = None
        super().close()
        # The base class calls this when it is collected, even if the constructor has raised.
        if hasattr(self, "_controller_client"):
            self._controller_client.close()
        if hasattr(self, "_client"):
            self._client.close()

    def __del__(self) -> None:
        # A process that ends without `tq.close` does not end the job, whose state goes on changing.
        self._save_descriptions = None
        super().__del__()

"""A one-sided tensor transport for Ray Direct Transport. Call `register()` before defining actors.

When a method returns, its actor puts the tensors in a retained namespace, and each receiver reads
them from there. They are removed when Ray frees the object. They are put with a value lease, so
they also expire if the actor dies.

Errors: a full or unreachable store, or a lost object, raises `RayDirectTransportError` in the task
or in `ray.get`. The actors keep running.

Threads: each process has one client, which all of Ray's threads share, and one background thread
that removes freed objects.

Fork: Ray does not support forking its workers, and the transport does not either.

Cancellation: when a fetch fails, times out or is aborted, the other fetches of that `ray.get` are
cancelled. No target buffer is written after `ray.get` has raised.

Closing: there is nothing to close. The client and its lease end with the process.
"""

import functools
import logging
import queue
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from ray.exceptions import RayDirectTransportError
from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    register_tensor_transport,
)
from ray.experimental.rdt.tensor_transport_manager import FetchRequest
from ray.experimental.rdt.util import transport_manager_info

from tensortier._client import Client
from tensortier._devices import gpu_in_use, wait_for_devices, with_current_index
from tensortier._errors import ArgumentError, CancelledError, Error, WaitTimeout
from tensortier._native import Handle, Lease
from tensortier._options import (
    check_options,
    connect,
    default_address,
    default_namespace,
    read_seconds,
)
from tensortier._types import Status

__all__ = ["register"]

NAME = "tensortier"
RETRY_SECONDS = 1.0
MAX_REMOVALS_PER_BATCH = 4096

logger = logging.getLogger("tensortier")


@dataclass
class _StoredObject(TensorTransportMetadata):
    """What Ray passes from an object's producer to its receivers: each tensor's key and device."""

    keys: list[str] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)


class _Fetch(FetchRequest):
    """A read of one object's tensors, which `start` submits at most once."""

    # Fetches are kept in a set, so they compare by identity, unlike Ray's dataclass.
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def __init__(
        self, obj_id: str, tensors: list[Any], submit: Callable[[], Handle[list[Status]]]
    ) -> None:
        super().__init__(obj_id, tensors)
        self.thread = threading.get_ident()
        self.handle: Handle[list[Status]] | None = None
        self._submit = submit
        self._cancelled = False
        self._lock = threading.Lock()

    def start(self) -> Handle[list[Status]]:
        with self._lock:
            if self.handle is None:
                if self._cancelled:
                    raise CancelledError("the fetch was cancelled before it began")
                self.handle = self._submit()
            return self.handle

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
        if self.handle is not None:
            self.handle.cancel()

    def __del__(self) -> None:
        # Ray drops the fetches that it will not wait for.
        self.cancel()


class _Transport(TensorTransportManager):
    """Ray's transport interface. Ray documents the public methods, and makes one in each process.

    `register` derives a class from this one that has `options` and `lease_ttl`.
    """

    options: ClassVar[Mapping[str, Any]]
    lease_ttl: ClassVar[float]

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connect_lock = threading.Lock()
        self._connected: Client | None = None
        self._lease: Lease | None = None
        self._fetches: weakref.WeakSet[_Fetch] = weakref.WeakSet()
        # The keys of each object id. A retried task stores its object again, which adds keys.
        self._keys: dict[str, list[str]] = {}
        self._garbage: queue.SimpleQueue[str] = queue.SimpleQueue()

    def tensor_transport_backend(self) -> str:
        return NAME.upper()

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: object) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: object, dst_actor: object, backend: str | None = None
    ) -> CommunicatorMetadata:
        return CommunicatorMetadata()

    def _client(self) -> Client:
        with self._connect_lock:
            if self._connected is None:
                self._connected = connect(self.options, "retained")
                threading.Thread(
                    target=self._remove_garbage, name="tt-collect", daemon=True
                ).start()
            return self._connected

    def _live_lease(self, client: Client) -> Lease:
        with self._lock:
            if self._lease is None or not self._lease.alive:
                self._lease = client.lease(self.lease_ttl)
            return self._lease

    def extract_tensor_transport_metadata(
        self, obj_id: str, rdt_object: list[Any]
    ) -> _StoredObject:
        # Object ids repeat between Ray clusters, which may share a store.
        prefix = uuid.uuid4().hex
        keys = [f"{prefix}/{index}" for index in range(len(rdt_object))]
        try:
            client = self._client()
            # The actor's method has returned, but may have left work on any CUDA stream.
            wait_for_devices(rdt_object)
            client.batch_put(keys, rdt_object, lease=self._live_lease(client))
        except BaseException as error:
            self._queue_removal(keys)
            if not isinstance(error, Error):
                raise
            raise RayDirectTransportError(f"cannot store object {obj_id}: {error}") from None
        self._keys.setdefault(obj_id, []).extend(keys)
        devices = [tensor.device.type for tensor in rdt_object]
        layouts = [(tensor.shape, tensor.dtype) for tensor in rdt_object]
        return _StoredObject(layouts, devices[0] if devices else None, keys, devices)

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _StoredObject,
        communicator_metadata: object,
        target_buffers: list[Any] | None = None,
    ) -> _Fetch:
        current = functools.partial(with_current_index, torch.device("cuda"))
        return self._fetch(obj_id, tensor_transport_metadata, target_buffers, current)

    def _fetch(
        self,
        obj_id: str,
        stored: _StoredObject,
        targets: list[Any] | None,
        gpu: Callable[[], torch.device],
    ) -> _Fetch:
        try:
            tensors = targets or [
                torch.empty(shape, dtype=dtype, device=gpu() if device == "cuda" else device)
                for (shape, dtype), device in zip(stored.tensor_meta, stored.devices, strict=True)
            ]
            submit = functools.partial(self._client().submit_get_into, stored.keys, tensors)
            fetch = _Fetch(obj_id, tensors, submit)
            # `ray.get` may raise between two waits without telling the transport. So a fetch into
            # the user's own buffers starts only when Ray waits for it.
            if not targets:
                fetch.start()
        except BaseException as error:
            raise self._cancel_related_fetches(obj_id, error) from None
        with self._lock:
            self._fetches.add(fetch)
        return fetch

    def wait_fetch_complete(self, fetch_request: _Fetch, timeout: float = -1) -> list[Any]:
        try:
            if not all(fetch_request.start().wait(None if timeout < 0 else timeout)):
                raise Error("it is not in the store; the actor that made it may have died")
        except BaseException as error:
            raise self._cancel_related_fetches(fetch_request.obj_id, error) from None
        return list(fetch_request.tensors)

    def _cancel_related_fetches(self, obj_id: str, error: BaseException) -> BaseException:
        """Cancel the fetches that this thread started, and return the exception to raise.

        They belong to the same `ray.get`, and the exception's traceback would keep them alive and
        running. A `WaitTimeout` is returned unchanged, since Ray turns it into its own error.
        """
        for fetch in self._running():
            if fetch.thread == threading.get_ident():
                fetch.cancel()
        if isinstance(error, WaitTimeout) or not isinstance(error, Error):
            return error
        why = "Ray aborted the transfer" if isinstance(error, CancelledError) else error
        failure: Exception = RayDirectTransportError(f"cannot fetch object {obj_id}: {why}")
        return failure

    def _running(self) -> list[_Fetch]:
        with self._lock:
            return list(self._fetches)

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _StoredObject,
        communicator_metadata: object,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        # Ray receives a task's arguments on its own thread, where no current device has been set.
        fetch = self._fetch(obj_id, tensor_transport_metadata, target_buffers, gpu_in_use)
        return self.wait_fetch_complete(fetch)

    def send_multiple_tensors(self, *arguments: object) -> None:
        raise NotImplementedError("a one-sided transport does not send")

    def abort_transport(self, obj_id: str, communicator_metadata: object) -> None:
        for fetch in self._running():
            if fetch.obj_id == obj_id:
                fetch.cancel()

    def garbage_collect(self, obj_id: str, tensor_transport_meta: object, tensors: object) -> None:
        # A finalizer may call this on any thread, so it takes no lock and does not wait.
        self._queue_removal(self._keys.pop(obj_id, []))

    def _queue_removal(self, keys: list[str]) -> None:
        for key in keys:
            self._garbage.put(key)

    def _remove_garbage(self) -> None:
        """Remove queued keys forever. Retry on failure, since the lease keeps the values alive."""
        failing = False
        while True:
            queued = min(self._garbage.qsize(), MAX_REMOVALS_PER_BATCH)
            # With nothing queued, this blocks for the next key.
            keys = [self._garbage.get() for _ in range(max(queued, 1))]
            try:
                self._client().batch_remove(keys)
                failing = False
            except Error as error:
                if not failing:
                    logger.warning("cannot remove collected objects yet: %s", error)
                failing = True
                self._queue_removal(keys)
                time.sleep(RETRY_SECONDS)


def register(address: Any = None, *, lease_ttl: float | str = 30.0, **options: Any) -> None:
    """Make `tensor_transport="tensortier"` available, here and in actors that are created later.

    It does not connect. Calling it again with the same arguments does nothing.

    Args:
        address: As for `Client`.
        lease_ttl: The seconds, from 1 to 3,600, after which a dead actor's objects are removed.
        options: Other arguments of `Client`, except `kind`. Ray passes them to the actors. The
            default namespace is "ray".

    Raises:
        ArgumentError: An option is unknown or invalid, or differs from an earlier call's.
    """
    check_options(options, "lease_ttl")
    lease_ttl = read_seconds("lease_ttl", lease_ttl, 1, 3600)
    arguments = address, lease_ttl, options
    if (registered := transport_manager_info.get(NAME.upper())) is not None:
        if registered.transport_manager_class.arguments != arguments:
            raise ArgumentError("the transport is already registered, with other options")
        return
    options = {**options, "address": address or default_address()}
    if options.get("namespace") is None:
        options["namespace"] = default_namespace("ray")
    settings = {"arguments": arguments, "options": options, "lease_ttl": lease_ttl}
    # Ray passes no arguments to a transport's constructor, so the settings are class attributes.
    # They reach the actors because a class that cannot be imported is pickled by value.
    transport = type("TensorTierTransport", (_Transport,), settings)
    register_tensor_transport(NAME, ["cpu", "cuda"], transport, torch.Tensor)

"""A one-sided tensor transport for Ray. Call `register()` before defining actors."""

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
REMOVALS_AT_ONCE = 4096

logger = logging.getLogger("tensortier")


@dataclass
class _Stored(TensorTransportMetadata):
    keys: list[str] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)


class _Fetch(FetchRequest):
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
    options: ClassVar[Mapping[str, Any]]
    lease_ttl: ClassVar[float]

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connecting = threading.Lock()
        self._connected: Client | None = None
        self._lease: Lease | None = None
        self._fetches: weakref.WeakSet[_Fetch] = weakref.WeakSet()
        # By object. One that a retried task has returned again has several sets of keys.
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
        with self._connecting:
            if self._connected is None:
                self._connected = connect(self.options, "retained")
                threading.Thread(target=self._collect, name="tt-collect", daemon=True).start()
            return self._connected

    def _live_lease(self, client: Client) -> Lease:
        with self._lock:
            if self._lease is None or not self._lease.alive:
                self._lease = client.lease(self.lease_ttl)
            return self._lease

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> _Stored:
        # Object ids repeat between Ray clusters, which may share a store.
        stem = uuid.uuid4().hex
        keys = [f"{stem}/{index}" for index in range(len(rdt_object))]
        try:
            client = self._client()
            # The method has returned, and may have left work on any of its streams.
            wait_for_devices(rdt_object)
            client.batch_put(keys, rdt_object, lease=self._live_lease(client))
        except BaseException as error:
            self._discard(keys)
            if not isinstance(error, Error):
                raise
            raise RayDirectTransportError(f"cannot store object {obj_id}: {error}") from None
        self._keys.setdefault(obj_id, []).extend(keys)
        devices = [tensor.device.type for tensor in rdt_object]
        layouts = [(tensor.shape, tensor.dtype) for tensor in rdt_object]
        return _Stored(layouts, devices[0] if devices else None, keys, devices)

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Stored,
        communicator_metadata: object,
        target_buffers: list[Any] | None = None,
    ) -> _Fetch:
        current = functools.partial(with_current_index, torch.device("cuda"))
        return self._fetch(obj_id, tensor_transport_metadata, target_buffers, current)

    def _fetch(
        self,
        obj_id: str,
        stored: _Stored,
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
            # Ray may raise between two waits without a word to the transport, so the user's own
            # buffers are written only during their wait.
            if not targets:
                fetch.start()
        except BaseException as error:
            raise self._give_up(obj_id, error) from None
        with self._lock:
            self._fetches.add(fetch)
        return fetch

    def wait_fetch_complete(self, fetch_request: _Fetch, timeout: float = -1) -> list[Any]:
        try:
            if not all(fetch_request.start().wait(None if timeout < 0 else timeout)):
                raise Error("it is not in the store; the actor that made it may have died")
        except BaseException as error:
            raise self._give_up(fetch_request.obj_id, error) from None
        return list(fetch_request.tensors)

    def _give_up(self, obj_id: str, error: BaseException) -> BaseException:
        """Ends the other fetches of this `ray.get`, which the traceback would keep running.

        Returns what to raise. Ray turns a `TimeoutError` into its own.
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
        tensor_transport_metadata: _Stored,
        communicator_metadata: object,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        # Ray receives a task's arguments on a thread of its own, whose device nobody has set.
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
        self._discard(self._keys.pop(obj_id, []))

    def _discard(self, keys: list[str]) -> None:
        for key in keys:
            self._garbage.put(key)

    def _collect(self) -> None:
        """Removals are repeated until they succeed, since this process's lease keeps the values."""
        failing = False
        while True:
            more = min(self._garbage.qsize(), REMOVALS_AT_ONCE)
            keys = [self._garbage.get() for _ in range(max(more, 1))]
            try:
                self._client().batch_remove(keys)
                failing = False
            except Error as error:
                if not failing:
                    logger.warning("cannot remove collected objects yet: %s", error)
                failing = True
                self._discard(keys)
                time.sleep(RETRY_SECONDS)


def register(address: Any = None, *, lease_ttl: float | str = 30.0, **options: Any) -> None:
    """Make `tensor_transport="tensortier"` available, here and in actors that are created later.

    `options` are those of `Client`, and travel to the actors. The objects of an actor that dies
    are removed `lease_ttl` seconds later.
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
    # Ray gives a transport no arguments, but pickles a class that no module names by value.
    transport = type("TensorTierTransport", (_Transport,), settings)
    register_tensor_transport(NAME, ["cpu", "cuda"], transport, torch.Tensor)

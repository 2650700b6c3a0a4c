"""What the blocking and the asyncio client share."""

import logging
import os
from collections.abc import Iterable, Sequence
from typing import Literal

from tensortier import _native
from tensortier._native import Handle, Lease
from tensortier._types import Keys, Seconds, Status, Value


class BaseClient:
    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        namespace: str | None = None,
        kind: Literal["cache", "retained"] | None = None,
        transport: Literal["auto", "shm", "tcp", "quic", "rdma"] | None = None,
        timeout: float | str | None = None,
        verify: bool | str = True,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        *,
        token_file: str | os.PathLike[str] | None = None,
        cert_file: str | os.PathLike[str] | None = None,
        key_file: str | os.PathLike[str] | None = None,
        device: int | str | None = None,
        rdma_devices: str | Sequence[str] | None = None,
        request_bytes: int | str | None = None,
        request_items: int | str | None = None,
        in_flight_bytes: int | str | None = None,
        chunk_bytes: int | str | None = None,
    ) -> None:
        """Connect to the first node at `address` that answers.

        Values may be written as in a node's configuration, such as "30s" or "64MiB". The address,
        the namespace, the transport, the timeout, the token, the files and the RDMA devices default
        to their variables, such as TENSORTIER_ADDRESS. An empty token or path means none.

        `kind=None` takes the namespace's kind, and makes a cache at the first write if there is no
        such namespace. `timeout` bounds a node's silence, and is 10 seconds by default.
        With `verify=False`, gets are not checked against the checksum that the writer computed.
        `device` is the GPU that this client writes for, which `by_gpu` sharding picks a path from;
        by default that of a put's first CUDA value. `cert_file` and `key_file` are for a node that
        demands a client certificate.
        """
        arguments = {
            "address": address,
            "namespace": namespace,
            "kind": kind,
            "transport": transport,
            "timeout": timeout,
            "verify": verify,
            "token": token,
            "token_file": token_file,
            "ca_file": ca_file,
            "cert_file": cert_file,
            "key_file": key_file,
            "device": device,
            "rdma_devices": rdma_devices,
            "request_bytes": request_bytes,
            "request_items": request_items,
            "in_flight_bytes": in_flight_bytes,
            "chunk_bytes": chunk_bytes,
        }
        self._connection = _native.Connection(arguments)
        if fallback := self._connection.fallback:
            logging.getLogger("tensortier").info("%s", fallback)
        self._completions_by_process: dict[int, _native.Completions] = {}

    @property
    def address(self) -> str:
        return self._connection.address

    @property
    def namespace(self) -> str:
        return self._connection.namespace

    @property
    def kind(self) -> str:
        return self._connection.kind

    @property
    def transport(self) -> str:
        """The transport in use, which is never "auto"."""
        return self._connection.transport

    @property
    def max_value_bytes(self) -> int:
        """The size of the largest DRAM tier. A larger value is `TOO_LARGE`."""
        return self._connection.max_value_bytes

    def lease(self, ttl: float = 30.0) -> Lease:
        """A lease for puts in a retained namespace, which is renewed in the background.

        Its values are removed when it is closed, or `ttl` seconds after its last renewal.
        """
        return self._connection.lease(ttl)

    def stats(self) -> dict[str, int]:
        """Count the misses of a cache that were really failures, and what RDMA has done."""
        return self._connection.stats()

    def register(self, buffer: Value) -> None:
        """Prepare memory that many calls will use, and keep it alive until `unregister`."""
        self._connection.register(buffer)

    def unregister(self, buffer: Value) -> None:
        """Undo one `register` of the same memory."""
        self._connection.unregister(buffer)

    @property
    def _completions(self) -> _native.Completions:
        made, process = self._completions_by_process, os.getpid()
        return made.get(process) or made.setdefault(process, _native.Completions())

    def event_fd(self) -> int:
        """An eventfd that turns readable when a submitted call ends. Read it to reset it."""
        return self._completions.fileno()

    def submit_put(
        self,
        keys: Keys,
        values: Iterable[Value],
        ttl: Seconds = None,
        *,
        durable: bool = False,
        lease: Lease | None = None,
        check: bool = True,
        deadline: Seconds = None,
    ) -> Handle[list[Status]]:
        """Start a `batch_put`. Leave the values unchanged until the handle is done."""
        call = self._connection.put(keys, values, (ttl, durable, lease), check, deadline)
        return call.submit(self._completions)

    def submit_get_into(
        self, keys: Keys, buffers: Iterable[Value], *, check: bool = True, deadline: Seconds = None
    ) -> Handle[list[Status]]:
        """Start a `batch_get_into`. The buffers are in use until the handle is done."""
        return self._connection.get_into(keys, buffers, check, deadline).submit(self._completions)

    def submit_exists(
        self, keys: Keys, *, check: bool = True, deadline: Seconds = None
    ) -> Handle[list[bool]]:
        """Start a `batch_exists`."""
        return self._connection.exists(keys, check, deadline).submit(self._completions)

"""The part that `Client` and `AsyncClient` share."""

import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from tensortier import _native
from tensortier._masking import mask, unmask
from tensortier._native import Handle, Lease
from tensortier._types import Keys, Seconds, Status, Value


class BaseClient:
    """The connection, its properties, and the methods that are not coroutines in either client."""

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        namespace: str | None = None,
        kind: Literal["cache", "retained"] | None = None,
        transport: Literal["auto", "shm", "tcp", "tls", "quic", "rdma"] | None = None,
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
        """Connect to the first node at `address` that answers, and through it to its cluster.

        Times and sizes may be written as in a node's configuration, such as "30s" or "64MiB".
        `address`, `namespace`, `transport`, `timeout`, `token`, `rdma_devices` and the files
        default to environment variables, such as TENSORTIER_ADDRESS. An empty token or path means
        none, whatever the environment says.

        Args:
            address: A node's "host:port", or several to try in order. The default is
                127.0.0.1:7400.
            namespace: The namespace of every call. The default is "default".
            kind: A "cache" is write-once and evicts values. A "retained" namespace allows
                overwrites and never evicts. Stating a kind creates the namespace if it is missing.
                `None` accepts the existing kind, or creates a cache at the first put.
            transport: "auto" picks shared memory if the node is on this host, else TLS if that is
                needed, else RDMA if it works, else TCP.
            timeout: How long a node may stay silent, in seconds. The default is 10.
            verify: Whether gets are checked against the checksum that the writer computed.
            token: The access token, for a node that requires one.
            ca_file: The certificates to trust for TLS.
            token_file: A file that holds the token.
            cert_file: The client's certificate, for a node that requires one.
            key_file: The private key of `cert_file`.
            device: The GPU that this client writes for, by which `by_gpu` sharding picks a path of
                the file tier. The default is the GPU of a put's first CUDA value.
            rdma_devices: The RDMA devices that may be used.
            request_bytes: The size at which a batch is split into further requests.
            request_items: The most keys in one request.
            in_flight_bytes: The most payload in one call's unanswered requests.
            chunk_bytes: How much of a value one system call or copying thread takes at a time.

        Raises:
            ArgumentError: An argument or an environment variable is invalid.
            UnreachableError: No node answers.
            RefusedError: The node rejects the user, the token, the transport or the `kind`.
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
        # Asking for the fallback is the first use, which connects.
        if fallback := self._connection.fallback:
            logging.getLogger("tensortier").info("%s", fallback)
        self._completions_by_process: dict[int, _native.Completions] = {}

    def __repr__(self) -> str:
        addresses = self._connection.arguments()["address"]
        return f"{type(self).__name__}({addresses!r}, {self.namespace!r})"

    def __getstate__(self) -> dict[str, Any]:
        """Return the options in place of the connection, beside any attributes of a subclass."""
        return vars(self) | {
            "_connection": (self._connection.arguments(), mask(self._connection.token())),
            "_completions_by_process": {},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the options, and leave connecting to the first call.

        An error during unpickling would not reach the task's own code: it ends a worker of
        `multiprocessing.Pool`, whose caller then waits forever.
        """
        arguments, masked_token = state["_connection"]
        vars(self).update(state)
        # The token gets no variable, since some tracebacks show those.
        self._connection = _native.Connection(arguments | {"token": unmask(masked_token)})

    @property
    def address(self) -> str:
        """The address of the node that this client connected to."""
        return self._connection.address

    @property
    def namespace(self) -> str:
        """The name of the namespace that every call works in."""
        return self._connection.namespace

    @property
    def kind(self) -> str:
        """The kind of the namespace: "cache" or "retained"."""
        return self._connection.kind

    @property
    def transport(self) -> str:
        """The transport in use: "shm", "tcp", "tls", "quic" or "rdma"."""
        return self._connection.transport

    @property
    def max_value_bytes(self) -> int:
        """The size of the largest DRAM tier. A larger value is split over nodes and tiers."""
        return self._connection.max_value_bytes

    def lease(self, ttl: float = 30.0) -> Lease:
        """Return a value lease, which ties retained values to the life of this process.

        Pass it as `lease=` to this client's puts; no other client can use it. The client renews it
        in the background. Its values are removed when it is closed, or else `ttl` seconds after its
        last renewal. In asyncio, end it with `async with` or `await lease.aclose()`.

        Raises `ArgumentError` if the namespace is a cache, or if `ttl` is not from 1 to 3,600.
        """
        return self._connection.lease(ttl)

    def stats(self) -> dict[str, int]:
        """Return this client's counters, without asking a node.

        `unreachable_misses` and `corrupt_misses` count the failures that a cache reported as
        misses. The counters whose names start with `rdma_` describe RDMA traffic.
        """
        return self._connection.stats()

    def register(self, buffer: Value) -> None:
        """Prepare a buffer that many calls will use. This is optional, and only adds speed.

        It faults the buffer's pages in, lets RDMA use them in place, and keeps the buffer alive
        until `unregister` or `close`. Registrations are counted.
        """
        self._connection.register(buffer)

    def unregister(self, buffer: Value) -> None:
        """Undo one `register` of the same memory. Raises `ArgumentError` if there is none."""
        self._connection.unregister(buffer)

    @property
    def _completions(self) -> _native.Completions:
        """This process's eventfd. A forked child must not share its parent's."""
        by_pid = self._completions_by_process
        pid = os.getpid()
        # `setdefault` makes threads that race here agree on one object.
        return by_pid.get(pid) or by_pid.setdefault(pid, _native.Completions())

    def event_fd(self) -> int:
        """Return an eventfd that becomes readable when a call from a `submit_*` method ends.

        Read it to reset it. The client owns it, so do not close it.
        """
        return self._completions.fileno()

    def submit_put(
        self,
        keys: Keys,
        values: Iterable[Value],
        ttl: Seconds = None,
        *,
        durable: bool = False,
        lease: Lease | None = None,
        pin_ttl: Seconds = None,
        check: bool = True,
        deadline: Seconds = None,
    ) -> Handle[list[Status]]:
        """Start a `batch_put` in the background, and return its handle at once.

        The handle's `wait()` returns or raises what `batch_put` would. Do not change the values
        until the handle is done.
        """
        call = self._connection.put(keys, values, (ttl, durable, lease, pin_ttl), check, deadline)
        return call.submit(self._completions)

    def submit_get_into(
        self,
        keys: Keys,
        buffers: Iterable[Value],
        *,
        offsets: Iterable[int] | None = None,
        check: bool = True,
        deadline: Seconds = None,
    ) -> Handle[list[Status]]:
        """Start a `batch_get_into` in the background, and return its handle at once.

        The handle's `wait()` returns or raises what `batch_get_into` would. Do not touch the
        buffers until the handle is done.
        """
        return self._connection.get_into(keys, buffers, offsets, check, deadline).submit(
            self._completions
        )

    def submit_exists(
        self, keys: Keys, *, check: bool = True, deadline: Seconds = None
    ) -> Handle[list[bool]]:
        """Start a `batch_exists` in the background, and return its handle at once.

        The handle's `wait()` returns or raises what `batch_exists` would.
        """
        return self._connection.exists(keys, check, deadline).submit(self._completions)

    def submit_match_prefix(
        self, keys: Keys, pin_ttl: Seconds = None, *, deadline: Seconds = None
    ) -> Handle[int]:
        """Start a `match_prefix` in the background, and return its handle at once.

        The handle's `wait()` returns or raises what `match_prefix` would. If it is cancelled, keys
        may stay pinned until `pin_ttl` has passed.
        """
        return self._connection.match_prefix(keys, pin_ttl, deadline).submit(self._completions)

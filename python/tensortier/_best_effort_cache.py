"""A cache client for inference servers, which must keep serving when the store fails."""

import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tensortier._client import Client
from tensortier._errors import BatchError, Error, TokenExpiredError, UnreachableError
from tensortier._options import connect, default_namespace
from tensortier._types import Seconds, Stat, Status, Value

T = TypeVar("T")

logger = logging.getLogger("tensortier")

MAX_KEY_BYTES = 1024
RETRY_SECONDS = 0.5
LOG_INTERVAL_SECONDS = 30.0


def _encode_key(key: str) -> bytes:
    """Encode a key, and replace it by its digest if it is too long, since users choose parts of it.

    A digest starts with the byte 0xff, which UTF-8 never has, so it cannot equal a short key.
    """
    text = key.encode(errors="surrogatepass")
    return text if len(text) <= MAX_KEY_BYTES else b"\xff" + hashlib.sha256(text).digest()


class BestEffortCache:
    """A client of a cache namespace that counts and logs each failure, and reports it as a miss.

    The constructor raises only for an invalid option, or if a node refuses the client. If no node
    answers, a background thread keeps trying to connect. After that only `clear` raises.

    It is thread-safe, and usable after a fork. Its methods are the batch calls of `Client`.
    `adapter` names the default namespace.
    """

    def __init__(self, options: Mapping[str, Any], adapter: str) -> None:
        self._options = dict(options)
        if options.get("namespace") is None:
            self._options["namespace"] = default_namespace(adapter)
        self._client: Client | None = None
        self._buffers: list[Value] = []
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._next_log_time = 0.0
        self._failures = 0
        # The process that has a thread trying to connect. A forked child must start its own thread.
        self._connecting_pid: int | None = None
        try:
            self._client = connect(self._options, "cache")
        except UnreachableError as error:
            self._record_failure(error)
            self._start_connecting()

    def _start_connecting(self) -> None:
        with self._lock:
            if self._connecting_pid == os.getpid() or self._closed.is_set():
                return
            self._connecting_pid = os.getpid()
        threading.Thread(target=self._connect_until_success, name="tt-connect", daemon=True).start()

    def _connect_until_success(self) -> None:
        """Make a new client, which then reconnects by itself for as long as its token is valid."""
        while not self._closed.wait(RETRY_SECONDS):
            try:
                client = connect(self._options, "cache")
            except Error as error:
                self._record_failure(error)
                continue
            with self._lock:
                if self._closed.is_set():
                    client.close()
                    return
                self._client = client
                self._connecting_pid = None
                for buffer in self._buffers:
                    self._register(buffer)
                return

    def _register(self, buffer: Value) -> None:
        try:
            if self._client is not None:
                self._client.register(buffer)
        except Error as error:
            logger.warning("tensortier continues with unregistered memory: %s", error)

    def register(self, buffer: Value) -> None:
        """Register `buffer` with the current client, and with each later one."""
        with self._lock:
            self._buffers.append(buffer)
            self._register(buffer)

    def _record_failure(self, problem: object) -> None:
        self._failures += 1
        if (now := time.monotonic()) >= self._next_log_time:
            self._next_log_time = now + LOG_INTERVAL_SECONDS
            logger.warning("tensortier treats a failure as a miss: %s", problem)

    def _call_or_default(self, call: Callable[[Client], T], default: T) -> T:
        if (client := self._client) is None:
            self._start_connecting()
            return default
        try:
            return call(client)
        except Error as error:
            self._record_failure(error)
            if isinstance(error, TokenExpiredError):
                # A new client reads the token's file again.
                self._start_connecting()
            return default

    def _call_batch(
        self, keys: Sequence[str], call: Callable[[Client, list[bytes]], list[Any]]
    ) -> list[Any]:
        """Return each key's result, or the `Status` of its failure."""

        def results(client: Client) -> list[Any]:
            try:
                return call(client, [_encode_key(key) for key in keys])
            except BatchError as error:
                self._record_failure(error)
                return error.results

        return self._call_or_default(results, [Status.UNAVAILABLE] * len(keys))

    def put(
        self, keys: Sequence[str], values: Sequence[Value], ttl: Seconds = None
    ) -> list[Status]:
        """Store the values, and return each key's status, which may be a failure."""
        return self._call_batch(keys, lambda client, keys: client.batch_put(keys, values, ttl))

    def get(self, keys: Sequence[str]) -> list[Any]:
        """Return each key's value, or `None`."""
        values = self._call_batch(keys, lambda client, keys: client.batch_get(keys))
        return [None if isinstance(value, Status) else value for value in values]

    def get_into(self, keys: Sequence[str], buffers: Sequence[Value]) -> list[bool]:
        """Return whether each buffer was filled. A value that does not fit is removed."""
        statuses = self._call_batch(keys, lambda client, keys: client.batch_get_into(keys, buffers))
        results = zip(keys, statuses, strict=True)
        self.remove_mismatched([key for key, status in results if status is Status.MISMATCH])
        return [status is Status.OK for status in statuses]

    def remove_mismatched(self, keys: Sequence[str]) -> None:
        """Remove values that have an unexpected size, dtype or shape.

        A cache is write-once, so such a value would stop the right one from being stored.
        """
        if keys:
            problem = f"{keys[0]!r} has another layout; give each layout its own namespace"
            self._record_failure(problem)
            self.remove(keys)

    def stat(self, keys: Sequence[str]) -> list[Stat | None]:
        """Return each value's `Stat`, or `None`."""
        stats = self._call_batch(keys, lambda client, keys: client.batch_stat(keys))
        return [stat if isinstance(stat, Stat) else None for stat in stats]

    def match_prefix(self, keys: Sequence[str], pin_ttl: Seconds = None) -> int:
        """Return how many keys exist before the first miss. With `pin_ttl`, pin those keys."""
        return self._call_or_default(
            lambda client: client.match_prefix(map(_encode_key, keys), pin_ttl), 0
        )

    def pin(self, keys: Sequence[str], ttl: float) -> list[bool]:
        """Return whether each key was pinned."""
        return list(
            map(bool, self._call_batch(keys, lambda client, keys: client.batch_pin(keys, ttl)))
        )

    def unpin(self, keys: Sequence[str]) -> None:
        """End one pin on each key. If that fails, the pins still expire."""
        self._call_batch(keys, lambda client, keys: client.batch_unpin(keys))

    def remove(self, keys: Sequence[str]) -> list[bool]:
        """Return whether each key was removed."""
        return list(
            map(bool, self._call_batch(keys, lambda client, keys: client.batch_remove(keys)))
        )

    def clear(self) -> None:
        """Empty the namespace. A failure raises, since the old values would still be served."""
        if self._client is None:
            raise UnreachableError("cannot clear the cache: no node has been reached")
        self._client.clear()

    def stats(self) -> dict[str, int]:
        """Return `connected`, the number of `failures`, and the counters of `Client.stats`."""
        counted: dict[str, int] = self._call_or_default(lambda client: client.stats(), {})
        return {"connected": self._client is not None, "failures": self._failures, **counted}

    def close(self) -> None:
        """Disconnect and stop trying to connect. Later calls miss."""
        with self._lock:
            self._closed.set()
            client = self._client
            self._client = None
            self._buffers = []
        if client is not None:
            client.close()

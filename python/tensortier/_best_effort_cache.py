"""A cache client for inference servers, which must keep serving when the store fails."""

import contextlib
import functools
import hashlib
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tensortier._client import Client
from tensortier._errors import BatchError, Error, TokenExpiredError, UnreachableError
from tensortier._options import connect, default_namespace, read_seconds
from tensortier._types import Seconds, Stat, Status, Value

T = TypeVar("T")

logger = logging.getLogger("tensortier")

MAX_KEY_BYTES = 1024
RETRY_SECONDS = 0.5
LOG_INTERVAL_SECONDS = 30.0
# The options that `BestEffortCache` takes besides those of `Client`.
CACHE_OPTIONS = ("lookup_deadline",)
LOOKUP_DEADLINE_SECONDS = 0.8
SLOW_TIERS = frozenset({"file", "object"})


def _encode_key(key: str) -> bytes:
    """Encode a key, and replace it by its digest if it is too long, since users choose parts of it.

    A digest starts with the byte 0xff, which UTF-8 never has, so it cannot equal a short key.
    """
    text = key.encode(errors="surrogatepass")
    return text if len(text) <= MAX_KEY_BYTES else b"\xff" + hashlib.sha256(text).digest()


def _prefetch_from_slow_tiers(client: Client, keys: list[bytes], end: float) -> None:
    """Prefetch the values that are not in memory, as far as that is possible by the time `end`.

    A value in another node's DRAM is left there. Its copy would race with the get that follows, and
    so cross the network twice.
    """
    with contextlib.suppress(BatchError):
        stats = client.batch_stat(keys, deadline=max(end - time.monotonic(), 0))
        is_slow = [stat is not None and stat.tier in SLOW_TIERS for stat in stats]
        client.prefetch(itertools.compress(keys, is_slow), deadline=max(end - time.monotonic(), 0))


class BestEffortCache:
    """A client of a cache namespace that counts and logs each failure, and reports it as a miss.

    The constructor raises only for an invalid option, or if a node refuses the client. If no node
    answers, a background thread keeps trying to connect. After that only `clear` raises.

    It is thread-safe, and usable after a fork. Its methods are the batch calls of `Client`.
    `adapter` names the default namespace.

    A lookup takes up to the option `lookup_deadline`, so that a frozen node costs an engine only
    the blocks on that node. It takes longer only while it waits for the object tier.
    """

    def __init__(self, options: Mapping[str, Any], adapter: str) -> None:
        self._options = dict(options)
        given = self._options.pop("lookup_deadline", None)
        deadline = LOOKUP_DEADLINE_SECONDS if given is None else given
        self._lookup_deadline = read_seconds("lookup_deadline", deadline, 0.01, 3600)
        # The tiers below DRAM that the store may have.
        self._slow_tiers = SLOW_TIERS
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
            self._client = self._connect()
        except UnreachableError as error:
            self._record_failure(error)
            self._start_connecting()

    def _connect(self) -> Client:
        client = connect(self._options, "cache")
        with contextlib.suppress(Error):
            tiers = client.node_stats(deadline=self._lookup_deadline)["tiers"]
            self._slow_tiers = SLOW_TIERS.intersection(tiers)
        return client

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
                client = self._connect()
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

    def _waits_for_object_tier(self, client: Client) -> bool:
        """Return whether the node has an object tier and answers, as a frozen one would not."""
        if "object" not in self._slow_tiers:
            return False
        try:
            return "object" in client.node_stats(deadline=self._lookup_deadline / 8)["tiers"]
        except BatchError:
            return False

    def _look_up(
        self,
        client: Client,
        keys: list[bytes],
        call: Callable[..., T],
        *,
        deadline: float,
        pins: bool = False,
    ) -> T:
        """Make a lookup within `deadline`, or without one if the object tier is what delays it."""
        try:
            return call(keys, deadline=deadline)
        except BatchError as error:
            if Status.TIMEOUT not in error.results or not self._waits_for_object_tier(client):
                raise
        if pins:
            # The call that ran out of time has pinned the values that it had by then.
            client.batch_unpin(keys, check=False)
        return call(keys, deadline=None)

    def put(
        self, keys: Sequence[str], values: Sequence[Value], ttl: Seconds = None
    ) -> list[Status]:
        """Store the values, and return each key's status, which may be a failure."""
        return self._call_batch(keys, lambda client, keys: client.batch_put(keys, values, ttl))

    def get(self, keys: Sequence[str]) -> list[Any]:
        """Return each key's value, or `None`. It is a lookup too, for callers that make no other.

        The deadline cannot tell a frozen node from a long transfer. So the keys that take over a
        third of it are looked up in the rest, and those that are found are read without one.
        """
        third = self._lookup_deadline / 3
        values = self._call_batch(
            keys, lambda client, keys: client.batch_get(keys, deadline=third, check=False)
        )
        failed = [index for index, value in enumerate(values) if isinstance(value, Status)]
        if failed:
            exist = self._exists([keys[index] for index in failed], 2 * third)
            found = list(itertools.compress(failed, exist))
            again = self._call_batch([keys[index] for index in found], Client.batch_get)
            for index, value in zip(found, again, strict=True):
                values[index] = value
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

    def exists(self, keys: Sequence[str]) -> list[bool]:
        """Return whether each key exists. This is no use of it, and is not in the hit ratio."""
        return self._exists(keys, self._lookup_deadline)

    def _exists(self, keys: Sequence[str], deadline: float) -> list[bool]:
        def exists(client: Client, names: list[bytes]) -> list[bool]:
            return self._look_up(client, names, client.batch_exists, deadline=deadline)

        return list(map(bool, self._call_batch(keys, exists)))

    def match_prefix(
        self, keys: Sequence[str], pin_ttl: Seconds = None, *, prefetch: bool = False
    ) -> int:
        """Return how many keys exist before the first miss.

        With `pin_ttl` it pins those keys, and with `prefetch` it starts to bring them into DRAM.
        """
        deadline = self._lookup_deadline
        end = time.monotonic() + deadline
        names = list(map(_encode_key, keys))

        def match(client: Client) -> int:
            call = functools.partial(client.match_prefix, pin_ttl=pin_ttl)
            count = self._look_up(client, names, call, deadline=deadline, pins=pin_ttl is not None)
            if prefetch and count and self._slow_tiers:
                _prefetch_from_slow_tiers(client, names[:count], end)
            return count

        return self._call_or_default(match, 0)

    def pin(self, keys: Sequence[str], ttl: float) -> list[bool]:
        """Return whether each key was pinned."""

        def pin(client: Client, names: list[bytes]) -> list[Status]:
            call = functools.partial(client.batch_pin, ttl=ttl)
            return self._look_up(client, names, call, deadline=self._lookup_deadline, pins=True)

        return list(map(bool, self._call_batch(keys, pin)))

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

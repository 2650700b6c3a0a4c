"""A cache for servers, which must go on without it: every failure is a miss."""

import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tensortier._client import Client
from tensortier._errors import BatchError, Error, RefusedError, UnreachableError
from tensortier._options import connect, default_namespace
from tensortier._types import Seconds, Stat, Status, Value

T = TypeVar("T")

logger = logging.getLogger("tensortier")

MAX_KEY_BYTES = 1024
RETRY_SECONDS = 0.5
QUIET_SECONDS = 30.0


def _fit(key: str) -> bytes:
    """Users choose parts of keys. No UTF-8 has the byte 0xff, so a digest is no other key."""
    text = key.encode(errors="surrogatepass")
    return text if len(text) <= MAX_KEY_BYTES else b"\xff" + hashlib.sha256(text).digest()


class TolerantCache:
    """Only a wrong option, or a node that refuses the client at the start, raises."""

    def __init__(self, options: Mapping[str, Any], adapter: str) -> None:
        self._options = dict(options)
        if options.get("namespace") is None:
            self._options["namespace"] = default_namespace(adapter)
        self._client: Client | None = None
        self._buffers: list[Value] = []
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._quiet_until = 0.0
        self._failures = 0
        # The process in which a thread is dialling. A fork does not inherit that thread.
        self._dialling_in: int | None = None
        try:
            self._client = connect(self._options, "cache")
        except UnreachableError as error:
            self._report(error)
            self._start_dialling()

    def _start_dialling(self) -> None:
        with self._lock:
            if self._dialling_in == os.getpid() or self._closed.is_set():
                return
            self._dialling_in = os.getpid()
        threading.Thread(target=self._keep_dialling, name="tt-dial", daemon=True).start()

    def _keep_dialling(self) -> None:
        """Until it has a new client, which then reconnects by itself while its token lasts."""
        while not self._closed.wait(RETRY_SECONDS):
            try:
                client = connect(self._options, "cache")
            except Error as error:
                self._report(error)
                continue
            with self._lock:
                if self._closed.is_set():
                    return client.close()
                self._client, self._dialling_in = client, None
                for buffer in self._buffers:
                    self._register(buffer)
                return None

    def _register(self, buffer: Value) -> None:
        try:
            if self._client is not None:
                self._client.register(buffer)
        except Error as error:
            logger.warning("tensortier goes on with unregistered memory: %s", error)

    def register(self, buffer: Value) -> None:
        with self._lock:
            self._buffers.append(buffer)
            self._register(buffer)

    def _report(self, problem: object) -> None:
        self._failures += 1
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + QUIET_SECONDS
            logger.warning("tensortier treats a failure as a miss: %s", problem)

    def _try(self, call: Callable[[Client], T], otherwise: T) -> T:
        if (client := self._client) is None:
            self._start_dialling()
            return otherwise
        try:
            return call(client)
        except Error as error:
            self._report(error)
            if isinstance(error, RefusedError) and "token has expired" in str(error):
                # A new client reads the token's file again.
                self._start_dialling()
            return otherwise

    def _each(
        self, keys: Sequence[str], call: Callable[[Client, list[bytes]], list[Any]]
    ) -> list[Any]:
        """Each key's result, or its failure's `Status`."""

        def results(client: Client) -> list[Any]:
            try:
                return call(client, [_fit(key) for key in keys])
            except BatchError as error:
                self._report(error)
                return error.results

        return self._try(results, [Status.UNAVAILABLE] * len(keys))

    def put(
        self, keys: Sequence[str], values: Sequence[Value], ttl: Seconds = None
    ) -> list[Status]:
        return self._each(keys, lambda client, keys: client.batch_put(keys, values, ttl))

    def get(self, keys: Sequence[str]) -> list[Any]:
        values = self._each(keys, lambda client, keys: client.batch_get(keys))
        return [None if isinstance(value, Status) else value for value in values]

    def get_into(self, keys: Sequence[str], buffers: Sequence[Value]) -> list[bool]:
        statuses = self._each(keys, lambda client, keys: client.batch_get_into(keys, buffers))
        self.discard([k for k, s in zip(keys, statuses, strict=True) if s is Status.MISMATCH])
        return [status is Status.OK for status in statuses]

    def discard(self, misfits: Sequence[str]) -> None:
        """A cache is write-once, so a value of another layout would block its key for good."""
        if misfits:
            self._report(f"{misfits[0]!r} has another layout; give each layout its own namespace")
            self.remove(misfits)

    def stat(self, keys: Sequence[str]) -> list[Stat | None]:
        stats = self._each(keys, lambda client, keys: client.batch_stat(keys))
        return [stat if isinstance(stat, Stat) else None for stat in stats]

    def match_prefix(self, keys: Sequence[str], pin_ttl: Seconds = None) -> int:
        return self._try(lambda client: client.match_prefix(map(_fit, keys), pin_ttl), 0)

    def pin(self, keys: Sequence[str], ttl: float) -> list[bool]:
        return list(map(bool, self._each(keys, lambda client, keys: client.batch_pin(keys, ttl))))

    def unpin(self, keys: Sequence[str]) -> None:
        """Should it fail, the pins still expire."""
        self._each(keys, lambda client, keys: client.batch_unpin(keys))

    def remove(self, keys: Sequence[str]) -> list[bool]:
        return list(map(bool, self._each(keys, lambda client, keys: client.batch_remove(keys))))

    def clear(self) -> None:
        """It raises, since whoever clears a cache must not be served from it afterwards."""
        if self._client is None:
            raise UnreachableError("cannot clear the cache: no node has been reached")
        self._client.clear()

    def stats(self) -> dict[str, int]:
        counted: dict[str, int] = self._try(lambda client: client.stats(), {})
        return {"connected": self._client is not None, "failures": self._failures, **counted}

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            client, self._client, self._buffers = self._client, None, []
        if client is not None:
            client.close()

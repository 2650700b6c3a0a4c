"""The client for asyncio."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterable
from typing import Any, Self, TypeVar

from tensortier._asyncio import PendingViews, run_on_loop
from tensortier._base import BaseClient
from tensortier._client import Client
from tensortier._native import Lease
from tensortier._types import EventBatch, Key, Keys, Seconds, Stat, Status, Value

T = TypeVar("T")


def _copy_docstrings_from_client(cls: type[T]) -> type[T]:
    """Give each public method that has no docstring the docstring of its `Client` equivalent."""
    for name, method in vars(cls).items():
        if not name.startswith("_") and method.__doc__ is None:
            method.__doc__ = getattr(Client, name).__doc__
    return cls


@_copy_docstrings_from_client
class AsyncClient(BaseClient):
    """The calls of `Client` as coroutines, with the same arguments, results and errors.

    The constructor blocks while it connects. The `submit_*` methods, `lease`, `register`,
    `unregister` and `stats` are plain methods here too. A handle can be awaited, and a lease works
    in `async with`.

    Threads: a client is not bound to an event loop, so several loops and threads may share it.

    Fork and pickle: as for `Client`, a forked child or a copy connects at first use.

    Cancellation: by the time that a cancelled coroutine raises, its call has released its buffers.
    A cancelled write may have been applied.

    Closing: `await close()`, or the end of an `async with` block, waits for submitted calls.
    """

    async def batch_put(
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
    ) -> list[Status]:
        call = self._connection.put(keys, values, (ttl, durable, lease, pin_ttl), check, deadline)
        return await run_on_loop(call)

    async def batch_get(
        self, keys: Keys, *, device: object = None, check: bool = True, deadline: Seconds = None
    ) -> list[Any]:
        return await run_on_loop(self._connection.get(keys, device, check, deadline))

    async def batch_get_into(
        self,
        keys: Keys,
        buffers: Iterable[Value],
        *,
        offsets: Iterable[int] | None = None,
        check: bool = True,
        deadline: Seconds = None,
    ) -> list[Status]:
        return await run_on_loop(self._connection.get_into(keys, buffers, offsets, check, deadline))

    async def batch_remove(
        self, keys: Keys, *, check: bool = True, deadline: Seconds = None
    ) -> list[Status]:
        return await run_on_loop(self._connection.remove(keys, check, deadline))

    async def remove_prefix(self, prefix: Key, *, deadline: Seconds = None) -> int:
        return await run_on_loop(self._connection.remove_prefix(prefix, deadline))

    async def wait(self, keys: Keys, timeout: Seconds = None) -> None:
        await run_on_loop(self._connection.wait(keys, timeout))

    async def batch_exists(
        self, keys: Keys, *, check: bool = True, deadline: Seconds = None
    ) -> list[bool]:
        return await run_on_loop(self._connection.exists(keys, check, deadline))

    async def batch_stat(
        self, keys: Keys, *, check: bool = True, deadline: Seconds = None
    ) -> list[Stat | None]:
        return await run_on_loop(self._connection.stat(keys, check, deadline))

    async def match_prefix(
        self, keys: Keys, pin_ttl: Seconds = None, *, deadline: Seconds = None
    ) -> int:
        return await run_on_loop(self._connection.match_prefix(keys, pin_ttl, deadline))

    async def prefetch(self, keys: Keys, *, deadline: Seconds = None) -> None:
        await run_on_loop(self._connection.prefetch(keys, deadline))

    async def batch_pin(
        self, keys: Keys, ttl: float = 60.0, *, check: bool = True, deadline: Seconds = None
    ) -> list[Status]:
        return await run_on_loop(self._connection.pin(keys, ttl, check, deadline))

    async def batch_unpin(
        self, keys: Keys, *, check: bool = True, deadline: Seconds = None
    ) -> list[Status]:
        return await run_on_loop(self._connection.unpin(keys, check, deadline))

    async def clear(self, *, deadline: Seconds = None) -> None:
        await run_on_loop(self._connection.clear(delete=False, deadline=deadline))

    async def drop(self, *, deadline: Seconds = None) -> None:
        await run_on_loop(self._connection.clear(delete=True, deadline=deadline))

    async def list_keys(self, prefix: Key = "", *, deadline: Seconds = None) -> list[bytes]:
        return await run_on_loop(self._connection.list_keys(prefix, deadline))

    def events(
        self, *, node: str | None = None, cursor: str | None = None, wait: Seconds = None
    ) -> AsyncGenerator[EventBatch, None]:
        """Like `Client.events`, for `async for`. A cancellation ends the iterator."""
        subscription = self._connection.events(node, cursor, wait)

        async def batches() -> AsyncGenerator[EventBatch, None]:
            with contextlib.closing(subscription):
                while batch := await run_on_loop(subscription.next()):
                    yield batch

        return batches()

    async def node_stats(self, *, deadline: Seconds = None) -> dict[str, Any]:
        return await run_on_loop(self._connection.node_stats(deadline))

    async def cluster(self, *, deadline: Seconds = None) -> dict[str, Any]:
        return await run_on_loop(self._connection.cluster(deadline))

    async def put(
        self,
        key: Key,
        value: Value,
        ttl: Seconds = None,
        *,
        durable: bool = False,
        lease: Lease | None = None,
        pin_ttl: Seconds = None,
        if_version: int | None = None,
        check: bool = True,
        deadline: Seconds = None,
    ) -> Status:
        write_options = (ttl, durable, lease, pin_ttl)
        call = self._connection.put([key], [value], write_options, check, deadline, (if_version,))
        return (await run_on_loop(call))[0]

    async def get(
        self, key: Key, *, device: object = None, check: bool = True, deadline: Seconds = None
    ) -> Any:
        return (await self.batch_get([key], device=device, check=check, deadline=deadline))[0]

    async def remove(self, key: Key, *, check: bool = True, deadline: Seconds = None) -> Status:
        return (await self.batch_remove([key], check=check, deadline=deadline))[0]

    def batch_view(
        self, keys: Keys, *, typed: bool = False, check: bool = True, deadline: Seconds = None
    ) -> PendingViews:
        """Like `Client.batch_view`. Use the result in `async with`, or await it for the `Views`."""
        return PendingViews(self._connection.view(keys, typed, check, deadline))

    async def view(self, key: Key, *, check: bool = True, deadline: Seconds = None) -> Any:
        return (await self.batch_view([key], typed=True, check=check, deadline=deadline))[0]

    async def close(self) -> None:
        """Refuse new calls, then wait for those that the `submit_*` methods have started.

        Coroutines that have already begun run to their end, and iterators of events end. The
        client's pins end once no view is left.
        """
        self._connection.close()
        await asyncio.to_thread(self._completions.join)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

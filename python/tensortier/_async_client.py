import asyncio
from collections.abc import Iterable
from typing import Any, Self

from tensortier._asyncio import PendingViews, run_on_loop
from tensortier._base import BaseClient
from tensortier._native import Lease
from tensortier._types import Key, Keys, Seconds, Stat, Status, Value


class AsyncClient(BaseClient):
    """The calls of `Client`, as coroutines. The constructor blocks while it connects.

    When a cancelled coroutine raises, its call has let go of its buffers.
    """

    async def batch_put(
        self,
        keys: Keys,
        values: Iterable[Value],
        ttl: Seconds = None,
        *,
        durable: bool = False,
        lease: Lease | None = None,
        check: bool = True,
        deadline: Seconds = None,
    ) -> list[Status]:
        call = self._connection.put(keys, values, (ttl, durable, lease), check, deadline)
        return await run_on_loop(call)

    async def batch_get(
        self, keys: Keys, *, device: object = None, check: bool = True, deadline: Seconds = None
    ) -> list[Any]:
        return await run_on_loop(self._connection.get(keys, device, check, deadline))

    async def batch_get_into(
        self, keys: Keys, buffers: Iterable[Value], *, check: bool = True, deadline: Seconds = None
    ) -> list[Status]:
        return await run_on_loop(self._connection.get_into(keys, buffers, check, deadline))

    async def batch_remove(
        self, keys: Keys, *, check: bool = True, deadline: Seconds = None
    ) -> list[Status]:
        return await run_on_loop(self._connection.remove(keys, check, deadline))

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

    async def batch_pin(
        self, keys: Keys, ttl: float = 60.0, *, check: bool = True, deadline: Seconds = None
    ) -> list[Status]:
        return await run_on_loop(self._connection.pin(keys, ttl, check, deadline))

    async def batch_unpin(
        self, keys: Keys, *, check: bool = True, deadline: Seconds = None
    ) -> list[Status]:
        return await run_on_loop(self._connection.unpin(keys, check, deadline))

    async def clear(self, *, deadline: Seconds = None) -> None:
        await run_on_loop(self._connection.clear(False, deadline))

    async def drop(self, *, deadline: Seconds = None) -> None:
        await run_on_loop(self._connection.clear(True, deadline))

    async def list_keys(self, prefix: Key = "", *, deadline: Seconds = None) -> list[bytes]:
        return await run_on_loop(self._connection.list_keys(prefix, deadline))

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
        check: bool = True,
        deadline: Seconds = None,
    ) -> Status:
        terms = (ttl, durable, lease)
        call = self._connection.put([key], [value], terms, check, deadline, single=True)
        return (await run_on_loop(call))[0]

    async def get(
        self, key: Key, *, device: object = None, check: bool = True, deadline: Seconds = None
    ) -> Any:
        return (await self.batch_get([key], device=device, check=check, deadline=deadline))[0]

    async def remove(self, key: Key, *, check: bool = True, deadline: Seconds = None) -> Status:
        return (await self.batch_remove([key], check=check, deadline=deadline))[0]

    def batch_view(
        self, keys: Keys, *, check: bool = True, deadline: Seconds = None
    ) -> PendingViews:
        """For `async with`, or to await."""
        return PendingViews(self._connection.view(keys, check, deadline))

    async def close(self) -> None:
        self._connection.close()
        await asyncio.to_thread(self._completions.join)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

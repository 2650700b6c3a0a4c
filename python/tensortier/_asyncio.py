"""Lets asyncio await native calls, with one eventfd for each event loop and no thread.

The native module looks up by name the coroutines with which a handle or a lease is awaited.
"""

import asyncio
import itertools
import weakref
from collections.abc import Generator
from typing import Any, TypeVar

from tensortier._native import Call, Completions, Handle, Lease
from tensortier._types import Views

T = TypeVar("T")


class _Waiters:
    """The calls that one event loop is waiting for.

    Each call is submitted with a ticket, a number that `completions` reports when the call ends.
    """

    def __init__(self) -> None:
        self.completions = Completions()
        self.tickets = itertools.count()
        self.futures: dict[int, asyncio.Future[None]] = {}

    def wake(self) -> None:
        for ticket in self.completions.take():
            future = self.futures.get(ticket)
            if future is not None and not future.done():
                future.set_result(None)


_WAITERS: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters]
_WAITERS = weakref.WeakKeyDictionary()


async def run_on_loop(call: Call[T]) -> T:
    """Run `call` in the background and return its result.

    If the coroutine is cancelled, it cancels the call, and raises only once the call has released
    its buffers.
    """
    loop = asyncio.get_running_loop()
    waiters = _WAITERS.get(loop)
    if waiters is None:
        waiters = _Waiters()
        _WAITERS[loop] = waiters
        loop.add_reader(waiters.completions.fileno(), waiters.wake)
    ticket = next(waiters.tickets)
    handle = call.submit(waiters.completions, ticket)
    try:
        waiters.futures[ticket] = loop.create_future()
        await waiters.futures[ticket]
    except BaseException:
        handle.cancel()
        raise
    finally:
        waiters.futures.pop(ticket, None)
    return handle.wait()


async def result_of(handle: Handle[T]) -> T:
    """Return the result of a submitted call. A cancellation acts as in `run_on_loop`."""
    if not handle.done():
        try:
            await run_on_loop(handle._ended())
        except asyncio.CancelledError:
            handle.cancel()
            raise
    return handle.wait()


async def close_lease(lease: Lease) -> None:
    """End the lease. A cancellation stops only the wait, so that the values are still removed."""
    await run_on_loop(lease._submit_close()._ended())


async def at_once(result: T) -> T:
    return result


class PendingViews:
    """The result of `AsyncClient.batch_view`. Await it, or use it in `async with`, for `Views`."""

    def __init__(self, call: Call[list[Any]]) -> None:
        self._call = call
        self._views = Views()

    async def __aenter__(self) -> Views:
        self._views.extend(await run_on_loop(self._call))
        return self._views

    async def __aexit__(self, *exception: object) -> None:
        self._views.__exit__(*exception)

    def __await__(self) -> Generator[Any, None, Views]:
        return self.__aenter__().__await__()

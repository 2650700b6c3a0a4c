"""Handles and leases in asyncio, which must never block the event loop."""

import asyncio

import pytest
from nodes import eventually

from tensortier import AsyncClient, BatchError, CancelledError, Client, Status


async def is_pending(task):
    """Let the task start, and return whether it then waits. A task that blocked would hang here."""
    await asyncio.wait([task], timeout=0.05)
    return not task.done()


def test_awaiting_a_handle_gives_its_result_or_its_error(node, namespace):
    async def main():
        async with AsyncClient(node.address, namespace) as client:
            handle = client.submit_put(["a"], [b"12"])
            assert await handle == await handle == handle.wait() == [Status.OK]
            lookups = client.submit_exists(["a", "b"]), client.submit_match_prefix(["a", "b"])
            assert await asyncio.gather(*lookups) == [[True, False], 1]
            with pytest.raises(BatchError, match="MISMATCH"):
                await client.submit_get_into(["a"], [bytearray(1)])

    asyncio.run(main())


def test_several_tasks_await_one_handle_while_the_loop_runs(own_node):
    async def main(client):
        with own_node.paused():
            handle = client.submit_put(["a"], [b"1"])
            tasks = [asyncio.ensure_future(handle) for _ in range(3)]
            assert await is_pending(tasks[0])
        assert await asyncio.gather(*tasks) == [[Status.OK]] * 3

    with Client(own_node.address, timeout=120) as client:
        asyncio.run(main(client))


def test_a_cancellation_cancels_the_call_unless_it_is_shielded(own_node):
    async def main():
        async with AsyncClient(own_node.address, timeout=120) as client:
            buffer = bytearray(1)
            with own_node.paused():
                cancelled = client.submit_get_into(["a"], [buffer])
                shielded = client.submit_exists(["a"])
                for awaitable in cancelled, asyncio.shield(shielded):
                    with pytest.raises(TimeoutError):
                        await asyncio.wait_for(awaitable, 0.05)
                # A buffer that a call still held could not be resized.
                buffer.extend(b"free")
            assert await shielded == [False]
            with pytest.raises(CancelledError):
                await cancelled

    asyncio.run(main())


def test_a_lease_ends_with_its_block_even_on_an_error(node, namespace):
    async def main():
        async with AsyncClient(node.address, namespace, "retained") as client:
            with pytest.raises(KeyError):
                async with await client.lease() as lease:
                    await client.put("a", b"1", lease=lease)
                    assert lease.alive and await client.get("a") == b"1"
                    raise KeyError
            assert not lease.alive and await client.get("a") is None
            await lease.aclose()

    asyncio.run(main())


def test_closing_a_lease_leaves_the_loop_running_and_outlasts_a_cancellation(own_node):
    async def main(lease):
        with own_node.paused():
            closing = asyncio.create_task(lease.aclose())
            assert await is_pending(closing) and not lease.alive
            closing.cancel()
            await asyncio.wait([closing])

    with Client(own_node.address, kind="retained", timeout=120) as client:
        lease = client.lease(3600)
        client.put("a", b"1", lease=lease)
        asyncio.run(main(lease))
        eventually(lambda: client.get("a") is None)

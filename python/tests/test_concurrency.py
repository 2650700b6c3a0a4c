"""Handles, asyncio, threads, signals and forks."""

import asyncio
import gc
import inspect
import os
import select
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from nodes import eventually

from tensortier import (
    ArgumentError,
    AsyncClient,
    BatchError,
    CancelledError,
    Client,
    Status,
    WaitTimeout,
)

VALUE = bytes(range(256)) * 4096


def test_a_handle_survives_a_wait_timeout_and_signals_the_eventfd(own_node, transport):
    with Client(own_node.address, transport=transport) as client:
        with own_node.paused():
            put = client.submit_put(["k"], [VALUE])
            with pytest.raises(WaitTimeout):
                put.wait(0.01)
            assert not put.done() and not select.select([client.event_fd()], [], [], 0)[0]
        assert select.select([client.event_fd()], [], [], 60)[0]
        assert put.done() and put.wait() == put.wait(0) == [Status.OK]
        buffer = bytearray(len(VALUE))
        assert client.submit_get_into(["k"], [buffer]).wait() == [Status.OK] and buffer == VALUE
        assert client.submit_exists(["k", "no"]).wait() == [True, False]
        assert client.submit_match_prefix(["k", "no", "k"], pin_ttl=60).wait() == 1
        assert client.batch_unpin(["k", "k"]) == [Status.OK, Status.NOT_FOUND]
        with pytest.raises(BatchError, match="MISMATCH"):
            client.submit_get_into(["k"], [bytearray(1)]).wait()


def test_cancel_releases_the_buffer(own_node, transport):
    with Client(own_node.address, transport=transport) as client:
        client.put("k", VALUE)
        buffer = bytearray(len(VALUE))
        with own_node.paused():
            get = client.submit_get_into(["k"], [buffer])
            with pytest.raises(BufferError):
                buffer.append(0)
            get.cancel()
            buffer.append(0)
        assert client.get("k") == VALUE and not any(buffer)
        with pytest.raises(CancelledError):
            get.wait()


def test_close_waits_for_a_call_whose_handle_is_gone(node, namespace):
    with Client(node.address, namespace) as client:
        client.submit_put(["k"], [bytearray(VALUE)])
    with Client(node.address, namespace) as client:
        assert client.get("k") == VALUE


def test_both_clients_have_the_same_calls():
    def calls(cls):
        public = (name for name in vars(cls) if not name.startswith("_"))
        return {name: inspect.signature(getattr(cls, name)).parameters for name in public}

    assert calls(Client) == calls(AsyncClient)


def test_the_async_client_runs_each_call(node, namespace, transport):
    async def main():
        async with AsyncClient(node.address, namespace, transport=transport) as client:
            keys = [str(number) for number in range(200)]
            assert all(await asyncio.gather(*(client.put(key, key.encode()) for key in keys)))
            assert await client.batch_get(["7", "no"]) == [b"7", None]
            assert await client.match_prefix(keys, pin_ttl=60) == 200
            assert await client.batch_unpin(["7"]) == await client.batch_pin(["7"]) == [Status.OK]
            async with client.batch_view(["42"]) as views:
                assert views[0] == b"42"
            assert await client.batch_get_into(["42"], [buffer := bytearray(2)]) == [Status.OK]
            assert buffer == b"42" and (await client.batch_stat(["42"]))[0].size == 2
            assert await client.remove("42") and await client.batch_exists(["42"]) == [False]
            await client.clear()
            assert await client.list_keys() == []

    asyncio.run(main())


def test_a_cancelled_coroutine_releases_its_buffer(own_node, transport):
    async def main():
        async with AsyncClient(own_node.address, transport=transport) as client:
            await client.put("k", VALUE)
            buffer = bytearray(len(VALUE))
            with own_node.paused(), pytest.raises(TimeoutError):
                await asyncio.wait_for(client.batch_get_into(["k"], [buffer]), 0.01)
            buffer.append(0)
            assert await client.get("k") == VALUE and not any(buffer)

    asyncio.run(main())


def test_threads_share_a_client(client):
    def work(number):
        value = VALUE[number : number * 5000]
        return client.put(str(number), value) and client.get(str(number)) == value

    with ThreadPoolExecutor(100) as pool:
        assert all(pool.map(work, range(200)))


def test_a_waiting_call_releases_the_gil_and_answers_ctrl_c(own_node, transport):
    with Client(own_node.address, transport=transport, timeout=600) as client:
        client.put("k", VALUE)
        buffer = bytearray(len(VALUE))

        def interrupt():
            # A buffer cannot be resized while a call has it.
            with pytest.raises(BufferError):
                eventually(lambda: buffer.append(buffer.pop()))
            os.kill(os.getpid(), signal.SIGINT)

        with own_node.paused(), pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            client.batch_get_into(["k"], [buffer])
        buffer.append(0)
        assert client.get("k") == VALUE


FORKING = """
import os, sys, tensortier
client = tensortier.Client(sys.argv[1], transport=sys.argv[2], timeout=float(sys.argv[3]))
client.put("parent", bytes(1 << 22))
client.batch_pin(["parent"], 3600)
views = client.batch_view(["parent"])
if os.fork() == 0:
    assert "tensortier-arena" not in open("/proc/self/maps").read()
    del views
    assert client.submit_put(["child"], [client.get("parent")]).wait() == [tensortier.Status.OK]
    print("done", flush=True)
sys.stdin.read()
"""


def test_a_forked_child_reconnects_and_keeps_nothing_of_its_parent(own_node, transport):
    command = [sys.executable, "-c", FORKING, own_node.address, transport, "1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert (
            select.select([parent.stdout], [], [], 60)[0] and parent.stdout.readline() == b"done\n"
        )
        assert own_node.stats()["pinned_bytes"] == 1 << 22
        parent.kill()
        assert eventually(lambda: own_node.stats()["pinned_bytes"] == 0)
        assert own_node.stats()["clients"] >= 1


def test_exiting_with_calls_in_progress_is_clean(node, namespace, transport):
    program = f"""
import threading, tensortier
client = tensortier.Client({node.address!r}, {namespace!r}, transport={transport!r})
client.put("k", bytes(1 << 22))
def spin():
    for _ in range(10_000):
        client.get("k")
threading.Thread(target=spin, daemon=True).start()
for number in range(20):
    client.submit_get_into(["k"], [bytearray(1 << 22)])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


class WeakrefBytearray(bytearray):
    """A bytearray that supports weak references, which the built-in type does not."""


def test_a_failed_handle_keeps_no_frame_alive(client):
    def fail():
        buffer = WeakrefBytearray(1)
        handle = client.submit_get_into(["k"], [buffer])
        for _ in range(2):
            with pytest.raises(BatchError, match="MISMATCH"):
                handle.wait()
        return weakref.ref(buffer)

    client.put("k", VALUE)
    buffer = fail()
    gc.collect()
    assert buffer() is None


def test_a_finalizer_may_use_the_client(own_node):
    with Client(own_node.address) as client:
        value = WeakrefBytearray(VALUE)
        weakref.finalize(value, client.put, "finalized", b"x")
        with own_node.paused():
            client.submit_put(["k"], [value])
            del value
        assert eventually(lambda: client.get("finalized"))


def test_a_signal_handler_may_use_the_client_during_a_call(own_node):
    with Client(own_node.address) as client:
        client.put("k", bytes(8 << 20))
        stored = []
        previous = signal.signal(signal.SIGUSR1, lambda *_: stored.append(client.put("note", b"x")))

        def interrupt():
            eventually(lambda: own_node.stats()["counters"]["hits"])
            os.kill(os.getpid(), signal.SIGUSR1)

        threading.Thread(target=interrupt).start()
        assert all(client.batch_get_into(["k"] * 1000, [bytearray(8 << 20)] * 1000))
        assert eventually(lambda: stored) == [Status.OK]
        signal.signal(signal.SIGUSR1, previous)


def test_every_buffer_of_a_call_is_released_even_if_one_is_refused(client):
    keys = [str(n) for n in range(50)]
    buffers = [bytearray([n]) * 10 for n in range(50)]
    for refused in range(50):
        with pytest.raises(ArgumentError, match=f"index {refused}"):
            client.batch_put(keys, [*buffers[:refused], 1.5, *buffers[refused + 1 :]])
    client.batch_put(keys, buffers)
    assert client.batch_get(keys) == buffers
    for buffer in buffers:
        buffer.clear()

"""The iterators of events: what they yield, and what ends them."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from nodes import Node, eventually

from tensortier import ArgumentError, AsyncClient, Client, Error, Event


def apply(batch, keys):
    for event in batch.events:
        if event.kind == "stored":
            keys.add(event.key)
        elif event.kind == "lost":
            keys.remove(event.key)
        elif event.kind != "synced":
            keys.clear()


def test_a_subscriber_has_the_nodes_keys_through_evictions_a_clear_and_a_restart(transport):
    flags = ("--dram", "1MiB")
    known = set()

    def catch_up(stream):
        expected = set(client.list_keys())
        seen = set()
        for batch in stream:
            apply(batch, known)
            seen |= {event.cause or event.kind for event in batch.events}
            if known == expected:
                return seen, batch.cursor

    with Node(*flags) as node, Client(node.address, transport=transport) as client:
        client.put(b"\xff", b"1")
        stream = client.events()
        assert catch_up(stream)[0] == {"node_up", "reset", "stored", "synced"}
        for number in range(40):
            client.put(str(number), bytes(64 << 10))
        assert catch_up(stream)[0] == {"stored", "evicted"}
        client.clear()
        seen, cursor = catch_up(stream)
        assert seen == {"cleared"}
        client.put("a", b"1")
        stored = Event(node.stats()["id"], "stored", b"a", None)
        assert next(client.events(cursor=cursor)).events == [stored]
        catch_up(stream)

    with Node(*flags, listen=node.address), Client(node.address, transport=transport) as client:
        client.put("b", b"1")
        assert catch_up(client.events(cursor=cursor))[0] == {"reset", "stored", "synced"}


def test_wait_gives_an_empty_batch(client):
    stream = client.events(wait=0.01)
    cursor = next(batch for batch in stream if batch.events).cursor
    batch = next(stream)
    assert (batch.events, batch.cursor) == ([], cursor)


def test_closing_the_client_ends_an_iterator_and_the_pins(own_node):
    with Client(own_node.address) as client, ThreadPoolExecutor(1) as threads:
        client.put("k", b"1")
        client.batch_pin(["k"])
        waiting = client.events()
        unread = client.events()
        assert next(waiting).events and next(unread).events
        rest = threads.submit(list, waiting)
        eventually(lambda: waiting.gi_running)
        client.close()
        assert rest.result(60) == []
        eventually(lambda: own_node.stats()["pins"] == 0)
        assert list(unread) == []
        with pytest.raises(Error, match="closed"):
            client.events()


def test_ctrl_c_ends_an_iterator_and_its_cursor_resumes(client):
    stream = client.events()
    cursor = next(stream).cursor

    def interrupt():
        eventually(lambda: stream.gi_running)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        next(stream)
    client.put("k", b"1")
    assert list(stream) == []
    assert [event.key for event in next(client.events(cursor=cursor)).events] == [b"k"]


def test_an_async_iterator_ends_when_it_is_cancelled_or_its_client_is_closed(node, namespace):
    async def main():
        async with AsyncClient(node.address, namespace) as client:
            cancelled = client.events()
            stream = client.events(cursor=(await anext(cancelled)).cursor)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(cancelled), 0.01)
            await client.put("k", b"1")
            assert await anext(cancelled, None) is None
            assert [event.key for event in (await anext(stream)).events] == [b"k"]
            waiting = asyncio.ensure_future(anext(stream, None))
            await asyncio.sleep(0)
        assert await waiting is None

    asyncio.run(main())


def test_a_forked_child_cannot_use_its_parents_iterator_and_leaves_it_working(client):
    stream = client.events()
    next(stream)
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(Error, match="fork"):
                next(stream)
            client.put("k", b"1")
            assert next(client.events()).events
            client.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert [event.key for event in next(stream).events] == [b"k"]


def test_bad_arguments_are_named(node, namespace):
    with Client(node.address, namespace) as client:
        for arguments, cause in [
            ({"cursor": "c1AAAA"}, "the cursor is damaged"),
            ({"cursor": b"c1"}, "cursor must be str"),
            ({"node": 7}, "node must be str"),
            ({"node": "absent"}, 'no node "absent"'),
            ({"wait": -1}, "wait must be"),
        ]:
            with pytest.raises(ArgumentError, match=cause):
                next(client.events(**arguments))
    with (
        Client(node.address, namespace, "retained") as client,
        pytest.raises(ArgumentError, match="only a cache"),
    ):
        next(client.events())

"""The blocking client's calls and errors."""

import asyncio
import gc
import itertools
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from nodes import COMMAND, Node, eventually

import tensortier
from tensortier import ArgumentError, AsyncClient, BatchError, Client, Status


def test_basic_calls_return_the_documented_results(client, transport):
    assert (client.transport, client.kind) == (transport, "cache")
    assert client.batch_put(["a", "b", "a"], [b"1", b"2", b"3"]) == [
        Status.OK,
        Status.OK,
        Status.EXISTS,
    ]
    assert client.batch_exists(iter(["a", "no"])) == [True, False]
    assert client.match_prefix(["a", "no", "b"], pin_ttl=60) == 1
    assert client.batch_pin(["b", "no"]) == [Status.OK, Status.NOT_FOUND]
    assert client.batch_unpin(["a", "b", "b"]) == [Status.OK, Status.OK, Status.NOT_FOUND]
    assert (client.remove("b"), client.remove("b")) == (Status.OK, Status.NOT_FOUND)
    assert (client.get("a"), client.list_keys(), client.batch_get([])) == (b"1", [b"a"], [])
    client.clear()
    client.put("brief", b"x", ttl=0.01)
    assert eventually(lambda: client.list_keys() == [])


def test_a_single_put_fails_if_a_cache_keeps_another_value(client):
    first = np.arange(400_000, dtype=np.float32)
    assert [client.put("k", first), client.put("k", first.copy())] == [Status.OK, Status.EXISTS]
    assert client.put("k", torch.from_numpy(first)) is Status.EXISTS
    changed = first.copy()
    changed[-1] = 0
    with pytest.raises(BatchError, match=r'CONFLICT.*kind="retained"'):
        client.put("k", changed)
    for other in (first[:-1], first.reshape(2, -1), first.view(np.int32), first.tobytes()):
        status = client.put("k", other, check=False)
        assert status is Status.CONFLICT and not status
    assert client.batch_put(["k"], [changed]) == [Status.EXISTS]
    assert (client.get("k") == first).all()

    async def put_again():
        async with AsyncClient(client.address, client.namespace) as again:
            return await again.put("k", changed, check=False)

    assert asyncio.run(put_again()) is Status.CONFLICT


def test_one_line_says_why_shared_memory_is_not_used(tmp_path_factory, monkeypatch, caplog):
    # A socket's path is limited to 107 bytes.
    directory = tmp_path_factory.mktemp("s")
    monkeypatch.setenv("TENSORTIER_NODE_SOCKET_DIR", str(directory))
    with Node("--dram", "1MiB") as node:
        [path] = directory.iterdir()
        path.unlink()
        with caplog.at_level("INFO", "tensortier"), Client(node.address) as client:
            assert client.transport == "tcp"
    [line] = caplog.messages
    assert "using TCP, not shared memory" in line and "No such file" in line


def test_a_failure_raises_with_every_result(own_node):
    with Client(own_node.address, kind="retained") as client:
        values = [b"x", bytes(17 << 20), bytes(16 << 20), b"y"]
        expected = [Status.OK, Status.TOO_LARGE, Status.FULL, Status.OK]
        with pytest.raises(
            BatchError, match=r"2 of 4 keys failed.*index 1 with TOO_LARGE"
        ) as caught:
            client.batch_put(list("abcd"), values)
        assert pickle.loads(pickle.dumps(caught.value)).results == expected
        assert client.batch_put(list("abcd"), values, check=False) == expected
        own_node.process.kill()
        own_node.process.wait()
        assert client.batch_get(["a"], check=False) == [Status.UNAVAILABLE]


def test_in_a_cache_a_dead_node_is_a_counted_miss(own_node):
    with Client(own_node.address) as client:
        client.put("k", b"x")
        own_node.process.kill()
        own_node.process.wait()
        assert (client.get("k"), client.match_prefix(["k"])) == (None, 0)
        assert client.stats()["unreachable_misses"] == 2
        assert client.put("k", b"x", check=False) is Status.UNAVAILABLE


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda client: client.batch_put(["a", "b"], [b"x"]), "2 keys but 1 values"),
        (lambda client: client.batch_get_into(["a"], []), "1 keys but 0 buffers"),
        (lambda client: client.batch_get("key"), "must be a list, not str"),
        (lambda client: client.get(""), "from 1 to 1024"),
        (lambda client: client.get("k" * 1025), "from 1 to 1024"),
        (lambda client: client.list_keys("\ud800"), "surrogates"),
        (lambda client: client.get(7), "str or bytes, not int"),
        (lambda client: client.put("k", b"x", ttl=0), "ttl"),
        (lambda client: client.put("k", b"x", ttl=float("nan")), "ttl"),
        (lambda client: client.get("k", deadline=-1), "deadline"),
        (lambda client: client.unregister(bytearray(1)), "not registered"),
        (lambda client: Client(client.address, kind="kept"), "kind"),
        (lambda client: Client(client.address, transport="udp"), "transport"),
        (lambda client: Client(client.address, namespace=""), "namespace"),
        (lambda client: Client(client.address, timeout=0), "timeout"),
        (lambda client: Client(client.address, request_bytes=0), "request_bytes"),
        (lambda client: Client(client.address, ca_file="/no/such.pem"), "ca_file"),
        (lambda client: Client([]), "addresses"),
        (lambda client: Client([client.address] * 1025), "addresses"),
        (lambda client: Client(client.address, namespace="n" * 256), "from 1 to 255"),
        (lambda client: Client(client.address, timeout=3601), "timeout"),
        (lambda client: Client(client.address, token="t" * 1025), "token"),
        (lambda client: Client(client.address, chunk_bytes=1023), "chunk_bytes"),
        (lambda client: Client(client.address, chunk_bytes=(64 << 20) + 1), "chunk_bytes"),
        (lambda client: Client(client.address, request_items=1025), "request_items"),
        (lambda client: Client(client.address, rdma_devices=list("abcdefghijklmnopq")), "devices"),
        (lambda client: client.put("k", b"x", ttl=11 * 365 * 86_400), "ttl"),
        (lambda client: client.list_keys("p" * 1025), "prefix"),
        (lambda client: client.batch_exists(itertools.repeat("k")), "up to 1048576"),
    ],
)
def test_an_invalid_argument_is_named_in_the_error(node, call, cause):
    with Client(node.address) as client, pytest.raises(ArgumentError, match=cause):
        call(client)


def test_flags_take_any_truth_value(client):
    assert client.put("k", b"x", durable=0, check=None) is Status.OK
    assert client.batch_get_into(["k"], [bytearray(2)], check=0) == [Status.MISMATCH]


def test_a_client_tries_each_address_and_reports_why_it_cannot_connect(
    node, namespace, monkeypatch
):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        dead_address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        with pytest.raises(tensortier.UnreachableError, match=f"{dead_address}.*refused"):
            Client(dead_address)
        monkeypatch.setenv("TENSORTIER_ADDRESS", f"{dead_address},{node.address}")
        with Client(namespace=namespace, kind="retained") as client:
            assert (client.address, client.transport) == (node.address, "shm")
    with pytest.raises(tensortier.Error, match="closed"):
        client.get("k")
    with pytest.raises(tensortier.RefusedError, match="retained"):
        Client(node.address, namespace, kind="cache")


def test_registration_is_counted_and_holds_the_buffer(client):
    buffer = bytearray(5)
    client.put("k", b"hello")
    for _ in range(2):
        client.register(buffer)
    client.unregister(buffer)
    client.batch_get_into(["k"], [buffer])
    with pytest.raises(BufferError):
        buffer.extend(b"!")
    client.unregister(buffer)
    buffer.extend(b"!")
    assert buffer == b"hello!"


def test_a_view_holds_its_pages_while_an_array_made_from_it_lives(own_node):
    with Client(own_node.address) as client:
        client.put("k", bytes([7]) * 4096)
        with client.batch_view(["k", "no"]) as views:
            assert views[0].readonly and views[1] is None
            exported = np.frombuffer(views[0], np.uint8)
        client.remove("k")
        client.batch_put([str(n) for n in range(8192)], [bytes(4096)] * 8192)
    assert own_node.stats()["in_flight_bytes"] == 4096 and (exported == 7).all()
    del exported
    gc.collect()
    assert eventually(lambda: own_node.stats()["in_flight_bytes"] == 0)


def test_the_package_needs_neither_numpy_nor_torch(node, namespace):
    program = f"""
import sys, tensortier
client = tensortier.Client({node.address!r}, {namespace!r})
client.put("k", b"x")
assert client.get("k") == b"x" and not {{"numpy", "torch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert Path(tensortier.__file__).with_name("py.typed").exists()


def test_the_command_is_installed_and_stops_cleanly(own_node):
    put = [COMMAND, "put", "k", "-", "--address", own_node.address]
    subprocess.run(put, input=b"piped", check=True)
    with Client(own_node.address) as client:
        assert client.get("k") == b"piped"
    own_node.process.terminate()
    assert own_node.process.wait() == 0


def test_a_strided_value_over_the_limit_is_refused_and_is_sent_whole_once_it_fits(own_node):
    strided = np.ones((3000, 2000), "f4").T
    with Client(own_node.address) as client:
        assert client.batch_put(["a", "b"], [b"x", strided], check=False)[1] is Status.TOO_LARGE
        own_node.close()
        with Node("--dram", "64MiB", listen=own_node.address):
            assert eventually(lambda: client.put("k", strided, check=False)) is Status.OK
            assert client.get("k").all()


@pytest.mark.parametrize("run_bytes", [1, 256])
def test_a_broadcast_value_that_no_memory_could_hold_raises(node, namespace, run_bytes):
    huge = np.broadcast_to(np.ones(run_bytes, np.uint8), ((1 << 62) // run_bytes, run_bytes))
    with Client(node.address, namespace) as client, pytest.raises(tensortier.OutOfMemoryError):
        client.put("k", huge)


def test_a_durable_put_survives_a_kill(tmp_path, own_node):
    config = tmp_path / "node.toml"
    config.write_text("dram.capacity = '1M'\nfile = { paths = 'data', capacity = '1M' }")
    with (
        Node("--config", config) as node,
        Client(node.address, kind="retained", device=1) as client,
    ):
        assert client.put("k", np.arange(3), durable=True) is Status.OK
    with Node("--config", config) as node, Client(node.address) as client:
        assert client.batch_stat(["k"])[0].tier == "file"
        assert client.get("k").tolist() == [0, 1, 2]
    with Client(own_node.address) as client, pytest.raises(ArgumentError, match="file tier"):
        client.put("k", b"x", durable=True)


def test_a_single_node_reports_itself_as_the_cluster(node):
    with Client(node.address) as client:
        assert [(one["address"], one["state"]) for one in client.cluster()["nodes"]] == [
            (node.address, "up")
        ]

"""Values that are larger than a node's DRAM."""

import contextlib
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from nodes import Cluster, Node, eventually, free_address

from tensortier import Client, Status

MIB = 1 << 20
DRAM = 8 * MIB


def value(seed, size=3 * DRAM):
    return np.random.default_rng(seed).integers(0, 2**63, (size // 8000 + 1, 1000))


def with_disk(directory, capacity="256MiB", **options):
    config = directory / "node.toml"
    config.write_text(f"file = {{ paths = ['{directory}/disk'], capacity = '{capacity}' }}")
    return Node("--config", config, f"--dram={DRAM}", **options)


@pytest.fixture(params=["node", "cluster"])
def store(request, tmp_path):
    """A node or a cluster with file tiers. Both have `nodes`, `addresses` and `objects()`."""
    if request.param == "cluster":
        store = Cluster(tmp_path, 3, DRAM, disk="192MiB")
    else:
        store = with_disk(tmp_path)
        store.nodes, store.addresses = [store], [store.address]
    with store:
        yield store


def peak_bytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10


@contextlib.contextmanager
def bounded_memory(pids, limit):
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = [peak_bytes(pid) for pid in pids]
    yield
    assert max(peak_bytes(pid) - earlier for pid, earlier in zip(pids, before, strict=True)) < limit


@pytest.mark.parametrize("kind", ["cache", "retained"])
def test_ten_times_a_nodes_dram_round_trips_in_bounded_memory(store, kind):
    big = value(1, 10 * DRAM)
    target = np.ones_like(big)
    writer = Client(store.addresses, kind=kind, transport="tcp")
    reader = Client(store.addresses[-1], kind=kind)
    with bounded_memory(["self", *(node.process.pid for node in store.nodes)], big.nbytes // 2):
        assert writer.put("big", big) == Status.OK
        assert reader.batch_get_into(["big"], [target]) == [Status.OK]
    assert np.array_equal(target, big)
    stat = reader.batch_stat(["big"])[0]
    assert (stat.size, stat.dtype, stat.shape) == (big.nbytes, "int64", big.shape)
    assert reader.list_keys() == [b"big"]
    assert reader.remove("big") == Status.OK
    assert writer.get("big") is None
    eventually(lambda: store.objects() == 0)


def test_ten_times_a_nodes_dram_round_trips_through_the_dram_of_a_cluster(tmp_path):
    big = value(1, 10 * MIB)
    with Cluster(tmp_path, 16, MIB) as cluster, Client(cluster.addresses, kind="cache") as client:
        assert client.put("big", big) == Status.OK
        assert np.array_equal(client.get("big"), big)


@pytest.mark.parametrize("kind", ["cache", "retained"])
def test_every_call_takes_it_as_one_value(tmp_path, kind, transport):
    big = value(1, DRAM + 5)
    raw = big.tobytes()
    with with_disk(tmp_path) as node, Client(node.address, "n", kind, transport) as client:
        assert all(client.batch_put(["a", "big", "b"], [b"a", big, {"x": big, "n": 3}]))
        a, got, missing, structure = client.batch_get(["a", "big", "no", "b"])
        assert (a, missing, got.dtype, structure["n"]) == (b"a", None, big.dtype, 3)
        assert np.array_equal(got, big)
        assert np.array_equal(structure["x"], big)
        assert np.array_equal(client.view("big"), big)

        ranges = [(0, 0), (3, 5), (MIB - 1, 2 * MIB + 2), (len(raw) - 7, 7)]
        parts = [bytearray(size) for _, size in ranges]
        assert all(client.batch_get_into(["big"] * 4, parts, offsets=[at for at, _ in ranges]))
        assert parts == [raw[at : at + size] for at, size in ranges]

        wrong = [bytearray(0), np.zeros(big.shape, np.float64), np.zeros(big.shape[::-1], np.int64)]
        assert client.batch_get_into(["big"] * 3, wrong, check=False) == [Status.MISMATCH] * 3
        assert not any(np.any(buffer) for buffer in wrong)
        past_end = client.batch_get_into(["big"], [parts[1]], offsets=[len(raw) - 4], check=False)
        assert past_end == [Status.MISMATCH]

        if kind == "cache":
            assert client.put("big", big) == Status.EXISTS
            assert client.put("big", big + 1, check=False) == Status.CONFLICT
            assert client.batch_pin(["big"], check=False) == [Status.FULL]
        else:
            assert client.put("big", big + 1, if_version=0) == Status.CONFLICT
            client.batch_put(["big", "big", "b", "b"], [b"small", big + 2, big, b"small"])
            assert np.array_equal(client.get("big"), big + 2)
            assert client.get("b") == b"small"
        assert client.remove_prefix("b") == 2
        eventually(lambda: node.objects() == 1)


def test_readers_see_one_value_while_it_is_replaced(store):
    size = (DRAM + MIB) // 8
    client = Client(store.addresses, kind="retained")
    client.put("big", np.zeros(size, np.int64))
    done = threading.Event()

    def read():
        seen = set()
        while not done.is_set():
            got = client.get("big")
            assert got.min() == got.max()
            seen.add(got[0])
        return seen

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            for number in range(1, 9):
                # Some values are small enough to be stored as they are.
                client.put("big", np.full(size if number % 3 else 10, number, np.int64))
        finally:
            done.set()
        assert all(reader.result() for reader in readers)
    client.put("big", b"small")
    eventually(lambda: store.objects() == min(len(store.nodes), 2))


def put_forever(addresses):
    Client(addresses, kind="retained", timeout=1).put("big", value(2, 10 * DRAM))


def test_a_writer_that_dies_leaves_the_old_value_and_leaks_nothing(store):
    old = value(1, DRAM + 5)
    client = Client(store.addresses, kind="retained", timeout=1)
    client.put("big", old)
    before = store.objects()
    writer = multiprocessing.get_context("spawn").Process(
        target=put_forever, args=[store.addresses]
    )
    writer.start()
    eventually(lambda: store.objects() > before + 6)
    writer.kill()
    writer.join()
    eventually(lambda: store.objects() == before)
    # By now the old value's own lease has gone unrenewed for as long, and has been reviewed.
    assert np.array_equal(client.get("big"), old)


def test_its_space_returns_when_it_expires_or_its_lease_ends(store):
    client = Client(store.addresses, kind="retained")
    client.put("expiring", value(1, DRAM + 5), ttl=0.05)
    with client.lease() as lease:
        client.put("leased", value(2, DRAM + 5), lease=lease)
    eventually(lambda: store.objects() == 0)


def test_a_store_without_room_refuses_and_keeps_nothing(tmp_path):
    with with_disk(tmp_path, "64MiB") as node, Client(node.address, kind="retained") as client:
        assert client.put("huge", bytes(65 * MIB), check=False) == Status.TOO_LARGE
        first = value(1, 40 * MIB)
        client.put("big", first)
        before = node.objects()
        assert client.put("big", value(2, 40 * MIB), check=False) == Status.FULL
        assert node.objects() == before
        assert np.array_equal(client.get("big"), first)
        client.remove("big")
        assert client.put("other", first) == Status.OK


def test_a_cache_misses_a_value_that_has_lost_a_fragment_and_takes_it_again(tmp_path):
    first, second = value(1, 40 * MIB), value(2, 40 * MIB)
    with with_disk(tmp_path, "64MiB") as node, Client(node.address, kind="cache") as client:
        client.put("first", first)
        eventually(lambda: client.put("second", second, check=False))
        assert client.get("first") is None
        assert eventually(lambda: client.put("first", first, check=False)) == Status.OK
        assert np.array_equal(client.get("first"), first)


def test_it_outlives_a_kill_of_its_node_and_the_review_that_follows(tmp_path):
    big, address = value(1), free_address()
    with with_disk(tmp_path, listen=address) as node:
        Client(address, kind="retained", timeout=1).put("big", big, durable=True)
        before = node.objects()
        writer = multiprocessing.get_context("spawn").Process(target=put_forever, args=[address])
        writer.start()
        eventually(lambda: node.objects() > before + 32)
        writer.kill()
    with with_disk(tmp_path, listen=address) as node:
        eventually(lambda: node.objects() == before)
        assert np.array_equal(Client(address).get("big"), big)

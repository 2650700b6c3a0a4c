"""The GPU tier: which tier holds each value, and which copies move its bytes."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from devices import MIB, random_tensor, tensor_bytes
from nodes import eventually
from seeded_values import check, put, tiers

from tensortier import Client, Status

FOUR_VALUES = "gpu.capacity = '4MiB'\ndram.capacity = '64MiB'"


@pytest.mark.parametrize("kind", ["cache", "retained"])
def test_eviction_demotes_the_oldest_unpinned_value_and_a_device_get_promotes(
    start, gpu, transport, kind
):
    node = start(FOUR_VALUES)
    with Client(node.address, kind=kind, transport=transport) as client:
        put(client, gpu, "abcd")
        client.batch_pin(["a"])
        check(client, gpu, "b")
        put(client, gpu, "ef")
        assert tiers(client, "abcdef") == "ggddgg"
        check(client, gpu, "c", device=None)
        assert tiers(client, "abcdef") == "ggddgg"
        check(client, gpu, "c")
        assert tiers(client, "abcdef") == "gdgdgg"
        put(client, gpu, "z", 5 * MIB)
        check(client, gpu, "z", 5 * MIB)
        assert tiers(client, "abcdefz") == "gdgdggd"
        assert node.stats()["tiers"]["gpu"]["objects"] == 4
        client.clear()
    eventually(lambda: not any(tier["used_bytes"] for tier in node.stats()["tiers"].values()))


def test_a_cache_holds_as_much_as_both_tiers_together(start, gpu):
    node = start("gpu.capacity = '4MiB'\ndram.capacity = '4MiB'")
    with Client(node.address) as client:
        for key in "abcdefghij":
            put(client, gpu, key)
        assert tiers(client, "abcdefghij") == "--ddddgggg"
        # Promoting the first of these keys must not evict the others before the get reads them.
        check(client, gpu, "cdef")


def test_a_batch_that_is_too_long_keeps_its_head_on_the_gpu(start, gpu):
    node = start("gpu.capacity = '4MiB'\ndram.capacity = '4MiB'")
    with Client(node.address) as client:
        put(client, gpu, "abcdefghij")
        assert tiers(client, "abcdef") == "gggddd"


def test_an_overwritten_value_leaves_no_copy_on_the_gpu(start, gpu):
    with Client(start(FOUR_VALUES).address, kind="retained") as client:
        put(client, gpu, "a")
        client.put("a", b"new")
        assert tiers(client, "a") == "d"
        assert gpu.read(client.get("a", device="cuda")) == b"new"


def test_on_one_host_bytes_stay_on_the_device(start, mock_gpu):
    node = start(FOUR_VALUES)
    with Client(node.address) as client:
        assert client.get("a", device="cuda") is None
        with mock_gpu.counters.changes() as change:
            put(client, mock_gpu, "ab")
            check(client, mock_gpu, "ab")
            assert (change("bytes on device"), change("cuIpcOpenMemHandle_v2")) == (4 * MIB, 0)
            assert (
                change("bytes to host") == change("bytes to device") == node.counters["copies"] == 0
            )
    stats = node.stats()
    assert (stats["tiers"]["dram"]["used_bytes"], stats["counters"]["gpu_hits"]) == (0, 2)


@pytest.mark.parametrize("refused", ["cuIpcOpenMemHandle_v2", "cuIpcGetMemHandle"])
def test_without_ipc_clients_are_served_through_pinned_memory(start, mock_gpu, refused):
    node = start(FOUR_VALUES, CUDA_MOCK_FAIL=refused)
    with (
        mock_gpu.counters.failing(refused),
        mock_gpu.counters.changes() as change,
        Client(node.address) as client,
    ):
        put(client, mock_gpu, "ab")
        check(client, mock_gpu, "ab")
        assert tiers(client, "ab") == "gg"
        assert change("bytes on device") == change("pageable bytes") == 0
    assert (node.counters["bytes to device"], node.counters["pageable bytes"]) == (2 * MIB, 0)


def test_the_arena_is_pinned_once_and_a_get_is_one_copy(start, mock_gpu):
    node = start("dram.capacity = '64MiB'")
    with (
        mock_gpu.counters.changes() as change,
        Client(node.address) as one,
        Client(node.address) as other,
    ):
        one.put("a", random_tensor(5 * MIB, seed=ord("a")))
        assert change("cuMemHostRegister_v2") == 0
        for client in one, other, one:
            check(client, mock_gpu, "a", 5 * MIB)
        # The arena, and with it the value, may happen to lie in two pieces.
        counts = change("cuMemHostRegister_v2"), change("copies")
        assert counts in [(1, 3), (2, 3), (2, 6)] and change("pageable bytes") == 0


def test_a_large_arena_is_pinned_in_pieces_and_a_value_may_lie_across_two(start, mock_gpu):
    node = start("dram.capacity = '600MiB'")
    content = random_tensor(90 * MIB)
    keys = list("abcd")
    with mock_gpu.counters.changes() as change, Client(node.address) as client:
        client.batch_put(keys, [content] * 4)
        target = mock_gpu.zeros(90 * MIB)
        for key in keys:
            assert client.batch_get_into([key], [target]) == [Status.OK]
            assert mock_gpu.read(target) == tensor_bytes(content)
        eventually(lambda: change("pinnings") >= 3)
        with mock_gpu.counters.changes() as later:
            for key in keys:
                client.batch_get_into([key], [target])
            assert later("pageable bytes") == 0 and later("copies") > 4


def test_each_gpu_has_a_pool_for_the_values_that_come_from_it(start, gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    node = start("gpu.device = [0, 1]\n" + FOUR_VALUES)
    contents = {key: random_tensor(MIB, seed=ord(key)) for key in "abcdefghi"}
    with Client(node.address) as client:
        for key, device in zip(contents, [0, 0, 0, 0, 1, 1, 1, 1, 1], strict=True):
            client.put(key, gpu.upload(contents[key], device))
        assert tiers(client, contents) == "ggggdgggg"
        assert node.stats()["tiers"]["gpu"]["capacity_bytes"] == 8 * MIB
        for device in "cuda:0", "cuda:1":
            found = client.batch_get(list(contents), device=device)
            assert list(map(gpu.read, found)) == list(map(tensor_bytes, contents.values()))


def test_the_pages_of_a_cache_go_in_one_batched_copy(start, mock_gpu):
    with Client(start("dram.capacity = '64MiB'").address) as client:
        content = random_tensor(3, 32, 4096)
        cache = mock_gpu.zeros(32, 10, 4096)
        client.batch_put(["a", "b", "c"], list(content))
        with mock_gpu.counters.changes() as change:
            client.batch_get_into(["a", "b", "c"], [cache[:, 7], cache[:, 1], list(cache[:, 4])])
            assert (change("cuMemcpyBatchAsync"), change("cuMemcpyAsync"), change("copies")) == (
                1,
                0,
                96,
            )
        assert [mock_gpu.read(cache[:, page]) for page in (7, 1, 4)] == list(
            map(tensor_bytes, content)
        )


@pytest.mark.parametrize("transport", ["tcp", "quic"])
def test_over_a_network_the_copy_of_one_staging_buffer_overlaps_the_transfer_of_the_next(
    start, mock_gpu, transport
):
    with Client(start("dram.capacity = '128MiB'").address, transport=transport) as client:
        put(client, mock_gpu, "w", 40 * MIB)
        for call in put, check:
            with mock_gpu.counters.changes() as change:
                call(client, mock_gpu, "a", 40 * MIB)
                assert change("pageable bytes") == change("cuMemHostRegister_v2") == 0
                assert change("overlapped waits") >= change("cuStreamSynchronize") - 1 > 0


@pytest.mark.parametrize(
    "files", ["", "file = { paths = 'disk', capacity = '3MiB' }"], ids=["dram", "files"]
)
def test_threads_that_churn_the_tiers_read_no_wrong_byte(start, gpu, files):
    node = start(f"gpu.capacity = '1MiB'\ndram.capacity = '2MiB'\n{files}")
    contents = [
        random_tensor(random.Random(key).choice([100, 5000, 150_000]), seed=key)
        for key in range(100)
    ]
    sources = list(map(gpu.upload, contents))
    hits = []

    def churn(seed, transport):
        rng = random.Random(seed)
        with Client(node.address, transport=transport, verify=seed == 0) as client:
            for _ in range(150):
                keys = rng.sample(range(100), 5)
                names = list(map(str, keys))
                device = rng.choice(["cuda", None])
                client.batch_put(
                    names[:3], [rng.choice([sources, contents])[key] for key in keys[:3]]
                )
                client.remove(str(rng.randrange(100)))
                for key, found in zip(keys, client.batch_get(names, device=device), strict=True):
                    if found is not None:
                        hits.append(
                            (gpu.read if device else tensor_bytes)(found)
                            == tensor_bytes(contents[key])
                        )

    with ThreadPoolExecutor() as threads:
        list(threads.map(churn, range(4), ["shm", "shm", "shm", "tcp"]))
    assert all(hits) and len(hits) > 1500
    eventually(lambda: node.stats()["in_flight_bytes"] == 0)
    counters = node.stats()["counters"]
    assert counters["checksum_failures"] == counters["gpu_errors"] == counters["file_errors"] == 0
    assert min(counters["gpu_hits"], counters["gpu_demotions"], counters["gpu_promotions"]) > 0


def test_the_benchmark_runs():
    here = Path(__file__).parent
    path = os.pathsep.join(filter(None, [str(here.parent), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, here / "benchmark.py", "--quick"]
    table = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}, text=True)
    assert table.count(" MiB values") == 4

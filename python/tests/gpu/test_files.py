"""Transfers between the file tier and the GPU: through cuFile, or else through pinned memory."""

import random
import signal

import pytest
from devices import MIB, MockCuda, random_tensor
from nodes import eventually
from seeded_values import check, put, tiers

from tensortier import Client, Status

# The size is deliberately not a whole number of pages.
SIZE = 3 * MIB + 28


def config(backend="auto", gpu="8MiB", dram="32MiB", file="64MiB"):
    tier = f"gpu.capacity = '{gpu}'" if gpu else ""
    files = f"file = {{ paths = 'disk', capacity = '{file}', backend = '{backend}' }}"
    return f"{tier}\ndram.capacity = '{dram}'\n{files}"


def stop(node, how=signal.SIGTERM):
    node.process.send_signal(how)
    assert node.process.wait() == (0 if how == signal.SIGTERM else -how)


@pytest.fixture(params=["auto", "gds", "posix"])
def backend(request, start, gpu):
    if request.param == "gds" and not isinstance(gpu, MockCuda):
        probe = start(config())
        stop(probe)
        if "through cuFile" not in probe.log():
            pytest.skip(f"the temporary directory has no GPUDirect Storage: {probe.log()}")
    return request.param


@pytest.mark.parametrize("size", [100, SIZE])
def test_values_that_never_passed_the_cpu_reach_a_file_with_a_checksum(start, gpu, backend, size):
    node = start(config(backend))
    with Client(node.address) as client:
        put(client, gpu, "abc", size)
    eventually(lambda: node.stats()["tiers"]["file"]["objects"] == 3)
    stop(node, signal.SIGKILL)
    with Client(start(config(backend)).address) as client:
        assert tiers(client, "abc") == "fff"
        check(client, gpu, "a", size)
        check(client, gpu, "b", size, device=None)
        assert tiers(client, "abc") == "gdf"


def test_values_that_span_two_pinned_pieces_of_dram_reach_a_file_and_return(start, backend):
    settings = config(backend, dram="320MiB", file="400MiB")
    # Together they take more than a piece, which has 256 MiB.
    keys = [str(number) for number in range(90)]
    value = random.Random(1).randbytes(SIZE)
    node = start(settings)
    with Client(node.address) as client:
        assert client.batch_put(keys, [value] * 90, durable=True) == [Status.OK] * 90
    stop(node, signal.SIGKILL)
    with Client(start(settings).address) as client:
        assert all(client.get(key) == value for key in keys)


def test_a_durable_put_and_a_stop_wait_for_what_is_only_on_the_gpu(start, gpu):
    node = start(config(gpu="32MiB"))
    with Client(node.address) as client:
        put(client, gpu, "a", SIZE)
        values = [gpu.random_tensor(SIZE, seed=ord(key)) for key in "ab"]
        assert client.batch_put(["a", "b"], values, durable=True) == [Status.EXISTS, Status.OK]
        assert (tiers(client, "ab"), node.stats()["tiers"]["file"]["objects"]) == ("gg", 2)
        put(client, gpu, "cdef", SIZE)
    stop(node)
    with Client(start(config()).address) as client:
        check(client, gpu, "abcdef", SIZE)


def test_a_damaged_file_is_a_miss_for_a_get_to_the_gpu_too(start, gpu, backend, tmp_path):
    node = start(config(backend))
    with Client(node.address) as client:
        put(client, gpu, "ab", SIZE)
    stop(node)
    with open(tmp_path / "disk/tensortier.data", "r+b") as file:
        needle = bytes(random_tensor(SIZE, seed=ord("a"))[MIB : MIB + 32].tolist())
        file.seek(file.read().index(needle))
        file.write(b"damage")
    node = start(config(backend))
    with Client(node.address) as client:
        assert client.get("a", device="cuda") is None
        check(client, gpu, "b", SIZE)
    assert node.stats()["counters"]["checksum_failures"] == 1


@pytest.mark.parametrize(
    ("failing", "direct"),
    [
        ("nothing", True),
        ("cuFileBufRegister", True),
        ("cuFileHandleRegister", False),
        ("cuFileDriverOpen", False),
        ("cuFileRead cuFileWrite", False),
    ],
)
def test_auto_uses_cufile_from_several_threads_if_it_works(start, mock_gpu, failing, direct):
    whole_pages = 2 * (3 * MIB + 4096) * direct
    node = start(config(), CUDA_MOCK_FAIL=failing)
    with Client(node.address) as client:
        put(client, mock_gpu, "ab", SIZE)
    stop(node)
    assert node.counters["file bytes from device"] == whole_pages
    node = start(config(), CUDA_MOCK_FAIL=failing)
    with Client(node.address) as client:
        check(client, mock_gpu, "ab", SIZE)
        assert tiers(client, "ab") == "gg"
    counters = node.counters
    assert (counters["file bytes to device"], counters["bytes to device"]) == (
        whole_pages,
        0 if direct else 2 * SIZE,
    )
    assert counters["file bytes of host"] == counters["pageable bytes"] == 0
    assert counters["file threads"] > 1 or not direct


def test_gds_works_without_a_gpu_tier(start, mock_gpu):
    for call in put, check:
        node = start(config("gds", gpu=None))
        with Client(node.address, kind="retained") as client:
            call(client, mock_gpu, "ab", SIZE)
        stop(node)
        assert node.counters["file bytes of host"] > 2 * SIZE
        assert node.counters["cuDevicePrimaryCtxRetain"] == 0

"""Settings that cannot work, CUDA's errors, older drivers and processes that use no CUDA."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from devices import MIB, build, random_tensor, tensor_bytes
from nodes import COMMAND, eventually
from seeded_values import check, put, tiers

from tensortier import BatchError, Client, OutOfMemoryError, Status


def error_output(**settings):
    """Start a node that must fail, and return its one line of error output."""
    command = [
        COMMAND,
        "serve",
        "--listen",
        "127.0.0.1:0",
        "--admin",
        "127.0.0.1:0",
        "--dram",
        "1MiB",
    ]
    run = subprocess.run(
        command, env={**os.environ, **settings}, capture_output=True, text=True, timeout=60
    )
    assert (run.returncode, len(run.stderr.splitlines())) == (1, 1), run.stderr
    return run.stderr


def test_a_tier_that_cannot_start_says_why_in_one_line():
    tier = {"TENSORTIER_GPU_CAPACITY": "1MiB"}
    assert "there is no CUDA device 99" in error_output(**tier, TENSORTIER_GPU_DEVICE="99")
    assert "is free on device 0; lower it" in error_output(TENSORTIER_GPU_CAPACITY="15TiB")
    # A driver that is installed cannot be hidden, but its devices can.
    hidden = error_output(**tier, LD_LIBRARY_PATH="", CUDA_VISIBLE_DEVICES="")
    assert "no CUDA driver" in hidden or "CUDA_ERROR_NO_DEVICE" in hidden


def test_a_failing_driver_or_missing_gds_stops_the_start_with_one_line(mock_gpu, tmp_path):
    tier = {"TENSORTIER_GPU_CAPACITY": "1MiB"}
    assert "cuInit failed with CUDA_ERROR_" in error_output(**tier, CUDA_MOCK_FAIL="cuInit")
    assert "OUT_OF_MEMORY" in error_output(**tier, CUDA_MOCK_FAIL="cuMemAlloc_v2")
    old = build(tmp_path / "old", "-DcuIpcOpenMemHandle_v2=cuIpcOpenMemHandle")
    assert "too old: it lacks cuIpcOpenMemHandle_v2" in error_output(
        **tier, LD_LIBRARY_PATH=str(old)
    )
    files = {
        f"TENSORTIER_FILE_{name}": value
        for name, value in [
            ("PATHS", str(tmp_path / "disk")),
            ("CAPACITY", "1MiB"),
            ("BACKEND", "gds"),
        ]
    }
    for settings in files, files | tier:
        line = error_output(**settings, CUDA_MOCK_FAIL="cuFileHandleRegister")
        assert (
            "this file system has no GPUDirect Storage" in line
            and "set file.backend to auto" in line
        )


@pytest.mark.parametrize("size", [1000, 9 * MIB])
@pytest.mark.parametrize("kind", ["cache", "retained"])
def test_an_error_fails_only_the_keys_that_it_concerns(
    node, namespace, mock_gpu, transport, kind, size
):
    keys = list("abcd")
    tensors = [mock_gpu.random_tensor(size, seed=ord(key)) for key in "abcd"]
    expected = [Status.OK, Status.UNAVAILABLE, Status.OK, Status.OK]
    with Client(node.address, namespace, kind=kind, transport=transport) as client:
        with (
            mock_gpu.poisoned(tensors[1]),
            pytest.raises(BatchError, match="CUDA_ERROR_ECC") as raised,
        ):
            client.batch_put(keys, tensors)
        assert raised.value.results == expected
        assert client.batch_exists(keys) == [True, False, True, True]
        put(client, mock_gpu, "b", size)
        buffers = [mock_gpu.zeros(size) for _ in keys]
        with mock_gpu.poisoned(buffers[1]):
            assert client.batch_get_into(keys, buffers, check=False) == expected
        assert [
            mock_gpu.read(buffers[at]) == mock_gpu.read(tensors[at]) for at in range(4)
        ] == list(map(bool, expected))
        client.drop()
        eventually(lambda: node.stats()["in_flight_bytes"] == 0)


def test_a_client_whose_ipc_probe_reads_wrong_bytes_does_not_map_the_tier(start, mock_gpu):
    node = start("gpu.capacity = '8MiB'")
    mock_gpu.counters.fail("corrupt copies", 1)
    with Client(node.address) as client:
        put(client, mock_gpu, "a")
        check(client, mock_gpu, "a")
    assert node.stats()["counters"]["gpu_hits"] == 0


@pytest.mark.parametrize("failing", ["copies", "cuEventQuery", "cuEventRecord"])
def test_a_dead_gpu_fails_no_key_in_host_memory(client, mock_gpu, failing):
    content = random_tensor(300, 300)
    values = [mock_gpu.upload(content), content, mock_gpu.upload(content).T]
    expected = [Status.UNAVAILABLE, Status.OK, Status.UNAVAILABLE]
    with mock_gpu.counters.failing(failing):
        assert client.batch_put(["a", "b", "c"], values, check=False) == expected
        assert client.batch_get_into(["b"] * 3, values, check=False) == expected
        assert client.batch_get(["b"], device="cuda", check=False) == [Status.UNAVAILABLE]
    assert client.batch_exists(["a", "b", "c"]) == [False, True, False]


def test_an_error_on_the_node_loses_only_what_was_nowhere_else(start, mock_gpu):
    node = start("gpu.capacity = '8MiB'")
    with Client(node.address) as cache, Client(node.address, "kept", "retained") as retained:
        put(cache, mock_gpu, "ab")
        put(retained, mock_gpu, "c")
        with node.counters.failing("copies"):
            assert cache.get("a") is None
            put(retained, mock_gpu, "d")
            check(retained, mock_gpu, "cd")
            check(retained, mock_gpu, "cd", device=None)
        check(cache, mock_gpu, "b", device=None)
        assert (tiers(cache, "ab"), tiers(retained, "cd")) == ("-g", "gd")
    assert node.stats()["counters"]["gpu_errors"] == 3
    assert node.log().count("CUDA_ERROR_ECC") == 1


def test_a_value_that_changed_on_the_gpu_is_detected_once_it_has_a_checksum(start, mock_gpu):
    node = start("gpu.capacity = '8MiB'\ndram.capacity = '1MiB'")
    with Client(node.address, transport="tcp") as client:
        node.counters.fail("corrupt copies", 1)
        put(client, mock_gpu, "a")
        put(client, mock_gpu, "b")
        assert client.get("a", device="cuda") is None
    assert node.stats()["counters"]["checksum_failures"] == 1


@pytest.mark.parametrize("refused", ["cuMemcpyBatchAsync", "cuMemHostRegister_v2"])
def test_puts_and_gets_work_when_an_optional_cuda_call_fails(start, mock_gpu, transport, refused):
    node = start("gpu.capacity = '2MiB'", CUDA_MOCK_FAIL=refused)
    with mock_gpu.counters.failing(refused), Client(node.address, transport=transport) as client:
        put(client, mock_gpu, "abcd")
        check(client, mock_gpu, "abcd")


@pytest.mark.parametrize("fault", ["the call", "host pointers", "Blackwell"])
def test_a_driver_or_device_without_batched_copies_works(start, mock_gpu, tmp_path, fault):
    libraries = build(tmp_path / "driver", *["-DBEFORE_12_8"] * (fault == "the call"))
    node = start("gpu.capacity = '8MiB'", LD_LIBRARY_PATH=str(libraries), CUDA_MOCK_FAIL=fault)
    with Client(node.address) as client:
        put(client, mock_gpu, "abc")
        check(client, mock_gpu, "abc", device=None)
    assert (node.counters["cuMemcpyAsync"], node.counters["cuMemcpyBatchAsync"]) == (3, 0)


def test_a_full_device_raises(client, mock_gpu):
    client.put("k", b"value")
    with mock_gpu.counters.failing("cuMemAlloc_v2"), pytest.raises(OutOfMemoryError):
        client.get("k", device="cuda")


def test_a_process_that_uses_no_cuda_never_loads_the_driver(start, gpu):
    plain = start("file = { paths = 'disk', capacity = '8MiB' }")
    tiered = start("gpu.capacity = '8MiB'")
    for node in plain, tiered:
        with Client(node.address) as client:
            client.put("k", gpu.random_tensor(MIB))
    script = (
        "import sys, tensortier\n"
        "with tensortier.Client(sys.argv[1]) as client, client.batch_view(['k']) as [view]:\n"
        "    client.put('again', view)\n"
        "    assert 'libcuda' not in open('/proc/self/maps').read()\n"
        "    sys.stdout.buffer.write(view)\n"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tiered.address]) == tensor_bytes(
        random_tensor(MIB)
    )
    assert "libcuda" not in Path(f"/proc/{plain.process.pid}/maps").read_text()
    assert "libcuda" in Path(f"/proc/{tiered.process.pid}/maps").read_text()


def test_a_client_reconnects_after_a_restart_of_its_node(start, gpu):
    node = start("gpu.capacity = '8MiB'")
    with Client(node.address) as client:
        put(client, gpu, "a")
        node.process.kill()
        node.process.wait()
        start("gpu.capacity = '8MiB'", listen=node.address)
        put(client, gpu, "ab")
        check(client, gpu, "ab")
        assert tiers(client, "ab") == "gg"


# Code that misuses the driver, by the message that the mock prints. The first is a plain segfault.
MISUSES = {
    "": "ctypes.string_at(tensor.data_ptr(), 1)",
    "crosses the edge": "gpu.call('cuMemcpyAsync', tensor.data_ptr(), other.data_ptr(), 101, 0)",
    "another context": "gpu.call('cuMemFree_v2', tensor.data_ptr(), device=1)",
    "no context": "gpu.driver.cuStreamSynchronize(None)",
    "still uses": "gpu.write_later(other, tensor, 0); del other",
}


def test_the_mock_is_strict(mock_gpu):
    directory = Path(os.environ["CUDA_MOCK_DIR"])
    script = (
        "import ctypes, os, pathlib, sys, devices\n"
        "for misuse in sys.argv[2:]:\n"
        "    if child := os.fork():\n"
        "        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)\n"
        "        continue\n"
        "    gpu = devices.MockCuda(pathlib.Path(sys.argv[1]))\n"
        "    tensor, other = gpu.zeros(100), gpu.zeros(200)\n"
        "    exec(misuse)\n"
        "    os._exit(0)\n"
    )
    command = [sys.executable, "-c", script, directory, *MISUSES.values(), "pass"]
    run = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert run.stdout.split() == ["-11", "-6", "-6", "-6", "-6", "0"], run.stderr
    assert all(cause in run.stderr for cause in MISUSES), run.stderr

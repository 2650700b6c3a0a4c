"""CUDA memory over RDMA: directly if the network card can reach it, else by the staging ring."""

import contextlib
import shutil
from pathlib import Path

import pytest
import torch
from devices import MIB, DeviceMemory, MockCuda, random_tensor, tensor_bytes
from model import FILES, GPU, SEEDS, STEPS, Model, run_with_object_tier
from seeded_values import tiers

from tensortier import Agent, Client, Status

SIZE = 2 * MIB + 100
SMALL = 100_000
TIMEOUT = 120

pytestmark = pytest.mark.skipif(
    not Path("/dev/infiniband").exists(), reason="no RDMA device; `make test` runs these in a guest"
)


@pytest.fixture(params=["reachable", "unreachable"])
def reachable(request, gpu, monkeypatch):
    """Whether the network card can reach device memory, or `None` on a real GPU."""
    if not isinstance(gpu, MockCuda):
        return None
    if request.param == "reachable":
        monkeypatch.setenv("CUDA_MOCK_PEER", "1")
    return request.param == "reachable"


@contextlib.contextmanager
def unreachable(mock_gpu, *places):
    """During the block, "device" or "host" memory can be registered, but RDMA to it fails."""
    with contextlib.ExitStack() as faults:
        for place in places:
            faults.enter_context(mock_gpu.counters.failing(f"unreachable {place} memory"))
        yield


def test_registered_tensors_move_directly_or_else_through_the_ring(start, gpu, reachable):
    content = random_tensor(SIZE)
    source = gpu.upload(content)
    target = gpu.zeros(SIZE)
    small = gpu.zeros(100)
    with Client(
        start("gpu.capacity = '8MiB'\ndram.capacity = '32MiB'").address,
        transport="rdma",
        timeout=TIMEOUT,
    ) as client:
        client.register(source)
        client.register(target)
        client.put("a", source)
        assert client.batch_get_into(["a"], [target]) == [Status.OK]
        assert (gpu.read(target), tiers(client, "a")) == (tensor_bytes(content), "g")
        stats = client.stats()
        assert stats["rdma_bytes"] == 2 * SIZE
        print(f"{stats['rdma_staged_bytes']} of {2 * SIZE} bytes went through the ring")
        if reachable is not None:
            assert stats["rdma_staged_bytes"] == (0 if reachable else 2 * SIZE)
            assert gpu.counters["cuMemGetHandleForAddressRange"] > 0
        client.put("b", source[:100])
        client.batch_get_into(["b"], [small])
        assert gpu.read(small) == tensor_bytes(content[:100])
        assert gpu.read(client.get("a", device="cuda")) == tensor_bytes(content)


def test_memory_that_was_remapped_goes_through_the_ring(start, mock_gpu, monkeypatch):
    monkeypatch.setenv("CUDA_MOCK_PEER", "1")
    source = mock_gpu.random_tensor(SMALL)
    with Client(
        start("dram.capacity = '8MiB'").address, transport="rdma", timeout=TIMEOUT
    ) as client:
        client.register(source)
        client.put("a", source)
        assert client.stats()["rdma_staged_bytes"] == 0
        with mock_gpu.counters.failing("remapped memory"):
            client.put("b", source)
        assert client.stats()["rdma_staged_bytes"] == SMALL
        assert tensor_bytes(client.get("b")) == mock_gpu.read(source)


def test_managed_memory_goes_through_the_ring(start, mock_gpu, monkeypatch):
    monkeypatch.setenv("CUDA_MOCK_PEER", "1")
    source = mock_gpu.random_tensor(SIZE)
    with Client(
        start("dram.capacity = '8MiB'").address, transport="rdma", timeout=TIMEOUT
    ) as client:
        with mock_gpu.counters.failing("managed memory"):
            client.register(source)
            client.put("a", source)
        assert client.stats()["rdma_staged_bytes"] == SIZE
        assert tensor_bytes(client.get("a")) == mock_gpu.read(source)


def test_an_error_fails_only_its_key(start, mock_gpu):
    tensors = [mock_gpu.random_tensor(100_000, seed=seed) for seed in range(3)]
    expected = [Status.OK, Status.UNAVAILABLE, Status.OK]
    with Client(
        start("dram.capacity = '8MiB'").address, transport="rdma", timeout=TIMEOUT
    ) as client:
        with mock_gpu.poisoned(tensors[1]):
            assert client.batch_put(list("abc"), tensors, check=False) == expected
            assert client.batch_get_into(list("cca"), tensors, check=False) == expected
        assert mock_gpu.read(tensors[0]) == tensor_bytes(random_tensor(100_000, seed=2))


def test_agents_move_device_memory_directly_or_else_staged(gpu, reachable):
    source = gpu.random_tensor(SIZE)
    target = gpu.zeros(SIZE)
    back = gpu.zeros(SIZE)
    with (
        Agent("a", transport="rdma", timeout=TIMEOUT) as a,
        Agent("b", transport="rdma", timeout=TIMEOUT) as b,
    ):
        remote = [b.register(target)]
        local = [a.register(source), a.register(back)]
        a.load(b.connection_info())
        copies = gpu.counters["copies"] if reachable is not None else 0
        a.write("b", local[:1], remote).wait(TIMEOUT)
        a.read("b", local[1:], remote).wait(TIMEOUT)
        assert gpu.read(back) == gpu.read(target) == gpu.read(source)
        if reachable is not None:
            assert (gpu.counters["copies"] == copies) == reachable


@pytest.mark.parametrize("first", ["put", "get"])
@pytest.mark.parametrize("failing", [["device"], ["device", "host"]], ids=" and ".join)
def test_memory_that_registers_and_then_fails_falls_back_to_the_next_path(
    start, mock_gpu, monkeypatch, tmp_path_factory, failing, first
):
    monkeypatch.setenv("CUDA_MOCK_PEER", "1")
    source = mock_gpu.random_tensor(SMALL)
    target = mock_gpu.zeros(SMALL)
    sockets = tmp_path_factory.mktemp("s")
    node = start(f"dram.capacity = '8MiB'\nnode.socket_dir = '{sockets}'")
    if first == "get":
        with Client(node.address) as client:
            client.put("a", source)
    shutil.rmtree(sockets)
    with unreachable(mock_gpu, *failing), Client(node.address, timeout=TIMEOUT) as client:
        client.register(source)
        client.register(target)
        assert client.transport == "rdma"
        assert first == "get" or client.put("a", source) is Status.OK
        assert client.batch_get_into(["a"], [target]) == [Status.OK]
        assert mock_gpu.read(target) == mock_gpu.read(source)
        stats = client.stats()
        assert stats["rdma_failed_paths"] == len(failing)
        assert stats["rdma_staged_bytes"] == stats["rdma_bytes"]
        by_ring = failing == ["device"]
        assert (client.transport, stats["rdma_bytes"] > 0) == (
            "rdma" if by_ring else "tcp",
            by_ring,
        )


@pytest.mark.parametrize(
    ("sides", "failing", "transport"),
    [
        ("cuda cpu", "device", "rdma"),
        ("cpu cuda", "device", "rdma"),
        ("cpu cpu", "host", "tcp"),
        ("cuda cuda", "device", "shm"),
    ],
)
def test_agents_fall_back_when_either_sides_memory_is_unreachable(
    mock_gpu, monkeypatch, sides, failing, transport
):
    monkeypatch.setenv("CUDA_MOCK_PEER", "1")
    content = random_tensor(SMALL)
    make_source = mock_gpu.upload if sides.startswith("cuda") else torch.clone
    make_target = mock_gpu.upload if sides.endswith("cuda") else torch.clone
    source = make_source(content)
    target = make_target(torch.zeros_like(content))
    with (
        unreachable(mock_gpu, failing),
        Agent("a", timeout=TIMEOUT) as a,
        # With "rdma" it offers no shared memory, like an agent on another host.
        Agent("b", timeout=TIMEOUT, transport="auto" if transport == "shm" else "rdma") as b,
    ):
        remote = [b.register(target)]
        local = [a.register(source)]
        assert a.transport_to(a.load(b.connection_info())) == transport.replace("tcp", "rdma")
        with mock_gpu.counters.changes() as change:
            a.write("b", local, remote).wait(TIMEOUT)
            assert (change("copies") > 0) == ("cuda" in sides)
        assert (mock_gpu.read if target.is_cuda else tensor_bytes)(target) == tensor_bytes(content)
        assert a.transport_to("b") == transport


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["cache", "retained"])
def test_a_node_with_three_tiers_behaves_as_a_map(tmp_path, gpu, kind, seed):
    with Model(tmp_path, GPU + FILES, "rdma", kind, seed, DeviceMemory(gpu)) as model:
        model.run(STEPS // 4)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_node_with_an_object_tier_behaves_as_a_map(tmp_path, s3, seed):
    run_with_object_tier(tmp_path, s3, "rdma", seed, STEPS // 4)

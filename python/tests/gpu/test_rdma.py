"""CUDA memory over RDMA: directly where a card can reach it, and else through the staging ring."""

import contextlib
import shutil
from pathlib import Path

import pytest
import torch
from devices import MIB, DeviceMemory, StandIn, noise, raw
from letters import tiers
from model import FILES, GPU, SEEDS, STEPS, Model, check_above_a_bucket

from tensortier import Agent, Client, Status

SIZE = 2 * MIB + 100
SMALL = 100_000
WAIT = 120

pytestmark = pytest.mark.skipif(
    not Path("/dev/infiniband").exists(), reason="no RDMA device; `make test` runs these in a guest"
)


@pytest.fixture(params=["reachable", "unreachable"])
def reachable(request, gpu, monkeypatch):
    """Whether a card can reach device memory. On a real GPU that is not known."""
    if not isinstance(gpu, StandIn):
        return None
    if request.param == "reachable":
        monkeypatch.setenv("CUDA_STAND_IN_PEER", "1")
    return request.param == "reachable"


@contextlib.contextmanager
def unreachable(stand_in, *places):
    """Meanwhile, memory of "devices" or of "the host" registers, and every access to it fails."""
    with contextlib.ExitStack() as faults:
        for place in places:
            faults.enter_context(stand_in.counters.failing(f"reach of {place}"))
        yield


def test_registered_tensors_move_directly_or_else_through_the_ring(start, gpu, reachable):
    content = noise(SIZE)
    source, target, small = gpu.upload(content), gpu.zeros(SIZE), gpu.zeros(100)
    with Client(
        start("gpu.capacity = '8MiB'\ndram.capacity = '32MiB'").address,
        transport="rdma",
        timeout=WAIT,
    ) as client:
        client.register(source)
        client.register(target)
        client.put("a", source)
        assert client.batch_get_into(["a"], [target]) == [Status.OK]
        assert (gpu.read(target), tiers(client, "a")) == (raw(content), "g")
        stats = client.stats()
        assert stats["rdma_bytes"] == 2 * SIZE
        print(f"{stats['rdma_staged_bytes']} of {2 * SIZE} bytes went through the ring")
        if reachable is not None:
            assert stats["rdma_staged_bytes"] == (0 if reachable else 2 * SIZE)
            assert gpu.counters["cuMemGetHandleForAddressRange"] > 0
        client.put("b", source[:100])
        client.batch_get_into(["b"], [small])
        assert gpu.read(small) == raw(content[:100])
        assert gpu.read(client.get("a", device="cuda")) == raw(content)


def test_memory_that_was_mapped_anew_goes_through_the_ring(start, stand_in, monkeypatch):
    monkeypatch.setenv("CUDA_STAND_IN_PEER", "1")
    source = stand_in.noise(SMALL)
    with Client(start("dram.capacity = '8MiB'").address, transport="rdma", timeout=WAIT) as client:
        client.register(source)
        client.put("a", source)
        assert client.stats()["rdma_staged_bytes"] == 0
        with stand_in.counters.failing("same mapping"):
            client.put("b", source)
        assert client.stats()["rdma_staged_bytes"] == SMALL
        assert raw(client.get("b")) == stand_in.read(source)


def test_managed_memory_goes_through_the_ring(start, stand_in, monkeypatch):
    monkeypatch.setenv("CUDA_STAND_IN_PEER", "1")
    source = stand_in.noise(SIZE)
    with Client(start("dram.capacity = '8MiB'").address, transport="rdma", timeout=WAIT) as client:
        with stand_in.counters.failing("unmanaged"):
            client.register(source)
            client.put("a", source)
        assert client.stats()["rdma_staged_bytes"] == SIZE
        assert raw(client.get("a")) == stand_in.read(source)


def test_an_error_fails_only_its_key(start, stand_in):
    tensors = [stand_in.noise(100_000, seed=seed) for seed in range(3)]
    expected = [Status.OK, Status.UNAVAILABLE, Status.OK]
    with Client(start("dram.capacity = '8MiB'").address, transport="rdma", timeout=WAIT) as client:
        with stand_in.poisoned(tensors[1]):
            assert client.batch_put(list("abc"), tensors, check=False) == expected
            assert client.batch_get_into(list("cca"), tensors, check=False) == expected
        assert stand_in.read(tensors[0]) == raw(noise(100_000, seed=2))


def test_agents_move_device_memory_directly_or_else_staged(gpu, reachable):
    source, target, back = gpu.noise(SIZE), gpu.zeros(SIZE), gpu.zeros(SIZE)
    with (
        Agent("a", transport="rdma", timeout=WAIT) as a,
        Agent("b", transport="rdma", timeout=WAIT) as b,
    ):
        remote, local = [b.register(target)], [a.register(source), a.register(back)]
        a.load(b.connection_info())
        copies = gpu.counters["copies"] if reachable is not None else 0
        a.write("b", local[:1], remote).wait(WAIT)
        a.read("b", local[1:], remote).wait(WAIT)
        assert gpu.read(back) == gpu.read(target) == gpu.read(source)
        if reachable is not None:
            assert (gpu.counters["copies"] == copies) == reachable


@pytest.mark.parametrize("first", ["put", "get"])
@pytest.mark.parametrize("failing", [["devices"], ["devices", "the host"]], ids=" and ".join)
def test_memory_that_registers_and_then_fails_takes_the_next_way(
    start, stand_in, monkeypatch, tmp_path_factory, failing, first
):
    monkeypatch.setenv("CUDA_STAND_IN_PEER", "1")
    source, target = stand_in.noise(SMALL), stand_in.zeros(SMALL)
    sockets = tmp_path_factory.mktemp("s")
    node = start(f"dram.capacity = '8MiB'\nnode.socket_dir = '{sockets}'")
    if first == "get":
        with Client(node.address) as client:
            client.put("a", source)
    shutil.rmtree(sockets)
    with unreachable(stand_in, *failing), Client(node.address, timeout=WAIT) as client:
        client.register(source)
        client.register(target)
        assert client.transport == "rdma"
        assert first == "get" or client.put("a", source) is Status.OK
        assert client.batch_get_into(["a"], [target]) == [Status.OK]
        assert stand_in.read(target) == stand_in.read(source)
        stats = client.stats()
        assert stats["rdma_failed_paths"] == len(failing)
        assert stats["rdma_staged_bytes"] == stats["rdma_bytes"]
        by_ring = failing == ["devices"]
        assert (client.transport, stats["rdma_bytes"] > 0) == (
            "rdma" if by_ring else "tcp",
            by_ring,
        )


@pytest.mark.parametrize(
    ("sides", "failing", "transport"),
    [
        ("cuda cpu", "devices", "rdma"),
        ("cpu cuda", "devices", "rdma"),
        ("cpu cpu", "the host", "tcp"),
    ],
)
def test_so_does_that_of_either_agent(stand_in, monkeypatch, sides, failing, transport):
    monkeypatch.setenv("CUDA_STAND_IN_PEER", "1")
    content = noise(SMALL)
    own, theirs = (stand_in.upload if side == "cuda" else torch.clone for side in sides.split())
    source, target = own(content), theirs(torch.zeros_like(content))
    with (
        unreachable(stand_in, failing),
        Agent("a", timeout=WAIT) as a,
        Agent("b", timeout=WAIT) as b,
    ):
        remote, local = [b.register(target)], [a.register(source)]
        assert a.transport_to(a.load(b.connection_info())) == "rdma"
        with stand_in.counters.changes() as change:
            a.write("b", local, remote).wait(WAIT)
            assert (change("copies") > 0) == ("cuda" in sides)
        assert (stand_in.read if target.is_cuda else raw)(target) == raw(content)
        assert a.transport_to("b") == transport


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["cache", "retained"])
def test_a_node_with_three_tiers_behaves_as_a_map(tmp_path, gpu, kind, seed):
    with Model(tmp_path, GPU + FILES, "rdma", kind, seed, DeviceMemory(gpu)) as model:
        model.run(STEPS // 4)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_node_above_a_bucket_behaves_as_a_map(tmp_path, s3, seed):
    check_above_a_bucket(tmp_path, s3, "rdma", seed, STEPS // 4)

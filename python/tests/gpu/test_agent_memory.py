"""CUDA memory in the transfer agent: between agents, and to and from files."""

import pytest
import torch
from devices import MIB, random_tensor, tensor_bytes

from tensortier import Agent, ArgumentError, Error, UnreachableError

TIMEOUT = 60
SIZE = 5 * MIB + 100


@pytest.fixture(params=["shm", "tcp", "quic"])
def pair(request):
    with Agent("a", transport=request.param) as a, Agent("b", transport=request.param) as b:
        a.load(b.connection_info())
        b.load(a.connection_info())
        yield a, b


@pytest.mark.parametrize("sides", ["cuda cuda", "cuda cpu", "cpu cuda"])
def test_reads_and_writes_reach_device_memory_on_either_side(pair, gpu, sides):
    a, b = pair
    content = random_tensor(SIZE)
    make = [gpu.upload if side == "cuda" else torch.clone for side in sides.split()]
    read = [gpu.read if side == "cuda" else tensor_bytes for side in sides.split()]
    source = make[0](content)
    back = make[0](torch.zeros_like(content))
    target = make[1](torch.zeros_like(content))
    remote = b.register(target)
    a.register(source)
    # The first 100 bytes go to the end.
    ranges = [remote.part(SIZE - 100, 100), remote.part(0, SIZE - 100)]
    a.write("b", [source[:100], source[100:]], ranges, b"done")
    assert b.notifications(TIMEOUT) == {"a": [b"done"]}
    assert read[1](target) == tensor_bytes(content.roll(-100))
    a.read("b", [a.register(back)], [remote]).wait(TIMEOUT)
    assert read[0](back) == tensor_bytes(content.roll(-100))


def test_two_agents_that_fill_each_others_staging_ring_both_finish(pair, gpu):
    tensors = [[gpu.random_tensor(4 * MIB, seed=side), gpu.zeros(20, 4 * MIB)] for side in (0, 1)]
    ranges = [list(map(agent.register, own)) for agent, own in zip(pair, tensors, strict=True)]
    handles = [
        pair[side].write(
            "ba"[side], ranges[side][:1], [ranges[1 - side][1].part(row * 4 * MIB, 4 * MIB)]
        )
        for row in range(20)
        for side in (0, 1)
    ]
    for handle in handles:
        handle.wait(TIMEOUT)
    for side in 0, 1:
        assert gpu.read(tensors[side][1]) == 20 * gpu.read(tensors[1 - side][0])


@pytest.mark.parametrize("as_range", [False, True])
def test_a_transfer_waits_for_the_callers_stream(pair, gpu, as_range):
    a, b = pair
    source = gpu.random_tensor(MIB)
    value = gpu.zeros(MIB)
    target = bytearray(MIB)
    local = a.register(value)
    remote = b.register(target)
    with torch.cuda.stream(torch.cuda.Stream()):
        gpu.write_later(value, source, 0.05)
        a.write("b", [local if as_range else value], [remote]).wait(TIMEOUT)
        assert target == gpu.read(source)


def round_trip_through_file(gpu, path, size):
    content = random_tensor(size)
    target = gpu.zeros(size + 2)
    header = bytearray(7)
    with Agent("files") as agent:
        local = [agent.register(b"header:"), agent.register(gpu.upload(content))]
        agent.write(path, local, [(0, 7), (7, size)]).wait(TIMEOUT)
        assert path.read_bytes() == b"header:" + tensor_bytes(content)
        local = [agent.register(target).part(1, size), agent.register(header)]
        agent.read(path, local, [(7, size), (0, 7)]).wait(TIMEOUT)
        assert (header, gpu.read(target)) == (b"header:", b"\0" + tensor_bytes(content) + b"\0")
        with pytest.raises(ArgumentError, match="past the end"):
            agent.read(path, local[:1], [(8, size)]).wait(TIMEOUT)


@pytest.mark.parametrize("size", [100, SIZE, 40 * MIB])
def test_an_agent_moves_bytes_between_files_and_the_gpu(gpu, tmp_path, size):
    round_trip_through_file(gpu, tmp_path / "file", size)


@pytest.mark.parametrize("failing", ["nothing", "cuFileHandleRegister", "cuFileRead"])
def test_file_transfers_use_cufile_or_else_pinned_memory(mock_gpu, tmp_path, failing):
    with mock_gpu.counters.failing(failing), mock_gpu.counters.changes() as change:
        round_trip_through_file(mock_gpu, tmp_path / "file", SIZE)
        direct = SIZE * (failing == "nothing")
        assert (change("file bytes to device"), change("bytes to device")) == (
            direct,
            SIZE - direct,
        )
        assert change("pageable bytes") == 0


@pytest.mark.parametrize(("offset", "size"), [(4096, MIB), (100, MIB), (4096, MIB + 100)])
def test_cufile_writes_only_whole_blocks(mock_gpu, tmp_path, offset, size):
    path = tmp_path / "file"
    source = mock_gpu.random_tensor(size)
    with Agent("a") as agent, mock_gpu.counters.changes() as change:
        agent.write(path, [agent.register(source)], [(offset, size)]).wait(TIMEOUT)
        assert change("file bytes from device") == size * ((offset | size) % 4096 == 0)
    assert path.read_bytes() == bytes(offset) + mock_gpu.read(source)


def test_a_cuda_error_fails_its_transfer_and_holds_back_its_notification(pair, mock_gpu):
    a, b = pair
    source = mock_gpu.random_tensor(MIB)
    target = mock_gpu.zeros(MIB)
    local = [a.register(source)]
    remote = [b.register(target)]
    with mock_gpu.poisoned(source), pytest.raises(Error, match="CUDA_ERROR_ECC"):
        a.write("b", local, remote, b"first").wait(TIMEOUT)
    with mock_gpu.poisoned(target), pytest.raises(UnreachableError):
        a.write("b", local, remote, b"second").wait(TIMEOUT)
    a.write("b", local, remote, b"third").wait(TIMEOUT)
    assert b.notifications() == {"a": [b"third"]}
    assert mock_gpu.read(target) == mock_gpu.read(source)

"""The transfer agent, with host memory and files."""

import logging
import mmap
import multiprocessing
import os

import numpy as np
import pytest

from tensortier import Agent, ArgumentError, Client, Error, RefusedError, UnreachableError

TIMEOUT = 60


@pytest.fixture(params=["shm", "tcp", "tls", "quic"])
def pair(request):
    with Agent("a", transport=request.param) as a, Agent("b", transport=request.param) as b:
        assert (a.load(b.connection_info()), b.load(a.connection_info())) == ("b", "a")
        assert a.transport_to("b") == request.param
        yield a, b


def decode(pipe):
    with Agent("decode") as agent:
        cache = np.zeros((4, 1 << 16), np.float32)
        pipe.send((agent.connection_info(), agent.register(cache)))
        pipe.send((agent.notifications(TIMEOUT), cache.sum(axis=1).tolist()))
        pipe.recv()


def test_prefill_writes_blocks_into_another_process():
    import torch

    context = multiprocessing.get_context("spawn")
    parent_end, child_end = context.Pipe()
    process = context.Process(target=decode, args=(child_end,), daemon=True)
    process.start()
    info, remote = parent_end.recv()
    blocks = torch.ones(2, 1 << 16)
    size = 4 << 16
    blocks[1] = 2
    with Agent("prefill") as agent:
        agent.register(blocks)
        ranges = [remote.part(3 * size, size), remote.part(0, size)]
        assert agent.is_registered(agent.load(info), ranges)
        assert agent.transport_to("decode") == "shm"
        agent.write("decode", list(blocks), ranges, b"request\0 7").wait(TIMEOUT)
        assert parent_end.recv() == ({"prefill": [b"request\0 7"]}, [2 << 16, 0, 0, 1 << 16])
        process.kill()
        process.join()
        with pytest.raises(UnreachableError, match='agent "decode"'):
            agent.read("decode", [blocks[0]], ranges[:1]).wait(TIMEOUT)


def test_reads_take_ranges_and_read_only_memory_is_only_read(pair):
    a, b = pair
    source = os.urandom(1000)
    target = bytearray(1000)
    remote = b.register(source)
    local = a.register(target)
    ranges = [remote.part(0, 10), (remote.address + 10, 990)]
    a.read("b", [local.part(0, 10), memoryview(target)[10:]], ranges).wait(TIMEOUT)
    assert target == source
    with pytest.raises(ArgumentError, match="read-only"):
        a.write("b", [target], [remote]).wait(TIMEOUT)
    with pytest.raises(BufferError):
        target.clear()
    a.deregister(target)
    target.clear()


@pytest.mark.parametrize("block_bytes", [64, 1 << 20])
def test_prepared_transfers_pick_blocks_of_memory_registered_by_address(pair, block_bytes):
    a, b = pair
    own = np.frombuffer(bytearray(os.urandom(4 * block_bytes)), np.uint8).reshape(4, -1)
    theirs = np.zeros((6, block_bytes), np.uint8)

    def blocks(agent, array):
        whole = agent.register((array.ctypes.data, array.nbytes))
        return [whole.part(at, block_bytes) for at in range(0, array.nbytes, block_bytes)]

    prepared = a.prepare("b", blocks(a, own), blocks(b, theirs))
    prepared.write([3, 0], np.array([1, 5]), b"first").wait(TIMEOUT)
    assert np.array_equal(theirs[[1, 5]], own[[3, 0]]) and not theirs[[0, 2, 3, 4]].any()
    assert b.notifications() == {"a": [b"first"]}
    prepared.read(remote=range(2, 6)).wait(TIMEOUT)
    assert np.array_equal(own, theirs[2:])

    b.deregister((theirs.ctypes.data, theirs.nbytes))
    with pytest.raises(ArgumentError, match="outside registered memory"):
        prepared.write([0], [0]).wait(TIMEOUT)


def test_memory_that_is_mapped_read_only_is_only_read_when_given_by_address(pair):
    a, b = pair
    with mmap.mmap(-1, 4096, prot=mmap.PROT_READ) as mapping:
        remote = b.register((np.frombuffer(mapping, np.uint8).ctypes.data, 4096))
        local = bytearray(b"x" * 4096)
        a.register(local)
        with pytest.raises(ArgumentError, match="read-only"):
            a.write("b", [local], [remote]).wait(TIMEOUT)
        a.read("b", [local], [remote]).wait(TIMEOUT)
        b.deregister(remote)
    assert local == bytes(4096)


@pytest.mark.parametrize("encrypted", ["tls", "quic"])
def test_an_encrypting_agent_is_never_reached_in_plain_text(encrypted):
    with Agent("b", transport=encrypted) as b, Agent("a") as a, Agent("c", transport="tcp") as c:
        assert a.transport_to(a.load(b.connection_info())) == "tls"
        a.notify("b", b"secret").wait(TIMEOUT)
        assert b.notifications() == {"a": [b"secret"]}
        with pytest.raises(RefusedError, match="refuses plain text"):
            c.load(b.connection_info())


def test_notifications_go_both_ways(pair):
    a, b = pair
    assert a.notifications() == {}
    for sender, receiver in (a, b), (b, a):
        messages = [b"", bytes(range(256)), b"last"]
        [sender.notify(receiver.name, message) for message in messages][-1].wait(TIMEOUT)
        assert receiver.notifications() == {sender.name: messages}


def test_files_take_any_size(tmp_path):
    memory = bytearray(os.urandom(100) + bytes(100))
    path = tmp_path / "block"
    with Agent("a") as agent:
        whole = agent.register(memory)
        agent.write(path, [whole.part(0, 100)], [(7, 100)]).wait(TIMEOUT)
        agent.read(path, [whole.part(100, 100)], [(7, 100)]).wait(TIMEOUT)
        with pytest.raises(Error, match="No such file"):
            agent.read(tmp_path / "missing", [whole], [(0, 200)]).wait(TIMEOUT)
    assert memory[:100] == memory[100:] == path.read_bytes()[7:]
    memory.clear()


def test_wrong_arguments_name_their_cause(pair):
    a, _ = pair
    memory = np.zeros((8, 8), np.uint8)
    whole = a.register(memory)
    for call, cause in [
        (lambda: Agent(""), "name"),
        (lambda: Agent(7), "name"),
        (lambda: Agent("n" * 256), "name"),
        (lambda: a.notify("b", bytes((64 << 10) + 1)), "65536"),
        (lambda: a.is_registered("b", [(0, 8)] * ((1 << 20) + 1)), "1048576"),
        (lambda: Agent("c", "0.0.0.0:0"), "advertise"),
        (lambda: Agent("c", "tcp://x"), "listen"),
        (lambda: Agent("c", transport="ucx"), "ucx"),
        (lambda: a.register(memory, device="cpu"), "only for an address"),
        (lambda: a.register((whole.address, 8), device="gpu"), '"cpu" or "cuda"'),
        (lambda: a.register((0, 8)), "not all in this process"),
        (lambda: a.register((2**64 - 1, 8)), "not all in this process"),
        (lambda: a.prepare("b", [whole], [whole]).read([1], [0]), "1 is no index"),
        (lambda: a.prepare("b", [whole], [whole]).read([0], [-1]), "-1 is no index"),
        (lambda: Agent("c", rdma_devices="a:b"), "rdma_devices"),
        (lambda: a.prepare("b", [whole], [whole]).read(np.array([False])), "False is no index"),
        (lambda: a.prepare("b", [whole], [whole]).read([np.False_]), "is no index"),
        (lambda: a.prepare("b", [whole], [whole]).read({0}), "no set"),
        (lambda: a.prepare("b", [memory[:, 0]], [whole]), "not contiguous"),
        (lambda: a.register((whole.address, 8, 0, "")), "two numbers"),
        (lambda: a.load(b"junk"), "connection info"),
        (lambda: a.load("text"), "must be bytes"),
        (lambda: a.register(memory.T), "not contiguous"),
        (lambda: a.deregister(memory[1]), "not registered"),
        (lambda: a.read("b", [memory[:, 0]], [(0, 8)]), "index 0: it is not contiguous"),
        (lambda: a.read("b", [whole], [(-1, 64)]), "two numbers"),
        (lambda: a.read("b", [bytearray(8)], [(0, 8)]), "outside registered memory"),
        (lambda: a.read("c", [whole], [whole]), "not loaded"),
        (lambda: a.notify("b", "text"), "must be bytes"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            call()
    a.close()
    with pytest.raises(Error, match="closed"):
        a.register(memory)


def test_a_missing_device_is_refused_or_logged(own_node, caplog):
    with pytest.raises(RefusedError, match="RDMA"):
        Client(own_node.address, transport="rdma", rdma_devices="absent")
    with (
        caplog.at_level(logging.INFO, "tensortier"),
        Agent("a", rdma_devices=["absent"]) as agent,
        Agent("b", transport="tcp") as other,  # as on another host, it offers no shared memory
    ):
        assert agent.transport_to(agent.load(other.connection_info())) == "tcp"
    assert caplog.text.count("using TCP, not RDMA") == 1

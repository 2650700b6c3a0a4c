"""A node frees pages that a client's GPU was copying only once the copy has surely stopped."""

import contextlib
import os
import subprocess
import sys

import nodes
import pytest
from devices import MIB, Counters, tensor_bytes
from nodes import eventually

from tensortier import Client, Status

# This client does not import torch, so it starts quickly. Its copy of the value waits for as long
# as the fault "stalled copies" is injected.
CLIENT = """
import contextlib, ctypes, os, socket, struct, sys, tensortier

address, call, *options = sys.argv[1:]
if "no pidfd" in options:
    # A seccomp filter: pidfd_open returns ENOSYS, and all other calls are allowed.
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 434), (6, 0, 0, 0x50026), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(38, 1, 0, 0, 0) == 0
    assert prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0

driver, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
driver.cuInit(0)
driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
driver.cuCtxPushCurrent_v2(context)
driver.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(1 << 20))

class Array:
    __cuda_array_interface__ = {"shape": [1 << 20], "typestr": "|u1", "data": (memory.value, False)}

client = tensortier.Client(address, transport="shm")
print(flush=True)
input()
handle = getattr(client, call)(["k"], [Array()])
if input() == "wait":
    print(handle.wait()[0].name, flush=True)
else:
    # Close every connection. The kernel may do that to a killed process before the driver has
    # stopped its copies.
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as copy:
            if copy.getpeername():
                os.dup2(0, fd)
input()
"""


@contextlib.contextmanager
def client_process(node, *arguments):
    """Yield a connected client process and its counters. Each line of input starts a step."""
    command = [sys.executable, "-c", CLIENT, node.address, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with nodes.running(command, **pipes) as process:
        assert process.stdout.readline() == "\n"
        yield process, Counters(process.pid)


@pytest.fixture(params=["one pid namespace", "two pid namespaces"])
def small_node(request, start, monkeypatch):
    """A node with room for one value. In its own pid namespace, it sees pid 0 for each client."""
    if request.param == "two pid namespaces":
        unshare_pid = [
            "unshare",
            *["--map-current-user"] * bool(os.geteuid()),
            "--pid",
            "--kill-child",
        ]
        if subprocess.run([*unshare_pid, "true"]).returncode:
            pytest.skip("this user cannot make a pid namespace")
        monkeypatch.setattr(nodes, "DIE_WITH_PARENT", nodes.DIE_WITH_PARENT + unshare_pid)
    return start("dram.capacity = '1MiB'")


@pytest.mark.parametrize("call", ["submit_put", "submit_get_into"])
def test_pages_are_held_until_the_process_has_exited(mock_gpu, small_node, call, request):
    if call == "submit_get_into":
        with Client(small_node.address) as client:
            client.put("k", bytes(MIB))
    with client_process(small_node, call) as (process, counters):
        counters.fail("stalled copies")
        print(file=process.stdin)
        eventually(lambda: counters["stalled copies"])
        print("close", file=process.stdin)
        eventually(lambda: small_node.stats()["clients"] == 0)
        # One case waits for longer, to show that the node does not free the pages on a timer.
        timeout = 3 if request.node.callspec.id == "one pid namespace-submit_put" else 0.25
        with Client(small_node.address, timeout=timeout) as client:
            for _ in range(2):
                assert client.put("next", bytes(MIB), check=False) in (Status.TIMEOUT, Status.FULL)
    with Client(small_node.address) as client:
        eventually(lambda: client.put("next", bytes(MIB), check=False) is Status.OK)


@pytest.mark.parametrize("call", ["put", "get"])
def test_a_client_that_keeps_running_releases_its_pages(mock_gpu, start, call):
    node = start("dram.capacity = '1MiB'")
    tensor = mock_gpu.random_tensor(MIB)
    with Client(node.address) as client:
        if call == "get":
            client.put("k", tensor)
        # A failed copy closes the client's stream while the node has pages exposed to it.
        with mock_gpu.poisoned(tensor):
            batch = client.batch_put if call == "put" else client.batch_get_into
            assert batch(["k"], [tensor], check=False) == [Status.UNAVAILABLE]
    with Client(node.address) as client:
        assert client.put("next", bytes(MIB)) is Status.OK


def test_without_a_pidfd_no_gpu_copies_the_pages_of_the_node(mock_gpu, start):
    node = start("gpu.capacity = '8MiB'\ndram.capacity = '8MiB'")
    with client_process(node, "submit_put", "no pidfd") as (process, counters):
        print("\nwait", file=process.stdin)
        assert process.stdout.readline() == "OK\n"
        # Only the staging ring is pinned.
        assert (counters["imports"], counters["pinnings"], counters["pageable bytes"]) == (0, 1, 0)
    with Client(node.address) as client:
        assert client.get("k").tobytes() == tensor_bytes(mock_gpu.pinned(MIB))

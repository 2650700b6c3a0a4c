"""A call waits for the work on the caller's CUDA stream, and ends its own before it returns."""

import os
import subprocess
import sys

import pytest
import torch
from devices import MIB, DlpackArray, InterfaceArray, random_tensor, tensor_bytes

from tensortier import CancelledError, Client, Status

SLOW = 0.05


@pytest.fixture(params=["default", "side"])
def stream(request, gpu):
    stream = torch.cuda.Stream() if request.param == "side" else torch.cuda.current_stream()
    with torch.cuda.stream(stream):
        yield
        torch.cuda.synchronize()


def test_a_put_waits_for_the_kernel_that_makes_its_value(client, gpu, stream):
    content = random_tensor(64, 1024)
    source = gpu.upload(content)
    forms = {
        "tensor": (lambda tensor: tensor, content),
        "transposed": (lambda tensor: tensor.T, content.T),
        "interface": (lambda tensor: InterfaceArray(tensor, "|u1"), content),
        "dlpack": (lambda tensor: DlpackArray(gpu, tensor), content),
    }
    for name, (form, expected) in forms.items():
        value = gpu.zeros(64, 1024)
        gpu.write_later(value, source, SLOW)
        client.put(name, form(value))
        assert gpu.read(client.get(name, device="cuda")) == tensor_bytes(expected), name


def test_a_get_waits_for_the_kernel_that_still_uses_its_buffer(client, gpu, stream):
    client.put("new", random_tensor(MIB, seed=1))
    buffer = gpu.random_tensor(MIB, seed=2)
    saved = gpu.zeros(MIB)
    gpu.write_later(saved, buffer, SLOW)
    client.batch_get_into(["new"], [buffer])
    assert gpu.read(saved) == tensor_bytes(random_tensor(MIB, seed=2))
    assert gpu.read(buffer) == tensor_bytes(random_tensor(MIB, seed=1))


@pytest.mark.parametrize("device", [0, 1])
def test_a_get_waits_for_the_kernel_that_used_the_memory_that_it_allocates(
    node, namespace, gpu, monkeypatch, device
):
    if device >= torch.cuda.device_count():
        pytest.skip("it needs two GPUs")
    source = gpu.random_tensor(MIB, seed=0, device=device)
    value = gpu.random_tensor(MIB, seed=1, device=device)
    junk = gpu.random_tensor(MIB, seed=2, device=device)
    empty = torch.empty

    def recycled(*shape, **options):
        tensor = empty(*shape, **options)
        gpu.write_later(tensor, junk, SLOW)
        return tensor

    with Client(node.address, namespace) as client, torch.cuda.stream(torch.cuda.Stream(device)):
        gpu.write_later(value, source, SLOW)
        client.put("k", value)
        monkeypatch.setattr(torch, "empty", recycled)
        assert gpu.read(client.get("k", device=f"cuda:{device}")) == tensor_bytes(
            random_tensor(MIB, seed=0)
        )


def test_a_call_waits_for_no_other_stream_and_a_deadline_bounds_its_wait(node, namespace, gpu):
    source = gpu.random_tensor(MIB)
    late = gpu.zeros(MIB)
    early = gpu.zeros(MIB)
    busy = torch.cuda.Stream()
    with Client(node.address, namespace) as client:
        # The first call pins the arena, which may wait for the whole device, so it comes first.
        client.put("k", source)
        with torch.cuda.stream(busy):
            gpu.write_later(late, source, 2)
            waiting = client.submit_get_into(["k"], [early])
            assert (
                client.put("late", late.reshape(1024, -1).T, check=False, deadline=SLOW)
                is Status.TIMEOUT
            )
            assert client.batch_get_into(["k"], [early], check=False, deadline=SLOW) == [
                Status.TIMEOUT
            ]
        with torch.cuda.stream(torch.cuda.Stream()):
            assert gpu.read(client.get("k", device="cuda")) == gpu.read(source)
        assert not waiting.done()
        waiting.cancel()
        with pytest.raises(CancelledError):
            waiting.wait()
        with torch.cuda.stream(busy):
            assert not any(gpu.read(early))
        assert client.batch_exists(["late"]) == [False]


def test_a_cancelled_call_has_released_its_device_buffer(client, node, gpu):
    client.put("k", gpu.random_tensor(70 * MIB))
    buffer = gpu.zeros(70 * MIB)
    zeros = gpu.zeros(70 * MIB)
    for spins in range(0, 4000, 500):
        handle = client.submit_get_into(["k"], [buffer])
        any(handle.done() for _ in range(spins * 10))
        handle.cancel()
        gpu.write_later(buffer, zeros, 0)
        assert gpu.read(buffer).count(0) == 70 * MIB


@pytest.mark.parametrize(
    ("wait", "test"),
    [
        ("cuEventSynchronize", test_a_put_waits_for_the_kernel_that_makes_its_value),
        ("cuEventSynchronize", test_a_get_waits_for_the_kernel_that_still_uses_its_buffer),
        ("cuStreamSynchronize", test_a_get_waits_for_the_kernel_that_still_uses_its_buffer),
    ],
    ids=lambda part: getattr(part, "__name__", part)[:20],
)
def test_the_suite_fails_without_a_wait(mock_gpu, wait, test):
    """The mock skips the wait, which has the same effect as removing it from the code."""
    case = "dram-tcp, unverified-side"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-v",
        "-p",
        "no:cacheprovider",
        f"{__file__}::{test.__name__}[{case}]",
    ]
    # A failure must be reported in good time under CI too.
    environment = {**os.environ, "CUDA_MOCK_SKIP": wait, "CI": "true"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode != 0 and f"[{case}] FAILED" in run.stdout, run.stdout + run.stderr

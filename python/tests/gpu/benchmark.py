"""Compares gets into CUDA memory with a plain copy of as many bytes, in the same run."""

import argparse
import statistics
import sys
import time

import pytest
import torch
from devices import MIB, MockCuda, open_gpu, random_tensor, tensor_bytes
from nodes import Node

from tensortier import Client

KIB = 1 << 10
# Each case has a name, a tier, a value size, a segment size, and the target for the ratio of the
# gets' rate to the plain copy's.
CASES = [
    ("DRAM, 1 MiB values", "dram", MIB, MIB, 0.9),
    ("DRAM, 32 MiB values", "dram", 32 * MIB, 32 * MIB, 0.9),
    ("DRAM, 2 MiB values in 64 KiB segments", "dram", 2 * MIB, 64 * KIB, 0.7),
    ("GPU tier, 32 MiB values", "gpu", 32 * MIB, 32 * MIB, 0.8),
]


def seconds(work):
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(gpu, client, tier, size, segment, total, rounds):
    """Alternate the gets and the plain copy, and return the median rate of each in GB/s."""
    keys = [str(index) for index in range(total // size)]
    content = random_tensor(size)
    value = gpu.upload(content) if tier == "gpu" else content
    client.batch_put(keys, [value] * len(keys))
    # As in a paged KV cache, a value has one page in each layer.
    cache = gpu.zeros(size // segment, len(keys), segment)
    buffers = [cache[:, page] for page in range(len(keys))]
    source = gpu.zeros(total) if tier == "gpu" else gpu.pinned(total)
    target = gpu.zeros(total)
    calls = (lambda: client.batch_get_into(keys, buffers)), (lambda: gpu.copy(target, source))
    times = [[seconds(call) for call in calls] for _ in range(1 + rounds)][1:]
    assert {stat.tier for stat in client.batch_stat(keys)} == {tier}
    assert all(gpu.read(buffer) == tensor_bytes(content) for buffer in buffers)
    client.clear()
    return [total / statistics.median(column) / 1e9 for column in zip(*times, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    with open_gpu() as gpu, pytest.MonkeyPatch.context() as monkeypatch:
        gpu.patch(monkeypatch)
        is_real = not isinstance(gpu, MockCuda)
        is_timed = is_real and not parser.parse_args().quick
        total, rounds = (1024 * MIB, 15) if is_timed else (32 * MIB, 1)
        device = torch.cuda.get_device_name() if is_real else "the mock"
        print(f"{device}, batches of {total // MIB} MiB, the median of {rounds}")
        if not is_timed:
            print("These figures mean nothing: the run only shows that the benchmark works.")
        print("| Case | Gets, GB/s | Plain copy, GB/s | Ratio | Target |\n|---|---|---|---|---|")
        missed = False
        for name, tier, size, segment, target in CASES:
            settings = {"TENSORTIER_GPU_CAPACITY": str(4 * total)} if tier == "gpu" else {}
            with (
                Node("--dram", str(4 * total), environment=settings) as node,
                Client(node.address) as client,
            ):
                ours, plain = measure(gpu, client, tier, size, segment, total, rounds)
            missed |= is_timed and ours < target * plain
            print(f"| {name} | {ours:.1f} | {plain:.1f} | {ours / plain:.2f} | {target} |")
    return "a target was missed" if missed else 0


if __name__ == "__main__":
    sys.exit(main())

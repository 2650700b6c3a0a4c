"""Structures whose leaves are in CUDA memory."""

import torch
from devices import MockTensor, random_tensor, tensor_bytes

from tensortier import Status


def test_leaves_cross_between_host_and_device(client, gpu, monkeypatch):
    # A get to the device reads the header with `tolist`, which a meta tensor lacks.
    monkeypatch.setattr(MockTensor, "tolist", lambda tensor: list(gpu.read(tensor)))
    weights = random_tensor(3, 500, dtype=torch.bfloat16)
    bias = random_tensor(7, dtype=torch.float64)
    client.put("k", {"weights": gpu.upload(weights), "rest": (bias, b"raw", 1)})
    assert tensor_bytes(client.get("k")["weights"]) == tensor_bytes(weights)

    got = client.get("k", device="cuda")
    leaves = [got["weights"], *got["rest"][:2]]
    assert [gpu.read(leaf) for leaf in leaves] == [*map(tensor_bytes, (weights, bias)), b"raw"]
    assert [leaf.dtype for leaf in leaves] == [torch.bfloat16, torch.float64, torch.uint8]
    assert all(leaf.is_cuda for leaf in leaves) and got["weights"].shape == (3, 500)

    on_device = gpu.upload(torch.zeros_like(bias))
    buffers = {"weights": torch.zeros_like(weights), "rest": (on_device, bytearray(3), 1)}
    assert client.batch_get_into(["k"], [buffers]) == [Status.OK]
    assert gpu.read(on_device) == tensor_bytes(bias)
    assert tensor_bytes(buffers["weights"]) == tensor_bytes(weights)

"""CUDA for adapters, which run on other threads than the code that makes and uses their tensors.

torch's current stream and current device belong to a thread, so theirs say nothing of the user's.
"""

from collections.abc import Iterable

import torch

from tensortier._errors import ArgumentError


def wait_for_devices(values: Iterable[object]) -> None:
    """Waits for all streams of the GPUs that hold these tensors. Other values are ignored."""
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)


def read_device(option: str, name: object) -> torch.device:
    try:
        return torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"{option} {name!r}: {error}") from error


def with_current_index(device: torch.device) -> torch.device:
    """Makes a bare "cuda" this thread's current GPU, so that other threads can use the same."""
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return device


def gpu_in_use() -> torch.device:
    """The GPU that this process has set or used, or of several the one with most of its memory."""
    indexes = range(torch.cuda.device_count())
    used = [index for index in indexes if torch._C._cuda_hasPrimaryContext(index)]
    # Libraries leave stray contexts on the first GPU, so a tie goes to a later one.
    return torch.device("cuda", max(reversed(used), key=torch.cuda.memory_reserved, default=0))

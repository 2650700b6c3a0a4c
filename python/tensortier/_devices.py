"""CUDA helpers for the adapters.

An adapter runs on other threads than the user's code that makes and uses its tensors. Torch's
current CUDA stream and current device belong to a thread, so an adapter cannot rely on either.
"""

from collections.abc import Iterable

import torch

from tensortier._errors import ArgumentError


def wait_for_devices(values: Iterable[object]) -> None:
    """Wait for all CUDA streams of the GPUs that hold these tensors. Ignore other values."""
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)


def read_device(option: str, name: object) -> torch.device:
    """Parse the value of a device option. Raises `ArgumentError`, which names `option`."""
    try:
        return torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"{option} {name!r}: {error}") from error


def with_current_index(device: torch.device) -> torch.device:
    """Resolve a bare "cuda" to this thread's current GPU, so that other threads use the same."""
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return device


def gpu_in_use() -> torch.device:
    """Return the GPU that this process has a context on, or GPU 0 if there is none.

    Of several, it is the one on which torch has reserved the most memory.
    """
    indexes = range(torch.cuda.device_count())
    used = [index for index in indexes if torch._C._cuda_hasPrimaryContext(index)]
    # Libraries leave stray contexts on the first GPU, so a tie goes to a later one.
    return torch.device("cuda", max(reversed(used), key=torch.cuda.memory_reserved, default=0))

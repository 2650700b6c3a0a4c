"""The calls into `torch.cuda` that the native module makes."""

import sys
from collections.abc import Sequence
from typing import Any

from tensortier._arrays import require, torch_dtype
from tensortier._errors import ArgumentError
from tensortier._interchange import LEGACY_STREAM


def current_stream(device: int) -> int:
    """Return the handle of torch's current CUDA stream, or without torch the default stream's."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_available():
        return LEGACY_STREAM
    return int(torch.cuda.current_stream(device).cuda_stream)


class DeviceHeap:
    """Allocates the result tensors of one `batch_get` on a GPU.

    It records the caller's current CUDA stream, because `allocate` may run on another thread.
    """

    def __init__(self, torch: Any, ordinal: int) -> None:
        self._torch = torch
        self._stream = torch.cuda.current_stream(ordinal)
        self.ordinal = ordinal
        self.stream = int(self._stream.cuda_stream)

    def allocate(self, sizes: Sequence[int]) -> list[tuple[Any, int]]:
        """Return a flat uint8 tensor and its address for each size."""
        torch = self._torch
        device = f"cuda:{self.ordinal}"
        # Without `torch.cuda.device`, leaving the CUDA stream's block would make GPU 0 current on
        # this thread, and create a context there.
        with torch.cuda.device(self.ordinal), torch.cuda.stream(self._stream):
            tensors = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
        return [(tensor, tensor.data_ptr()) for tensor in tensors]


def heap_for(device: object) -> DeviceHeap | None:
    """Return an allocator for the `device` argument of a get, or `None` if that is the CPU."""
    torch = require("torch")
    try:
        chosen = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device {device!r} is not a valid torch device") from error
    if chosen.type == "cpu":
        return None
    count = torch.cuda.device_count()
    if chosen.type != "cuda" or (chosen.index or 0) >= count:
        raise ArgumentError(
            f"device must be the CPU or one of torch's {count} CUDA devices, not {chosen}"
        )
    return DeviceHeap(torch, torch.cuda.current_device() if chosen.index is None else chosen.index)


def as_typed(flat: Any, dtype: str, shape: list[int]) -> Any:
    """View a flat uint8 tensor with the stored value's dtype and shape."""
    return flat.view(torch_dtype(dtype)).reshape(shape)

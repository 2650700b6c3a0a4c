"""Memory as plain bytes, for the adapters."""

import ctypes

import torch

from tensortier._arrays import is_wrapper, resolved


def view_at(address: int, size: int) -> memoryview:
    """Host memory that a framework names by its address. The view does not keep it alive."""
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def is_dense(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or is_wrapper(torch, value):
        return False
    return value.layout is torch.strided and not (value.is_nested or value.is_quantized)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's items in order, on its device. It is a view if the tensor is contiguous."""
    if not tensor.numel():
        return torch.empty(0, dtype=torch.uint8, device=tensor.device)
    items = resolved(tensor).contiguous()
    # A lone item counts as contiguous whatever its stride.
    return items.as_strided((items.numel(),), (1,)).view(torch.uint8)


def tensor_of(content: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Undoes `bytes_of`, without a copy."""
    if not content.numel():
        return torch.empty(shape, dtype=dtype, device=content.device)
    return content.view(dtype).view(shape)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str | None) -> torch.dtype | None:
    dtype = vars(torch).get(name or "")
    return dtype if isinstance(dtype, torch.dtype) else None

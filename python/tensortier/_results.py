"""Gives fetched or viewed bytes the type that they were put with. The native module calls this."""

import ctypes
from typing import Any

from tensortier._arrays import as_ndarray, as_tensor, require
from tensortier._cuda import as_typed
from tensortier._structure_format import DTYPE_PREFIX
from tensortier._unpacking import unpack


def array_or_structure(content: bytearray, dtype: str, shape: list[int]) -> object:
    """Return the result of a get to the host, for a value that is not a tensor or plain bytes."""
    if dtype.startswith(DTYPE_PREFIX):
        return unpack(_Fetched(memoryview(content)), dtype)
    return as_ndarray(content, dtype, shape)


def on_device(flat: Any, dtype: str, shape: list[int]) -> object:
    """Return the result of a get to a GPU, given its bytes as a flat uint8 tensor."""
    if dtype.startswith(DTYPE_PREFIX):
        return unpack(_OnDevice(flat), dtype)
    return as_typed(flat, dtype, shape)


def typed_view(
    memory: memoryview, address: int, is_torch: bool, dtype: str, shape: list[int]
) -> object:
    """Return a read-only array, tensor or structure over `memory`, which starts at `address`."""
    content = _Viewed(memory, address)
    if dtype.startswith(DTYPE_PREFIX):
        return unpack(content, dtype)
    return content.typed(slice(0, content.size), is_torch, dtype, shape)


class _Fetched:
    """The `Content` of a get to the host."""

    device: object = "cpu"

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self.size = len(memory)

    def read(self, span: slice) -> bytes:
        return bytes(self._memory[span])

    def plain(self, span: slice) -> object:
        return self.read(span)

    def typed(self, span: slice, is_torch: bool, dtype: str, shape: list[int]) -> Any:
        return (as_tensor if is_torch else as_ndarray)(self._memory[span], dtype, shape)


class _Viewed(_Fetched):
    """The `Content` of a view. Each leaf keeps the view's memory alive."""

    def __init__(self, memory: memoryview, address: int) -> None:
        super().__init__(memory)
        self._address = address

    def plain(self, span: slice) -> object:
        return self._memory[span]

    def typed(self, span: slice, is_torch: bool, dtype: str, shape: list[int]) -> Any:
        if not is_torch:
            array = as_ndarray(self._memory[span], dtype, shape)
            # An empty array has memory of its own, and would be writable.
            array.flags.writeable = False
            return array
        require("torch")
        from tensortier._read_only import ReadOnlyTensor

        # Torch warns of a read-only buffer, so it gets a writable one over the same bytes.
        size = span.stop - span.start
        writable: Any = (ctypes.c_char * size).from_address(self._address + span.start)
        writable.owner = self._memory
        return as_tensor(memoryview(writable), dtype, shape).as_subclass(ReadOnlyTensor)


class _OnDevice:
    """The `Content` of a get to a GPU, where every leaf is a tensor."""

    def __init__(self, flat: Any) -> None:
        self._flat = flat
        self.size: int = flat.numel()
        self.device: object = flat.device

    def read(self, span: slice) -> bytes:
        return bytes(self._flat[span].tolist())

    def plain(self, span: slice) -> object:
        return self._flat[span]

    def typed(self, span: slice, is_torch: bool, dtype: str, shape: list[int]) -> Any:
        return as_typed(self._flat[span], dtype, shape)

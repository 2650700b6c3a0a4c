"""Helps the native module to read torch's tensors, and to stop their storages from moving."""

import ctypes
from typing import NoReturn

import torch

# The resizable flag lies within this many bytes of the start of a `c10::StorageImpl`.
_SEARCHED_BYTES = 128
# The size of a `c10::TensorImpl`, whose last word has the dispatch keys.
_TENSOR_BYTES = 176
# In the order of the fields of `TensorAccess` in `torch.rs`.
_GETTERS = "dtype device_index dim sizes strides storage_offset storage_size data_ptr"


def find_resizable_flag() -> int | None:
    """Return the offset of the flag that allows a storage to be resized, or `None` if not found.

    Torch can clear the flag, as `Tensor.numpy` does, but has no way to set it again, and FSDP needs
    it set after a call. So the native module writes the flag directly. To find it, this function
    compares a resizable storage with a fixed one, and clears each candidate byte until
    `UntypedStorage.resizable` changes.
    """
    spare = torch.UntypedStorage(0, device="cpu")
    fixed = torch.frombuffer(bytearray(1), dtype=torch.uint8).untyped_storage()
    for offset in range(_SEARCHED_BYTES):
        byte = ctypes.c_uint8.from_address(spare._cdata + offset)
        if byte.value == 1 and ctypes.c_uint8.from_address(fixed._cdata + offset).value == 0:
            byte.value = 0
            is_flag = not spare.resizable()
            byte.value = 1
            if is_flag:
                return offset
    return None


def find_tensor_access() -> tuple[int, int, list[int]] | None:
    """Return the two offsets and the functions of `TensorAccess`, or `None` if any is not found.

    An offset is that of the one word which has the expected value in each of two tensors.
    """
    plain = torch.frombuffer(bytearray(4), dtype=torch.float32)
    tensors = plain, torch._neg_view(plain)

    def offset_of(expected: dict[int, int], size: int) -> int:
        (offset,) = (
            offset
            for offset in range(0, size, 8)
            if all(_word(start + offset) == word for start, word in expected.items())
        )
        return offset

    try:
        pointers = {id(tensor): tensor._cdata for tensor in tensors}
        keys = {it._cdata: torch._C._dispatch_keys(it).raw_repr() for it in tensors}
        library = ctypes.CDLL(torch._C.__file__)
        getters = [getattr(library, f"aoti_torch_get_{name}") for name in _GETTERS.split()]
        return (
            offset_of(pointers, torch.Tensor.__basicsize__),
            offset_of(keys, _TENSOR_BYTES),
            [_word(ctypes.addressof(getter)) for getter in getters],
        )
    except (AttributeError, OSError, ValueError):
        return None


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def refuse_to_move(*arguments: object, **options: object) -> NoReturn:
    """Replaces the methods that would move a storage's memory, while tensortier uses it."""
    raise RuntimeError(
        "this storage cannot be resized or moved to shared memory while tensortier uses it; "
        "wait for the call, or undo the registration"
    )

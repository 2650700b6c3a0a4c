"""Helps the native module to stop a torch storage from moving while a call uses its memory."""

import ctypes
from typing import NoReturn

import torch

# The resizable flag lies within this many bytes of the start of a `c10::StorageImpl`.
_SEARCHED_BYTES = 128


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


def refuse_to_move(*arguments: object, **options: object) -> NoReturn:
    """Replaces the methods that would move a storage's memory, while tensortier uses it."""
    raise RuntimeError(
        "this storage cannot be resized or moved to shared memory while tensortier uses it; "
        "wait for the call, or undo the registration"
    )

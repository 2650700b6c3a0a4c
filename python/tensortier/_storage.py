"""What the native module needs to keep the memory of a torch storage in place."""

import ctypes
from typing import NoReturn

import torch

# The flag lies within so many bytes of the start of a `c10::StorageImpl`.
_SEARCHED_BYTES = 128


def find_resizable_flag() -> int | None:
    """The offset of the flag that `UntypedStorage.resizable` reads and every resize obeys.

    torch can clear that flag, as `Tensor.numpy` does, but never sets it again, and FSDP needs it
    back after a call. So it is looked for in a spare storage, and torch confirms the place.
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
    raise RuntimeError(
        "this storage cannot be resized or moved to shared memory while tensortier uses it; "
        "wait for the call, or undo the registration"
    )

"""Describes the CUDA arrays of libraries other than torch, for the native module.

It reads `__cuda_array_interface__` where an array has it, and otherwise DLPack.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, TypeAlias

# The handle of CUDA's legacy default stream.
LEGACY_STREAM = 1
# Not a real handle: it means torch's current CUDA stream on the array's device.
TORCH_STREAM = -1


# The next three types are plain tuples for speed, since every array of a call needs them.

# Where a CUDA array is:
#   0. the device's index, or `None` to ask the driver, which then also checks the array's bounds;
#   1. the CUDA stream whose queued work must end before the array is touched, if there is one.
Gpu: TypeAlias = tuple[int | None, int | None]
# Where an array's items are:
#   0. the address of the first item;
#   1. the strides;
#   2. the unit of the strides, in bytes;
#   3. the size of an item, in bytes;
#   4. whether a get returns the value as a torch tensor;
#   5. whether the owner is a torch storage, in which case the address is an offset into it;
#   6. the GPU, or `None` for host memory.
Placement: TypeAlias = tuple[int, Sequence[int], int, int, bool, bool, Gpu | None]
# An array:
#   0. the object that keeps its memory alive;
#   1. the name of its dtype;
#   2. its shape;
#   3. its placement, or `None` if the owner's buffer protocol gives that.
Description: TypeAlias = tuple[object, str, Sequence[int], Placement | None]


def describe_foreign(value: Any, writing: bool, lasting: bool) -> Description | None:
    """Describe a CUDA array. Return `None` for anything else, which needs the buffer protocol.

    `writing` means that the call writes to the array, and `lasting` that the array is being
    registered. In both cases a copy of the array will not do. Raises `TypeError` for an array that
    cannot be used.
    """
    has_dlpack = hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__")
    try:
        return _describe_interface(value, value.__cuda_array_interface__, writing)
    except AttributeError:
        pass
    except (TypeError, RuntimeError):
        # The interface cannot express some dtypes, such as bfloat16, which DLPack can.
        if not has_dlpack:
            raise
    return _describe_dlpack(value, writing, lasting) if has_dlpack else None


def _row_major_strides(shape: Sequence[int], item_bytes: int) -> list[int]:
    strides = [item_bytes] * len(shape)
    for axis in reversed(range(1, len(shape))):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides


_TYPESTR_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


def _describe_interface(value: object, interface: dict[str, Any], writing: bool) -> Description:
    try:
        shape = interface["shape"]
        typestr = interface["typestr"]
        address, read_only = interface["data"]
        order = typestr[0]
        kind = typestr[1]
        item_bytes = int(typestr[2:])
    except (KeyError, IndexError, ValueError) as error:
        raise TypeError(f"its __cuda_array_interface__ is malformed: {error!r}") from None
    if interface.get("mask") is not None:
        raise TypeError("a masked array would lose its mask; pass its data and mask apart")
    if writing and read_only:
        raise TypeError("this array is read-only")
    if (order == ">" and item_bytes > 1) or (kind not in _TYPESTR_KINDS and kind != "b"):
        raise TypeError(f"a CUDA array of type {typestr!r} is not supported; view it as bytes")
    dtype = "bool" if kind == "b" else f"{_TYPESTR_KINDS[kind]}{8 * item_bytes}"
    strides = interface.get("strides") or _row_major_strides(shape, item_bytes)
    # Before version 3, the interface has no entry for the CUDA stream.
    stream = interface.get("stream") if interface.get("version", 0) >= 3 else LEGACY_STREAM
    if len(strides) != len(shape) or (stream is not None and stream <= 0):
        raise TypeError("its __cuda_array_interface__ has invalid strides or an invalid stream")
    return value, dtype, shape, (address or 0, strides, 1, item_bytes, False, False, (None, stream))


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

# DLPack's device types.
_CPU = 1
_CUDA = 2
_CUDA_HOST = 3
_CUDA_MANAGED = 13
# The flags of a versioned tensor.
_READ_ONLY = 1
_COPIED = 2
# DLPack's type codes that numpy has, and then by code and bits those that only torch has.
_NUMPY_CODES = {0: "int", 1: "uint", 2: "float", 5: "complex"}
_TORCH_DTYPES = {
    (4, 16): "bfloat16",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
    (14, 8): "float8_e8m0fnu",
}


def _dlpack_dtype(code: int, bits: int, lanes: int) -> str:
    if lanes == 1 and (code, bits) in _TORCH_DTYPES:
        return _TORCH_DTYPES[code, bits]
    if (code, bits, lanes) == (6, 8, 1):
        return "bool"
    if lanes == 1 and code in _NUMPY_CODES and bits in (8, 16, 32, 64, 128):
        return f"{_NUMPY_CODES[code]}{bits}"
    raise TypeError(f"DLPack type {code} of {bits} bits and {lanes} lanes is not supported")


def _describe_dlpack(value: Any, writing: bool, lasting: bool) -> Description | None:
    device_type = value.__dlpack_device__()[0]
    if device_type in (_CPU, _CUDA_HOST):
        return None
    if device_type not in (_CUDA, _CUDA_MANAGED):
        raise TypeError(f"this array is on DLPack device type {device_type}, not the CPU or CUDA")
    # The array's library makes the CUDA stream that is passed here wait for its own work.
    try:
        capsule = value.__dlpack__(stream=LEGACY_STREAM, max_version=(1, 0))
    except TypeError:
        capsule = value.__dlpack__(stream=LEGACY_STREAM)
    # The capsule is never marked as consumed, so its destructor releases the memory.
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        tensor = _DLTensor.from_address(pointer)
    elif (
        name == b"dltensor_versioned"
        and (versioned := _DLManagedTensorVersioned.from_address(pointer)).major == 1
    ):
        is_copy = versioned.flags & _COPIED
        if (writing and versioned.flags & _READ_ONLY) or (is_copy and (writing or lasting)):
            raise TypeError("this array is read-only, or exports only a copy of itself")
        tensor = versioned.tensor
    else:
        raise TypeError(f"its DLPack capsule ({name!r}) is used, or of an unknown version")
    dtype = _dlpack_dtype(tensor.code, tensor.bits, tensor.lanes)
    item_bytes = tensor.bits // 8
    shape = tensor.shape[: tensor.ndim]
    strides = tensor.strides[: tensor.ndim] if tensor.strides else _row_major_strides(shape, 1)
    address = tensor.data + tensor.byte_offset
    is_torch = dtype in _TORCH_DTYPES.values()
    placement = address, strides, item_bytes, item_bytes, is_torch, False, (None, LEGACY_STREAM)
    return capsule, dtype, shape, placement

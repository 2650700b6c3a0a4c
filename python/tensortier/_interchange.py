"""Arrays of other libraries, by `__cuda_array_interface__` or DLPack."""

import ctypes
from collections.abc import Sequence
from typing import Any, TypeAlias

LEGACY_STREAM = 1
# Stands for whichever stream is torch's current one on the device.
TORCH_STREAM = -1


# These are plain tuples, since one is made for every array of a call.
# A CUDA array's device, or `None` to ask the driver, which also checks its bounds; and the stream
# whose work so far must end before the array is touched.
Gpu: TypeAlias = tuple[int | None, int | None]
# The first item's address, the strides, the bytes that a stride of 1 is, an item's size, whether
# the value comes back as a torch tensor, whether the owner is a torch storage from whose start the
# address counts, and `None` in host memory.
Placement: TypeAlias = tuple[int, Sequence[int], int, int, bool, bool, Gpu | None]
# The memory's owner, the dtype's name, the shape and, for want of a buffer protocol, a placement.
Description: TypeAlias = tuple[object, str, Sequence[int], Placement | None]


def describe_foreign(value: Any, writing: bool, lasting: bool) -> Description | None:
    """`None` for what has neither interface, or should go by the buffer protocol."""
    has_dlpack = hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__")
    try:
        return _describe_interface(value, value.__cuda_array_interface__, writing)
    except AttributeError:
        pass
    except (TypeError, RuntimeError):
        # It has no way to say bfloat16, for one.
        if not has_dlpack:
            raise
    return _describe_dlpack(value, writing, lasting) if has_dlpack else None


def _row_major(shape: Sequence[int], item_bytes: int) -> list[int]:
    strides = [item_bytes] * len(shape)
    for axis in reversed(range(1, len(shape))):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides


_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


def _describe_interface(value: object, interface: dict[str, Any], writing: bool) -> Description:
    try:
        shape, typestr, (address, read_only) = (interface[k] for k in ("shape", "typestr", "data"))
        order, kind, item_bytes = typestr[0], typestr[1], int(typestr[2:])
    except (KeyError, IndexError, ValueError) as error:
        raise TypeError(f"its __cuda_array_interface__ is malformed: {error!r}") from None
    if interface.get("mask") is not None:
        raise TypeError("a masked array would lose its mask; pass its data and mask apart")
    if writing and read_only:
        raise TypeError("this array is read-only")
    if (order == ">" and item_bytes > 1) or (kind not in _KINDS and kind != "b"):
        raise TypeError(f"a CUDA array of type {typestr!r} is not supported; view it as bytes")
    dtype = "bool" if kind == "b" else f"{_KINDS[kind]}{8 * item_bytes}"
    strides = interface.get("strides") or _row_major(shape, item_bytes)
    # Before version 3 it named no stream.
    stream = interface.get("stream") if interface.get("version", 0) >= 3 else LEGACY_STREAM
    if len(strides) != len(shape) or (stream is not None and stream <= 0):
        raise TypeError("its __cuda_array_interface__ has invalid strides or an invalid stream")
    return value, dtype, shape, (address or 0, strides, 1, item_bytes, False, False, (None, stream))


class _Tensor(ctypes.Structure):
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


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY, _COPIED = 1, 2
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
    # The producer makes that stream wait for its own.
    try:
        capsule = value.__dlpack__(stream=LEGACY_STREAM, max_version=(1, 0))
    except TypeError:
        capsule = value.__dlpack__(stream=LEGACY_STREAM)
    # The capsule stays unconsumed, and so releases the memory when it is dropped.
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        tensor = _Tensor.from_address(pointer)
    elif (
        name == b"dltensor_versioned"
        and (versioned := _VersionedTensor.from_address(pointer)).major == 1
    ):
        is_copy = versioned.flags & _COPIED
        if (writing and versioned.flags & _READ_ONLY) or (is_copy and (writing or lasting)):
            raise TypeError("this array is read-only, or exports only a copy of itself")
        tensor = versioned.tensor
    else:
        raise TypeError(f"its DLPack capsule ({name!r}) is used, or of an unknown version")
    dtype, item_bytes = _dlpack_dtype(tensor.code, tensor.bits, tensor.lanes), tensor.bits // 8
    shape = tensor.shape[: tensor.ndim]
    strides = tensor.strides[: tensor.ndim] if tensor.strides else _row_major(shape, 1)
    address, is_torch = tensor.data + tensor.byte_offset, dtype in _TORCH_DTYPES.values()
    placement = address, strides, item_bytes, item_bytes, is_torch, False, (None, LEGACY_STREAM)
    return capsule, dtype, shape, placement

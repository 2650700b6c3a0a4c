"""Turns a structure into the segments of a put or of a get into it, without copying its leaves.

The native module calls `is_structure` and `pack`, and reports their errors as `ArgumentError`.
"""

import json
import math
import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

from tensortier._arrays import describe
from tensortier._structure_format import (
    ALIGNMENT,
    CONSTANTS,
    LENGTH_BYTES,
    MAPPINGS,
    MAX_HEADER_BYTES,
    SEQUENCES,
    check_limits,
    dtype_for,
    is_key,
)

# The value's dtype, and its segments, each with the path that an error names it by.
Packed: TypeAlias = tuple[str, list[tuple[str, object]]]

_CONTAINER_NAMES = {kind: name for name, kind in (SEQUENCES | MAPPINGS).items()}


def is_structure(value: object) -> bool:
    """Return whether the value is a structure. A list of leaves is their concatenation instead."""
    tensordict = sys.modules.get("tensordict")
    containers = (dict, tuple) if tensordict is None else (dict, tuple, tensordict.TensorDictBase)
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, containers) for item in items)


def pack(structure: object, writing: bool) -> Packed:
    """Return the dtype and the segments. `writing` means that the structure is a buffer."""
    packer = _Packer(writing)
    text = json.dumps(packer.item(structure, "", 0), separators=(",", ":")).encode()
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            f"its keys, constants and shapes take more than {MAX_HEADER_BYTES} bytes; "
            "pass long texts as bytes"
        )
    header = len(text).to_bytes(LENGTH_BYTES, "little") + text
    return dtype_for(header), _segments(header, packer.leaves)


def _segments(header: bytes, leaves: list[tuple[str, object, int]]) -> list[tuple[str, object]]:
    """The header and the padding are writable, since a get into the structure fills them too."""
    segments: list[tuple[str, object]] = [("header", bytearray(header))]
    end = len(header)
    for path, leaf, size in leaves:
        if padding := -end % ALIGNMENT:
            segments.append(("padding", bytearray(padding)))
        segments.append((path, leaf))
        end += padding + size
    return segments


class _Packer:
    """Describes one structure for its header, and collects each leaf with its path and size."""

    def __init__(self, writing: bool) -> None:
        self.leaves: list[tuple[str, object, int]] = []
        self._writing = writing
        self._items = 0
        # A program that has not imported tensordict cannot have made a TensorDict.
        self._tensordict = sys.modules.get("tensordict")

    def item(self, value: Any, path: str, depth: int) -> object:
        check_limits(depth, self._items)
        self._items += 1
        kind = type(value)
        if kind in CONSTANTS:
            return value
        name = _CONTAINER_NAMES.get(kind)
        if name in SEQUENCES:
            items = [self.item(item, f"{path}[{at}]", depth + 1) for at, item in enumerate(value)]
            return [name, items]
        if name in MAPPINGS:
            return [name, self._entries(value.items(), path, depth)]
        containers: tuple[type, ...] = (dict, tuple, list)
        if self._tensordict is not None:
            if kind is self._tensordict.TensorDict:
                entries = self._entries(value.items(), path, depth)
                has_device = value.device is not None
                return ["tensordict", entries, list(value.batch_size), value.names, has_device]
            if kind is self._tensordict.NonTensorData:
                return [
                    "non_tensor",
                    self.item(value.data, path, depth + 1),
                    list(value.batch_size),
                ]
            containers += (self._tensordict.TensorDictBase,)
        if isinstance(value, containers):
            advice = "convert it to a plain dict, tuple, list or TensorDict"
            raise _refusal(path, f"a {kind.__name__} would not come back as one; {advice}")
        return self._leaf(value, path)

    def _entries(self, entries: Iterable[tuple[object, object]], path: str, depth: int) -> object:
        described = []
        for key, value in entries:
            if not is_key(key):
                expected = "a key must be a str, a number of up to 64 bits, a bool or None"
                raise _refusal(path, f"{expected}, not this {type(key).__name__}")
            described.append([key, self.item(value, f"{path}[{key!r}]", depth + 1)])
        return described

    def _leaf(self, value: Any, path: str) -> object:
        try:
            description = describe(value, self._writing, False)
        except (TypeError, ValueError) as error:
            raise _refusal(path, error) from None
        if description is None:
            try:
                size = memoryview(value).nbytes
            except (TypeError, ValueError, BufferError) as error:
                expected = "bytes, an array, a tensor, a container, a str, a number, a bool or None"
                cause = f"expected {expected}, not {type(value).__name__} ({error})"
                raise _refusal(path, cause) from None
            self.leaves.append((path, value, size))
            return ["bytes", size]
        _, dtype, shape, placement = description
        item_bytes, is_torch = (value.itemsize, False) if placement is None else placement[3:5]
        size = item_bytes * math.prod(shape)
        self.leaves.append((path, value, size))
        return ["torch" if is_torch else "numpy", size, dtype, list(shape)]


def _refusal(path: str, cause: object) -> TypeError:
    return TypeError(f"item {path}: {cause}" if path else cause)

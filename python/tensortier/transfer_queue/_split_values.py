"""Joins the values that release 0.1.0 split, as it reads them from that release's checkpoints.

A large value's part 0 was a pickled `_Split`, and its bytes were in the parts from 1 on. Each of
those began with the id of its put.
"""

import io
import logging
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tensortier._memory import tensor_of

SPLIT_CLASS = "tensortier.transfer_queue._samples", "_Split"
# A pickled `_Split` names its class in these bytes, which follow the pickle's protocol and length.
SPLIT_MARK = b'\x8c"tensortier.transfer_queue._samples\x94\x8c\x06_Split\x94'
SPLIT_MARK_OFFSET = 11

logger = logging.getLogger("tensortier")


class _Split:
    write: bytes
    size: int
    part_bytes: int
    # A tensor's dtype and shape, or `None` for a pickle.
    layout: tuple[torch.dtype, tuple[int, ...]] | None


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Split if (module, name) == SPLIT_CLASS else super().find_class(module, name)


def _join(split: _Split, field: str, parts: Mapping[tuple[int, str], Any]) -> Any:
    """Return the encoded value, or `None` if a part is missing or comes from another put."""
    content = bytearray()
    for number, _ in enumerate(range(0, split.size, split.part_bytes), 1):
        part = parts.get((number, field), b"")
        if not part.startswith(split.write):
            return None
        content += memoryview(part)[len(split.write) :]
    if split.layout is None:
        return bytes(content)
    return tensor_of(torch.frombuffer(content, dtype=torch.uint8), *split.layout)


def whole_values(index: int, parts: Mapping[tuple[int, str], Any]) -> Iterator[tuple[str, Any]]:
    """Yield each field of a sample with its encoded value. `parts` is by part number and field."""
    for (number, field), value in parts.items():
        if number != 0:
            continue
        if isinstance(value, bytes) and value.startswith(SPLIT_MARK, SPLIT_MARK_OFFSET):
            value = _join(_Unpickler(io.BytesIO(value)).load(), field, parts)
        if value is None:
            logger.error(
                "field %r of sample %d is left out: it was being written as it was saved",
                field,
                index,
            )
        else:
            yield field, value

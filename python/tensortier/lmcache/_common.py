"""The options and the chunk format that both LMCache backends share."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy
import torch
from lmcache.v1.memory_management import MemoryObj

from tensortier._best_effort_cache import CACHE_OPTIONS, BestEffortCache
from tensortier._key_prefixes import digest_of, read_label
from tensortier._options import check_options, read_seconds
from tensortier._types import Value

THREADS = 4
# A lookup's deadline starts when it gets a thread, so these are as many as a client runs at once.
LOOKUP_THREADS = 16
MAX_PIN_TTL = 86_400
OWN_OPTIONS = ("pin_ttl", "shard", "kv_format", *CACHE_OPTIONS)


@dataclass(frozen=True)
class Settings:
    """A backend's options, parsed."""

    # The seconds for which a lookup's pins last if LMCache never ends them.
    pin_ttl: float
    # The user's name for the part of the model whose chunks this process holds.
    shard: str | None
    # The user's name for the format of uint8 chunks, which their dtype does not tell.
    kv_format: str | None
    cache_options: Mapping[str, Any]

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        """Parse the user's options. Raises `ArgumentError` for an unknown or invalid one."""
        check_options(given, *OWN_OPTIONS)
        options = dict(given)
        ttl = read_seconds("pin_ttl", options.pop("pin_ttl", 60.0), 0.001, MAX_PIN_TTL)
        shard = read_label("shard", options.pop("shard", None))
        kv_format = read_label("kv_format", options.pop("kv_format", None))
        return cls(ttl, shard, kv_format, options)

    def open_cache(self) -> BestEffortCache:
        """Connect to the store. The default namespace is "lmcache"."""
        return BestEffortCache(self.cache_options, "lmcache")


def dtypes_of(chunk: MemoryObj) -> tuple[torch.dtype, ...]:
    """Return the dtype of each group of layers in a chunk."""
    return tuple(chunk.metadata.dtypes or [chunk.metadata.dtype])


@functools.lru_cache(maxsize=1024)
def _layout_dtype(shapes: tuple[torch.Size, ...], dtypes: tuple[torch.dtype, ...]) -> Any:
    return numpy.dtype([(digest_of(list(map(tuple, shapes)), dtypes), "u1")])


def memory_of(chunk: MemoryObj) -> Value:
    """Return a view of a chunk's bytes, whose dtype is named by a digest of the chunk's layout.

    The node compares dtypes before it sends a byte, so a chunk of another layout is never loaded.
    """
    shapes = tuple(chunk.metadata.shapes or [chunk.metadata.shape])
    return numpy.frombuffer(chunk.byte_array, _layout_dtype(shapes, dtypes_of(chunk)))

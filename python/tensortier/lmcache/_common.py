import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy
import torch
from lmcache.v1.memory_management import MemoryObj

from tensortier._options import check_options, read_seconds
from tensortier._scopes import digest_of, read_label
from tensortier._tolerant import TolerantCache
from tensortier._types import Value

THREADS = 4
MAX_PIN_TTL = 86_400
OWN_OPTIONS = ("pin_ttl", "shard", "kv_format")


@dataclass(frozen=True)
class Settings:
    # How long a lookup's pins last if LMCache never ends them.
    pin_ttl: float
    shard: str | None
    kv_format: str | None
    client_options: Mapping[str, Any]

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        check_options(given, *OWN_OPTIONS)
        options = dict(given)
        ttl = read_seconds("pin_ttl", options.pop("pin_ttl", 60.0), 0.001, MAX_PIN_TTL)
        shard = read_label("shard", options.pop("shard", None))
        kv_format = read_label("kv_format", options.pop("kv_format", None))
        return cls(ttl, shard, kv_format, options)

    def open_cache(self) -> TolerantCache:
        return TolerantCache(self.client_options, "lmcache")


def dtypes_of(chunk: MemoryObj) -> tuple[torch.dtype, ...]:
    return tuple(chunk.metadata.dtypes or [chunk.metadata.dtype])


@functools.lru_cache(maxsize=1024)
def _layout_dtype(shapes: tuple[torch.Size, ...], dtypes: tuple[torch.dtype, ...]) -> Any:
    return numpy.dtype([(digest_of(list(map(tuple, shapes)), dtypes), "u1")])


def memory_of(chunk: MemoryObj) -> Value:
    """Its bytes, under a dtype that is named by the digest of its shapes and dtypes.

    The node compares dtypes before it sends a byte, so a chunk of another layout is never loaded.
    """
    shapes = tuple(chunk.metadata.shapes or [chunk.metadata.shape])
    return numpy.frombuffer(chunk.byte_array, _layout_dtype(shapes, dtypes_of(chunk)))

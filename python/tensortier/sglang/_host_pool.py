"""Finds the bytes of each page in SGLang's host pools."""

import bisect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import l3_page_span
from sglang.srt.mem_cache.memory_pool_host import DeepSeekV4PagedHostPool, DeepSeekV4StateHostPool
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost

from tensortier._errors import ArgumentError
from tensortier._memory import view_at

# In these classes, but not in their subclasses, `size_per_token` is the size of one layer's page.
SIZED_BY_LAYER = (DeepSeekV4PagedHostPool, DeepSeekV4StateHostPool)


def _flattened(entries: Iterable[int | list[int]]) -> Iterator[int]:
    """Flatten one level. A pool with scales, such as MXFP8, has lists where others have numbers."""
    for entry in entries:
        yield from entry if isinstance(entry, list) else [entry]


def _buffers_of(pool: Any) -> list[torch.Tensor]:
    if hasattr(pool, "get_hybrid_pool_buffer"):
        buffers = pool.get_hybrid_pool_buffer()
    else:
        buffers = [getattr(pool, "kv_buffer", None)]
    return [buffer for buffer in buffers if buffer is not None]


class HostPool:
    """One of SGLang's host pools, under the name that SGLang gives it.

    `regions` has the pool's memory by start address. It is valid for as long as this object lives.
    """

    def __init__(self, name: str, pool: Any) -> None:
        """Raise `ArgumentError` for a pool whose memory is not in this process."""
        self.name = name
        self.pool = pool
        self.buffers = _buffers_of(pool)
        # DeepSeek V4's KV pool only hands out indices, and a pipeline stage may have no layer of a
        # pool. Such a pool's pages are stored as empty values.
        self._has_bytes = pool.size_per_token > 0
        if self._has_bytes and not self.buffers:
            raise self.refusal("it has no buffer")
        storages = [buffer.untyped_storage() for buffer in self.buffers]
        # These keep the memory of `regions` alive.
        self._storages = [storage for storage in storages if storage.nbytes()]
        self.regions = {
            storage.data_ptr(): view_at(storage.data_ptr(), storage.nbytes())
            for storage in self._storages
        }
        self._region_starts = sorted(self.regions)

    def refusal(self, reason: str) -> ArgumentError:
        """Return the error that says why this pool cannot be stored."""
        kind = type(self.pool).__name__
        return ArgumentError(f"tensortier does not serve the {self.name} pool, a {kind}: {reason}")

    def segment_sizes(self) -> list[int]:
        """Return the sizes of a page's segments, which are the same for every page."""
        return [len(segment) for segment in self.pages(1, torch.arange(l3_page_span(self.pool)))[0]]

    def check_segments(self) -> None:
        """Raise `ArgumentError` unless the pool can say where every byte of a page is."""
        pool = self.pool
        try:
            found = sum(self.segment_sizes())
        except (ValueError, NotImplementedError, AssertionError) as error:
            reason = f"SGLang gives no addresses for its pages in the layout {pool.layout}"
            raise self.refusal(reason) from error
        rows = pool.layer_num if type(pool) in SIZED_BY_LAYER else pool.page_size
        if found < (expected := rows * pool.size_per_token):
            raise self.refusal(f"SGLang gives addresses for {found} of a page's {expected} bytes")

    def pages(self, count: int, host_indices: torch.Tensor | None) -> list[list[memoryview]]:
        """Return the segments of each of the `count` pages that `host_indices` cover."""
        given = 0 if host_indices is None else len(host_indices)
        if given != count * l3_page_span(self.pool):
            raise ArgumentError(f"{given} host_indices are not {count} {self.name} pages")
        if not count or not self._has_bytes:
            return [[] for _ in range(count)]
        segments = [
            self._segment(address, size) for address, size in self._locate(host_indices) if size
        ]
        per_page = len(segments) // count
        return [segments[page * per_page : (page + 1) * per_page] for page in range(count)]

    def _locate(self, host_indices: torch.Tensor) -> Iterable[tuple[int, int]]:
        """Return the address and the size of each segment, page by page."""
        if host_indices.min() < 0 or host_indices.max() >= self.pool.logical_size:
            raise ArgumentError(f"host_indices name a page outside the {self.name} pool")
        if isinstance(self.pool, MambaPoolHost):
            # The pool gives no addresses if a model has states beside the temporal and convolution
            # ones. Each of its buffers has one row for each index, so they are simple to find.
            rows = [buffer[index] for index in host_indices.tolist() for buffer in self.buffers]
            return [(row.data_ptr(), row.nbytes) for row in rows]
        addresses, sizes = self.pool.get_page_buffer_meta(host_indices)
        return zip(_flattened(addresses), _flattened(sizes), strict=True)

    def _segment(self, address: int, size: int) -> memoryview:
        """Return a view of part of the pool, after checking that it is inside the pool."""
        start = self._region_starts[bisect.bisect_right(self._region_starts, address) - 1]
        offset = address - start
        if offset < 0 or offset + size > len(self.regions[start]):
            raise ArgumentError(f"host_indices name bytes outside the {self.name} pool")
        return self.regions[start][offset : offset + size]

"""Moves the blocks of an engine's paged KV cache to and from the store, in the background.

It imports no framework, so that the GPU suite can run it where there is only torch.
"""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

from tensortier._background import Background
from tensortier._best_effort_cache import BestEffortCache
from tensortier._types import Seconds, Status, Value


class Region(NamedTuple):
    """Where some layers of one group have their pages, in bytes from the start of the cache.

    The page of layer `l` in block `b` is at `offset + l * layer_stride + b * block_stride`.
    """

    group: int
    offset: int
    layers: int
    layer_stride: int
    block_stride: int
    page_bytes: int


class PagedCache:
    """Presents each block of each group as one value, which is a view of the engine's memory."""

    def __init__(self, memory: torch.Tensor, blocks: int, regions: Sequence[Region]) -> None:
        """`memory` is the whole cache, as a flat tensor of bytes."""
        self._views: dict[int, list[torch.Tensor]] = {}
        self.block_bytes: dict[int, int] = {}
        for region in regions:
            # Where a block is ordered by head and then by layer, the layers' pages interleave.
            # Together they still fill one run, which this stride walks from start to end.
            layer_stride = max(region.layer_stride, region.page_bytes)
            shape = (blocks, region.layers, region.page_bytes)
            view = memory.as_strided(shape, (region.block_stride, layer_stride, 1), region.offset)
            self._views.setdefault(region.group, []).append(view)
            size = region.layers * region.page_bytes
            self.block_bytes[region.group] = self.block_bytes.get(region.group, 0) + size

    def block(self, group: int, block_id: int) -> Value:
        """Return the block's pages in all layers of the group."""
        views = self._views[group]
        return views[0][block_id] if len(views) == 1 else [view[block_id] for view in views]


class Load:
    """A running load. Start it on the engine's thread, whose CUDA stream it then waits for."""

    def __init__(
        self, store: BestEffortCache, background: Background, keys: list[str], blocks: list[Value]
    ) -> None:
        self.start_time = time.monotonic()
        self._store = store
        self._background = background
        self._keys = keys
        self._get = store.submit_get_into(keys, blocks)
        self._removal: Future[object] | None = None

    def poll(self, timeout: Seconds = 0) -> list[Status] | None:
        """Return each block's status, or `None` while the load runs.

        Values of the wrong size are removed first. They would otherwise still be in the way when
        the engine saves the blocks that it computes in their place.
        """
        if (statuses := self._get.poll(timeout)) is None:
            return None
        if self._removal is None and Status.MISMATCH in statuses:
            is_mismatched = (status is Status.MISMATCH for status in statuses)
            keys = list(itertools.compress(self._keys, is_mismatched))
            self._removal = self._background.run(self._store.remove_mismatched, keys)
        return statuses if self._removal is None or self._removal.done() else None


class Save:
    """A running save. Start it on the engine's thread, whose CUDA stream it then waits for."""

    def __init__(
        self, store: BestEffortCache, keys: list[str], blocks: list[Value], pin_ttl: Seconds = None
    ) -> None:
        self.start_time = time.monotonic()
        self._store = store
        self._keys = keys
        self._blocks = blocks
        self._is_pinning = pin_ttl is not None
        self._put = store.submit_put(keys, blocks, pin_ttl)

    def poll(self, timeout: Seconds = 0) -> list[Status] | None:
        """Return each block's status, or `None` while the save runs.

        A node stores nothing that it cannot pin. A block is worth more without a pin than lost, so
        the put is then repeated without one.
        """
        statuses = self._put.poll(timeout)
        if statuses is not None and self._is_pinning and Status.FULL in statuses:
            self._is_pinning = False
            self._put = self._store.submit_put(self._keys, self._blocks)
            return self._put.poll(timeout)
        return statuses

"""A storage backend for SGLang's HiCache, loaded with `--hicache-storage-backend dynamic`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)

from tensortier._best_effort_cache import CACHE_OPTIONS, BestEffortCache
from tensortier._errors import ArgumentError
from tensortier._memory import bytes_of
from tensortier._options import OPTIONS, check_options
from tensortier.sglang._host_pool import HostPool
from tensortier.sglang._keys import FLAT, SEGMENTS, KeyScheme
from tensortier.sglang._lookup import CALLS_PER_LOOKUP, look_up

__all__ = ["HiCacheBackend"]

KV = str(PoolName.KV)
# The entries of the extra configuration that SGLang itself reads or adds.
SGLANG_OPTIONS = (
    *("backend_name", "module_path", "class_name", "interface_v1", "extra_backend_tag"),
    *("prefetch_threshold", "prefetch_timeout_base", "prefetch_timeout_per_ki_token"),
    *("hicache_storage_pass_prefix_keys", "tp_lcm_size", "allocator", "file_storage_path"),
)


class HiCacheBackend(HiCacheStorage):
    """Stores HiCache's pages in a cache namespace. SGLang creates one for each rank.

    It stores the KV pool and the side pools, such as those of sliding windows and Mamba states.

    Its options are in `--hicache-storage-backend-extra-config`: `lookup_deadline`, and any argument
    of `Client` except `kind`. The default namespace is "sglang". A key includes the model's
    settings, the rank and the pools' layouts, so servers share only pages that have the same bytes.

    Errors: a failure of the store is logged and counts as a miss. Only `clear` raises for one.

    Threads: register the pools first. After that, any threads may share the backend.

    Fork: a forked child makes its own connection at first use.

    Cancellation: there is none. Every call blocks, and touches no page after it has returned.

    Closing: `close()` disconnects and undoes the host pools' registration. Later calls miss.
    """

    # This makes every rank store its own pages of a multi-head draft model beside an MLA model.
    rank_keyed_mha_drafts = True

    def __init__(self, config: HiCacheStorageConfig, arguments: object = None) -> None:
        """Connect to the store. If no node answers, keep trying in the background.

        Raises `ArgumentError` for an invalid option or the unified key scheme, and `RefusedError`
        if the node rejects the client.
        """
        if config.unified_suffixes is not None or config.unified_pool_plans is not None:
            raise ArgumentError("tensortier does not serve --hicache-storage-key-scheme unified")
        self._config = config
        extra = config.extra_config or {}
        check_options(extra, *SGLANG_OPTIONS, *CACHE_OPTIONS)
        # Side pools are always passed as segments, and the KV pool is with `interface_v1`.
        self._kv_form = SEGMENTS if extra.get("interface_v1") else FLAT
        own_options = {name: extra[name] for name in OPTIONS.union(CACHE_OPTIONS) & set(extra)}
        self._cache = BestEffortCache(own_options, "sglang")
        self._scheme: KeyScheme | None = None
        # The pool that keeps each registered region alive, by the region's start address.
        self._region_owners: dict[int, HostPool] = {}

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        """Register the KV pool. Raises `ArgumentError` if its pages cannot be stored whole."""
        super().register_mem_pool_host(mem_pool_host)
        host = HostPool(KV, mem_pool_host)
        if self._kv_form == SEGMENTS:
            host.check_segments()
        self._scheme = KeyScheme(self._config, host)
        self._register_memory(host)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        """Register a side pool, which changes the keys of all pools.

        SGLang passes the KV pool here once more, which has no effect. Raises `ArgumentError` for a
        pool whose pages cannot be stored whole, or not for every rank.
        """
        pools = self._scheme_with(KV).pools
        name = str(host_pool_name)
        if name in pools and pools[name].pool is host_pool:
            return
        host = HostPool(name, host_pool)
        if name in pools:
            raise host.refusal("another pool has that name")
        host.check_segments()
        self._scheme = KeyScheme(self._config, *pools.values(), host)
        self._register_memory(host)
        if len(pools) == 1:
            # From the first side pool on, a lookup's calls share its deadline. The shares are equal
            # because a frozen node makes each call use all the time that it is given.
            self._cache.lookup_deadline /= CALLS_PER_LOOKUP

    def _register_memory(self, host: HostPool) -> None:
        for start, region in host.regions.items():
            if self._region_owners.setdefault(start, host) is host:
                self._cache.register(region)

    def _scheme_with(self, pool_name: str) -> KeyScheme:
        if self._scheme is None or pool_name not in self._scheme.pools:
            raise ArgumentError(f"register the {pool_name} pool first: keys describe the pool")
        return self._scheme

    def _store_keys(self, keys: Sequence[str], form: str, pool_name: str = KV) -> list[str]:
        return self._scheme_with(pool_name).store_keys(pool_name, keys, form)

    def _move_pages(
        self,
        move: Callable[[list[str], list[Any]], Sequence[object]],
        transfers: Sequence[PoolTransfer],
    ) -> dict[str, list[bool]]:
        """Put or get the pages of all `transfers` in one batch, and return the results by pool."""
        keys: list[str] = []
        pages: list[list[memoryview]] = []
        for transfer in transfers:
            own_keys = self._store_keys(transfer.keys or [], SEGMENTS, transfer.name)
            host = self._scheme_with(transfer.name).pools[transfer.name]
            pages += host.pages(len(own_keys), transfer.host_indices)
            keys += own_keys
        moved = map(bool, move(keys, pages))
        results: dict[str, list[bool]] = {}
        for transfer in transfers:
            own = list(itertools.islice(moved, len(transfer.keys or [])))
            if transfer.name in results:
                # SGLang compares a pool's leading successes with the length of each transfer, so
                # it would overlook a failure in the second of two transfers.
                own = results[transfer.name] + own
                own = [all(own)] * len(own)
            results[transfer.name] = own
        return results

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        """Store the transfers' pages, and return for each pool whether each is now in the store.

        A page that was there already is marked as recently used. Raises `ArgumentError` unless each
        transfer names a registered pool, and its `host_indices` cover one page for each key.
        """
        return self._move_pages(self._cache.put, transfers)

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        """Load the transfers' pages, and return for each pool whether each was loaded.

        Marks the keys as recently used. Raises `ArgumentError` as `batch_set_v2` does.
        """
        return self._move_pages(self._cache.get_into, transfers)

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None
    ) -> list[bool]:
        """Store the KV pool's pages at `host_indices`. See `batch_set_v2`."""
        return self.batch_set_v2([PoolTransfer(KV, host_indices, keys=keys)])[KV]

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None
    ) -> list[bool]:
        """Load pages into the KV pool at `host_indices`. See `batch_get_v2`."""
        return self.batch_get_v2([PoolTransfer(KV, host_indices, keys=keys)])[KV]

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: object = None,
    ) -> PoolTransferResult:
        """Return the lengths at which the KV pool and the transfers' pools have what they need.

        Marks the pages of the longest hit as recently used. SGLang loads those pages next, so the
        ones on a disk or in S3 start to move into DRAM. Raises `ArgumentError` for a pool that is
        not registered.
        """

        def keys_of(name: str) -> list[str]:
            return self._store_keys(keys, self._kv_form if name == KV else SEGMENTS, name)

        return look_up(self._cache, pool_transfers or [], keys_of)

    def batch_exists(self, keys: list[str], extra_info: object = None) -> int:
        """Return how many KV pages exist before the first miss. See `batch_exists_v2`."""
        return int(self.batch_exists_v2(keys).kv_hit_pages)

    def exists(self, key: str) -> bool:
        """Return whether the page exists. Does not affect eviction order."""
        return self._cache.exists(self._store_keys([key], self._kv_form))[0]

    def batch_set(
        self,
        keys: list[str],
        values: Sequence[torch.Tensor],
        target_locations: object = None,
        target_sizes: object = None,
    ) -> bool:
        """Store the flat pages `values`, and return whether all are now in the store.

        A page that was there already is marked as recently used.
        """
        return all(self._cache.put(self._store_keys(keys, FLAT), list(map(bytes_of, values))))

    def batch_get(
        self, keys: list[str], target_locations: Sequence[torch.Tensor], target_sizes: object = None
    ) -> list[torch.Tensor | None]:
        """Load flat pages into `target_locations`, and return each target, or `None` for a miss.

        Marks the keys as recently used.
        """
        pages = [page.view(torch.uint8) for page in target_locations]
        hits = self._cache.get_into(self._store_keys(keys, FLAT), pages)
        return [page if hit else None for page, hit in zip(target_locations, hits, strict=True)]

    def set(
        self,
        key: str,
        value: torch.Tensor,
        target_location: object = None,
        target_sizes: object = None,
    ) -> bool:
        """Store one flat page. See `batch_set`."""
        return self.batch_set([key], [value])

    def get(
        self, key: str, target_location: torch.Tensor, target_sizes: object = None
    ) -> torch.Tensor | None:
        """Load one flat page. See `batch_get`."""
        return self.batch_get([key], [target_location])[0]

    def clear(self) -> None:
        """Empty the namespace, including other servers' pages. Raises `Error` on failure."""
        self._cache.clear()

    def close(self) -> None:
        """Disconnect from the store, which keeps the pages."""
        self._cache.close()

"""A storage backend for SGLang's HiCache, loaded with `--hicache-storage-backend dynamic`."""

import bisect
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from sglang.srt.arg_groups.fields.model import Model
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, HiCacheStorageConfig, PoolName
from sglang.srt.runtime_context import get_context, get_model, get_serving, get_spec

from tensortier._best_effort_cache import CACHE_OPTIONS, BestEffortCache
from tensortier._errors import ArgumentError
from tensortier._key_prefixes import digest_of
from tensortier._memory import bytes_of, dtype_name, view_at
from tensortier._options import OPTIONS, check_options

__all__ = ["HiCacheBackend"]

# SGLang passes a page as one flat copy, or with `interface_v1` as segments of its host pool. The
# two forms order the bytes differently, so the form is part of the key.
FLAT = "flat"
SEGMENTS = "segments"
# The entries of the extra configuration that SGLang itself reads or adds.
SGLANG_OPTIONS = (
    *("backend_name", "module_path", "class_name", "interface_v1", "extra_backend_tag"),
    *("prefetch_threshold", "prefetch_timeout_base", "prefetch_timeout_per_ki_token"),
    *("hicache_storage_pass_prefix_keys", "tp_lcm_size", "allocator", "file_storage_path"),
)
# The model name that SGLang passes to a backend is only an alias, so keys include a digest of the
# model's settings. Every setting counts, including any that a later SGLang adds, except those that
# start with these prefixes: how weights are fetched or saved does not change a page's bytes.
IGNORED_SETTING_PREFIXES = (
    *("weight_loader_", "weight_cache_", "remote_instance_", "checkpoint_engine_", "engine_info_"),
    *("download_dir", "delete_ckpt_", "startup_weight_load_mode", "model_checksum"),
    *("modelopt_checkpoint_save_path", "modelopt_export_path"),
)
MODEL_SETTINGS = [
    name for name in Model.__struct_fields__ if not name.startswith(IGNORED_SETTING_PREFIXES)
]


def _in_server() -> bool:
    return bool(get_context().is_config_namespace_published("model"))


def _launch_settings() -> list[object]:
    if not _in_server():
        return []
    settings = [getattr(get_model(), name, None) for name in MODEL_SETTINGS]
    return [*settings, get_spec().speculative_draft_model_path]


def _current_weights() -> list[object]:
    """Return the settings that change when a running server is given new weights."""
    return [get_model().model_path, get_serving().weight_version] if _in_server() else []


def _flattened(entries: Iterable[int | list[int]]) -> Iterator[int]:
    """Flatten one level. A pool with scales, such as MXFP8, has lists where others have numbers."""
    for entry in entries:
        yield from entry if isinstance(entry, list) else [entry]


class HiCacheBackend(HiCacheStorage):
    """Stores HiCache's KV pages in a cache namespace. SGLang creates one for each rank.

    Its options are in `--hicache-storage-backend-extra-config`: `lookup_deadline`, and any argument
    of `Client` except `kind`. The default namespace is "sglang". A key includes the model's
    settings, the rank and the pool's layout, so servers share only pages that have the same bytes.

    Errors: a failure of the store is logged and counts as a miss. Only `clear` raises for one.

    Threads: call `register_mem_pool_host` first. After that, any threads may share the backend.

    Fork: a forked child makes its own connection at first use.

    Cancellation: there is none. Every call blocks, and touches no page after it has returned.

    Closing: `close()` disconnects and undoes the host pool's registration. Later calls miss.
    """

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
        self._launch_settings = _launch_settings()
        self._form = SEGMENTS if extra.get("interface_v1") else FLAT
        self._tag = extra.get("extra_backend_tag")
        own_options = {name: extra[name] for name in OPTIONS.union(CACHE_OPTIONS) & set(extra)}
        self._cache = BestEffortCache(own_options, "sglang")
        self._prefix: str | None = None
        self._region_starts: list[int] = []
        self._regions: list[memoryview] = []
        # These keep the memory of `_regions` alive.
        self._storages: dict[int, torch.UntypedStorage] = {}

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        """Register the host pool's memory, and derive the key prefix from its layout.

        Raises `ArgumentError` for a pool that has no `kv_buffer`.
        """
        super().register_mem_pool_host(mem_pool_host)
        pool = mem_pool_host
        config = self._config
        if getattr(pool, "kv_buffer", None) is None:
            raise ArgumentError(f"tensortier does not serve a {type(pool).__name__}")
        # With MLA every rank has the same pages, and only one stores them.
        tensor_rank = "all" if config.is_rank_replicated else f"{config.tp_rank}of{config.tp_size}"
        self._prefix = (
            f"{json.dumps([config.model_name, self._tag])}/tp-{tensor_rank}"
            f"/pp{config.pp_rank}of{config.pp_size}from{pool.start_layer}"
            f"/cp{config.attn_cp_rank}of{config.attn_cp_size}/dcp{config.dcp_rank}of{config.dcp_size}"
            f"/{dtype_name(pool.dtype)}/{pool.layout}{pool.storage_format_tag or ''}"
            f"/{pool.page_size}x{pool.size_per_token}"
        )
        buffers = getattr(pool, "get_hybrid_pool_buffer", lambda: [pool.kv_buffer])()
        storages = [buffer.untyped_storage() for buffer in buffers if buffer is not None]
        self._storages = {storage.data_ptr(): storage for storage in storages if storage.nbytes()}
        self._region_starts = sorted(self._storages)
        self._regions = [
            view_at(start, self._storages[start].nbytes()) for start in self._region_starts
        ]
        for region in self._regions:
            self._cache.register(region)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        """Raise `ArgumentError` for any pool but the KV pool, which is the only one supported."""
        if host_pool_name != PoolName.KV:
            raise ArgumentError(f"tensortier stores KV pages only, and no {host_pool_name} pool")

    def _store_keys(self, keys: Sequence[str], form: str) -> list[str]:
        if self._prefix is None:
            raise ArgumentError("register_mem_pool_host must come first: keys describe the pool")
        model_digest = digest_of(self._launch_settings, _current_weights())
        return [f"{model_digest}/{self._prefix}/{form}/{key}" for key in keys]

    def _segment(self, address: int, size: int) -> memoryview:
        """Return a view of part of the host pool, after checking that it is inside the pool."""
        region = bisect.bisect_right(self._region_starts, address) - 1
        start = address - self._region_starts[region]
        if region < 0 or start + size > len(self._regions[region]):
            raise ArgumentError("host_indices name a page outside the registered pool")
        return self._regions[region][start : start + size]

    def _pages(self, count: int, host_indices: torch.Tensor) -> list[list[memoryview]]:
        """Return the segments of each of the `count` pages that `host_indices` cover."""
        pool = self.mem_pool_host
        if len(host_indices) != count * pool.page_size * pool.dcp_size:
            raise ArgumentError(f"{len(host_indices)} host_indices are not {count} pages")
        if not count:
            return []
        addresses, sizes = pool.get_page_buffer_meta(host_indices)
        segments = list(map(self._segment, _flattened(addresses), _flattened(sizes)))
        per_page = len(segments) // count
        return [segments[page * per_page : (page + 1) * per_page] for page in range(count)]

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None
    ) -> list[bool]:
        """Store the pool's pages at `host_indices`, and return whether each is now in the store.

        A page that was there already is marked as recently used. Raises `ArgumentError` unless
        `host_indices` cover one page of the pool for each key.
        """
        names = self._store_keys(keys, SEGMENTS)
        return list(map(bool, self._cache.put(names, self._pages(len(keys), host_indices))))

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None
    ) -> list[bool]:
        """Load pages into the pool at `host_indices`, and return whether each was loaded.

        Marks the keys as recently used. Raises `ArgumentError` as `batch_set_v1` does.
        """
        names = self._store_keys(keys, SEGMENTS)
        return self._cache.get_into(names, self._pages(len(keys), host_indices))

    def batch_exists(self, keys: list[str], extra_info: object = None) -> int:
        """Return how many keys exist before the first miss. Marks the keys as recently used.

        SGLang loads those pages next, so the ones on a disk or in S3 start to move into DRAM.
        """
        return self._cache.match_prefix(self._store_keys(keys, self._form), prefetch=True)

    def exists(self, key: str) -> bool:
        """Return whether the page exists. Does not affect eviction order."""
        return self._cache.exists(self._store_keys([key], self._form))[0]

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

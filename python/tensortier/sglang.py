"""A storage backend for SGLang's HiCache, loaded with `--hicache-storage-backend dynamic`."""

import bisect
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from sglang.srt.arg_groups.fields.model import Model
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, HiCacheStorageConfig, PoolName
from sglang.srt.runtime_context import get_context, get_model, get_serving, get_spec

from tensortier._errors import ArgumentError
from tensortier._memory import bytes_of, dtype_name, view_at
from tensortier._options import OPTIONS, check_options
from tensortier._scopes import digest_of
from tensortier._tolerant import TolerantCache

__all__ = ["HiCacheBackend"]

# A page's bytes are in another order on the copying path than in its segments.
FLAT, SEGMENTS = "flat", "segments"
# The entries of the extra configuration that SGLang itself reads or adds.
SGLANG_OPTIONS = (
    *("backend_name", "module_path", "class_name", "interface_v1", "extra_backend_tag"),
    *("prefetch_threshold", "prefetch_timeout_base", "prefetch_timeout_per_ki_token"),
    *("hicache_storage_pass_prefix_keys", "tp_lcm_size", "allocator", "file_storage_path"),
)
# How weights are fetched or saved changes no page's bytes. Any other of the model's settings may,
# also one that a later SGLang adds. The model's name that SGLang passes on is only an alias.
NEUTRAL_PREFIXES = (
    *("weight_loader_", "weight_cache_", "remote_instance_", "checkpoint_engine_", "engine_info_"),
    *("download_dir", "delete_ckpt_", "startup_weight_load_mode", "model_checksum"),
    *("modelopt_checkpoint_save_path", "modelopt_export_path"),
)
MODEL_SETTINGS = [name for name in Model.__struct_fields__ if not name.startswith(NEUTRAL_PREFIXES)]


def _in_server() -> bool:
    return bool(get_context().is_config_namespace_published("model"))


def _launch_settings() -> list[object]:
    if not _in_server():
        return []
    settings = [getattr(get_model(), name, None) for name in MODEL_SETTINGS]
    return [*settings, get_spec().speculative_draft_model_path]


def _current_weights() -> list[object]:
    """These change when a running server is given new weights."""
    return [get_model().model_path, get_serving().weight_version] if _in_server() else []


def _flattened(entries: Iterable[int | list[int]]) -> Iterator[int]:
    """A pool with scales, such as MXFP8's, gives a list where others give one number."""
    for entry in entries:
        yield from entry if isinstance(entry, list) else [entry]


class HiCacheBackend(HiCacheStorage):
    def __init__(self, config: HiCacheStorageConfig, arguments: object = None) -> None:
        if config.unified_suffixes is not None or config.unified_pool_plans is not None:
            raise ArgumentError("tensortier does not serve --hicache-storage-key-scheme unified")
        self._config = config
        extra = config.extra_config or {}
        check_options(extra, *SGLANG_OPTIONS)
        self._launch_settings = _launch_settings()
        self._form = SEGMENTS if extra.get("interface_v1") else FLAT
        self._tag = extra.get("extra_backend_tag")
        self._cache = TolerantCache({name: extra[name] for name in OPTIONS & set(extra)}, "sglang")
        self._prefix: str | None = None
        self._starts: list[int] = []
        self._arenas: list[memoryview] = []
        self._storages: dict[int, torch.UntypedStorage] = {}

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        pool, config = mem_pool_host, self._config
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
        self._starts = sorted(self._storages)
        self._arenas = [view_at(start, self._storages[start].nbytes()) for start in self._starts]
        for arena in self._arenas:
            self._cache.register(arena)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        if host_pool_name != PoolName.KV:
            raise ArgumentError(f"tensortier stores KV pages only, and no {host_pool_name} pool")

    def _names(self, keys: Sequence[str], form: str) -> list[str]:
        if self._prefix is None:
            raise ArgumentError("register_mem_pool_host must come first: keys describe the pool")
        scope = digest_of(self._launch_settings, _current_weights())
        return [f"{scope}/{self._prefix}/{form}/{key}" for key in keys]

    def _segment(self, address: int, size: int) -> memoryview:
        arena = bisect.bisect_right(self._starts, address) - 1
        start = address - self._starts[arena]
        if arena < 0 or start + size > len(self._arenas[arena]):
            raise ArgumentError("host_indices name a page outside the registered pool")
        return self._arenas[arena][start : start + size]

    def _pages(self, count: int, host_indices: torch.Tensor) -> list[list[memoryview]]:
        pool = self.mem_pool_host
        if len(host_indices) != count * pool.page_size * pool.dcp_size:
            raise ArgumentError(f"{len(host_indices)} host_indices are not {count} pages")
        if not count:
            return []
        addresses, sizes = pool.get_page_buffer_meta(host_indices)
        segments = list(map(self._segment, _flattened(addresses), _flattened(sizes)))
        each = len(segments) // count
        return [segments[page * each : (page + 1) * each] for page in range(count)]

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None
    ) -> list[bool]:
        names = self._names(keys, SEGMENTS)
        return list(map(bool, self._cache.put(names, self._pages(len(keys), host_indices))))

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None
    ) -> list[bool]:
        names = self._names(keys, SEGMENTS)
        return self._cache.get_into(names, self._pages(len(keys), host_indices))

    def batch_exists(self, keys: list[str], extra_info: object = None) -> int:
        return self._cache.match_prefix(self._names(keys, self._form))

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_set(
        self,
        keys: list[str],
        values: Sequence[torch.Tensor],
        target_locations: object = None,
        target_sizes: object = None,
    ) -> bool:
        return all(self._cache.put(self._names(keys, FLAT), list(map(bytes_of, values))))

    def batch_get(
        self, keys: list[str], target_locations: Sequence[torch.Tensor], target_sizes: object = None
    ) -> list[torch.Tensor | None]:
        pages = [page.view(torch.uint8) for page in target_locations]
        hits = self._cache.get_into(self._names(keys, FLAT), pages)
        return [page if hit else None for page, hit in zip(target_locations, hits, strict=True)]

    def set(
        self,
        key: str,
        value: torch.Tensor,
        target_location: object = None,
        target_sizes: object = None,
    ) -> bool:
        return self.batch_set([key], [value])

    def get(
        self, key: str, target_location: torch.Tensor, target_sizes: object = None
    ) -> torch.Tensor | None:
        return self.batch_get([key], [target_location])[0]

    def clear(self) -> None:
        self._cache.clear()

    def close(self) -> None:
        self._cache.close()

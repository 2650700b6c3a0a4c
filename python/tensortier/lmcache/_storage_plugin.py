import asyncio
import itertools
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from lmcache.utils import CacheEngineKey
from lmcache.v1.memory_management import MemoryFormat, MemoryObj
from lmcache.v1.storage_backend.abstract_backend import StoragePluginInterface

from tensortier._errors import ArgumentError
from tensortier._types import Stat
from tensortier.lmcache._common import THREADS, Settings, memory_of
from tensortier.lmcache._engine import Engine
from tensortier.lmcache._spelling import check_extra_config

logger = logging.getLogger("tensortier")


def _own_settings(extra_config: Mapping[str, Any]) -> dict[str, Any]:
    """LMCache does not tell a plugin under which name it was configured."""
    prefixes = [
        name.removesuffix("module_path")
        for name, value in extra_config.items()
        if name.startswith("storage_plugin.") and value == __package__
    ]
    if len(prefixes) != 1:
        raise ArgumentError(f"one storage plugin must have the module_path {__package__}")
    check_extra_config(extra_config, prefixes[0])
    return {
        name.removeprefix(prefixes[0]): value
        for name, value in extra_config.items()
        if name.startswith(prefixes[0]) and not name.endswith((".module_path", ".class_name"))
    }


def _release(chunks: Iterable[MemoryObj | None]) -> None:
    for chunk in chunks:
        if chunk is not None:
            chunk.ref_count_down()


class StoragePlugin(StoragePluginInterface):
    """For `storage_plugins` in LMCache's in-process mode."""

    def __init__(self, config: Any, **arguments: Any) -> None:
        super().__init__(config=config, **arguments)
        if config.use_layerwise:
            raise ArgumentError(
                "tensortier does not serve use_layerwise: there LMCache cannot take a miss in the "
                "middle of a load, and would go on with a layer missing"
            )
        settings = Settings.read(_own_settings(config.extra_config))
        self._pin_ttl = settings.pin_ttl
        self._engine = Engine.detect(settings, config, self.metadata)
        self._cache = settings.open_cache()
        self._stores = ThreadPoolExecutor(THREADS, "tt-store")
        self._loads = ThreadPoolExecutor(THREADS, "tt-load")
        self._lookups = ThreadPoolExecutor(THREADS, "tt-lookup")
        self._lock = threading.Lock()
        self._storing: Counter[str] = Counter()
        self._to_unpin: list[str] = []
        self._pinning_lookups: set[str] = set()
        # A scheduler has no arena.
        allocator = getattr(self.local_cpu_backend, "memory_allocator", None)
        if (arena := getattr(allocator, "buffer", None)) is not None:
            self._cache.register(arena)

    def _names(self, keys: Iterable[CacheEngineKey]) -> list[str]:
        return list(map(self._engine.name, keys))

    def get_allocator_backend(self) -> Any:
        return self.local_cpu_backend

    def contains(self, key: CacheEngineKey, pin: bool = False) -> bool:
        return self.batched_contains([key], pin) == 1

    def batched_contains(self, keys: Sequence[CacheEngineKey], pin: bool = False) -> int:
        return self._cache.match_prefix(self._names(keys), self._pin_ttl if pin else None)

    async def batched_async_contains(
        self, lookup_id: str, keys: Sequence[CacheEngineKey], pin: bool = False
    ) -> int:
        hits = await asyncio.wrap_future(self._lookups.submit(self.batched_contains, keys, pin))
        if pin and hits:
            self._pinning_lookups.add(lookup_id)
        return hits

    def pin(self, key: CacheEngineKey) -> bool:
        return self._cache.pin(self._names([key]), self._pin_ttl)[0]

    def unpin(self, key: CacheEngineKey) -> bool:
        """LMCache unpins key by key, so they are gathered and sent in the background."""
        with self._lock:
            if not self._to_unpin:
                self._lookups.submit(self._send_unpins)
            self._to_unpin.append(self._engine.name(key))
        return True

    def _send_unpins(self) -> None:
        with self._lock:
            names, self._to_unpin = self._to_unpin, []
        self._cache.unpin(names)

    def exists_in_put_tasks(self, key: CacheEngineKey) -> bool:
        return self._engine.name(key) in self._storing

    def batched_submit_put_task(
        self,
        keys: Sequence[CacheEngineKey],
        objs: Sequence[MemoryObj],
        transfer_spec: object = None,
        on_complete_callback: Callable[[CacheEngineKey], None] | None = None,
    ) -> list[Future[None]]:
        allowed = list(map(self._engine.may_store, keys))
        keys = list(itertools.compress(keys, allowed))
        chunks = list(itertools.compress(objs, allowed))
        names = self._names(keys)

        def store() -> None:
            statuses = self._cache.put(names, [memory_of(chunk) for chunk in chunks])
            for key in itertools.compress(keys, statuses):
                try:
                    if on_complete_callback is not None:
                        on_complete_callback(key)
                except Exception:
                    logger.exception("LMCache's callback for a stored chunk failed")

        def finish(_: object) -> None:
            _release(chunks)
            with self._lock:
                self._storing -= Counter(names)

        stored = self._stores.submit(store)
        # The caller's references last until this returns.
        for chunk in chunks:
            chunk.ref_count_up()
        with self._lock:
            self._storing.update(names)
        stored.add_done_callback(finish)
        return [stored] * len(allowed)

    def _shapes(self, stat: Stat) -> list[torch.Size] | None:
        """A partial chunk's length follows from its size. `None` if it is not this engine's."""
        one_token = zip(self.metadata.get_shapes(1), self.metadata.get_dtypes(), strict=True)
        token_bytes = sum(shape.numel() * dtype.itemsize for shape, dtype in one_token)
        tokens, rest = divmod(stat.size, token_bytes)
        shapes: list[torch.Size] = self.metadata.get_shapes(tokens)
        return shapes if not rest and 0 < tokens <= self.config.chunk_size else None

    def _load_prefix(self, keys: Sequence[CacheEngineKey]) -> list[MemoryObj]:
        """The chunks up to the first miss, since LMCache has no use for later ones."""
        names, dtypes = self._names(keys), self.metadata.get_dtypes()
        form = MemoryFormat.KV_MLA_FMT if self.metadata.use_mla else MemoryFormat.KV_2LTD
        found = zip(names, self._cache.stat(names), strict=True)
        layouts = {name: self._shapes(stat) for name, stat in found if stat}
        self._cache.discard([name for name, shapes in layouts.items() if shapes is None])
        chunks: list[MemoryObj] = []
        loaded = 0
        try:
            for shapes in itertools.takewhile(bool, map(layouts.get, names)):
                chunk = self.local_cpu_backend.allocate(shapes, dtypes, form, busy_loop=False)
                if chunk is None:
                    break
                chunks.append(chunk)
            hits = self._cache.get_into(names[: len(chunks)], list(map(memory_of, chunks)))
            loaded = [*hits, False].index(False)
            return chunks[:loaded]
        finally:
            _release(chunks[loaded:])

    def get_blocking(self, key: CacheEngineKey) -> MemoryObj | None:
        return self.batched_get_blocking([key])[0]

    def batched_get_blocking(self, keys: Sequence[CacheEngineKey]) -> list[MemoryObj | None]:
        chunks = self._load_prefix(keys)
        return [*chunks, *[None] * (len(keys) - len(chunks))]

    async def batched_get_non_blocking(
        self, lookup_id: str, keys: Sequence[CacheEngineKey], transfer_spec: object = None
    ) -> list[MemoryObj]:
        loading = self._loads.submit(self._load_prefix, keys)
        try:
            return await asyncio.wrap_future(loading)
        except asyncio.CancelledError:
            # The memory goes back to LMCache only when the load has let go of it.
            loading.add_done_callback(
                lambda done: _release([] if done.cancelled() else done.result())
            )
            raise
        finally:
            # On this path LMCache never unpins.
            if lookup_id in self._pinning_lookups:
                self._pinning_lookups.remove(lookup_id)
                for key in keys:
                    self.unpin(key)

    def remove(self, key: CacheEngineKey, force: bool = True) -> bool:
        return self.batched_remove([key]) == 1

    def batched_remove(self, keys: Sequence[CacheEngineKey], force: bool = True) -> int:
        return sum(self._cache.remove(self._names(keys)))

    def touch_cache(self) -> None:
        """The node keeps its own order of use."""

    def close(self) -> None:
        for threads in self._stores, self._loads, self._lookups:
            threads.shutdown()
        self._cache.close()

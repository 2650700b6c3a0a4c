import itertools
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc, L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.memory_management import MemoryObj
from lmcache.v1.platform import create_event_notifier

from tensortier._memory import view_at
from tensortier._scopes import digest_of, log_unshared, private_scope
from tensortier._types import Status
from tensortier.lmcache._common import THREADS, Settings, dtypes_of, memory_of
from tensortier.lmcache._spelling import check_command_line

logger = logging.getLogger("tensortier")


def _scope(settings: Settings) -> str:
    """A key's rank counts within one server, and LMCache never tells an adapter which that is."""
    if settings.shard is not None:
        return digest_of(settings.shard, settings.kv_format)
    log_unshared(
        "it cannot tell which of an engine's ranks this LMCache server holds",
        'To share chunks, and to keep them over a restart, set "shard" in adapter_params to the '
        "server's position in lmcache.mp.server_urls, or to 0 if an engine has only this one",
    )
    return private_scope()


def _bitmap(flags: Sequence[bool]) -> Bitmap:
    bitmap = Bitmap(len(flags))
    for index in itertools.compress(itertools.count(), flags):
        bitmap.set(index)
    return bitmap


class _Tasks:
    """One kind of task. Each has its own threads, so that no lookup waits behind a transfer."""

    _ids = itertools.count()

    def __init__(self, name: str) -> None:
        self.threads = ThreadPoolExecutor(THREADS, f"tt-{name}")
        self.notifier = create_event_notifier()
        self.results: dict[int, Any] = {}

    def submit(self, work: Callable[[], object], failed: object) -> int:
        task = next(self._ids)

        def run() -> None:
            # LMCache holds a task's memory until it has a result, so there must be one.
            try:
                self.results[task] = work()
            except Exception:
                logger.exception("a task for LMCache failed")
                self.results[task] = failed
            self.notifier.notify()

        self.threads.submit(run)
        return task

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)
        self.notifier.close()


class L2Adapter(L2AdapterInterface):
    """For `lmcache server --l2-adapter`, with `"type": "plugin"`."""

    def __init__(
        self, params: Mapping[str, Any], l1_memory_desc: L1MemoryDesc | None = None
    ) -> None:
        super().__init__()
        check_command_line(sys.argv[1:])
        settings = Settings.read(params)
        self._pin_ttl = settings.pin_ttl
        self._scope = _scope(settings)
        self._refuses_uint8 = settings.shard is not None and settings.kv_format is None
        self._logged_refusal = False
        self._cache = settings.open_cache()
        if l1_memory_desc is not None:
            # Past the stable size, a lazy arena is still growing.
            size = l1_memory_desc.stable_registration_size or l1_memory_desc.size
            self._cache.register(view_at(l1_memory_desc.ptr, size))
        self._stores, self._lookups, self._loads = map(_Tasks, ("store", "lookup", "load"))

    def _names(self, keys: Sequence[ObjectKey]) -> list[str]:
        """LMCache keeps "@" out of the model's name and the salt."""
        return [
            f"{self._scope}@{key.model_name}@{key.kv_rank:08x}@{key.object_group_id:x}"
            f"@{key.chunk_hash.hex()}@{key.cache_salt}"
            for key in keys
        ]

    def _may_store(self, chunks: Sequence[MemoryObj]) -> bool:
        """`kv_format` is in the scope, so what no server stores without it is a miss."""
        if not (self._refuses_uint8 and any(torch.uint8 in dtypes_of(each) for each in chunks)):
            return True
        if not self._logged_refusal:
            self._logged_refusal = True
            logger.warning(
                "tensortier stores no uint8 chunks, since they may hold any quantised or "
                'serialised format. To store them, name it in "kv_format" in adapter_params.'
            )
        return False

    def get_store_event_fd(self) -> int:
        return int(self._stores.notifier.fileno())

    def get_lookup_and_lock_event_fd(self) -> int:
        return int(self._lookups.notifier.fileno())

    def get_load_event_fd(self) -> int:
        return int(self._loads.notifier.fileno())

    def submit_store_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        keys, objects = list(keys), list(objects)

        def store() -> L2StoreResult:
            if not self._may_store(objects):
                return L2StoreResult(False, 0)
            statuses = self._cache.put(self._names(keys), [memory_of(chunk) for chunk in objects])
            added = [index for index, status in enumerate(statuses) if status is Status.OK]
            sizes = [objects[index].get_size() for index in added]
            if added:
                self._notify_keys_stored([keys[index] for index in added], sizes)
            return L2StoreResult(all(statuses), sum(sizes))

        return self._stores.submit(store, L2StoreResult(False, 0))

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        results = self._stores.results
        return {task: results.pop(task) for task in results.copy()}

    def submit_lookup_and_lock_task(self, keys: list[ObjectKey], group_layout_descs: object) -> int:
        names = self._names(keys)
        return self._lookups.submit(
            lambda: _bitmap(self._cache.pin(names, self._pin_ttl)), Bitmap(len(keys))
        )

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        return self._lookups.results.pop(task_id, None)

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        self._lookups.threads.submit(self._cache.unpin, self._names(keys))

    def submit_load_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        keys, objects = list(keys), list(objects)

        def load() -> Bitmap:
            hits = self._cache.get_into(self._names(keys), [memory_of(chunk) for chunk in objects])
            if any(hits):
                self._notify_keys_accessed(list(itertools.compress(keys, hits)))
            return _bitmap(hits)

        return self._loads.submit(load, Bitmap(len(keys)))

    def query_load_result(self, task_id: int) -> Bitmap | None:
        return self._loads.results.pop(task_id, None)

    def delete(self, keys: list[ObjectKey]) -> None:
        names = self._names(keys)
        found = zip(keys, self._cache.stat(names), self._cache.remove(names), strict=True)
        if sizes := {key: stat.size for key, stat, removed in found if stat and removed}:
            self._notify_keys_deleted(list(sizes), list(sizes.values()))

    def report_status(self) -> dict[str, Any]:
        # Health is the adapter's own: LMCache serves on while the store is away.
        return {"is_healthy": True, "type": "tensortier", **self._cache.stats()}

    def close(self) -> None:
        """Once it returns, nothing touches LMCache's memory."""
        for tasks in self._stores, self._lookups, self._loads:
            tasks.close()
        self._cache.close()

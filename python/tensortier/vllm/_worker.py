"""The connector in each worker, which moves one rank's bytes."""

import logging
import socket
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from vllm import envs
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import is_full_attention_spec

from tensortier._background import Background
from tensortier._best_effort_cache import BestEffortCache
from tensortier._key_prefixes import digest_of
from tensortier._paged_cache import Load, PagedCache, Region, Save
from tensortier._types import Seconds, Status
from tensortier.vllm._messages import Block, Plan, RankDescription, Report, SaveOrder, shard_key
from tensortier.vllm._metrics import Stats
from tensortier.vllm._options import Options
from tensortier.vllm._refusals import check_backends, refuse_if
from tensortier.vllm._weights import Adapters

logger = logging.getLogger("tensortier")

# How long a step that computes nothing waits for a lookup or a transfer.
# A new request waits as long, but an engine that spins would take the CPU from the transfer.
IDLE_WAIT_SECONDS = 0.01
# Below this, the cost of each value keeps a GPU's link from being filled.
SMALL_VALUE_BYTES = 256 << 10
SPEC_SETTINGS = (
    *("block_size", "page_size_bytes", "dtype", "dtypes", "shapes", "kv_quant_mode"),
    *("cache_dtype_str", "sliding_window", "attention_chunk_size"),
)

_workers: "weakref.WeakValueDictionary[str, Worker]" = weakref.WeakValueDictionary()


def connector_name(config: Any) -> str:
    """Return the name by which a scheduler finds its own connector in each worker."""
    return digest_of(config.instance_id, config.kv_transfer_config.kv_connector_extra_config)


def call_connector(vllm_worker: Any, name: str, method: str, *arguments: Any) -> Any:
    """Call a method of the named connector. The scheduler runs this in every worker."""
    worker = _workers[name]
    worker.adapters = worker.adapters or Adapters(vllm_worker)
    return getattr(worker, method)(*arguments)


def _layer_specs(kv_config: Any) -> Iterator[tuple[int, Any, Any]]:
    """Yield the group, the placement and the spec of each run of layers that the store serves."""
    for tensor in kv_config.kv_cache_tensors:
        for index in kv_config.prefix_cacheable_group_ids:
            group = kv_config.kv_cache_groups[index]
            if tensor.layers[0] in group.layer_names:
                by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
                yield index, tensor, by_layer.get(tensor.layers[0], group.kv_cache_spec)


def page_regions(kv_config: Any) -> list[Region]:
    """Return where the served groups have their pages."""
    return [
        Region(
            group=group,
            offset=tensor.offset,
            layers=len(tensor.layers),
            layer_stride=tensor.layer_stride,
            block_stride=tensor.block_stride,
            page_bytes=spec.page_size_bytes,
        )
        for group, tensor, spec in _layer_specs(kv_config)
    ]


def _hardware() -> object:
    """Describe the device, since attention kernels order a page's bytes to suit it."""
    if current_platform.is_cpu():
        features = torch.cpu.get_capabilities()
        return "cpu", sorted(name for name, value in features.items() if value is True)
    return current_platform.device_name, current_platform.get_device_capability()


class Worker:
    """One rank's part of the connector. Only the worker's main thread may use it."""

    def __init__(self, config: Any, kv_config: Any, options: Options) -> None:
        self._stats = Stats({})
        self.adapters: Adapters | None = None
        self._config = config
        self._kv_config = kv_config
        self._store = BestEffortCache(options.store, "vllm")
        # An offline engine may exit without a shutdown, and its last saves should still end.
        self.close = weakref.finalize(self, self._store.close)
        self._background = Background("tt-remove")
        stage = get_pp_group().rank_in_group
        tensor_rank = get_tensor_model_parallel_rank()
        self._rank: int = stage * config.parallel_config.tensor_parallel_size + tensor_rank
        # Ranks with equal bytes, as with MLA, share a key and take turns to write.
        self._replicas = int(kv_config.kv_tp_replicas)
        self._turn = tensor_rank % self._replicas
        self._shard = f"{stage}.{tensor_rank // self._replicas}"
        groups = kv_config.kv_cache_groups
        # vLLM can keep what precedes a failed block only if there is one group. A sliding window
        # would then also lack the earlier blocks that it needs there.
        self._reports_blocks = len(groups) == 1 and is_full_attention_spec(groups[0].kv_cache_spec)
        self._loads: dict[str, tuple[Load, list[Block]]] = {}
        self._saves: dict[int, tuple[Save, list[Block]]] = {}
        self._ended_saves: Counter[int] = Counter()
        self._failed_blocks: set[int] = set()
        self._is_idle = False
        _workers[connector_name(config)] = self

    def register(self, layers: dict[str, torch.Tensor]) -> None:
        """Take the paged cache, which vLLM hands over as views of one allocation."""
        runs = list(_layer_specs(self._kv_config))
        names = [name for _, tensor, _ in runs for name in tensor.layers]
        views = [layers[name] for name in names]
        storages = {view.untyped_storage().data_ptr() for view in views}
        refuse_if(len(storages) > 1, "a KV cache that is spread over several allocations")
        memory = torch.empty(0, dtype=torch.uint8, device=views[0].device if views else "cpu")
        if views:
            memory.set_(views[0].untyped_storage())
            self._store.register(memory)
        self._pages = PagedCache(memory, self._kv_config.num_blocks, page_regions(self._kv_config))
        modules = self._config.compilation_config.static_forward_context
        backends = [modules[name].get_attn_backend().get_name() for name in names]
        check_backends(self._config, backends)
        self._form = digest_of(
            (_hardware(), self._kv_config.kv_cache_layout, self._kv_config.hash_block_size),
            [(group, tensor.layers, type(spec)) for group, tensor, spec in runs],
            [getattr(spec, name, None) for _, _, spec in runs for name in SPEC_SETTINGS],
            (backends, envs.VLLM_BATCH_INVARIANT),
            [view.shape[1:] for view in views],
        )
        smallest = min(self._pages.block_bytes.values(), default=SMALL_VALUE_BYTES)
        if not memory.is_cpu and smallest < SMALL_VALUE_BYTES and self._rank == 0:
            logger.warning(
                "tensortier stores blocks of only %d KiB; a larger --block-size would load faster",
                smallest >> 10,
            )

    def describe(self) -> tuple[RankDescription, str]:
        """Return this rank's description, and its host's name."""
        groups = tuple(self._pages.block_bytes)
        return RankDescription(self._shard, groups, self._form), socket.gethostname()

    def load_adapter(self, lora_request: Any) -> str | None:
        """See `Adapters.load`."""
        assert self.adapters is not None
        return self.adapters.load(lora_request)

    def _keys_and_values(self, blocks: list[Block]) -> tuple[list[str], list[Any]]:
        keys = [shard_key(block.name, self._shard) for block in blocks]
        return keys, [self._pages.block(block.group, block.block_id) for block in blocks]

    def _own(self, blocks: list[Block]) -> list[Block]:
        """Leave out the groups that have no layer in this pipeline stage."""
        return [block for block in blocks if block.group in self._pages.block_bytes]

    def start_loads(self, plan: Plan) -> None:
        self._is_idle = plan.is_idle
        for request_id, blocks in plan.loads.items():
            own = self._own(blocks)
            load = Load(self._store, self._background, *self._keys_and_values(own))
            self._loads[request_id] = load, own

    def start_saves(self, orders: dict[int, SaveOrder]) -> None:
        for number, order in orders.items():
            own = self._own(order.blocks) if self._has_adapter_of(order) else []
            own = [block for block in own if block.block_id % self._replicas == self._turn]
            if own:
                save = Save(self._store, *self._keys_and_values(own), order.pin_ttl)
                self._saves[number] = save, own
            else:
                self._ended_saves[number] = 1

    def _has_adapter_of(self, order: SaveOrder) -> bool:
        if order.adapter is None:
            return True
        assert self.adapters is not None
        return self.adapters.digest(order.adapter.adapter_id) == order.adapter.digests[self._rank]

    def _take_timeout(self) -> float:
        """Return how long to wait for a transfer: briefly for the first of an idle step, else 0."""
        timeout = IDLE_WAIT_SECONDS if self._is_idle else 0
        self._is_idle = False
        return timeout

    def _bytes_with(self, wanted: Status, blocks: list[Block], statuses: list[Status]) -> int:
        pairs = zip(blocks, statuses, strict=True)
        return sum(self._pages.block_bytes[block.group] for block, got in pairs if got is wanted)

    def take_loads(self) -> Any:
        """Return the requests whose loads have ended, each exactly once."""
        results = KVConnectorTransferResults()
        for request_id, (load, blocks) in list(self._loads.items()):
            if (statuses := load.poll(self._take_timeout())) is None:
                continue
            del self._loads[request_id]
            results.finished_recving.add(request_id)
            if not blocks:
                continue
            failed = [block for block, status in zip(blocks, statuses, strict=True) if not status]
            if self._reports_blocks:
                self._failed_blocks.update(block.block_id for block in failed)
            elif failed:
                results.failed_recving.add(request_id)
            self._stats.count("loaded_values", len(blocks) - len(failed))
            self._stats.count("loaded_bytes", self._bytes_with(Status.OK, blocks, statuses))
            self._stats.count("failed_loads", len(failed))
            self._stats.observe("load", time.monotonic() - load.start_time)
        return results

    def abandon_loads(self) -> None:
        """Wait until no load writes the paged cache. Their blocks may then go to other requests."""
        for request_id, (load, _) in self._loads.items():
            load.poll(None)
            self._loads[request_id] = load, []

    def take_failed_blocks(self) -> set[int]:
        failed = self._failed_blocks
        self._failed_blocks = set()
        return failed

    def _poll_save(self, number: int, timeout: Seconds) -> None:
        save, blocks = self._saves[number]
        if (statuses := save.poll(timeout)) is None:
            return
        del self._saves[number]
        self._ended_saves[number] = 1
        self._stats.count("saved_values", statuses.count(Status.OK))
        self._stats.count("saved_bytes", self._bytes_with(Status.OK, blocks, statuses))
        self._stats.count("failed_saves", sum(not status for status in statuses))
        self._stats.observe("save", time.monotonic() - save.start_time)

    def poll_saves(self) -> None:
        for number in list(self._saves):
            self._poll_save(number, self._take_timeout())

    def finish_saves(self, unsent: dict[int, SaveOrder]) -> None:
        """Start these saves too, and wait until no save reads the paged cache."""
        self.start_saves(unsent)
        for number in list(self._saves):
            self._poll_save(number, None)

    def take_stats(self) -> Stats | None:
        return self._stats.take()

    def take_report(self) -> Report | None:
        changed = self.adapters.take_changed() if self.adapters else set()
        report = Report(self._ended_saves, changed)
        self._ended_saves = Counter()
        return report if report.ended_saves or changed else None

"""vLLM's KV connector interface, passed on to the scheduler's part or to a worker's."""

from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)
from vllm.platforms import current_platform

from tensortier.vllm._engine import Engine
from tensortier.vllm._messages import Plan, Report
from tensortier.vllm._metrics import PromMetrics, Stats
from tensortier.vllm._options import Options
from tensortier.vllm._refusals import check_kv_cache
from tensortier.vllm._scheduler import Scheduler
from tensortier.vllm._worker import Worker

# Attention kernels split larger blocks, which they can do only if layers come before blocks.
MAX_UNSPLIT_BLOCK_TOKENS = 64


class Connector(KVConnectorBase_V1, SupportsHMA):
    """Stores vLLM's KV blocks in a cache namespace. vLLM creates one in each process of an engine.

    Its options are in `kv_connector_extra_config`: `tag`, `weights_id`, `handoff_ttl`,
    `lookup_deadline`, and any argument of `Client` except `kind`. The default namespace is "vllm".

    Errors: the constructor raises `ArgumentError` for an invalid option or a configuration that it
    does not serve, and `RefusedError` if the node rejects the client. After that, a failure of the
    store is logged, and vLLM computes the blocks.

    Threads: vLLM calls each instance from one thread.

    Closing: `shutdown()` waits for running saves and disconnects.
    """

    # A lost save is only a miss, also in a hand-off.
    requires_kv_delivery = False

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        given = self._kv_transfer_config.kv_connector_extra_config
        self._options = Options(given, "handoff_ttl", "weights_id")
        check_kv_cache(vllm_config, kv_cache_config)
        self._part: Scheduler | Worker | None = None
        if role == KVConnectorRole.WORKER:
            self._part = self._worker = Worker(vllm_config, kv_cache_config, self._options)
        else:
            self._engine = Engine.constructing()
            self._engine.recompute_failed_loads()

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """Ask for a layout in which a block is one run of bytes, and so one copy on a GPU."""
        may_split = (
            vllm_config.model_config.is_hybrid
            or vllm_config.cache_config.block_size > MAX_UNSPLIT_BLOCK_TOKENS
        )
        return "BLHNC" if current_platform.is_cuda() and not may_split else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(dict(data or {}))

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> PromMetrics:
        return PromMetrics(*arguments)

    def get_kv_connector_stats(self) -> Stats | None:
        return self._part.take_stats() if self._part else None

    def shutdown(self) -> None:
        if part := self._part:
            self._part = None
            part.close()

    # The scheduler's calls.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self._scheduler = Scheduler(
            self._vllm_config, self._options, self._engine, kv_cache_manager
        )
        self._part = self._scheduler

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add_request(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.offer(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._scheduler.start_load(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        return self._scheduler.plan(scheduler_output.num_scheduled_tokens)

    def update_connector_output(self, connector_output: Any) -> None:
        if report := connector_output.kv_connector_worker_meta:
            self._scheduler.apply_report(report)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        # Saves hold their own blocks, so vLLM can free the request's at once.
        return False, self._scheduler.end_request(request)

    request_finished_all_groups = request_finished

    def has_pending_push_work(self) -> bool:
        return bool(self._scheduler.saves)

    has_pending_block_frees = has_pending_push_work

    def reset_cache(self) -> bool:
        return self._scheduler.clear_store()

    # A worker's calls.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker.register(kv_caches)

    def start_load_kv(self, forward_context: Any, **step: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_save(self) -> None:
        self._worker.start_saves(self._get_connector_metadata().saves)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = self._worker.take_loads()
        self._worker.poll_saves()
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_failed_blocks()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Do nothing. Blocks move whole, since replayed CUDA graphs skip the calls for layers."""

    def save_kv_layer(self, *layer: Any, **step: Any) -> None:
        """Do nothing. See `wait_for_layer_load`."""

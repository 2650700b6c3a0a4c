"""vLLM's encoder cache connector, on `EmbeddingCache`.

An engine dies if a worker lacks an output that the scheduler has promised, and a pin is no help
when its node fails. So the scheduler fetches each output before it promises it, and sends it to
the workers with the step.
"""

import itertools
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.distributed.ec_transfer.ec_connector.base import (
    ECConnectorBase,
    ECConnectorMetadata,
    ECConnectorRole,
)
from vllm.distributed.ec_transfer.ec_connector.utils import (
    PlaceholderMetadataResolver,
    collect_ec_item_metadata,
)
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from tensortier._background import Background
from tensortier.embedding import EmbeddingCache
from tensortier.vllm._engine import Engine
from tensortier.vllm._identity import encoder_prefix
from tensortier.vllm._options import Options
from tensortier.vllm._refusals import check_engine, refuse_if

logger = logging.getLogger("tensortier")

FETCH_THREADS = 4
# The most requests whose outputs the scheduler holds. Others wait until one of them has run.
MAX_FETCHING_REQUESTS = 64
MAX_QUEUED_SAVES = 32
# Fetches queue up behind a frozen node. One that has waited this long is a miss.
MAX_QUEUED_SECONDS = 2.0


@dataclass
class EncoderPlan(ECConnectorMetadata):
    """One step's work: the outputs to take, and those to save again from the worker's own cache."""

    prefix: str
    loads: dict[str, torch.Tensor] = field(default_factory=dict)
    saves: set[str] = field(default_factory=set)


class EncoderConnector(ECConnectorBase):
    """Stores the outputs of a multimodal encoder, so that a cluster encodes each image once.

    Its options are in `ec_connector_extra_config`: `tag`, `lookup_deadline`, and any argument of
    `Client` except `kind` and `device`. The default namespace is "embeddings".

    Errors: the constructor raises as that of `Connector` does. After that, a failure of the store
    is logged, and vLLM encodes the item. A request that came without its image then fails.

    Threads: vLLM calls each instance from one thread.

    Closing: `shutdown()` waits for running saves and disconnects.
    """

    def __init__(self, vllm_config: Any, role: Any) -> None:
        super().__init__(vllm_config, role)
        self._options = Options(vllm_config.ec_transfer_config.ec_connector_extra_config)
        check_engine(vllm_config)
        refuse_if("device" in self._options.store, "the option device for encoder outputs")
        refuse_if(
            vllm_config.lora_config and vllm_config.lora_config.enable_tower_connector_lora,
            "encoder outputs with --enable-tower-connector-lora",
        )
        refuse_if(
            not vllm_config.model_config.is_multimodal_model,
            "encoder outputs for a model that takes only text",
        )
        self._cache = EmbeddingCache(encoder="vllm", local_bytes=0, **self._options.store)
        self._savers = Background("tt-encoder-save", MAX_QUEUED_SAVES)
        self._fetchers = ThreadPoolExecutor(FETCH_THREADS, "tt-encoder-fetch")
        if role == ECConnectorRole.SCHEDULER:
            self._engine = Engine.constructing()
            self._weights_epoch = self._engine.weights_epoch
            self._plan = EncoderPlan(encoder_prefix(self._engine, self._options.tag))
            self._metadata = PlaceholderMetadataResolver(vllm_config.model_config)
            # For each request, the fetch of each item that it has yet to pass.
            self._fetches: dict[str, dict[str, Future[torch.Tensor | None]]] = {}
            self._offered: dict[str, torch.Tensor] = {}
            self._unavailable: set[str] = set()
            # The outputs that vLLM's own cache has kept from earlier weights.
            self._old_items: set[str] = set()

    def shutdown(self) -> None:
        self._fetchers.shutdown(cancel_futures=True)
        self._savers.close()
        self._cache.close()

    # The scheduler's calls.

    def _refresh_prefix(self) -> None:
        if self._weights_epoch != self._engine.weights_epoch:
            self._weights_epoch = self._engine.weights_epoch
            prefix = encoder_prefix(self._engine, self._options.tag)
            if prefix != self._plan.prefix:
                self._plan.prefix = prefix
                self._fetches.clear()
                self._old_items = self._engine.encoded_items()

    def _fetch(self, key: str, rows: int, queued_at: float) -> torch.Tensor | None:
        if time.monotonic() - queued_at > MAX_QUEUED_SECONDS:
            return None
        output = self._cache.get(key)
        # A client may have given the id of one image to another.
        return output if isinstance(output, torch.Tensor) and len(output) == rows else None

    def _lacks_input(self, item: Any) -> bool:
        """Return whether the item came only with its size, from a proxy that had it encoded."""
        return item.data is not None and set(item.data) <= self._metadata.fields_for(item.modality)

    def ensure_cache_available(self, request: Any, num_computed_tokens: int) -> bool:
        """Fetch the outputs that the request has yet to pass. Return whether that is done."""
        self._refresh_prefix()
        self._offered = {}
        items = [
            item
            for item in request.mm_features
            if item.mm_position.offset + item.mm_position.length > num_computed_tokens
        ]
        earlier = self._fetches.pop(request.request_id, {})
        if not items:
            return True
        has_blocks = request.num_computed_tokens > 0
        if not (earlier or has_blocks) and len(self._fetches) >= MAX_FETCHING_REQUESTS:
            return False
        own = self._engine.scheduler.encoder_cache_manager.cached
        fetches = self._fetches[request.request_id] = {}
        for item in items:
            name = item.identifier
            if name in earlier:
                fetches[name] = earlier[name]
            # An engine that only encodes must see that the store has what it has itself.
            elif name not in fetches and (
                name not in own or not self.is_consumer or self._lacks_input(item)
            ):
                key = f"{self._plan.prefix}/{name}"
                fetches[name] = self._fetchers.submit(
                    self._fetch, key, item.mm_position.get_num_embeds(), time.monotonic()
                )
        if not all(fetch.done() for fetch in fetches.values()):
            return False
        self._offered = {
            name: output
            for name, fetch in fetches.items()
            if (output := fetch.result()) is not None
        }
        missing = [item for item in items if item.identifier not in self._offered]
        if not self.is_consumer:
            self._plan.saves |= (
                {item.identifier for item in missing} - self._old_items
            ) & own.keys()
        elif any(self._lacks_input(item) and not own.get(item.identifier) for item in missing):
            logger.warning(
                "request %r has no image, and its output is not in tensortier", request.request_id
            )
            self._unavailable.add(request.request_id)
            return False
        return True

    def has_cache_item(self, identifier: str) -> bool:
        """Answer for the request of the last `ensure_cache_available`, which vLLM is scheduling."""
        return identifier in self._offered

    def update_state_after_alloc(self, request: Any, index: int) -> None:
        name = request.mm_features[index].identifier
        if name in self._offered:
            self._plan.loads[name] = self._offered[name]

    def take_unavailable_requests(self) -> set[str]:
        unavailable = self._unavailable
        self._unavailable = set()
        return unavailable

    def build_connector_meta(self, scheduler_output: Any) -> EncoderPlan:
        plan = self._plan
        self._plan = EncoderPlan(plan.prefix)
        self._offered = {}
        return plan

    def request_finished(self, request: Any) -> tuple[bool, dict[str, Any] | None]:
        for fetch in self._fetches.pop(request.request_id, {}).values():
            fetch.cancel()
        if self.is_consumer:
            return False, None
        # A proxy sends the request on without the images that this names, so they must be stored.
        items = collect_ec_item_metadata(request.mm_features, self._metadata)
        stored = itertools.takewhile(
            lambda name: f"{self._plan.prefix}/{name}" in self._cache, items
        )
        return False, {name: items[name] for name in stored} or None

    # A worker's calls.

    def start_load_caches(self, encoder_cache: dict[str, torch.Tensor], **step: Any) -> None:
        device = self._vllm_config.device_config.device
        with gpu_sync_allowed():
            for name, output in self._get_connector_metadata().loads.items():
                encoder_cache[name] = output.to(device)

    def start_save_caches(self, encoder_cache: dict[str, torch.Tensor], **step: Any) -> None:
        if not self.is_consumer:
            # The scheduler counts a fetched output as cached in an engine that only encodes, too.
            self.start_load_caches(encoder_cache)
        for name in self._get_connector_metadata().saves & encoder_cache.keys():
            self.save_caches(encoder_cache, name)

    def save_caches(
        self, encoder_cache: dict[str, torch.Tensor], mm_hash: str, **step: Any
    ) -> None:
        is_first_rank = get_pp_group().is_first_rank and get_tensor_model_parallel_rank() == 0
        # vLLM also encodes while it measures its memory, outside any step.
        if not (self.is_producer and is_first_rank and self._connector_metadata):
            return
        key = f"{self._get_connector_metadata().prefix}/{mm_hash}"
        with gpu_sync_allowed():
            output = encoder_cache[mm_hash].cpu()
        if self.is_consumer:
            self._savers.run(self._cache.put, key, output)
        else:
            # An engine that only encodes may not answer before its outputs are in the store.
            self._cache.put(key, output)

"""The connector in the scheduler, which decides what the workers load and save."""

import functools
import logging
import socket
import weakref
from typing import Any

from vllm.platforms import current_platform

from tensortier._background import Background
from tensortier._best_effort_cache import BestEffortCache
from tensortier._errors import Error
from tensortier.vllm._engine import Engine
from tensortier.vllm._events import Announcer
from tensortier.vllm._groups import Groups
from tensortier.vllm._handoff import Role, marker_key, role_of, transfer_params
from tensortier.vllm._hints import read_hints
from tensortier.vllm._identity import Identity
from tensortier.vllm._local_caches import LocalCaches
from tensortier.vllm._lookups import Found, Lookup, Lookups, Query
from tensortier.vllm._messages import Block, Plan, Report, SaveOrder
from tensortier.vllm._metrics import HELD_BLOCKS, Stats
from tensortier.vllm._options import MAX_PIN_SECONDS, Options
from tensortier.vllm._pins import Pins
from tensortier.vllm._progress import Progress
from tensortier.vllm._saves import Saves
from tensortier.vllm._worker import IDLE_WAIT_SECONDS, call_connector, connector_name

logger = logging.getLogger("tensortier")
# vLLM shows lines below warnings only from its own loggers.
engine_logger = logging.getLogger("vllm.tensortier")


class Scheduler:
    """The scheduler's part of the connector. Only the scheduler's thread may use it."""

    def __init__(self, config: Any, options: Options, engine: Engine, cache_manager: Any) -> None:
        self._engine = engine
        self._options = options
        self._name = connector_name(config)
        transfer = config.kv_transfer_config
        # As a child of MultiConnector, this connector leaves hand-offs to another, such as NIXL.
        is_alone = engine.config.kv_transfer_config is transfer
        self._kv_role = transfer.kv_role if is_alone else None
        # With speculation or ReplaySSM, Mamba states past the prompt are written after their step.
        self._steps_end_exactly = not (
            config.speculative_config or config.cache_config.use_replayssm
        )
        # vLLM's CPU kernels for LoRA apply a loaded adapter to requests that have none.
        self._saves_base_model = not (config.lora_config and current_platform.is_cpu())
        self._store = BestEffortCache(options.store, "vllm")
        self._background = Background("tt-pins")
        described = self._call_workers("describe")
        ranks = [rank for rank, _ in described]
        load_adapter = functools.partial(self._call_workers, "load_adapter")
        self._identity = Identity(engine, options, ranks, load_adapter)
        engine_logger.info("tensortier's key prefix is %s", self._identity.model_prefix)
        self._groups = Groups(cache_manager, ranks, config.num_prefill_lookahead_tokens)
        self._lookups = Lookups(self._store, self._groups)
        self._pins = Pins(self._store, self._background, self._groups)
        self.saves = Saves(cache_manager.block_pool, len(ranks))
        self._announcer: Announcer | None = None
        if config.kv_events_config and config.kv_events_config.enable_kv_cache_events:
            own = {rank.shard for rank, host in described if host == socket.gethostname()}
            self._announcer = Announcer(self._store, engine, own or {ranks[0].shard})
        self._requests: dict[str, Progress] = {}
        self._loads: dict[str, list[Block]] = {}
        # The requests that have had a load and no step since. An aborted one stays while it loads.
        self._loading: weakref.WeakSet[Any] = weakref.WeakSet()
        # An idle engine waits for one lookup in each step.
        self._may_wait = True
        self._local_caches = LocalCaches(engine)
        self._stats = Stats({})
        self._reported = {HELD_BLOCKS: 0, "store_errors": 0}
        engine.before_disturbance.append(self._finish_saves)
        engine.before_preemption.append(self._take_back_loads)
        engine.after_reset.append(self._after_reset)

    def _call_workers(self, method: str, *arguments: object) -> list[Any]:
        return self._engine.call_workers(call_connector, self._name, method, *arguments)

    def _refresh_identity(self) -> bool:
        """Read the weights again if they may have changed, and return whether they have."""
        before = self._identity.model_prefix
        self._identity.refresh()
        if self._identity.model_prefix == before:
            return False
        engine_logger.info("new weights: the key prefix is now %s", self._identity.model_prefix)
        self._stats.count("weight_changes", 1)
        self._local_caches.note_new_weights()
        if self._announcer:
            self._announcer.withdraw_all()
        return True

    def add_request(self, request: Any) -> None:
        """Take a new request, and start its lookup unless that needs a call to the workers."""
        role = role_of(request, self._kv_role) if self._kv_role else Role(False, False)
        progress = Progress(request, role, read_hints(request))
        self._requests[request.request_id] = progress
        if lora := request.lora_request:
            if lora.load_inplace:
                self._identity.forget_adapter(lora.lora_int_id)
        elif self._identity.is_fresh:
            self._start_lookup(progress)

    def _start_lookup(self, progress: Progress) -> Lookup:
        """Return the request's lookup, which starts again if the weights have changed since."""
        request = progress.request
        self._refresh_identity()
        keyspace = self._identity.keyspace(request)
        if progress.lookup is None or keyspace != progress.keyspace:
            self._withdraw_marker(progress)
            marker = marker_key(keyspace.prefix, request, self._groups)
            query = Query(
                prefix=keyspace.prefix,
                hashes=request.block_hashes.copy(),
                # The last token must be computed, for its logits.
                max_tokens=self._groups.round_down(request.num_tokens - 1),
                announced=marker if progress.role.is_prefill else None,
                awaited=marker
                if progress.role.is_decode and not progress.role.is_prefill
                else None,
                prefetches=progress.hints.prefetches,
            )
            progress.keyspace = keyspace
            progress.lookup = Lookup(self._lookups, query)
            if query.awaited:
                # The prefill engine's pins may end while the request queues here.
                self._pins.hold(request.request_id, progress, query.max_tokens, MAX_PIN_SECONDS)
        return progress.lookup

    def offer(self, request: Any, local_tokens: int) -> int | None:
        """Return how many tokens after `local_tokens` can be loaded, or `None` if not yet known."""
        progress = self._requests[request.request_id]
        if progress.preemptions != request.num_preemptions:
            progress = self._start_again(progress)
        progress.local_tokens = local_tokens
        lookup = self._start_lookup(progress)
        if progress.loaded_tokens:
            return 0
        if self._may_wait and not self._engine.scheduler.running:
            # With nothing to compute, the engine would spin, and keep the GIL from the lookup.
            self._may_wait = False
            lookup.wait(IDLE_WAIT_SECONDS)
        if (found := lookup.poll(self._stats)) is None:
            return None
        progress.found = found
        if request.skip_reading_prefix_cache:
            return 0
        return found.longest_hit(self._groups, local_tokens, lookup.query.max_tokens) - local_tokens

    def _start_again(self, progress: Progress) -> Progress:
        self._withdraw_marker(progress)
        request = progress.request
        fresh = Progress(request, progress.role, progress.hints, request.num_preemptions)
        self._requests[request.request_id] = fresh
        return fresh

    def start_load(self, request: Any, tokens: int) -> None:
        """Have the workers load so many of the offered tokens, into the blocks just allocated."""
        progress = self._requests[request.request_id]
        progress.loaded_tokens = progress.local_tokens + tokens
        self._loads[request.request_id] = progress.blocks_to_load(self._groups)
        self._loading.add(request)
        self._local_caches.note_use(request, progress.prefix)

    def plan(self, scheduled_tokens: dict[str, int]) -> Plan:
        """Return the work for a step that computes so many tokens of each request."""
        if scheduled_tokens:
            self._refresh_identity()
        self._may_wait = True
        for request_id, tokens in scheduled_tokens.items():
            self._plan_request(self._requests[request_id], tokens)
        plan = Plan(self._loads, self.saves.take_unsent(), is_idle=not scheduled_tokens)
        self._loads = {}
        return plan

    def _plan_request(self, progress: Progress, scheduled_tokens: int) -> None:
        request = progress.request
        keyspace = self._identity.keyspace(request)
        progress.is_mixed |= keyspace != progress.keyspace
        if not progress.computed_tokens or progress.is_mixed:
            self._local_caches.note_use(request, keyspace.prefix)
        if not progress.computed_tokens:
            self._begin(progress)
        progress.computed_tokens = request.num_computed_tokens + scheduled_tokens
        if self._steps_end_exactly and not progress.computed_tokens % self._groups.step_tokens:
            progress.checkpoints.add(progress.computed_tokens)
        if progress.role.is_prefill or not self.saves.is_backed_up:
            # Tokens past the known ones are drafts, which may be rejected, or are not sampled yet.
            self._save(progress, min(progress.computed_tokens, request.num_tokens))

    def _begin(self, progress: Progress) -> None:
        """Take stock at a request's first step, when the outcome of its load is known."""
        request = progress.request
        self._loading.discard(request)
        if request.num_computed_tokens < progress.loaded_tokens:
            progress.found = Found()
        has_local_hit = (
            progress.local_tokens or request.num_computed_tokens > progress.loaded_tokens
        )
        progress.is_mixed |= self._local_caches.may_be_stale(request, bool(has_local_hit))
        if progress.role.is_decode:
            self._pins.release([request.request_id])

    def _save(self, progress: Progress, tokens: int) -> None:
        """Save the blocks that the first `tokens` tokens complete, whose KV must be final."""
        request = progress.request
        if progress.is_mixed or progress.keyspace is None:
            return
        if progress.keyspace.adapter is None and not self._saves_base_model:
            return
        if request.resumable:
            # The next part of a streamed input overwrites the last generated token.
            tokens = min(tokens, request.num_prompt_tokens)
        blocks: list[Block] = []
        for group in self._groups.all:
            is_inexact = group.is_mamba and not self._steps_end_exactly
            final_tokens = min(tokens, request.num_prompt_tokens - 1) if is_inexact else tokens
            if not (positions := progress.advance(group, final_tokens)):
                continue
            blocks += progress.blocks_to_save(group, positions)
            if self._announcer and (group.is_full or not self._groups.full):
                self._announcer.watch(request, progress.prefix, group, positions)
        if not progress.role.is_prefill:
            blocks = [block for block in blocks if not self.saves.is_saving(block.name)]
        if blocks and self.saves.is_backed_up and not progress.role.is_prefill:
            self._stats.count("skipped_blocks", len(blocks))
        elif blocks:
            pin_ttl = self._options.handoff_ttl if progress.role.is_prefill else None
            self.saves.start(SaveOrder(blocks, progress.keyspace.adapter, pin_ttl))

    def apply_report(self, report: Report) -> None:
        self.saves.report(report.ended_saves)
        for adapter_id in report.changed_adapters:
            self._identity.forget_adapter(adapter_id)

    def end_request(self, request: Any) -> dict[str, Any] | None:
        """Save what is left of a request, and return its `kv_transfer_params`."""
        if (progress := self._requests.pop(request.request_id, None)) is None:
            return None
        tokens = 0
        if progress.computed_tokens and progress.preemptions == request.num_preemptions:
            # The last token was sampled, and its KV was not computed.
            finished = request.num_computed_tokens - request.num_in_flight_tokens
            tokens = min(finished, max(request.num_tokens - 1, request.num_prompt_tokens))
            self._save(progress, tokens)
        elif progress.lookup:
            progress.lookup.future.cancel()
        if progress.role.is_decode:
            self._pins.release([request.request_id])
        self.saves.when_ended(functools.partial(self._after_saves, progress, tokens))
        wants_decode = progress.role.is_prefill and transfer_params(request).get("do_remote_decode")
        return {"do_remote_prefill": True} if wants_decode else None

    def _after_saves(self, progress: Progress, tokens: int) -> None:
        self._withdraw_marker(progress)
        self._pins.apply_hints(progress, tokens)

    def _withdraw_marker(self, progress: Progress) -> None:
        if progress.lookup and (marker := progress.lookup.query.announced):
            # The lookup sets the marker, and may still be running.
            progress.lookup.future.add_done_callback(
                lambda _: self._background.run(self._store.remove, [marker])
            )

    def _finish_saves(self) -> None:
        """Wait for the saves, since their blocks are about to be freed, unmapped or overwritten."""
        if self.saves:
            self._call_workers("finish_saves", self.saves.take_unsent())
            self.saves.end_all()

    def _take_back_loads(self) -> None:
        known = self._engine.scheduler.requests
        if requests := [each for each in self._loading if known.get(each.request_id) is each]:
            self._call_workers("abandon_loads")
        for request in requests:
            self._engine.take_back_load(request)
            if progress := self._requests.get(request.request_id):
                self._start_again(progress)
        self._loading.clear()

    def _after_reset(self, is_done: bool) -> None:
        if is_done:
            self._local_caches.note_reset()
        if self._announcer:
            self._announcer.announce_again()

    def clear_store(self) -> bool:
        """Remove the blocks of this engine's weights, unless it is paused or they have changed.

        vLLM asks at every pause, and trainers after every update. New weights get new keys, so that
        needs no removal, which would cost all other engines their cache.
        """
        if self._engine.is_paused or self._refresh_identity():
            return True
        try:
            self._store.remove_prefix(self._identity.model_prefix)
        except Error as error:
            logger.warning("tensortier could not remove this model's blocks: %s", error)
            return False
        for progress in self._requests.values():
            progress.found = Found()
        return True

    def take_stats(self) -> Stats | None:
        counters = self._store.stats()
        errors = sum(counters.get(name, 0) for name in ("failures", "unreachable_misses"))
        self._stats.count("store_errors", max(errors - self._reported["store_errors"], 0))
        if self.saves.held_blocks != self._reported[HELD_BLOCKS]:
            self._stats.data[HELD_BLOCKS] = self.saves.held_blocks
        self._reported = {HELD_BLOCKS: self.saves.held_blocks, "store_errors": errors}
        return self._stats.take()

    def close(self) -> None:
        self._engine.before_disturbance.remove(self._finish_saves)
        if self._announcer:
            self._announcer.close()
        self._lookups.close()
        self._background.close()
        self._store.close()

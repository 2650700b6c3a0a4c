"""What the connectors need from vLLM's engine and do not get through its connector interface.

vLLM tells a connector nothing when weights change, or when its own prefix cache is reset. A
connector that did not know would serve old KV to new weights, and the blocks of its transfers would
make the reset fail. So this module finds the engine that is constructing the connector, and wraps
the two methods through which all of that passes. The connectors change nothing else in it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from tensortier.vllm._refusals import refuse_if

# The calls to workers that change neither weights nor stored KV. Any other call may, including
# every method that an RL framework adds to the workers.
ROUTINE_CALLS = (
    *("execute_model", "sample_tokens", "take_draft_token_ids", "execute_dummy_batch"),
    *("check_health", "get_supported_tasks", "get_kv_connector_handshake_metadata"),
    *("list_loras", "pin_lora", "profile", "reset_mm_cache", "shutdown"),
)
ADAPTER_CALLS = ("add_lora", "remove_lora")


def _constructing_engine() -> Any:
    # vLLM imports a connector's module while it reads its configuration, before this one can load.
    from vllm.v1.engine.core import EngineCore

    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), EngineCore):
        frame = frame.f_back
    refuse_if(frame is None, "a scheduler outside vLLM's EngineCore, whose weights it cannot see")
    return frame and frame.f_locals["self"]


class Engine:
    """One vLLM engine, as seen from its scheduler's thread.

    Attributes:
        weights_epoch: Grows whenever the model's weights may have changed.
        adapters_epoch: Grows whenever those or a LoRA adapter may have changed.
        before_disturbance: Called before a reset, and before workers get an unknown call.
        before_preemption: Called before a reset that takes the blocks of all requests away.
        after_reset: Called after an attempt to reset the prefix cache, with its outcome.
    """

    def __init__(self, core: Any) -> None:
        self.weights_epoch = 0
        self.adapters_epoch = 0
        self.before_disturbance: list[Callable[[], None]] = []
        self.before_preemption: list[Callable[[], None]] = []
        self.after_reset: list[Callable[[bool], None]] = []
        self._core = core
        self._call_workers = core.model_executor.collective_rpc
        core.model_executor.collective_rpc = self._watch_calls(self._call_workers)
        core.reset_prefix_cache = self._watch_resets(core.reset_prefix_cache)

    @classmethod
    def constructing(cls) -> Self:
        """Return the engine whose constructor is running. Both of its connectors get the same."""
        core = _constructing_engine()
        if not hasattr(core, "_tensortier"):
            core._tensortier = cls(core)
        engine: Self = core._tensortier
        return engine

    def _disturb(self) -> None:
        for callback in self.before_disturbance:
            callback()
        self.weights_epoch += 1
        self.adapters_epoch += 1

    def _watch_calls(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def watched(method: object, *arguments: Any, **options: Any) -> Any:
            if method in ADAPTER_CALLS:
                self.adapters_epoch += 1
            elif method not in ROUTINE_CALLS:
                self._disturb()
            return call(method, *arguments, **options)

        return watched

    def _watch_resets(self, reset: Callable[..., bool]) -> Callable[..., bool]:
        # A trainer in the engine's own process writes weights with no call to the workers. It has
        # to reset the prefix cache, though.
        @functools.wraps(reset)
        def watched(reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
            self._disturb()
            for callback in self.before_preemption if reset_running_requests else ():
                callback()
            is_done = reset(reset_running_requests, reset_connector)
            for listener in self.after_reset:
                listener(is_done)
            return is_done

        return watched

    def call_workers(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        """Run `function(worker, *arguments)` in each worker, after the steps that it has queued."""
        return list(self._call_workers(function, args=arguments))

    @property
    def config(self) -> Any:
        """The engine's configuration. A child of MultiConnector is given only a changed copy."""
        return self._core.vllm_config

    @property
    def scheduler(self) -> Any:
        """vLLM's scheduler, which exists only once the connectors have been constructed."""
        return self._core.scheduler

    @property
    def is_paused(self) -> bool:
        """Whether the engine is paused or asleep."""
        return bool(self.scheduler.pause_state != PauseState.UNPAUSED)

    @property
    def weight_version(self) -> str:
        """The label that a trainer has given to the current weights."""
        return str(self._core.get_weight_version())

    def encoded_items(self) -> set[str]:
        """Return the ids of the images and other items in vLLM's own encoder cache."""
        return set(self.scheduler.encoder_cache_manager.cached)

    def take_back_load(self, request: Any) -> None:
        """Free the blocks of a request that has not run since its load, and have it start again.

        vLLM preempts only running requests, so such a request would make a reset raise. The load
        must have ended. Its report still arrives, and vLLM then treats it as a failed one.
        """
        self.scheduler.kv_cache_manager.free(request)
        request.num_computed_tokens = 0
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            self.scheduler.failed_recving_kv_req_ids.add(request.request_id)

    def recompute_failed_loads(self) -> None:
        """Override `kv_load_failure_policy`, whose default turns an eviction into an error."""
        self.config.kv_transfer_config.kv_load_failure_policy = "recompute"

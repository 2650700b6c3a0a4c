"""The entry point that adds the weight-transfer backend `tensortier` to vLLM.

vLLM runs it in every process wherever tensortier is installed. It is therefore outside
`tensortier.vllm`, which is imported only by an engine that asks for it.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

BACKEND = "tensortier"
TRANSFER_CALLS = (
    *("init_weight_transfer_engine", "shutdown_weight_transfer_engine"),
    *("start_weight_update", "start_draft_weight_update", "update_weights", "finish_weight_update"),
)


def _watch_calls(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def watched(
        core: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        config = core.vllm_config.weight_transfer_config
        if method not in TRANSFER_CALLS or config is None or config.backend != BACKEND:
            return call(core, method, timeout, args, kwargs)
        from tensortier.vllm._updates import run_transfer_call

        return run_transfer_call(core, method, timeout, [*args, *(kwargs or {}).values()])

    return watched


def register() -> None:
    """Add the backend, and pass its calls through the engine's side of an update."""
    # The other adapters, such as LMCache's, may run in a vLLM that has no weight transfer.
    if importlib.util.find_spec("vllm.distributed.weight_transfer") is None:
        return
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory as factory
    from vllm.v1.engine.core import EngineCore

    if BACKEND not in factory._registry:
        factory.register_engine(BACKEND, "tensortier.vllm._transfer", "WeightTransfer")
        EngineCore.collective_rpc = _watch_calls(EngineCore.collective_rpc)

"""The engine's side of a weight update: what no single worker can decide or do."""

import logging
from typing import Any

from tensortier._errors import Error
from tensortier.vllm._dry_run import check_all_is_read
from tensortier.vllm._transfer import Prepared

logger = logging.getLogger("tensortier")


def _attempt(worker: Any, method: str, arguments: list[Any]) -> tuple[str | None, Any]:
    """Run a method of the worker or one of `_STEPS`, and return its failure and its result."""
    try:
        if method in _STEPS:
            return None, _STEPS[method](worker, *arguments)
        return None, getattr(worker, method)(*arguments)
    except Exception as error:
        logger.debug("%s failed", method, exc_info=True)
        return str(error) if isinstance(error, Error) else repr(error), None


def _prepare(worker: Any, update_info: object) -> Prepared:
    if not worker._weight_update_active:
        raise Error("call start_weight_update before update_weights")
    prepared: Prepared = worker.weight_transfer_engine.prepare(update_info)
    return prepared


def _abandon(worker: Any) -> None:
    """End the update in every worker. vLLM does so only in those where it has failed."""
    # vLLM passes a wrapper, which forwards only the reading of attributes.
    worker.worker._weight_update_active = False
    worker.weight_transfer_engine.abandon()


_STEPS: dict[str, Any] = {"prepare": _prepare, "abandon": _abandon}


def _call_workers(core: Any, method: str, timeout: Any, arguments: list[Any]) -> list[Any]:
    """Call each worker, and raise the first failure only once all have answered.

    vLLM stops reading answers at a worker that raises, and takes the rest for the next call's.
    """
    answers = core.model_executor.collective_rpc(_attempt, timeout, (method, arguments))
    for failure, _ in answers:
        if failure is not None:
            raise Error(failure)
    return [result for _, result in answers]


def _update(core: Any, timeout: Any, arguments: list[Any]) -> list[Any]:
    """Load a version only if every worker accepts it, and drop what the old weights computed."""
    try:
        prepared: list[Prepared] = _call_workers(core, "prepare", timeout, arguments)
        # With data parallelism, the workers of other engines may read the rest of an expert layer.
        if core.vllm_config.parallel_config.data_parallel_size == 1:
            check_all_is_read([each.reads for each in prepared])
        if not prepared[0].keeps_caches:
            core.reset_prefix_cache(reset_running_requests=True)
            core.reset_encoder_cache()
    except Exception as error:
        raise Error(f"no weight has changed: {error}") from error
    version = prepared[0].version
    core.set_weight_version(f"{version}-incomplete")
    try:
        results = _call_workers(core, "update_weights", timeout, arguments)
    except Error as error:
        raise Error(f"version {version} is partly loaded, so update again: {error}") from None
    core.set_weight_version(str(version))
    return results


def run_transfer_call(core: Any, method: str, timeout: Any, arguments: list[Any]) -> list[Any]:
    """Run one call of vLLM's weight-transfer interface, in the thread of the engine `core`."""
    if method != "update_weights":
        return _call_workers(core, method, timeout, arguments)
    try:
        return _update(core, timeout, arguments)
    except Error:
        _call_workers(core, "abandon", timeout, [])
        raise

"""A router's hints to keep, prefetch or release a conversation.

vLLM defines the envelope of a hint, and leaves the actions to whoever reads it. A hint is only
advice, so one that is malformed is logged and never fails its request.
"""

import logging
from dataclasses import dataclass
from typing import Any

import msgspec
from vllm.v1.kv_hints import KvHintsEnvelope

from tensortier.vllm._handoff import transfer_params
from tensortier.vllm._options import MAX_PIN_SECONDS

logger = logging.getLogger("tensortier")

RETAIN = "kv.retain"
PREFETCH = ("kv.prefetch", "kv.fetch")
RELEASE = ("kv.release", "kv.evict", "kv.deref")
DEFAULT_RETAIN_SECONDS = 300.0
MAX_ACTIONS = 16


@dataclass
class Hints:
    """What a request's hints ask for. With `retain_seconds`, it replaces an earlier retention."""

    retain_seconds: float | None = None
    prefetches: bool = False
    releases: bool = False


def _retain_seconds(payload: dict[str, Any]) -> float:
    seconds = payload.get("ttl_seconds", DEFAULT_RETAIN_SECONDS)
    if type(seconds) not in (int, float) or not seconds > 0:
        raise ValueError(f"ttl_seconds must be a positive number, not {seconds!r:.40}")
    return float(min(seconds, MAX_PIN_SECONDS))


def read_hints(request: Any) -> Hints:
    """Read `kv_hints`, or the entry of that name in `kv_transfer_params`, which HTTP can set."""
    given = request.kv_hints or transfer_params(request).get("kv_hints")
    hints = Hints()
    if given is None:
        return hints
    try:
        actions = msgspec.convert(given, KvHintsEnvelope).actions
        if len(actions) > MAX_ACTIONS:
            raise ValueError(f"there are {len(actions)} actions, and {MAX_ACTIONS} are the most")
        for action in actions:
            if action.action_type == RETAIN:
                hints.retain_seconds = _retain_seconds(action.payload)
            hints.prefetches |= action.action_type in PREFETCH
            hints.releases |= action.action_type in RELEASE
    except ValueError as error:
        logger.warning("tensortier ignores the kv_hints of %r: %r", request.request_id, str(error))
        return Hints()
    return hints

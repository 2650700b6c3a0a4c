"""The hand-off from a prefill engine to a decode engine, through the store alone.

Prefill answers before its saves have ended, and decode cannot tell such a prompt from one that
nobody has computed. So prefill keeps an empty *marker* in the store from its lookup until its last
save, and decode waits for missing blocks only while the marker is there.
"""

from typing import Any, NamedTuple

from tensortier._best_effort_cache import BestEffortCache
from tensortier.vllm._groups import Groups

# It covers the longest that a prompt may queue and compute, and clears up after a dead engine.
MARKER_SECONDS = 600.0


class Role(NamedTuple):
    """What one request is to a hand-off."""

    is_prefill: bool
    is_decode: bool


def transfer_params(request: Any) -> dict[str, Any]:
    """Return the request's `kv_transfer_params`, which a client may have set to anything."""
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}


def role_of(request: Any, kv_role: str) -> Role:
    """Return the role that the engine's `kv_role`, or else a proxy, gives to the request."""
    params = transfer_params(request)
    return Role(
        is_prefill=kv_role == "kv_producer" or bool(params.get("do_remote_decode")),
        is_decode=kv_role == "kv_consumer" or bool(params.get("do_remote_prefill")),
    )


def marker_key(prefix: str, request: Any, groups: Groups) -> str | None:
    """Return the key of the prompt's marker, or `None` if the prompt has no block to hand off."""
    hashes = groups.round_down(request.num_prompt_tokens - 1) // groups.hash_tokens
    return f"{prefix}/{request.block_hashes[hashes - 1].hex()}/prefill" if hashes else None


def announce_prefill(store: BestEffortCache, marker: str) -> None:
    """Set the marker. It is pinned, since a long prompt's own blocks could evict it."""
    store.put(
        [marker], [b""], MARKER_SECONDS, pin_ttl=MARKER_SECONDS, deadline=store.lookup_deadline
    )


def is_prefill_pending(store: BestEffortCache, marker: str) -> bool:
    """Return whether an engine has yet to save the prompt."""
    return store.exists([marker])[0]

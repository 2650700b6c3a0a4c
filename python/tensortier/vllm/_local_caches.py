"""Tracks whether vLLM's own caches may hold results of earlier weights.

A trainer may change the weights and leave those caches as they are. What the engine computes from
them is right for neither version, and must not reach the store.
"""

import logging
from typing import Any

from tensortier.vllm._engine import Engine

logger = logging.getLogger("tensortier")


def _adapter_of(request: Any) -> object:
    lora = request.lora_request
    return lora and (lora.name, lora.path)


class LocalCaches:
    """What is known of one engine's prefix cache and encoder cache."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # For each adapter, up to two of the key prefixes under which it has run since a reset.
        self._prefixes: dict[object, set[str]] = {}
        self._old_images: set[str] = set()

    def note_use(self, request: Any, prefix: str) -> None:
        """Record that the prefix cache gains blocks of the request, which has this key prefix."""
        prefixes = self._prefixes.setdefault(_adapter_of(request), set())
        if len(prefixes) < 2 and prefix not in prefixes:
            prefixes.add(prefix)
            if len(prefixes) == 2 and self._engine.config.cache_config.enable_prefix_caching:
                logger.warning(
                    "the weights have changed while vLLM's prefix cache has blocks of the old "
                    "ones; until it is reset, tensortier saves nothing of a request that hits it"
                )

    def note_reset(self) -> None:
        """Record that the prefix cache is empty."""
        self._prefixes.clear()

    def note_new_weights(self) -> None:
        self._old_images = self._engine.encoded_items()

    def may_be_stale(self, request: Any, has_local_hit: bool) -> bool:
        """Return whether a request may use results of earlier weights. Call `note_use` first."""
        if has_local_hit and len(self._prefixes[_adapter_of(request)]) > 1:
            return True
        return any(item.identifier in self._old_images for item in request.mm_features)

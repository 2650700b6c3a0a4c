"""Pins that the scheduler holds for a while: a kept conversation's, or a waiting request's."""

import itertools
import time
from collections.abc import Callable, Hashable, Iterable

from tensortier._background import Background
from tensortier._best_effort_cache import BestEffortCache
from tensortier.vllm._groups import Groups
from tensortier.vllm._progress import Progress

# Past this many keys, the oldest holder loses its pins. The node limits their bytes.
MAX_PINNED_KEYS = 1 << 20


class Pins:
    """Sets of pins, each under the name of its holder. All the work is done in the background."""

    def __init__(self, store: BestEffortCache, background: Background, groups: Groups) -> None:
        self._groups = groups
        self._store = store
        self._background = background
        # Each holder's keys and the end of their pins. Only the background thread uses these.
        self._held: dict[Hashable, tuple[list[str], float]] = {}
        self._count = 0

    def hold(self, holder: Hashable, progress: Progress, tokens: int, seconds: float) -> None:
        """Pin what is stored of the request's first `tokens`, in place of the holder's pins."""
        groups = self._groups
        prefix = progress.prefix
        hashes = progress.request.block_hashes.copy()
        # A next turn may repeat the answer or only the prompt, and needs another window for each.
        prompt_tokens = min(tokens, progress.request.num_prompt_tokens - 1)
        named_tokens = groups.named_tokens(len(hashes) * groups.hash_tokens)
        ends = [min(groups.round_down(each), named_tokens) for each in (prompt_tokens, tokens)]

        def keys() -> list[str]:
            each_end = (groups.keys(groups.all, prefix, hashes, end) for end in ends if end)
            return list(dict.fromkeys(key for keys in each_end for key in keys))

        self._background.run(self._hold, holder, keys, seconds)

    def apply_hints(self, progress: Progress, tokens: int) -> None:
        """Keep or release the conversation of a request that has ended with `tokens` computed."""
        request = progress.request
        hints = progress.hints
        seconds = hints.retain_seconds if tokens and not hints.releases else None
        if seconds is None and not hints.releases:
            return
        # Without a session id, a conversation goes by the end of its last prompt, which the next
        # prompt contains.
        holders = request.block_hashes[: request.num_prompt_tokens // self._groups.hash_tokens]
        if request.session_id:
            holders = [(request.cache_salt, request.session_id)]
        if seconds is not None and holders:
            self.hold(holders.pop(), progress, tokens, seconds)
        self.release(holders)

    def release(self, holders: Iterable[Hashable]) -> None:
        """End the pins of these holders, if they have any."""
        self._background.run(self._release, holders)

    def _hold(self, holder: Hashable, wanted: Callable[[], list[str]], seconds: float) -> None:
        end = time.monotonic() + seconds
        keys = wanted()
        pinned = list(itertools.compress(keys, self._store.pin(keys, seconds)))
        self._release([holder])
        if pinned:
            self._held[holder] = pinned, end
            self._count += len(pinned)
        while self._count > MAX_PINNED_KEYS:
            self._release([next(iter(self._held))])

    def _release(self, holders: Iterable[Hashable]) -> None:
        for holder in holders:
            keys, end = self._held.pop(holder, ([], 0))
            self._count -= len(keys)
            # After their end, an unpin would take another holder's pins on a shared prefix.
            if time.monotonic() < end:
                self._store.unpin(keys)

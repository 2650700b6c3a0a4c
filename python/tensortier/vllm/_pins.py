"""Pins that the scheduler holds for a while: a kept conversation's, or a waiting request's."""

import itertools
import time
from collections.abc import Callable, Hashable, Iterable

from tensortier._background import Background
from tensortier._best_effort_cache import BestEffortCache

# Past this many keys, the oldest holder loses its pins. The node limits their bytes.
MAX_PINNED_KEYS = 1 << 20


class Pins:
    """Sets of pins, each under the name of its holder. All the work is done in the background."""

    def __init__(self, store: BestEffortCache, background: Background) -> None:
        self._store = store
        self._background = background
        # Each holder's keys and the end of their pins. Only the background thread uses these.
        self._held: dict[Hashable, tuple[list[str], float]] = {}
        self._count = 0

    def hold(self, holder: Hashable, keys: Callable[[], list[str]], seconds: float) -> None:
        """Pin those of the keys that exist, in place of the holder's earlier ones."""
        self._background.run(self._hold, holder, keys, seconds)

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

"""Finds out, off the scheduler's thread, which of a request's blocks the store has."""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from tensortier._best_effort_cache import BestEffortCache
from tensortier.vllm._groups import Group, Groups
from tensortier.vllm._handoff import announce_prefill, is_prefill_pending
from tensortier.vllm._metrics import Stats

THREADS = 4
# The answer for a request that has queued for longer is fetched again before it is used.
FRESH_SECONDS = 2.0
# A decode engine asks this often, and for this long, for blocks that prefill is still saving.
HANDOFF_POLL_SECONDS = 0.005
HANDOFF_WAIT_SECONDS = 10.0


@dataclass(frozen=True)
class Query:
    """One request's blocks, and what else to do about them.

    Attributes:
        max_tokens: The longest hit that the request can take.
        announced: A hand-off marker to set.
        awaited: A hand-off marker to wait for, while blocks are missing.
        prefetches: Whether to copy the hit from other nodes too.
    """

    prefix: str
    hashes: Sequence[bytes]
    max_tokens: int
    announced: str | None = None
    awaited: str | None = None
    prefetches: bool = False


@dataclass
class Found:
    """The answer to a query.

    Attributes:
        tokens: No hit is longer. The groups of full attention have all blocks up to here.
        runs: For each block of the other groups, how many stored blocks in a row end with it.
        is_incomplete: Whether a prefill engine is still saving.
    """

    tokens: int = 0
    runs: dict[Group, list[int]] = field(default_factory=dict)
    is_incomplete: bool = False
    seconds: float = 0.0
    time: float = field(default_factory=time.monotonic)

    def has(self, group: Group, positions: range) -> bool:
        """Return whether all these blocks of the group were in the store."""
        if not positions:
            return True
        if positions.stop * group.block_tokens > self.tokens:
            return False
        return group.is_full or self.runs[group][positions[-1]] >= len(positions)

    def longest_hit(self, groups: Groups, local_tokens: int, max_tokens: int) -> int:
        """Return the most tokens after which an engine with `local_tokens` can go on."""
        for tokens in range(min(self.tokens, max_tokens), local_tokens, -groups.step_tokens):
            if all(self.has(each, each.needed_blocks(local_tokens, tokens)) for each in self.runs):
                return tokens
        return local_tokens


class Lookups:
    """Answers queries in a few threads."""

    def __init__(self, store: BestEffortCache, groups: Groups) -> None:
        self.deadline = store.lookup_deadline
        self._store = store
        self._groups = groups
        self._threads = ThreadPoolExecutor(THREADS, "tt-lookup")

    def start(self, query: Query, is_use: bool) -> Future[Found]:
        """Start a lookup. Only a request's first is a use, or eviction would see its repeats."""
        return self._threads.submit(self._find, query, is_use)

    def _find(self, query: Query, is_use: bool) -> Found:
        start = time.monotonic()
        if is_use and query.announced:
            announce_prefill(self._store, query.announced)
        # The marker is read first. Once it is gone, the blocks below are all that there will be.
        is_pending = query.awaited is not None and is_prefill_pending(self._store, query.awaited)
        tokens = self._match_full_groups(query, is_use)
        found = Found(tokens, self._find_partial_groups(query, tokens))
        hit = found.longest_hit(self._groups, 0, query.max_tokens)
        if is_use and hit and self._groups.partial:
            self._store.match_prefix(self._keys(self._groups.partial, query, hit), prefetch=True)
        if is_use and hit and query.prefetches:
            self._store.prefetch(self._keys(self._groups.all, query, hit))
        found.is_incomplete = is_pending and hit < query.max_tokens
        found.seconds = time.monotonic() - start
        return found

    def _keys(self, groups: Sequence[Group], query: Query, tokens: int) -> list[str]:
        return self._groups.keys(groups, query.prefix, query.hashes, tokens)

    def _match_full_groups(self, query: Query, is_use: bool) -> int:
        """Return the tokens up to which the groups of full attention have every block.

        It names the blocks that the engine has itself too. They would otherwise be the first to age
        out of the store, and take the rest of their prompts along.
        """
        groups = self._groups
        tokens = groups.named_tokens(len(query.hashes) * groups.hash_tokens)
        if not (keys := self._keys(groups.full, query, tokens)):
            return tokens
        if is_use:
            count = self._store.match_prefix(keys, prefetch=True)
        else:
            count = len(list(itertools.takewhile(bool, self._store.exists(keys))))
        keys_per_step = len(keys) // (tokens // groups.step_tokens)
        return count // keys_per_step * groups.step_tokens

    def _find_partial_groups(self, query: Query, tokens: int) -> dict[Group, list[int]]:
        counts = {group: tokens // group.block_tokens for group in self._groups.partial}
        keys = [
            key
            for group, count in counts.items()
            for key in group.keys(query.prefix, query.hashes, range(count))
        ]
        answers = iter(self._store.exists(keys) if keys else [])
        runs = {}
        for group, count in counts.items():
            shards = len(group.shards)
            is_stored = [sum(itertools.islice(answers, shards)) == shards for _ in range(count)]
            lengths = itertools.accumulate(is_stored, lambda run, has: run + 1 if has else 0)
            runs[group] = list(lengths)
        return runs

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


class Lookup:
    """The lookup for one request, which is repeated if it has grown old or a prefill is pending."""

    def __init__(self, lookups: Lookups, query: Query) -> None:
        self.query = query
        self.future = lookups.start(query, is_use=True)
        self._lookups = lookups
        self._first_poll: float | None = None
        self._answer: Found | None = None

    def poll(self, stats: Stats) -> Found | None:
        """Return the answer, or `None` if the scheduler should ask again. It never blocks."""
        if self._answer is not None:
            return self._answer
        now = time.monotonic()
        is_first_poll = self._first_poll is None
        if self._first_poll is None:
            self._first_poll = now
        waited = now - self._first_poll
        if not self.future.done():
            # Lookups queue up behind a frozen node, each of them for a whole deadline.
            if waited > self._lookups.deadline and self.future.cancel():
                self._answer = Found()
            return self._answer
        found = self.future.result()
        awaits_prefill = found.is_incomplete and waited < HANDOFF_WAIT_SECONDS
        if awaits_prefill or (is_first_poll and now - found.time > FRESH_SECONDS):
            if now - found.time > HANDOFF_POLL_SECONDS:
                self.future = self._lookups.start(self.query, is_use=False)
            return None
        stats.observe("lookup", found.seconds)
        self._answer = found
        return found

    def wait(self, seconds: float) -> None:
        """Wait until the running call has ended, for at most so long."""
        wait([self.future], seconds)

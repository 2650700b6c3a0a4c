"""Finds the lengths at which every pool has the pages that SGLang needs to resume a prompt."""

import itertools
from collections.abc import Callable, Sequence

from sglang.srt.mem_cache.hicache_storage import (
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)

from tensortier._best_effort_cache import BestEffortCache

# `look_up` makes at most this many calls, however many pools there are.
CALLS_PER_LOOKUP = 3


def _needed_pages(transfer: PoolTransfer, length: int) -> range:
    """Return the pages that a pool with gaps needs for a hit of `length` pages.

    The range is empty if the pool's policy allows no hit of that length, or is an unknown one.
    """
    if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        # At a lookup, the transfer's keys are placeholders that only give the size of the window.
        window = len(transfer.keys or ()) or 1
        return range(max(length - window, 0), length)
    if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS and transfer.group_pages <= 1:
        # A block has one page, under the hash of the block's last KV page.
        block = max(transfer.block_pages, 1)
        return range(0) if length % block else range(block - 1, length, block)
    return range(0)


def _hit_lengths(transfer: PoolTransfer, exists: Sequence[bool]) -> set[int]:
    """Return the lengths at which a pool with gaps has every page that it needs."""
    # One search of the bytes for each length is quick even where a window has thousands of pages.
    flags = bytes(exists)
    needs = ((length, _needed_pages(transfer, length)) for length in range(1, len(flags) + 1))
    return {
        length
        for length, pages in needs
        if pages and 0 not in flags[pages.start : pages.stop : pages.step]
    }


def look_up(
    cache: BestEffortCache, transfers: Sequence[PoolTransfer], keys_of: Callable[[str], list[str]]
) -> PoolTransferResult:
    """Look up a prompt in the KV pool and the pools of `transfers`, and prefetch what is found.

    `keys_of` returns a pool's key for each page of the prompt.
    """
    whole = [t.name for t in transfers if t.hit_policy == PoolHitPolicy.ALL_PAGES]
    whole = list(dict.fromkeys([str(PoolName.KV), *whole]))
    with_gaps = [t for t in transfers if t.hit_policy != PoolHitPolicy.ALL_PAGES]

    # The keys go page by page, so that the store evicts the prompt from its end in all these pools.
    by_page = zip(*map(keys_of, whole), strict=True)
    matched = cache.match_prefix(list(itertools.chain(*by_page)), prefetch=True)
    longest = matched // len(whole)
    # SGLang takes each pool's own length as proof that those pages need not be stored again.
    pool_hits = dict.fromkeys(whole, longest)
    lengths = set(range(1, longest + 1))

    if with_gaps and longest:
        keys = [keys_of(transfer.name)[:longest] for transfer in with_gaps]
        exists = cache.exists(list(itertools.chain(*keys)))
        for index, transfer in enumerate(with_gaps):
            own_lengths = _hit_lengths(transfer, exists[index * longest : (index + 1) * longest])
            pool_hits[transfer.name] = max(own_lengths, default=0)
            lengths &= own_lengths
        if lengths:
            # `exists` is not a use, so these pages would otherwise be evicted before the KV pages.
            hit = max(lengths)
            pools = zip(with_gaps, keys, strict=True)
            used = [own[page] for transfer, own in pools for page in _needed_pages(transfer, hit)]
            cache.match_prefix(used, prefetch=True)
    # SGLang needs every length, to choose one that all ranks have.
    return PoolTransferResult(max(lengths, default=0), pool_hits, sorted(lengths))

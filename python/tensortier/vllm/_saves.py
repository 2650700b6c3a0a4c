"""The scheduler's record of running saves, whose blocks must stay as they are meanwhile."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensortier.vllm._messages import SaveOrder

# While saves hold more of the paged cache than this, the store is not keeping up, and more wait.
MAX_HELD_SHARE = 0.5


@dataclass
class _Running:
    order: SaveOrder
    ranks_left: int


class Saves:
    """Holds each saved block in vLLM's pool until every rank has let go of it.

    The hold outlasts the block's request, whether that ends, is aborted or is preempted.
    """

    def __init__(self, pool: Any, ranks: int) -> None:
        self.held_blocks = 0
        self._pool = pool
        self._ranks = ranks
        self._last_number = 0
        self._running: dict[int, _Running] = {}
        self._unsent: dict[int, SaveOrder] = {}
        self._names: Counter[str] = Counter()
        self._callbacks: deque[tuple[int, Callable[[], None]]] = deque()

    def __bool__(self) -> bool:
        return bool(self._running)

    @property
    def is_backed_up(self) -> bool:
        return bool(self.held_blocks > MAX_HELD_SHARE * self._pool.num_gpu_blocks)

    def is_saving(self, name: str) -> bool:
        """Return whether a running save has this block, as for a prefix that requests share."""
        return name in self._names

    def _pool_blocks(self, order: SaveOrder) -> list[Any]:
        return [self._pool.blocks[block.block_id] for block in order.blocks]

    def start(self, order: SaveOrder) -> None:
        """Hold the blocks, and queue the order for the workers."""
        self._pool.touch(self._pool_blocks(order))
        self._last_number += 1
        self._running[self._last_number] = _Running(order, self._ranks)
        self._unsent[self._last_number] = order
        self._names.update(block.name for block in order.blocks)
        self.held_blocks += len(order.blocks)

    def take_unsent(self) -> dict[int, SaveOrder]:
        unsent = self._unsent
        self._unsent = {}
        return unsent

    def when_ended(self, callback: Callable[[], None]) -> None:
        """Call back once the saves that are running now have ended."""
        self._callbacks.append((self._last_number, callback))
        self._run_callbacks()

    def report(self, ended: Counter[int]) -> None:
        """Count the ranks that have ended each save. One that `end_all` has ended is unknown."""
        for number, ranks in ended.items():
            if running := self._running.get(number):
                running.ranks_left -= ranks
                if not running.ranks_left:
                    self._end(number)
        self._run_callbacks()

    def end_all(self) -> None:
        """Release all blocks. The workers must have ended their saves."""
        for number in list(self._running):
            self._end(number)
        self._run_callbacks()

    def _end(self, number: int) -> None:
        order = self._running.pop(number).order
        # The pool evicts blocks in the order in which they were freed, and tails should go first.
        self._pool.free_blocks(reversed(self._pool_blocks(order)))
        self.held_blocks -= len(order.blocks)
        for block in order.blocks:
            self._names[block.name] -= 1
            if not self._names[block.name]:
                del self._names[block.name]

    def _run_callbacks(self) -> None:
        oldest = next(iter(self._running), self._last_number + 1)
        while self._callbacks and self._callbacks[0][0] < oldest:
            _, callback = self._callbacks.popleft()
            callback()

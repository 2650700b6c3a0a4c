"""Runs optional work off an engine's threads."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

logger = logging.getLogger("tensortier")


class Background:
    """One thread that runs tasks in order. Tasks beyond `limit` are dropped, so none may be vital.

    A frozen node makes every task wait, while the engine goes on adding new ones.
    """

    def __init__(self, name: str, limit: int = 1024) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._slots = threading.Semaphore(limit)

    def run(self, task: Callable[..., object], *arguments: object) -> Future[object] | None:
        """Queue the task and return its future, or `None` if it was dropped."""
        if not self._slots.acquire(blocking=False):
            return None
        try:
            future = self._thread.submit(task, *arguments)
        except RuntimeError:  # This object is closed, or the interpreter is exiting.
            return None
        future.add_done_callback(self._release)
        return future

    def _release(self, future: Future[object]) -> None:
        self._slots.release()
        if not future.cancelled() and (error := future.exception()):
            logger.error("a background task of tensortier failed", exc_info=error)

    def close(self) -> None:
        """Wait for the queued tasks."""
        self._thread.shutdown()

"""Whose embeddings a call of `EmbeddingCache` means. An item's key names only the input."""

import contextlib
import inspect
import os
import threading
import weakref

from tensortier._scopes import digest_of, log_unshared, private_scope


class EncoderScopes:
    """A named encoder has one key prefix everywhere. Otherwise each function has its own."""

    def __init__(self, encoder: str | None, namespace: str | None) -> None:
        self._shared: str | None = None
        if encoder is not None:
            self._shared = f"{digest_of(encoder)}/"
        elif namespace is not None:
            self._shared = ""
        else:
            remedy = "To share embeddings, name it with EmbeddingCache(encoder=...)"
            log_unshared("it cannot tell which encoder an EmbeddingCache is for", remedy)
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._main = f"{private_scope()}/"
        self._main_is_taken = False
        self._by_function: dict[tuple[int, object], str] = {}

    def main(self) -> str:
        """The prefix of `get` and `put`, which the first function to encode has too."""
        if self._shared is not None:
            return self._shared
        # Forks of one process may each load another encoder.
        if self._process != os.getpid():
            self._reset()
        return self._main

    def of(self, encode: object) -> str:
        scope = self.main()
        if self._shared is not None:
            return scope
        # A bound method is a new object at each use, so it is known by its two parts.
        owner = encode.__self__ if inspect.ismethod(encode) else encode
        identity = id(owner), encode.__func__ if inspect.ismethod(encode) else None
        with self._lock:
            if identity in self._by_function:
                return self._by_function[identity]
            if self._main_is_taken:
                scope = f"{private_scope()}/"
            self._main_is_taken = True
            # An id is reused after its object's death, so one that cannot be watched is not kept.
            with contextlib.suppress(TypeError):
                weakref.finalize(owner, self._by_function.pop, identity, None)
                self._by_function[identity] = scope
            return scope

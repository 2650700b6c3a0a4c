"""The key prefixes of `EmbeddingCache`, which keep different encoders' embeddings apart.

An item's key identifies only the input, and not the encoder that is applied to it.
"""

import contextlib
import inspect
import os
import threading
import weakref

from tensortier._key_prefixes import digest_of, random_prefix, warn_not_shared


class EncoderPrefixes:
    """Chooses the key prefix for each call of one cache.

    If the user has named the encoder or a namespace, every process has the same prefix and shares
    embeddings. Otherwise each encode function in each process has a random prefix.
    """

    def __init__(self, encoder: str | None, namespace: str | None) -> None:
        self._shared: str | None = None
        if encoder is not None:
            self._shared = f"{digest_of(encoder)}/"
        elif namespace is not None:
            self._shared = ""
        else:
            remedy = "To share embeddings, name it with EmbeddingCache(encoder=...)"
            warn_not_shared("it cannot tell which encoder an EmbeddingCache is for", remedy)
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._default = f"{random_prefix()}/"
        self._default_is_taken = False
        self._by_function: dict[tuple[int, object], str] = {}

    def default(self) -> str:
        """Return the prefix of `get` and `put`, which the first encode function also uses."""
        if self._shared is not None:
            return self._shared
        # Each forked child may load a different encoder, so it gets new prefixes.
        if self._pid != os.getpid():
            self._reset()
        return self._default

    def for_function(self, encode: object) -> str:
        """Return the prefix for the embeddings that the function `encode` computes."""
        prefix = self.default()
        if self._shared is not None:
            return prefix
        # A bound method is a new object each time, so its instance and function identify it.
        owner = encode.__self__ if inspect.ismethod(encode) else encode
        identity = id(owner), encode.__func__ if inspect.ismethod(encode) else None
        with self._lock:
            if identity in self._by_function:
                return self._by_function[identity]
            if self._default_is_taken:
                prefix = f"{random_prefix()}/"
            self._default_is_taken = True
            # Python reuses the id of a freed object, so the entry must go when `owner` does. An
            # object that does not support weak references gets no entry.
            with contextlib.suppress(TypeError):
                weakref.finalize(owner, self._by_function.pop, identity, None)
                self._by_function[identity] = prefix
            return prefix

from collections.abc import Iterable
from typing import Any, Self

from tensortier._base import BaseClient
from tensortier._native import Lease
from tensortier._types import Key, Keys, Seconds, Stat, Status, Value, Views


class Client(BaseClient):
    """A connection to one namespace. It is thread-safe, releases the GIL and answers Ctrl-C.

    If any key of a call fails, the call raises `BatchError`; with `check=False` it returns the
    failure's `Status` in that key's place. `deadline` bounds a whole call, in seconds.
    """

    def batch_put(
        self,
        keys: Keys,
        values: Iterable[Value],
        ttl: Seconds = None,
        *,
        durable: bool = False,
        lease: Lease | None = None,
        check: bool = True,
        deadline: Seconds = None,
    ) -> list[Status]:
        """`OK` for each key, or `EXISTS` where a cache already had it, which counts as a use.

        With `durable`, it answers only once the values are synced to the node's file tier.
        With a `lease`, they are removed when that ends.
        """
        call = self._connection.put(keys, values, (ttl, durable, lease), check, deadline)
        return call.run()

    def batch_get(
        self, keys: Keys, *, device: object = None, check: bool = True, deadline: Seconds = None
    ) -> list[Any]:
        """What was put (bytes, an ndarray or a Tensor), or `None` for a miss.

        With a CUDA `device`, each value is a tensor there, and plain bytes are of dtype uint8.
        """
        return self._connection.get(keys, device, check, deadline).run()

    def batch_get_into(
        self, keys: Keys, buffers: Iterable[Value], *, check: bool = True, deadline: Seconds = None
    ) -> list[Status]:
        """`OK` or `NOT_FOUND` for each key. Only `OK` says that a buffer holds the value."""
        return self._connection.get_into(keys, buffers, check, deadline).run()

    def batch_remove(
        self, keys: Keys, *, check: bool = True, deadline: Seconds = None
    ) -> list[Status]:
        """`OK` or `NOT_FOUND` for each key."""
        return self._connection.remove(keys, check, deadline).run()

    def batch_exists(
        self, keys: Keys, *, check: bool = True, deadline: Seconds = None
    ) -> list[bool]:
        """Whether each key exists. It is not a use."""
        return self._connection.exists(keys, check, deadline).run()

    def batch_stat(
        self, keys: Keys, *, check: bool = True, deadline: Seconds = None
    ) -> list[Stat | None]:
        """Each value's size, dtype, shape and tier, or `None` for a miss. It is not a use."""
        return self._connection.stat(keys, check, deadline).run()

    def match_prefix(self, keys: Keys, pin_ttl: Seconds = None, *, deadline: Seconds = None) -> int:
        """How many leading keys exist. With `pin_ttl`, exactly those are pinned."""
        return self._connection.match_prefix(keys, pin_ttl, deadline).run()

    def batch_pin(
        self, keys: Keys, ttl: float = 60.0, *, check: bool = True, deadline: Seconds = None
    ) -> list[Status]:
        """Keep values from eviction. Each pin ends with an unpin, `ttl` or this client."""
        return self._connection.pin(keys, ttl, check, deadline).run()

    def batch_unpin(
        self, keys: Keys, *, check: bool = True, deadline: Seconds = None
    ) -> list[Status]:
        """End one pin on each key. `NOT_FOUND` where this client has none."""
        return self._connection.unpin(keys, check, deadline).run()

    def clear(self, *, deadline: Seconds = None) -> None:
        """Empty the namespace."""
        self._connection.clear(False, deadline).run()

    def drop(self, *, deadline: Seconds = None) -> None:
        """Delete the namespace. A later put creates it again."""
        self._connection.clear(True, deadline).run()

    def list_keys(self, prefix: Key = "", *, deadline: Seconds = None) -> list[bytes]:
        """The keys that start with `prefix`, sorted."""
        return self._connection.list_keys(prefix, deadline).run()

    def node_stats(self, *, deadline: Seconds = None) -> dict[str, Any]:
        """What the node's `GET /v1/stats` returns."""
        return self._connection.node_stats(deadline).run()

    def cluster(self, *, deadline: Seconds = None) -> dict[str, Any]:
        """What `GET /v1/cluster` returns."""
        return self._connection.cluster(deadline).run()

    def put(
        self,
        key: Key,
        value: Value,
        ttl: Seconds = None,
        *,
        durable: bool = False,
        lease: Lease | None = None,
        check: bool = True,
        deadline: Seconds = None,
    ) -> Status:
        """Unlike `batch_put`, it fails with `CONFLICT` if a cache has another value there."""
        terms = (ttl, durable, lease)
        return self._connection.put([key], [value], terms, check, deadline, single=True).run()[0]

    def get(
        self, key: Key, *, device: object = None, check: bool = True, deadline: Seconds = None
    ) -> Any:
        return self.batch_get([key], device=device, check=check, deadline=deadline)[0]

    def remove(self, key: Key, *, check: bool = True, deadline: Seconds = None) -> Status:
        return self.batch_remove([key], check=check, deadline=deadline)[0]

    def batch_view(self, keys: Keys, *, check: bool = True, deadline: Seconds = None) -> Views:
        """Read-only views, for a `with` block. On shared memory they are the node's own pages."""
        return Views(self._connection.view(keys, check, deadline).run())

    def close(self) -> None:
        """Wait for submitted calls, then disconnect. Pins end once no view is left."""
        try:
            self._completions.join()
        finally:
            self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

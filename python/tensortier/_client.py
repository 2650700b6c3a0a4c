"""The blocking client."""

import contextlib
from collections.abc import Generator, Iterable
from typing import Any, Self

from tensortier._base import BaseClient
from tensortier._native import Lease
from tensortier._types import EventBatch, Key, Keys, Seconds, Stat, Status, Value, Views


class Client(BaseClient):
    """A connection to one namespace of a node or a cluster. It reconnects by itself.

        with Client("127.0.0.1:7400", "kv", kind="cache") as client:
            client.put("key", tensor)
            client.get("key")

    A key is `bytes`, or a `str` that is stored as UTF-8. A batch may be empty or repeat a key, and
    its results are in the order of its keys.

    Errors: one key's failure never affects another key. If any key fails, the call raises
    `BatchError` once the batch is done. With `check=False` it returns the results instead, with a
    `Status` in the place of each failed key. A miss is not a failure, and a cache reports an
    unreachable node, a damaged value or a disk that stalls for `timeout` as a miss. For a retained
    key, such a disk means `TIMEOUT`. An invalid argument raises `ArgumentError`, and nothing is
    sent. `deadline` limits a whole call, in seconds; keys that are not done by then fail with
    `TIMEOUT`.

    Threads: any number of threads may share a client. Calls release the GIL while they wait.

    Fork: a forked child makes its own connection at first use. It inherits no pins, leases or
    handles, and must not touch its parent's views.

    Pickle: a copy has the same options, and makes its own connection at first use. The pickle holds
    the token, masked against logs but not encrypted.

    Cancellation: Ctrl-C interrupts a call, and `Handle.cancel` ends a submitted one. In both cases
    the call has released its buffers by the time that control returns. A cancelled write may have
    been applied.

    Closing: `close()`, or the end of a `with` block, waits for submitted calls and disconnects.
    Later calls raise `Error`.
    """

    def batch_put(
        self,
        keys: Keys,
        values: Iterable[Value],
        ttl: Seconds = None,
        *,
        durable: bool = False,
        lease: Lease | None = None,
        pin_ttl: Seconds = None,
        check: bool = True,
        deadline: Seconds = None,
    ) -> list[Status]:
        """Store each value under the key at the same index.

        A retained namespace overwrites an existing value. A cache keeps the existing value without
        comparing it, and marks the key as recently used.

        Args:
            keys: The keys, of 1 to 1,024 bytes each.
            values: Torch tensors, numpy or CUDA arrays, or objects with the buffer protocol. A list
                of these is one value, their concatenation. A dict, a tuple or a TensorDict of
                these is one value too, and keeps its structure.
            ttl: The seconds after which the values expire. By default they never do.
            durable: Return only once the values are synced to the node's file tier.
            lease: A lease from `self.lease()`, in place of `ttl`. The values are removed when it
                ends.
            pin_ttl: Pin each key for that many seconds, as by `batch_pin`, in the same step that
                stores it or finds that it exists. A cache's key that cannot be pinned fails with
                `FULL`, and its value is not stored.
            check: Whether to raise `BatchError` if a key fails.
            deadline: The limit for the whole call, in seconds.

        Returns:
            For each key `Status.OK`, or `Status.EXISTS` if a cache already had the key.

        Raises:
            BatchError: A key failed, as with `FULL` or `TOO_LARGE`. After `TIMEOUT`, its value may
                have been stored.
            LeaseError: The lease has ended, or belongs to another client.
        """
        call = self._connection.put(keys, values, (ttl, durable, lease, pin_ttl), check, deadline)
        return call.run()

    def batch_get(
        self, keys: Keys, *, device: object = None, check: bool = True, deadline: Seconds = None
    ) -> list[Any]:
        """Return a copy of each key's value, or `None` for a miss. Marks the keys as recently used.

        A value comes back on the CPU as the kind of object that was put: a torch tensor, a numpy
        array, a structure of those, or else `bytes`. With a CUDA `device`, such as "cuda:0", every
        value or leaf is a tensor on that device, and plain bytes have the dtype uint8.

        Raises `OutOfMemoryError` if a result cannot be allocated. See the class for `check`,
        `deadline` and `BatchError`.
        """
        return self._connection.get(keys, device, check, deadline).run()

    def batch_get_into(
        self,
        keys: Keys,
        buffers: Iterable[Value],
        *,
        offsets: Iterable[int] | None = None,
        check: bool = True,
        deadline: Seconds = None,
    ) -> list[Status]:
        """Copy each key's value into the buffer at the same index. Marks the keys as recently used.

        A buffer is anything writable that `batch_put` takes as a value, and must have the value's
        size. If both have a dtype, it must be the same, and so must the shape unless one of them is
        flat. A structure must differ from the stored one only in the bytes of its leaves. Otherwise
        the key fails with `MISMATCH`, and its buffer is untouched.

        With `offsets`, each buffer takes as many bytes as it has room for, from that byte of its
        value on. They are checksummed too. Only the dtype is compared then.

        Returns `Status.OK` or `Status.NOT_FOUND` for each key. Only `OK` means that the buffer
        holds the value: a transfer that broke off may have changed the buffer. See the class for
        `check`, `deadline` and `BatchError`.
        """
        return self._connection.get_into(keys, buffers, offsets, check, deadline).run()

    def batch_remove(
        self, keys: Keys, *, check: bool = True, deadline: Seconds = None
    ) -> list[Status]:
        """Remove the keys, pinned or not. Returns `Status.OK` or `Status.NOT_FOUND` for each.

        See the class for `check`, `deadline` and `BatchError`.
        """
        return self._connection.remove(keys, check, deadline).run()

    def remove_prefix(self, prefix: Key, *, deadline: Seconds = None) -> int:
        """Remove the keys that start with `prefix`, and return how many there were.

        Keys that are put meanwhile may stay. After an `Error` some may be left, so call it again.
        """
        return self._connection.remove_prefix(prefix, deadline).run()

    def wait(self, keys: Keys, timeout: Seconds = None) -> None:
        """Wait until all the keys exist. The nodes report their puts, so nothing polls.

        It waits through failures of nodes. After `timeout` seconds it raises `WaitTimeout`, or
        `BatchError` if a node does not answer then.
        """
        self._connection.wait(keys, timeout).run()

    def batch_exists(
        self, keys: Keys, *, check: bool = True, deadline: Seconds = None
    ) -> list[bool]:
        """Return whether each key exists. Does not affect eviction order.

        See the class for `check`, `deadline` and `BatchError`.
        """
        return self._connection.exists(keys, check, deadline).run()

    def batch_stat(
        self, keys: Keys, *, check: bool = True, deadline: Seconds = None
    ) -> list[Stat | None]:
        """Return each value's `Stat`, or `None` for a miss. Does not affect eviction order.

        See the class for `check`, `deadline` and `BatchError`.
        """
        return self._connection.stat(keys, check, deadline).run()

    def match_prefix(self, keys: Keys, pin_ttl: Seconds = None, *, deadline: Seconds = None) -> int:
        """Return how many keys exist before the first miss. Marks the keys as recently used.

        Give it a whole prompt, in order: eviction learns prefixes from these calls, and the hit
        ratio counts them.

        With `pin_ttl`, exactly those keys are pinned for that many seconds, as by `batch_pin`, and
        the node starts to bring their values into DRAM. See the class for `deadline` and errors.
        """
        return self._connection.match_prefix(keys, pin_ttl, deadline).run()

    def prefetch(self, keys: Keys, *, deadline: Seconds = None) -> None:
        """Start to bring the values into the DRAM of this client's home, for a get that follows.

        They come from a disk, the object tier or another node. A retained value goes into the DRAM
        of its primary instead. It does not wait for them, pins nothing, ignores missing keys, and
        stops at half of that DRAM. See the class for `deadline` and errors.
        """
        self._connection.prefetch(keys, deadline).run()

    def batch_pin(
        self, keys: Keys, ttl: float = 60.0, *, check: bool = True, deadline: Seconds = None
    ) -> list[Status]:
        """Protect the keys' values from eviction, and start to bring them into DRAM.

        It counts as a use and as a lookup, as `match_prefix` does.

        Pins are counted. Each ends with a `batch_unpin`, after `ttl` seconds, or with this client.
        A pinned value can still be removed or expire.

        Returns `Status.OK` or `Status.NOT_FOUND` for each key. A key fails with `FULL` once this
        client has pinned its share of the node. See the class for `check`, `deadline` and
        `BatchError`.
        """
        return self._connection.pin(keys, ttl, check, deadline).run()

    def batch_unpin(
        self, keys: Keys, *, check: bool = True, deadline: Seconds = None
    ) -> list[Status]:
        """End one of this client's pins on each key.

        Returns `Status.OK` for each key, or `Status.NOT_FOUND` if this client has no pin on it. See
        the class for `check`, `deadline` and `BatchError`.
        """
        return self._connection.unpin(keys, check, deadline).run()

    def clear(self, *, deadline: Seconds = None) -> None:
        """Remove every value of the namespace, which itself remains. Raises `Error` on failure."""
        self._connection.clear(delete=False, deadline=deadline).run()

    def drop(self, *, deadline: Seconds = None) -> None:
        """Delete the namespace and its values. Raises `Error` on failure.

        A later put creates the namespace again.
        """
        self._connection.clear(delete=True, deadline=deadline).run()

    def _lease_namespace(self, ttl: float) -> None:
        """Have a node drop the namespace once all its leasing clients are silent for `ttl` seconds.

        A value lease would not do for a namespace that several processes write to: only its own
        client can put values with it, and its end leaves the empty namespace behind.
        """
        self._connection.lease_namespace(ttl)

    def list_keys(self, prefix: Key = "", *, deadline: Seconds = None) -> list[bytes]:
        """Return the keys that start with `prefix`, sorted. Does not affect eviction order.

        Keys that are only in the object tier are not listed. Raises `Error` on failure.
        """
        return self._connection.list_keys(prefix, deadline).run()

    def events(
        self, *, node: str | None = None, cursor: str | None = None, wait: Seconds = None
    ) -> Generator[EventBatch, None, None]:
        """Return an iterator over what the nodes gain and lose of this cache, in batches.

        It ends when the client is closed, from any thread. Like any generator, it also ends once it
        has raised, as at Ctrl-C. To go on then, call this again with the last batch's cursor. A
        node that fails is an event, and not an error.

        Args:
            node: The id of the one node to follow. The default is all, and those that join later.
            cursor: The cursor of the last batch that was applied. Without one, or if events have
                been missed since, a node begins with "reset" and all the keys that it has.
            wait: After so many seconds without an event, an empty batch comes. By default none do.

        Raises:
            ArgumentError: The cursor is damaged. Or, at the first batch, the node is unknown or the
                namespace is retained.
            RefusedError: A node refuses the client, as when its token has expired.
        """
        subscription = self._connection.events(node, cursor, wait)

        def batches() -> Generator[EventBatch, None, None]:
            with contextlib.closing(subscription):
                while batch := subscription.next().run():
                    yield batch

        return batches()

    def node_stats(self, *, deadline: Seconds = None) -> dict[str, Any]:
        """Return the tiers and counters of the node at `address`, as `GET /v1/stats` does."""
        return self._connection.node_stats(deadline).run()

    def cluster(self, *, deadline: Seconds = None) -> dict[str, Any]:
        """Return the cluster's nodes and their states, as `GET /v1/cluster` does."""
        return self._connection.cluster(deadline).run()

    def put(
        self,
        key: Key,
        value: Value,
        ttl: Seconds = None,
        *,
        durable: bool = False,
        lease: Lease | None = None,
        pin_ttl: Seconds = None,
        if_version: int | None = None,
        check: bool = True,
        deadline: Seconds = None,
    ) -> Status:
        """Store one value, and return `Status.OK` or `Status.EXISTS`. See `batch_put`.

        Unlike `batch_put`, it fails with `CONFLICT` if a cache has other bytes, another dtype or
        another shape under the key.

        With `if_version`, a retained key is written only if it has that version, from `batch_stat`,
        or with 0 only if it is absent. Otherwise this returns `Status.CONFLICT`, which is false.
        """
        write_options = (ttl, durable, lease, pin_ttl)
        call = self._connection.put([key], [value], write_options, check, deadline, (if_version,))
        return call.run()[0]

    def get(
        self, key: Key, *, device: object = None, check: bool = True, deadline: Seconds = None
    ) -> Any:
        """Return one value, or `None` for a miss. See `batch_get`.

        Marks the key as recently used.
        """
        return self.batch_get([key], device=device, check=check, deadline=deadline)[0]

    def remove(self, key: Key, *, check: bool = True, deadline: Seconds = None) -> Status:
        """Remove one key, and return `Status.OK` or `Status.NOT_FOUND`. See `batch_remove`."""
        return self.batch_remove([key], check=check, deadline=deadline)[0]

    def batch_view(
        self, keys: Keys, *, typed: bool = False, check: bool = True, deadline: Seconds = None
    ) -> Views:
        """Return a read-only `memoryview` of each value, or `None` for a miss.

        Use the result in a `with` block. Over shared memory a view is normally the node's own
        memory, which the node cannot reuse while the view lives. Otherwise it is a copy.

        With `typed`, an array, a tensor or a structure comes back as such over the same memory, and
        is read-only too.

        Marks the keys as recently used. See the class for `check`, `deadline` and `BatchError`.
        """
        return Views(self._connection.view(keys, typed, check, deadline).run())

    def view(self, key: Key, *, check: bool = True, deadline: Seconds = None) -> Any:
        """Return one value read-only and with its type, or `None` for a miss. See `batch_view`.

        Marks the key as recently used.
        """
        return self.batch_view([key], typed=True, check=check, deadline=deadline)[0]

    def close(self) -> None:
        """Wait for the calls that the `submit_*` methods have started, then disconnect.

        Its iterators of events end, its leases stop being renewed, and its pins end once no view is
        left.
        """
        try:
            self._completions.join()
        finally:
            self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

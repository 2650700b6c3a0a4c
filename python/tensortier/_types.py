"""The types of the clients' arguments and results. The native module looks some up by name."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeAlias

Key: TypeAlias = str | bytes
Keys: TypeAlias = Iterable[Key]
# Anything with the buffer protocol, a torch tensor, a CUDA array, or a list or a structure of
# those.
Value: TypeAlias = Any
Seconds: TypeAlias = float | None


class Status(enum.Enum):
    """The outcome of a call for one key. Only `OK` and `EXISTS` are true.

    `OK`, `EXISTS` and `NOT_FOUND` are normal results. The others are failures.

    Attributes:
        OK: The call did what it was asked to.
        EXISTS: A cache already had the key, and kept its value.
        NOT_FOUND: The key does not exist, or for an unpin, this client has no pin on it.
        FULL: Eviction cannot make room, or this client has pinned its share of the node.
        TOO_LARGE: The value is larger than all that the store can hold. Nothing was sent.
        MISMATCH: The buffer's size, dtype or shape differs from the value's, or its range ends
            after the value. It is untouched.
        CORRUPT: The bytes did not match their checksum, twice. A put did not happen.
        UNAVAILABLE: The node or a complete copy could not be reached, or a disk or CUDA failed. A
            write did not happen.
        TIMEOUT: The deadline passed, or the node or its storage stalled. A write may have happened.
        CONFLICT: A single `put` found a different value under the key in a cache. Or a put with
            `if_version` found another version, which is a normal result.
    """

    OK = 0
    EXISTS = 1
    NOT_FOUND = 2
    FULL = 3
    TOO_LARGE = 4
    MISMATCH = 5
    CORRUPT = 6
    UNAVAILABLE = 7
    TIMEOUT = 8
    CONFLICT = 9

    def __bool__(self) -> bool:
        return self is Status.OK or self is Status.EXISTS

    def __repr__(self) -> str:
        return f"Status.{self.name}"


@dataclass(frozen=True, slots=True)
class Stat:
    """The description of a stored value, from `batch_stat`.

    Attributes:
        size: The value's size in bytes.
        dtype: The name of its dtype, such as "bfloat16", or `None` for plain bytes. For a structure
            it starts with "structure:".
        shape: Its shape, or `None` for plain bytes.
        tier: Where it is: "gpu", "dram", "file" or "object".
        nodes: The ids of the nodes that have it, or none if it is only in the object tier.
            Comparisons ignore them.
        version: A retained value's version, for `if_version`, or `None` in a cache. Comparisons
            ignore it.
    """

    size: int
    dtype: str | None
    shape: tuple[int, ...] | None
    tier: str
    nodes: tuple[str, ...] = field(default=(), compare=False)
    version: int | None = field(default=None, compare=False)


class Event(NamedTuple):
    """Something that has happened to a cache at one node, from `Client.events`.

    Attributes:
        node: The node's id.
        kind: "stored" or "lost" for one key. After "cleared", "reset", "node_down" or "node_left",
            forget all keys of the node. A "reset" is followed by a "stored" for each key that the
            node has, and then by "synced". "node_up" comes before a node's first "reset".
        key: The key that was stored or lost, or else `None`.
        cause: Why a key was lost: "evicted", "expired", "removed", "damaged" or "moved".
    """

    node: str
    kind: str
    key: bytes | None
    cause: str | None


@dataclass(frozen=True, slots=True)
class EventBatch:
    """One item of `Client.events`.

    Attributes:
        events: Each node's events, in the order in which they have happened there.
        cursor: Pass it to `Client.events` to go on after the last of these events.
    """

    events: list[Event]
    cursor: str


class Views(list[Any]):
    """The result of `batch_view`: a read-only view for each key, or `None` for a miss.

    Leaving the `with` block empties the list. The node cannot reuse a value's memory while its
    view, or anything made from that, lives.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # Calling `release()` on the memoryviews would be unsafe. `torch.frombuffer` keeps a
        # reference to one without holding its buffer, so the tensor would go on reading pages that
        # the node has reused.
        self.clear()

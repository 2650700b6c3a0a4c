import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

Key: TypeAlias = str | bytes
Keys: TypeAlias = Iterable[Key]
# Anything with the buffer protocol, a torch tensor, a CUDA array, or a list of those.
Value: TypeAlias = Any
Seconds: TypeAlias = float | None


class Status(enum.Enum):
    """What happened to one key. Only `OK` and `EXISTS` are true."""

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
    """A stored value. Plain bytes have no dtype and no shape."""

    size: int
    dtype: str | None
    shape: tuple[int, ...] | None
    tier: str


class Views(list[Any]):
    """For each key a read-only `memoryview` of bytes, or `None` for a miss.

    Leaving the `with` block empties the list. A value's pages stay held while its memoryview, or
    anything made from it, lives.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # Not `release()`: torch.frombuffer keeps the memoryview without an export on it, and
        # would be left reading pages that the node has reused.
        self.clear()

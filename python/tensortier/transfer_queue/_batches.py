"""Calls to the store that cover any number of keys, which may be more than one batch takes."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from tensortier._client import Client

T = TypeVar("T")

MAX_BATCH_KEYS = 1 << 18


def slices(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[first : first + MAX_BATCH_KEYS] for first in range(0, len(items), MAX_BATCH_KEYS))


def get_all(client: Client, keys: Sequence[str]) -> list[Any]:
    return [value for batch in slices(keys) for value in client.batch_get(batch)]


def put_all(client: Client, keys: Sequence[str], values: Sequence[Any], durable: bool) -> None:
    for key_batch, value_batch in zip(slices(keys), slices(values), strict=True):
        client.batch_put(key_batch, value_batch, durable=durable)


def remove_all(client: Client, keys: Sequence[str]) -> None:
    for batch in slices(keys):
        client.batch_remove(batch)


def list_all(client: Client, prefix: str = "") -> list[str]:
    """Return the keys that start with `prefix`, and miss none that exists throughout the call."""
    while True:
        # A listing may miss the keys that change nodes during it, which takes a new cluster map.
        epoch = client.cluster()["epoch"]
        keys = client.list_keys(prefix)
        if client.cluster()["epoch"] == epoch:
            return [key.decode(errors="replace") for key in keys]

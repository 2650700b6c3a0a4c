"""The interface to where a job keeps its samples, and the layout of a job without a name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import torch

from tensortier._client import Client
from tensortier.transfer_queue._batches import list_all, put_all, remove_all
from tensortier.transfer_queue._field_names import FieldNames
from tensortier.transfer_queue._liveness import check_namespace, mark_namespace
from tensortier.transfer_queue._signing import Signer

# One field of one sample: the sample's index and the field's name.
Cell: TypeAlias = tuple[int, str]
# The dtype and shape that the controller reports for a cell, or `None` if it is not a tensor.
Schema: TypeAlias = tuple[torch.dtype, tuple[int, ...]] | None

CELL_KEY = re.compile(r"(\d+)@(.*)", re.DOTALL)


@dataclass
class Description:
    """What the controller knows of a sample."""

    partition: str
    key: str | None
    tag: dict[str, Any]
    schemas: dict[str, Schema] = field(default_factory=dict)
    consumed_by: list[str] = field(default_factory=list)


def cell_key(cell: Cell) -> str:
    return f"{cell[0]}@{cell[1]}"


def cells_under(client: Client, prefix: str) -> list[Cell]:
    """Return the cells whose `cell_key` follows `prefix` in a key of the namespace."""
    matches = (CELL_KEY.fullmatch(key, len(prefix)) for key in list_all(client, prefix))
    return [(int(match[1]), match[2]) for match in matches if match]


class Layout(Protocol):
    """Maps cells to the keys of their values. A tensor is stored unchanged, and a pickle signed."""

    def check(self) -> None:
        """Raise `Error` if the namespace is gone, or has a newer controller."""

    def cells(self) -> list[Cell]:
        """Return all cells that have a value."""

    def locate(self, cells: Sequence[Cell]) -> list[str]:
        """Return the key of each cell's value. A cell without a value has a key that is missing."""

    def put(
        self, cells: Sequence[Cell], values: Sequence[Any], descriptions: Mapping[int, Description]
    ) -> None:
        """Store encoded values. Only a named job needs the descriptions of their samples."""

    def clear(self, indexes: Sequence[int]) -> None:
        """Remove every field of the samples."""

    def clear_all(self) -> None:
        """Remove all samples."""


class PlainLayout:
    """The `Layout` of a job without a name, in which a value has the key `INDEX@FIELD`."""

    def __init__(self, client: Client, signer: Signer, durable: bool) -> None:
        self._client = client
        self._signer = signer
        self._durable = durable
        self._names = FieldNames(client, controller=b"", prefix="", durable=durable)

    def check(self) -> None:
        check_namespace(self._client, b"")

    def cells(self) -> list[Cell]:
        return cells_under(self._client, "")

    def locate(self, cells: Sequence[Cell]) -> list[str]:
        return list(map(cell_key, cells))

    def put(
        self, cells: Sequence[Cell], values: Sequence[Any], descriptions: Mapping[int, Description]
    ) -> None:
        self._names.declare(name for _, name in cells)
        keys = self.locate(cells)
        signed = list(map(self._signer.sign_if_pickle, keys, values))
        put_all(self._client, keys, signed, self._durable)

    def clear(self, indexes: Sequence[int]) -> None:
        cells = [(index, name) for name in self._names.all() for index in indexes]
        remove_all(self._client, self.locate(cells))

    def clear_all(self) -> None:
        # This also revives a namespace that is gone, so that the job can go on from a checkpoint.
        self._client.clear()
        mark_namespace(self._client, durable=self._durable)

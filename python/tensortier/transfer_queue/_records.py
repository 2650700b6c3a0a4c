"""The signed records from which a new controller learns of a named job's samples.

Each controller has a generation, whose number starts the keys of its records:

    N/sample/INDEX          the sample's partition, key and tag
    N/field/INDEX@FIELD     the key of the field's value, and its schema
    N/ready                 says that the generation has all the records of the one before it
    N/closed                the controller's descriptions of the samples at `tq.close`

Records outlive releases, so they are pickles of plain tuples, and name no class of this package.
"""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensortier._client import Client
from tensortier.transfer_queue._batches import get_all, list_all, put_all
from tensortier.transfer_queue._layout import Cell, Description, cell_key, cells_under
from tensortier.transfer_queue._signing import Signer
from tensortier.transfer_queue._values import encode

VALUE_PREFIX = "value/"


class Generation(NamedTuple):
    """One controller's time with a named job. `controller` is its random id."""

    number: int
    controller: bytes


class Records:
    """Reads and writes the records of the generation `number`."""

    def __init__(self, client: Client, signer: Signer, number: int, durable: bool) -> None:
        self._client = client
        self._signer = signer
        self._durable = durable
        self.prefix = f"{number}/"
        self.ready_key = f"{number}/ready"
        self.closed_key = f"{number}/closed"

    def sample_keys(self, indexes: Sequence[int]) -> list[str]:
        return [f"{self.prefix}sample/{index}" for index in indexes]

    def field_keys(self, cells: Sequence[Cell]) -> list[str]:
        return [f"{self.prefix}field/{cell_key(cell)}" for cell in cells]

    def indexes(self) -> list[int]:
        keys = list_all(self._client, f"{self.prefix}sample/")
        return [int(key.rpartition("/")[2]) for key in keys]

    def cells(self) -> list[Cell]:
        return cells_under(self._client, f"{self.prefix}field/")

    def read(self, keys: Sequence[str]) -> list[Any]:
        """Return each record, or `None` if it is missing. Raises `Error` for a wrong signature."""
        found = zip(keys, get_all(self._client, keys), strict=True)
        return [
            None if stored is None else pickle.loads(self._signer.verified(key, stored))
            for key, stored in found
        ]

    def write(self, keys: Sequence[str], records: Sequence[Any]) -> None:
        signed = list(map(self._signer.sign, keys, map(encode, records)))
        put_all(self._client, keys, signed, self._durable)

    def write_fields(
        self,
        cells: Sequence[Cell],
        value_keys: Sequence[str],
        descriptions: Mapping[int, Description],
    ) -> None:
        schemas = [descriptions[index].schemas.get(name) for index, name in cells]
        self.write(self.field_keys(cells), list(zip(value_keys, schemas, strict=True)))

    def write_samples(self, descriptions: Mapping[int, Description]) -> None:
        records = [(sample.partition, sample.key, sample.tag) for sample in descriptions.values()]
        self.write(self.sample_keys(list(descriptions)), records)

    def read_all(self) -> tuple[dict[int, Description], dict[Cell, str]]:
        """Return every sample's description, and the key of each of its values."""
        indexes = self.indexes()
        samples = zip(indexes, self.read(self.sample_keys(indexes)), strict=True)
        descriptions = {index: Description(*record) for index, record in samples if record}
        cells = [cell for cell in self.cells() if cell[0] in descriptions]
        value_keys = {}
        for (index, name), record in zip(cells, self.read(self.field_keys(cells)), strict=True):
            if record:
                value_keys[index, name], descriptions[index].schemas[name] = record
        return descriptions, value_keys

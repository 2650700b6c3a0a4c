"""Saves a job's samples to a ZIP file, and loads them again.

Each member of the file is a pickled dictionary of values by `INDEX@PART@FIELD`, in which the keys
of a sample follow each other. The part is 0, except for the values that release 0.1.0 split.

The file's checksums reveal damage before anything is replaced. Its values have no signatures, since
the file is trusted, and the job that loads it may have a different secret.
"""

import itertools
import os
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from tensortier._client import Client
from tensortier._errors import Error
from tensortier._memory import bytes_of, tensor_of
from tensortier.transfer_queue._layout import Cell, Description, Layout
from tensortier.transfer_queue._samples import read_encoded
from tensortier.transfer_queue._signing import Signer
from tensortier.transfer_queue._split_values import whole_values

T = TypeVar("T")

BATCH_BYTES = 64 << 20
BATCH_KEYS = 16_384
SAVED_KEY = re.compile(rb"(\d+)@(\d+)@(.*)", re.DOTALL)


def _batches(sized: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    """Group items, given with their sizes, to about `BATCH_BYTES` and at most `BATCH_KEYS`."""
    batch: list[T] = []
    total = 0
    for item, size in sized:
        batch.append(item)
        total += size
        if total >= BATCH_BYTES or len(batch) == BATCH_KEYS:
            yield batch
            batch = []
            total = 0
    if batch:
        yield batch


def _stored_cells(client: Client, layout: Layout) -> Iterator[tuple[Cell, int]]:
    """Yield each cell of the job with the size of its value."""
    cells = sorted(layout.cells())
    for first in range(0, len(cells), BATCH_KEYS):
        page = cells[first : first + BATCH_KEYS]
        for cell, stat in zip(page, client.batch_stat(layout.locate(page)), strict=True):
            yield cell, stat.size if stat else 0


def _flatten(value: Any) -> Any:
    """Turn a tensor into its bytes, dtype and shape, which pickle twenty times as fast."""
    if isinstance(value, memoryview):
        return bytes(value)
    return bytes_of(value).numpy(), value.dtype, tuple(value.shape)


def _restore(value: Any) -> Any:
    """Undo `_flatten`."""
    if isinstance(value, bytes):
        return value
    content, dtype, shape = value
    return tensor_of(torch.from_numpy(content), dtype, shape)


def save(client: Client, signer: Signer, layout: Layout, path: Path) -> None:
    """Write every value to `path` and sync it.

    Raises `Error` if a signature is invalid or the job's namespace is gone.
    """
    layout.check()
    with path.open("wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            for number, cells in enumerate(_batches(_stored_cells(client, layout))):
                found = read_encoded(client, signer, layout, cells)
                batch = {
                    f"{index}@0@{field}".encode(): _flatten(found[index, field])
                    for index, field in cells
                    if (index, field) in found
                }
                archive.writestr(f"{number}.pickle", pickle.dumps(batch, protocol=5))
        # If the namespace has gone meanwhile, the file lacks values.
        layout.check()
        file.flush()
        os.fsync(file.fileno())


def _saved_parts(archive: zipfile.ZipFile) -> Iterator[tuple[int, tuple[int, str], Any]]:
    for name in archive.namelist():
        for key, value in pickle.loads(archive.read(name)).items():
            # Release 0.1.0 also saved the keys in which it kept the names of the fields.
            if match := SAVED_KEY.fullmatch(key):
                yield int(match[1]), (int(match[2]), match[3].decode()), _restore(value)


def _saved_values(archive: zipfile.ZipFile) -> Iterator[tuple[tuple[Cell, Any], int]]:
    """Yield each cell and its encoded value, with the size of that value."""
    for index, parts in itertools.groupby(_saved_parts(archive), key=lambda part: part[0]):
        for field, value in whole_values(index, {name: part for _, name, part in parts}):
            yield ((index, field), value), len(value) if isinstance(value, bytes) else value.nbytes


def load(layout: Layout, path: Path, descriptions: Mapping[int, Description]) -> None:
    """Replace the job's samples. A damaged file raises `Error`, and changes nothing."""
    try:
        with zipfile.ZipFile(path) as archive:
            if (damaged := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"{damaged} does not match its checksum")
            layout.clear_all()
            for batch in _batches(_saved_values(archive)):
                cells, values = zip(*batch, strict=True)
                described = {i: descriptions[i] for i, _ in cells if i in descriptions}
                layout.put(cells, values, described)
            # A sample may have a key and a tag, but no field yet.
            layout.put([], [], {i: it for i, it in descriptions.items() if not it.schemas})
    except zipfile.BadZipFile as error:
        raise Error(f"the checkpoint {str(path)!r} is damaged: {error}") from error

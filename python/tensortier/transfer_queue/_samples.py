"""A job's samples in its namespace.

A sample's field is the key `INDEX@0@FIELD`. A value that is too large for the node's DRAM has
further parts, from `INDEX@1@FIELD`. What follows the index is a column, and each column has a
marker key: TransferQueue tells a `clear` only of the fields that all its samples share.

A tensor is stored as it is. A pickle and a part begin with a signature.
"""

import itertools
import pickle
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from tensortier._client import Client
from tensortier._devices import wait_for_devices
from tensortier._errors import ArgumentError, Error
from tensortier._memory import bytes_of, tensor_of
from tensortier._types import Stat, Status
from tensortier.transfer_queue._signing import SIGNATURE_BYTES, Signer, not_of_this_job
from tensortier.transfer_queue._values import column_of, empty_column, encode

T = TypeVar("T")

MARKER = "column/"
# It changes with the markers, which saves listing them for every call.
REVISION = "revision"
# A value is split if it is larger than this share of the DRAM tier, into parts of half that.
LARGEST_SHARE = 4
KEYS_AT_ONCE = 1 << 18
READ_ATTEMPTS = 3
MAX_FIELD_BYTES = 960
WRITE_BYTES = 16
SAMPLE_KEY = re.compile(r"\d+@(?P<part>\d+)@")


@dataclass(frozen=True)
class _Split:
    """Stands for a large value. Each part begins with `write`, so that no read mixes two.

    Checkpoints have pickles of it, so it keeps its name, its module and its fields.
    """

    write: bytes
    size: int
    part_bytes: int
    # `None` for a pickle.
    layout: tuple[torch.dtype, tuple[int, ...]] | None

    def parts(self, field: str, content: torch.Tensor) -> dict[str, torch.Tensor]:
        return {f"{n}@{field}": part for n, part in enumerate(content.split(self.part_bytes), 1)}

    def signed(self, part: torch.Tensor) -> list[Any]:
        """What a part's signature covers. A tensor's bytes are not run, and may be on a GPU."""
        return [self.write] if self.layout else [self.write, part.numpy().data]


def without_signature(signer: Signer, key: str, stored: Any) -> Any:
    """A stored value as a checkpoint has it.

    It is verified, since the job that loads the checkpoint will sign it.
    """
    sample = SAMPLE_KEY.match(key)
    if isinstance(stored, torch.Tensor):
        return stored
    if not isinstance(stored, bytes):
        raise not_of_this_job(key)
    if sample is None:
        return stored
    content = stored[SIGNATURE_BYTES:]
    signature = stored[:SIGNATURE_BYTES]
    of_tensor = sample["part"] != "0" and signer.is_valid(signature, key, content[:WRITE_BYTES])
    if not (of_tensor or signer.is_valid(signature, key, content)):
        raise not_of_this_job(key)
    return content


def with_signature(signer: Signer, key: str, value: Any) -> Any:
    """Undoes `without_signature`. A part is signed whole, since it may be that of a pickle."""
    return signer.sign(key, value) if isinstance(value, bytes) and SAMPLE_KEY.match(key) else value


def _keys(indexes: Sequence[int], columns: Iterable[str]) -> list[str]:
    return [f"{index}@{column}" for column in columns for index in indexes]


def _slices(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[first : first + KEYS_AT_ONCE] for first in range(0, len(items), KEYS_AT_ONCE))


def _size(value: Any) -> int:
    return len(value) if isinstance(value, bytes) else int(value.nbytes)


def _layouts(stats: Iterable[Stat | None]) -> list[object]:
    return [stat and (stat.dtype, stat.shape) for stat in stats]


class Samples:
    def __init__(self, client: Client, signer: Signer, device: torch.device) -> None:
        self._client = client
        self._signer = signer
        self._device = device
        self._known: tuple[bytes | None, frozenset[str]] = None, frozenset()
        self._declared: frozenset[str] = frozenset()

    def _columns(self) -> frozenset[str]:
        """Those that any process of the job has written to."""
        revision, known = self._client.get(REVISION), self._known
        if revision != known[0]:
            markers = self._client.list_keys(MARKER)
            columns = frozenset(key.decode().removeprefix(MARKER) for key in markers)
            known = self._known = revision, columns
        return known[1]

    def announce_change(self) -> None:
        self._client.put(REVISION, uuid.uuid4().bytes)

    def _declare(self, columns: Iterable[str]) -> frozenset[str]:
        """Returns the columns that were there before."""
        known = self._columns()
        # Another process's marker may not have been announced yet.
        if new := set(columns) - (known & self._declared):
            self._client.batch_put([MARKER + column for column in new], [b""] * len(new))
            self.announce_change()
            self._declared |= new
        return known

    def put(self, indexes: Sequence[int], fields: Mapping[str, Sequence[Any]]) -> None:
        for field in fields:
            if len(field.encode()) > MAX_FIELD_BYTES:
                raise ArgumentError(f"field {field[:40]!r}... has over {MAX_FIELD_BYTES} bytes")
        wait_for_devices(itertools.chain.from_iterable(fields.values()))
        largest = self._client.max_value_bytes // LARGEST_SHARE
        heads = [f"0@{field}" for field in fields]
        known, parts, values = self._declare(heads), set[str](), list[Any]()
        for field, rows in fields.items():
            for index, value in zip(indexes, map(encode, rows), strict=True):
                if _size(value) > largest:
                    value = self._put_parts(index, field, value, largest // 2, parts)
                if isinstance(value, bytes):
                    value = self._signer.sign(f"{index}@0@{field}", value)
                values.append(value)
        for keys, some in zip(_slices(_keys(indexes, heads)), _slices(values), strict=True):
            self._client.batch_put(keys, some)
        # What these values replaced may have had more parts.
        tails = [c for c in known.difference(heads) if c.partition("@")[2] in fields]
        self._remove([key for key in _keys(indexes, tails) if key not in parts])

    def _put_parts(
        self, index: int, field: str, value: Any, part_bytes: int, written: set[str]
    ) -> bytes:
        if isinstance(value, bytes):
            content, layout = torch.frombuffer(bytearray(value), dtype=torch.uint8), None
        else:
            content, layout = bytes_of(value), (value.dtype, tuple(value.shape))
        split = _Split(uuid.uuid4().bytes, len(content), part_bytes, layout)
        parts = split.parts(field, content)
        self._declare(parts)
        keys = _keys([index], parts)
        values = [
            [self._signer.signature(key, *split.signed(part)), split.write, part]
            for key, part in zip(keys, parts.values(), strict=True)
        ]
        self._client.batch_put(keys, values)
        written.update(keys)
        return pickle.dumps(split)

    def get(self, indexes: Sequence[int], fields: Sequence[str]) -> dict[str, Any]:
        columns = {field: self._get_column(indexes, field) for field in fields}
        if self._device.type == "cuda":
            # The caller's streams do not wait for what this thread has queued.
            torch.cuda.current_stream(self._device).synchronize()
        return columns

    def _get_column(self, indexes: Sequence[int], field: str) -> Any:
        keys = _keys(indexes, [f"0@{field}"])
        stats = self._client.batch_stat(keys)
        if planned := empty_column(stats, self._device):
            column, rows = planned
            # After an overwrite in between, or a failure, the plain get below has the answer.
            read = set(self._client.batch_get_into(keys, rows, check=False)) == {Status.OK}
            # A row also takes a pickle of its size, or a tensor of another shape.
            if read and _layouts(self._client.batch_stat(keys)) == _layouts(stats):
                return column
        values = zip(indexes, self._client.batch_get(keys), strict=True)
        return column_of([self._decode(index, field, value) for index, value in values])

    def _decode(self, index: int, field: str, stored: Any) -> Any:
        key = f"{index}@0@{field}"
        for _ in range(READ_ATTEMPTS):
            if stored is None:
                raise Error(f"field {field!r} of sample {index} is not in the store")
            if isinstance(stored, torch.Tensor):
                return stored.to(self._device)
            if not isinstance(stored, bytes):
                raise not_of_this_job(key)
            if not isinstance(value := pickle.loads(self._signer.verified(key, stored)), _Split):
                return value
            if (content := self._get_parts(index, field, value)) is not None:
                layout = value.layout
                return tensor_of(content, *layout) if layout else pickle.loads(content.numpy().data)
            stored = self._client.get(key)
        raise Error(f"field {field!r} of sample {index} is being overwritten, or that has failed")

    def _get_parts(self, index: int, field: str, split: _Split) -> torch.Tensor | None:
        """`None` if some part is not of this write."""
        device = self._device if split.layout else "cpu"
        content = torch.empty(split.size, dtype=torch.uint8, device=device)
        parts = split.parts(field, content)
        keys = _keys([index], parts)
        buffers = [[bytearray(SIGNATURE_BYTES), bytearray(WRITE_BYTES), p] for p in parts.values()]
        statuses = self._client.batch_get_into(keys, buffers, check=False)
        if failures := set(statuses) - {Status.OK, Status.NOT_FOUND, Status.MISMATCH}:
            raise Error(f"cannot read field {field!r} of sample {index}: {failures.pop().name}")
        if not all(statuses) or any(write != split.write for _, write, _ in buffers):
            return None
        if split.layout is None:
            for key, (signature, _, part) in zip(keys, buffers, strict=True):
                if not self._signer.is_valid(signature, key, *split.signed(part)):
                    raise not_of_this_job(key)
        return content

    def clear(self, indexes: Sequence[int]) -> None:
        self._remove(_keys(indexes, self._columns()))

    def _remove(self, keys: Sequence[str]) -> None:
        for some in _slices(keys):
            self._client.batch_remove(some)

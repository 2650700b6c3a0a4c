"""How a job's samples are laid out in its namespace.

A field of a sample has the key `INDEX@0@FIELD`. A value that is large compared with the node's DRAM
is split: that key then holds a `_Split`, and the parts have the keys `INDEX@1@FIELD`,
`INDEX@2@FIELD` and so on.

The `PART@FIELD` of a key is called its column. Each column in use has a marker key, so that a clear
can find all keys of a sample. TransferQueue itself names only the fields that all the cleared
samples have in common.

A tensor is stored unchanged. A pickle and a part each begin with a signature.
"""

import itertools
import pickle
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from tensortier._client import Client
from tensortier._devices import wait_for_devices
from tensortier._errors import ArgumentError, Error
from tensortier._memory import bytes_of, tensor_of
from tensortier._types import Stat, Status
from tensortier.transfer_queue._liveness import JOB_KEY, check_namespace, gone_error
from tensortier.transfer_queue._signing import SIGNATURE_BYTES, Signer, foreign_value_error
from tensortier.transfer_queue._values import allocate_batch, encode, stack_rows

T = TypeVar("T")

MARKER_PREFIX = "column/"
# This key gets a new random value whenever markers are added, so that a call need not list them.
REVISION_KEY = "revision"
# A value is split if it is larger than the DRAM tier divided by this, into parts of half that size.
SPLIT_DIVISOR = 4
MAX_BATCH_KEYS = 1 << 18
READ_ATTEMPTS = 3
MAX_FIELD_BYTES = 960
WRITE_ID_BYTES = 16
SAMPLE_KEY = re.compile(r"\d+@(?P<part>\d+)@")


@dataclass(frozen=True)
class _Split:
    """The record that is stored in the place of a value that has been split into parts.

    Checkpoints contain pickles of this class, so its name, module and fields must not change.
    """

    # A random id of the put. Each part includes it, so that a read never mixes parts of two puts.
    write: bytes
    size: int
    part_bytes: int
    # A tensor's dtype and shape, or `None` for a pickle.
    layout: tuple[torch.dtype, tuple[int, ...]] | None

    def parts(self, field: str, content: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the views of `content` that make up the parts, by column."""
        return {f"{n}@{field}": part for n, part in enumerate(content.split(self.part_bytes), 1)}

    def signed_content(self, part: torch.Tensor) -> list[Any]:
        """Return what a part's signature covers.

        A tensor's bytes are left out, since they are never unpickled and may be on a GPU.
        """
        return [self.write] if self.layout else [self.write, part.numpy().data]


def without_signature(signer: Signer, key: str, stored: Any) -> Any:
    """Return a stored value without its signature, for a checkpoint.

    The signature is verified first, since the job that loads the checkpoint will sign the value.
    """
    sample = SAMPLE_KEY.match(key)
    if isinstance(stored, torch.Tensor):
        return stored
    if not isinstance(stored, bytes):
        raise foreign_value_error(key)
    if sample is None:
        return stored
    content = stored[SIGNATURE_BYTES:]
    signature = stored[:SIGNATURE_BYTES]
    is_part = sample["part"] != "0"
    is_tensor_part = is_part and signer.is_valid(signature, key, content[:WRITE_ID_BYTES])
    if not (is_tensor_part or signer.is_valid(signature, key, content)):
        raise foreign_value_error(key)
    return content


def with_signature(signer: Signer, key: str, value: Any) -> Any:
    """Undo `without_signature`. All of a part is signed, since it may belong to a pickle."""
    return signer.sign(key, value) if isinstance(value, bytes) and SAMPLE_KEY.match(key) else value


def _keys(indexes: Sequence[int], columns: Iterable[str]) -> list[str]:
    return [f"{index}@{column}" for column in columns for index in indexes]


def _slices(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[first : first + MAX_BATCH_KEYS] for first in range(0, len(items), MAX_BATCH_KEYS))


def _size(value: Any) -> int:
    return len(value) if isinstance(value, bytes) else int(value.nbytes)


def _layouts(stats: Iterable[Stat | None]) -> list[object]:
    return [stat and (stat.dtype, stat.shape) for stat in stats]


class _KnownColumns(NamedTuple):
    """The columns that had markers when `REVISION_KEY` had the value `revision`."""

    revision: bytes | None
    columns: frozenset[str]


class Samples:
    """Blocking reads and writes of a job's samples. A get puts tensors on `device`."""

    def __init__(self, client: Client, signer: Signer, device: torch.device) -> None:
        self._client = client
        self._signer = signer
        self._device = device
        self._known = _KnownColumns(revision=None, columns=frozenset())
        # The columns whose markers this process has written and announced.
        self._declared: frozenset[str] = frozenset()

    def _columns(self) -> frozenset[str]:
        """Return the columns that any process of the job has written to.

        Every put and clear starts here, so this also raises if the job's namespace is gone.
        """
        mark, revision = self._client.batch_get([JOB_KEY, REVISION_KEY])
        if mark is None:
            raise gone_error(self._client)
        known = self._known
        if revision != known.revision:
            markers = self._client.list_keys(MARKER_PREFIX)
            columns = frozenset(key.decode().removeprefix(MARKER_PREFIX) for key in markers)
            known = _KnownColumns(revision, columns)
            self._known = known
        return known.columns

    def announce_new_columns(self) -> None:
        """Make every process list the markers again before its next write or clear."""
        self._client.put(REVISION_KEY, uuid.uuid4().bytes)

    def _declare(self, columns: Iterable[str]) -> frozenset[str]:
        """Make sure that `columns` have markers, and return the columns that had them before."""
        known = self._columns()
        # A marker from another process is written again, since it may not be announced yet.
        if new := set(columns) - (known & self._declared):
            self._client.batch_put([MARKER_PREFIX + column for column in new], [b""] * len(new))
            self.announce_new_columns()
            self._declared |= new
        return known

    def put(self, indexes: Sequence[int], fields: Mapping[str, Sequence[Any]]) -> None:
        """Store the samples. `fields` has one value for each of `indexes`, by field name."""
        for field in fields:
            if len(field.encode()) > MAX_FIELD_BYTES:
                raise ArgumentError(f"field {field[:40]!r}... has over {MAX_FIELD_BYTES} bytes")
        wait_for_devices(itertools.chain.from_iterable(fields.values()))
        largest = self._client.max_value_bytes // SPLIT_DIVISOR
        first_columns = [f"0@{field}" for field in fields]
        known = self._declare(first_columns)
        written_parts: set[str] = set()
        values: list[Any] = []
        for field, rows in fields.items():
            for index, value in zip(indexes, map(encode, rows), strict=True):
                if _size(value) > largest:
                    value = self._put_parts(index, field, value, largest // 2, written_parts)
                if isinstance(value, bytes):
                    value = self._signer.sign(f"{index}@0@{field}", value)
                values.append(value)
        keys = _keys(indexes, first_columns)
        for key_batch, value_batch in zip(_slices(keys), _slices(values), strict=True):
            self._client.batch_put(key_batch, value_batch)
        # The values that were overwritten may have had more parts, which must be removed.
        other_columns = known.difference(first_columns)
        part_columns = [column for column in other_columns if column.partition("@")[2] in fields]
        self._remove([key for key in _keys(indexes, part_columns) if key not in written_parts])

    def _put_parts(
        self, index: int, field: str, value: Any, part_bytes: int, written: set[str]
    ) -> bytes:
        """Store a value in parts, add their keys to `written`, and return its pickled `_Split`."""
        if isinstance(value, bytes):
            content = torch.frombuffer(bytearray(value), dtype=torch.uint8)
            layout = None
        else:
            content = bytes_of(value)
            layout = (value.dtype, tuple(value.shape))
        split = _Split(uuid.uuid4().bytes, len(content), part_bytes, layout)
        parts = split.parts(field, content)
        self._declare(parts)
        keys = _keys([index], parts)
        values = [
            [self._signer.signature(key, *split.signed_content(part)), split.write, part]
            for key, part in zip(keys, parts.values(), strict=True)
        ]
        self._client.batch_put(keys, values)
        written.update(keys)
        return pickle.dumps(split)

    def get(self, indexes: Sequence[int], fields: Sequence[str]) -> dict[str, Any]:
        """Return each field's values for the samples, in the form that TransferQueue expects."""
        columns = {field: self._get_field(indexes, field) for field in fields}
        if self._device.type == "cuda":
            # The caller's CUDA streams do not wait for what this thread has queued.
            torch.cuda.current_stream(self._device).synchronize()
        return columns

    def _get_field(self, indexes: Sequence[int], field: str) -> Any:
        keys = _keys(indexes, [f"0@{field}"])
        stats = self._client.batch_stat(keys)
        if planned := allocate_batch(stats, self._device):
            batch, rows = planned
            # If this read fails, or a value was overwritten since the stat, the get below is used.
            read = set(self._client.batch_get_into(keys, rows, check=False)) == {Status.OK}
            # A read also succeeds for a pickle or another tensor that has the row's size, so the
            # layouts are compared again.
            if read and _layouts(self._client.batch_stat(keys)) == _layouts(stats):
                return batch
        values = zip(indexes, self._client.batch_get(keys), strict=True)
        return stack_rows([self._decode(index, field, value) for index, value in values])

    def _decode(self, index: int, field: str, stored: Any) -> Any:
        """Turn a stored value into the user's. Retry if a split value is overwritten meanwhile."""
        key = f"{index}@0@{field}"
        for _ in range(READ_ATTEMPTS):
            if stored is None:
                check_namespace(self._client)
                raise Error(f"field {field!r} of sample {index} is not in the store")
            if isinstance(stored, torch.Tensor):
                return stored.to(self._device)
            if not isinstance(stored, bytes):
                raise foreign_value_error(key)
            value = pickle.loads(self._signer.verified(key, stored))
            if not isinstance(value, _Split):
                return value
            content = self._get_parts(index, field, value)
            if content is not None:
                layout = value.layout
                return tensor_of(content, *layout) if layout else pickle.loads(content.numpy().data)
            stored = self._client.get(key)
        raise Error(f"field {field!r} of sample {index} is being overwritten, or that has failed")

    def _get_parts(self, index: int, field: str, split: _Split) -> torch.Tensor | None:
        """Return the joined parts, or `None` if one is missing or comes from a different put."""
        device = self._device if split.layout else "cpu"
        content = torch.empty(split.size, dtype=torch.uint8, device=device)
        parts = split.parts(field, content)
        keys = _keys([index], parts)
        buffers = [
            [bytearray(SIGNATURE_BYTES), bytearray(WRITE_ID_BYTES), part] for part in parts.values()
        ]
        statuses = self._client.batch_get_into(keys, buffers, check=False)
        if failures := set(statuses) - {Status.OK, Status.NOT_FOUND, Status.MISMATCH}:
            raise Error(f"cannot read field {field!r} of sample {index}: {failures.pop().name}")
        if not all(statuses) or any(write != split.write for _, write, _ in buffers):
            return None
        if split.layout is None:
            for key, (signature, _, part) in zip(keys, buffers, strict=True):
                if not self._signer.is_valid(signature, key, *split.signed_content(part)):
                    raise foreign_value_error(key)
        return content

    def clear(self, indexes: Sequence[int]) -> None:
        """Remove every field and part of the samples."""
        self._remove(_keys(indexes, self._columns()))

    def _remove(self, keys: Sequence[str]) -> None:
        for batch in _slices(keys):
            self._client.batch_remove(batch)

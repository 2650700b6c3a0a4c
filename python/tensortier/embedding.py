"""A cache of encoder outputs, so that an image is encoded once in a whole cluster."""

import itertools
import json
import math
import numbers
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import torch

from tensortier._encoders import EncoderScopes
from tensortier._errors import ArgumentError, BatchError
from tensortier._memory import bytes_of, dtype_name, dtype_named, is_dense, tensor_of
from tensortier._native import read_size
from tensortier._options import check_options, read_seconds
from tensortier._scopes import read_label
from tensortier._tolerant import TolerantCache
from tensortier._types import Status

__all__ = ["EmbeddingCache", "Item"]

Key: TypeAlias = int | str | bytes
Embedding: TypeAlias = torch.Tensor | tuple[torch.Tensor | None, ...]

ALIGNMENT = 256
LENGTH_BYTES = 4
POLL_SECONDS = (0.002, 0.05)
COUNTERS = ("local_hits", "store_hits", "misses", "encoded", "evictions")


@dataclass(frozen=True, eq=False)
class Item:
    """An input: its content's hash, what it counts against a batch, and what `encode` needs."""

    key: Key
    tokens: int
    data: Any = None


Encode: TypeAlias = Callable[[list[Item]], Iterable[Embedding]]


def _name(scope: str, key: Key) -> str:
    if isinstance(key, numbers.Integral):
        return f"{scope}int/{int(key):x}"
    if isinstance(key, str):
        return f"{scope}str/{key}"
    if isinstance(key, bytes):
        return f"{scope}bytes/{key.hex()}"
    raise ArgumentError(f"a key must be int, str or bytes, not {type(key).__name__}")


def _check_count(what: str, value: object, least: int) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{what} must be a whole number, {least} or more, not {value!r}")


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _pack(value: Embedding, device: torch.device) -> torch.Tensor:
    """One record: the tensors, aligned, then their layouts in JSON, then its length."""
    is_tuple = isinstance(value, tuple)
    parts: Any = value if is_tuple else (value,)
    for part in parts:
        if not (is_dense(part) or (is_tuple and part is None)):
            raise ArgumentError(
                "a value must be a dense tensor, or a tuple of those and None, "
                f"but this one has a {type(part).__name__}"
            )
    layouts = [None if part is None else (dtype_name(part.dtype), part.shape) for part in parts]
    text = json.dumps([is_tuple, layouts]).encode()
    tail = bytearray(text + len(text).to_bytes(LENGTH_BYTES, "little"))
    pieces = []
    for content in (bytes_of(part).to(device) for part in parts if part is not None):
        pieces += [content, content.new_zeros(_aligned(len(content)) - len(content))]
    return torch.cat([*pieces, torch.frombuffer(tail, dtype=torch.uint8).to(device)])


def _unpack(record: torch.Tensor) -> Embedding:
    """Views of the record. Raises `ValueError` or `TypeError` if it is not one."""
    length = int.from_bytes(bytes(record[-LENGTH_BYTES:].tolist()), "little")
    end = len(record) - LENGTH_BYTES - length
    if end < 0:
        raise ValueError("too short")
    is_tuple, layouts = json.loads(bytes(record[end:-LENGTH_BYTES].tolist()))
    parts: list[torch.Tensor | None] = []
    start = 0
    for layout in layouts:
        if layout is None:
            parts.append(None)
            continue
        name, shape = layout
        if (dtype := dtype_named(name)) is None:
            raise ValueError("unknown dtype")
        size = math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or start + size > end:
            raise ValueError("too short")
        parts.append(tensor_of(record[start : start + size], dtype, shape))
        start += _aligned(size)
    if is_tuple:
        return tuple(parts)
    [only] = parts
    return only


def _copy(value: Any) -> Any:
    """A result that shares no memory with the local level, or with another result."""
    if isinstance(value, tuple):
        return tuple(map(_copy, value))
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_cuda:
        # An eviction must not hand the record's memory on while this stream still reads it.
        value.record_stream(torch.cuda.current_stream(value.device))
    return value.clone()


def _batches(items: dict[str, Item], max_tokens: int, max_items: int) -> Iterator[dict[str, Item]]:
    batch: dict[str, Item] = {}
    tokens = 0
    for name, item in items.items():
        if item.tokens > max_tokens:
            yield {name: item}
            continue
        if len(batch) == max_items or tokens + item.tokens > max_tokens:
            yield batch
            batch, tokens = {}, 0
        batch[name] = item
        tokens += item.tokens
    if batch:
        yield batch


class EmbeddingCache:
    """A least-recently-used level of `local_bytes` on `device`, in front of the store.

    Caches share values only if they name their encoder, with `encoder` or with a `namespace` of
    its own. `options` are those of `Client`. It is thread-safe, and a store that fails is a miss.
    """

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        namespace: str | None = None,
        *,
        encoder: str | None = None,
        local_bytes: int | str = 1 << 30,
        device: str | torch.device = "cpu",
        claim_ttl: float | str = 30.0,
        **options: Any,
    ) -> None:
        check_options(options, "encoder", "local_bytes", "claim_ttl")
        self._capacity = read_size("local_bytes", local_bytes)
        self._claim_ttl = read_seconds("claim_ttl", claim_ttl, 0, 3600)
        try:
            self._device = torch.empty(0, device=device).device
        except (AssertionError, RuntimeError, TypeError) as error:
            raise ArgumentError(f"device {device!r}: {error}") from error
        self._scopes = EncoderScopes(read_label("encoder", encoder), namespace)
        options |= {"address": address, "namespace": namespace}
        self._store = TolerantCache(options, "embeddings")
        self._lock = threading.Lock()
        self._local: OrderedDict[str, tuple[Embedding, int]] = OrderedDict()
        self._used = 0
        self._counts = Counter(dict.fromkeys(COUNTERS, 0))

    def get(self, key: Key) -> Embedding | None:
        name = _name(self._scopes.main(), key)
        found: Embedding | None = _copy(self._look_up([name]).get(name))
        return found

    def put(self, key: Key, value: Embedding, nbytes: int = 0) -> None:
        """It keeps a copy, which counts locally as its size or `nbytes`, whichever is more."""
        _check_count("nbytes", nbytes, 0)
        self._keep({_name(self._scopes.main(), key): _pack(value, self._device)}, nbytes)

    def __contains__(self, key: Key) -> bool:
        name = _name(self._scopes.main(), key)
        return name in self._local or self._store.match_prefix([name]) == 1

    def __len__(self) -> int:
        """The entries of the local level."""
        return len(self._local)

    def __bool__(self) -> bool:
        return True

    def stats(self) -> dict[str, int]:
        with self._lock:
            return {**self._counts, "local_bytes": self._used, **self._store.stats()}

    def get_or_compute(
        self,
        items: Iterable[Item],
        encode: Encode,
        *,
        max_tokens: int = 16_384,
        max_items: int = 32,
        check: bool = True,
    ) -> list[Any]:
        """Each item's embedding. `encode` is given batches of the misses, and returns theirs.

        If it raises, the other batches still run. Then `BatchError` is raised, whose `results` has
        the exception in the place of each failed item; `check=False` returns that list instead.
        """
        _check_count("max_tokens", max_tokens, 1)
        _check_count("max_items", max_items, 1)
        scope = self._scopes.of(encode)
        names: list[str] = []
        distinct: dict[str, Item] = {}
        for item in items:
            if not isinstance(item, Item):
                raise ArgumentError(f"items must be Item objects, not {type(item).__name__}")
            _check_count("an item's tokens", item.tokens, 0)
            names.append(_name(scope, item.key))
            distinct.setdefault(names[-1], item)
        results: dict[str, Any] = self._look_up(list(distinct))
        pause, patience = POLL_SECONDS[0], self._claim_ttl
        while missing := {name: item for name, item in distinct.items() if name not in results}:
            for batch in _batches(missing, max_tokens, max_items):
                results |= self._compute(batch, encode, claim=patience > 0)
            if len(results) < len(distinct):
                time.sleep(pause)
                pause, patience = min(2 * pause, POLL_SECONDS[1]), patience - pause
        ordered = [_copy(results[name]) for name in names]
        failures = [result for result in ordered if isinstance(result, Exception)]
        if check and failures:
            message = f"{len(failures)} of {len(ordered)} items failed, first with {failures[0]!r}"
            raise BatchError(message, ordered) from failures[0]
        return ordered

    def _compute(self, batch: dict[str, Item], encode: Encode, claim: bool) -> dict[str, Any]:
        """Leaves out the items that another caller is encoding.

        The store keeps the first put of a key, so a claim is a put that answers `OK`.
        """
        claims = [f"claim/{name}" for name in batch] if claim else []
        statuses = self._store.put(claims, [b""] * len(claims), self._claim_ttl or None)
        try:
            taken = set(itertools.compress(batch, (s is Status.EXISTS for s in statuses)))
            # The last claimant may have finished since the lookup.
            results: dict[str, Any] = self._fetch(list(batch))
            own = {name: batch[name] for name in batch if name not in taken | results.keys()}
            return results | self._encode(own, encode) if own else results
        finally:
            self._store.remove([c for c, s in zip(claims, statuses, strict=True) if s is Status.OK])

    def _encode(self, batch: dict[str, Item], encode: Encode) -> dict[str, Any]:
        try:
            values = list(encode(list(batch.values())))
            if len(values) != len(batch):
                raise ArgumentError(f"encode returned {len(values)} values for {len(batch)} items")
            records = [_pack(value, self._device) for value in values]
        except Exception as error:
            return dict.fromkeys(batch, error)
        with self._lock:
            self._counts["encoded"] += len(batch)
        return self._keep(dict(zip(batch, records, strict=True)))

    def _keep(self, records: dict[str, torch.Tensor], nbytes: int = 0) -> dict[str, Embedding]:
        """Where the store has an earlier value, that one is kept, so that all caches agree."""
        statuses = self._store.put(list(records), list(records.values()))
        taken = itertools.compress(records, (status is Status.EXISTS for status in statuses))
        earlier = self._fetch(list(taken), nbytes)
        own = (name for name in records if name not in earlier)
        return earlier | {name: self._admit(name, records[name], nbytes) for name in own}

    def _look_up(self, names: list[str]) -> dict[str, Embedding]:
        with self._lock:
            near = {name: self._local[name][0] for name in names if name in self._local}
            for name in near:
                self._local.move_to_end(name)
        far = self._fetch([name for name in names if name not in near])
        with self._lock:
            misses = len(names) - len(near) - len(far)
            self._counts.update(local_hits=len(near), store_hits=len(far), misses=misses)
        return near | far

    def _fetch(self, names: list[str], nbytes: int = 0) -> dict[str, Embedding]:
        found = {}
        for name, record in zip(names, self._store.get(names) if names else [], strict=True):
            if record is None:
                continue
            try:
                if not isinstance(record, torch.Tensor) or record.dtype != torch.uint8:
                    raise TypeError("not a record")
                found[name] = self._admit(name, record.to(self._device), nbytes)
            except (TypeError, ValueError):
                self._store.discard([name])
        return found

    def _admit(self, name: str, record: torch.Tensor, nbytes: int = 0) -> Embedding:
        value, size = _unpack(record), max(len(record), nbytes)
        with self._lock:
            if name in self._local:
                self._local.move_to_end(name)
                return self._local[name][0]
            if size <= self._capacity:
                self._local[name] = value, size
                self._used += size
            while self._used > self._capacity:
                self._used -= self._local.popitem(last=False)[1][1]
                self._counts["evictions"] += 1
        return value

    def close(self) -> None:
        self._store.close()
        with self._lock:
            self._local.clear()
            self._used = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

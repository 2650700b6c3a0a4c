"""What the scheduler and the workers send each other, and how both name a block in the store."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)


def block_name(prefix: str, block_hash: bytes, group: int) -> str:
    """Return the name of one group's block, which all of its shards' keys start with."""
    return f"{prefix}/{block_hash.hex()}/{group}"


def shard_key(name: str, shard: str) -> str:
    """Return the key of the part of a block that one rank, or one set of equal ranks, holds."""
    return f"{name}/{shard}"


class Block(NamedTuple):
    """A block in the store, and its place in the paged cache."""

    name: str
    group: int
    block_id: int


class Adapter(NamedTuple):
    """A LoRA adapter's id, and its digest at each rank."""

    adapter_id: int
    digests: tuple[str | None, ...]


@dataclass
class SaveOrder:
    """Blocks to save. A rank leaves them out if its `adapter` is no longer the one named here."""

    blocks: list[Block]
    adapter: Adapter | None
    pin_ttl: float | None


@dataclass
class Plan(KVConnectorMetadata):
    """One step's work: loads by request id, and saves by number."""

    loads: dict[str, list[Block]] = field(default_factory=dict)
    saves: dict[int, SaveOrder] = field(default_factory=dict)
    # Whether the step computes nothing, so that a worker may as well wait for a transfer.
    is_idle: bool = False


@dataclass
class Report(KVConnectorWorkerMetadata):
    """How many ranks have ended each save, and the ids of adapters that a rank no longer has."""

    ended_saves: Counter[int]
    changed_adapters: set[int]

    def aggregate(self, other: "Report") -> "Report":
        return Report(
            self.ended_saves + other.ended_saves, self.changed_adapters | other.changed_adapters
        )


class RankDescription(NamedTuple):
    """What the scheduler must know of a rank. `form` digests all that arranges its pages' bytes."""

    shard: str
    groups: tuple[int, ...]
    form: str

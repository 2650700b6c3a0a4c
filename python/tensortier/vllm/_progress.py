"""Follows one request from its arrival or preemption, and picks its blocks to load and to save."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tensortier.vllm._groups import Group, Groups
from tensortier.vllm._handoff import Role
from tensortier.vllm._hints import Hints
from tensortier.vllm._identity import Keyspace
from tensortier.vllm._lookups import Found, Lookup
from tensortier.vllm._messages import Block


@dataclass
class Progress:
    """What the connector knows of a request.

    Attributes:
        preemptions: How often the request had been preempted when this record began.
        found: What the store had, and so needs no save.
        local_tokens: The tokens that the engine had itself, when it last asked for more.
        loaded_tokens: Where the request's load ends, or 0. A request gets only one load, since a
            key that exists and cannot be read would otherwise be offered for ever.
        computed_tokens: Where the steps that have been scheduled end, or 0 before the first.
        is_mixed: Whether some of its KV may come from other weights than its keyspace's.
        next_blocks: For each group, the first block that has not been considered for a save.
        checkpoints: The ends of steps at which a Mamba block holds the state of exactly its end.
    """

    request: Any
    role: Role
    hints: Hints
    preemptions: int = 0
    keyspace: Keyspace | None = None
    lookup: Lookup | None = None
    found: Found = field(default_factory=Found)
    local_tokens: int = 0
    loaded_tokens: int = 0
    computed_tokens: int = 0
    is_mixed: bool = False
    next_blocks: dict[Group, int] = field(default_factory=dict)
    checkpoints: set[int] = field(default_factory=set)

    @property
    def prefix(self) -> str:
        assert self.keyspace is not None
        return self.keyspace.prefix

    def _table(self, group: Group) -> Any:
        return group.manager.req_to_blocks.get(self.request.request_id, ())

    def _block(self, group: Group, position: int) -> Block:
        name = group.name(self.prefix, self.request.block_hashes, position)
        return Block(name, group.index, self._table(group)[position].block_id)

    def blocks_to_load(self, groups: Groups) -> list[Block]:
        """Return the blocks that vLLM has allocated for the load."""
        return [
            self._block(group, position)
            for group in groups.all
            for position in group.needed_blocks(self.local_tokens, self.loaded_tokens)
        ]

    def advance(self, group: Group, tokens: int) -> range:
        """Return the group's blocks that `tokens` final tokens complete, each only once."""
        start = self.next_blocks.get(group, 0)
        end = max(group.named_blocks(tokens), start)
        self.next_blocks[group] = end
        return range(start, end)

    def blocks_to_save(self, group: Group, positions: range) -> Iterator[Block]:
        """Yield those of the blocks that the engine has and the store lacks.

        A hand-off takes the stored ones too, to pin them. The client sends no bytes for those.
        """
        table = self._table(group)
        for position in positions:
            if position >= len(table) or table[position].is_null:
                continue
            if group.is_mamba and not self._is_checkpoint(group, position):
                continue
            if self.role.is_prefill or not self.found.has(group, range(position, position + 1)):
                yield self._block(group, position)

    def _is_checkpoint(self, group: Group, position: int) -> bool:
        """Return whether a Mamba block has the state at its end, and not at some earlier token."""
        end = (position + 1) * group.block_tokens
        return end in self.checkpoints or self._table(group)[position].block_hash_num_tokens == end

"""Which blocks of each KV cache group a request needs, and what they are called in the store."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.kv_cache_interface import FullAttentionSpec, MambaSpec

from tensortier.vllm._messages import RankDescription, block_name, shard_key


@dataclass(frozen=True, eq=False)
class Group:
    """Layers that share a block table.

    Attributes:
        index: vLLM's number for the group.
        manager: vLLM's manager of the group's tables.
        shards: The parts in which the ranks store each block.
        hash_tokens: The tokens that one of a request's hashes covers.
        lookahead_hashes: How many further hashes a block's bytes depend on. The KV of an EAGLE or
            MTP draft depends on the tokens that follow, so its block takes a later hash.
    """

    index: int
    manager: Any
    shards: tuple[str, ...]
    hash_tokens: int
    lookahead_hashes: int

    @property
    def block_tokens(self) -> int:
        return int(self.manager.block_size)

    @property
    def is_full(self) -> bool:
        """Whether the layers attend to every earlier block."""
        return isinstance(self.manager.kv_cache_spec, FullAttentionSpec)

    @property
    def is_mamba(self) -> bool:
        """Whether a block holds the state after its last token, and not its tokens' KV."""
        return isinstance(self.manager.kv_cache_spec, MambaSpec)

    def named_blocks(self, tokens: int) -> int:
        """Return how many blocks have a name once so many tokens are known."""
        return max(tokens - self.lookahead_hashes * self.hash_tokens, 0) // self.block_tokens

    def needed_blocks(self, local_tokens: int, tokens: int) -> range:
        """Return the blocks that an engine with `local_tokens` lacks to go on after `tokens`."""
        first_token = max(local_tokens, self.manager.get_num_skipped_tokens(tokens))
        return range(first_token // self.block_tokens, tokens // self.block_tokens)

    def last_hash(self, position: int) -> int:
        """Return the index of the request's hash that ends with the block at `position`."""
        return (position + 1) * self.block_tokens // self.hash_tokens - 1

    def name(self, prefix: str, hashes: Sequence[bytes], position: int) -> str:
        """Return the name of a request's block."""
        block_hash = hashes[self.last_hash(position) + self.lookahead_hashes]
        return block_name(prefix, block_hash, self.index)

    def keys(self, prefix: str, hashes: Sequence[bytes], positions: Iterable[int]) -> list[str]:
        """Return the keys of all shards of a request's blocks, block by block."""
        names = (self.name(prefix, hashes, position) for position in positions)
        return [shard_key(name, shard) for name in names for shard in self.shards]


class Groups:
    """The groups that the connector serves.

    Attributes:
        step_tokens: The unit of a hit, which is whole blocks in every group.
    """

    def __init__(
        self, cache_manager: Any, ranks: Sequence[RankDescription], lookahead: int
    ) -> None:
        coordinator = cache_manager.coordinator
        self.step_tokens = int(coordinator.scheduler_block_size)
        self.hash_tokens = int(cache_manager.block_pool.hash_block_size)
        self.all = []
        for index in cache_manager.kv_cache_config.prefix_cacheable_group_ids:
            manager = coordinator.single_type_managers[index]
            shards = dict.fromkeys(rank.shard for rank in ranks if index in rank.groups)
            has_draft = index in coordinator.eagle_group_ids
            looks_ahead = has_draft and not isinstance(manager.kv_cache_spec, MambaSpec)
            ahead = math.ceil(max(lookahead, 1) / self.hash_tokens) if looks_ahead else 0
            self.all.append(Group(index, manager, tuple(shards), self.hash_tokens, ahead))
        self.full = [group for group in self.all if group.is_full]
        self.partial = [group for group in self.all if not group.is_full]

    def round_down(self, tokens: int) -> int:
        """Return the longest possible hit of at most so many tokens."""
        return tokens - tokens % self.step_tokens

    def named_tokens(self, tokens: int) -> int:
        """Return the longest hit whose blocks all have names once so many tokens are known."""
        ends = (group.named_blocks(tokens) * group.block_tokens for group in self.all)
        return self.round_down(min(ends))

    def keys(
        self, groups: Sequence[Group], prefix: str, hashes: Sequence[bytes], tokens: int
    ) -> list[str]:
        """Return the groups' keys that an empty engine needs to go on after `tokens`.

        They are in the order of their tokens, so that the store evicts a prompt's end first.
        """
        if len(groups) == 1:
            return groups[0].keys(prefix, hashes, groups[0].needed_blocks(0, tokens))
        places = [(group, at) for group in groups for at in group.needed_blocks(0, tokens)]
        places.sort(key=lambda place: place[0].last_hash(place[1]))
        return [key for group, at in places for key in group.keys(prefix, hashes, [at])]

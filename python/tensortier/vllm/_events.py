"""Tells routers, through vLLM's KV events, which blocks the engine's own node gains and loses.

The node's events have only keys, while a router needs each block's tokens and parent. So the engine
remembers those for the blocks of the requests that it has run, and announces only such blocks.
"""

import array
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored, KVEventBatch
from vllm.v1.core.kv_cache_utils import (
    generate_block_hash_extra_keys,
    maybe_convert_block_hash,
    to_event_extra_keys,
)
from vllm.v1.kv_cache_interface import get_kv_cache_spec_kind, get_kv_cache_spec_sliding_window

from tensortier._background import Background
from tensortier._best_effort_cache import BestEffortCache
from tensortier._types import Event
from tensortier.vllm._engine import Engine
from tensortier.vllm._groups import Group
from tensortier.vllm._messages import shard_key

# Past this many blocks, the least recently used one is forgotten, and announced as removed.
MAX_BLOCKS = 1 << 18
FORGET_ALL = ("cleared", "reset", "node_down")


@dataclass(slots=True, eq=False)
class _Block:
    group: Group
    position: int
    block_hash: bytes
    parent_hash: bytes | None
    tokens: "array.array[int]"
    extra_keys: Any
    lora: Any
    # Whether the node has each shard. A shard is absent while nothing has been heard of it.
    shards: dict[str, bool] = field(default_factory=dict)
    is_announced: bool = False


def _describe(request: Any, group: Group, position: int) -> _Block:
    start = position * group.block_tokens
    end = start + group.block_tokens
    hashes = request.block_hashes
    extra_keys, _ = generate_block_hash_extra_keys(request, start, end, 0)
    return _Block(
        group=group,
        position=position,
        block_hash=hashes[group.last_hash(position)],
        parent_hash=hashes[group.last_hash(position - 1)] if position else None,
        tokens=array.array("l", request.all_token_ids[start:end]),
        extra_keys=to_event_extra_keys([extra_keys])[0],
        lora=request.lora_request,
    )


class Announcer:
    """Publishes a block as stored while the node has all of its shards on this host.

    It publishes from its own threads, since an idle engine never asks its connector for events.
    """

    def __init__(self, store: BestEffortCache, engine: Engine, own_shards: set[str]) -> None:
        self._store = store
        self._engine = engine
        self._own_shards = own_shards
        self._background = Background("tt-events")
        self._lock = threading.Lock()
        self._blocks: OrderedDict[str, _Block] = OrderedDict()
        self._changed: set[_Block] = set()
        # The node's id, while its list of keys is complete.
        self._node: str | None = None
        self._is_listing = False
        self._locality: str | None = None
        self._is_closed = False
        threading.Thread(target=self._follow, name="tt-events", daemon=True).start()

    def _shards(self, group: Group) -> list[str]:
        return [shard for shard in group.shards if shard in self._own_shards]

    def watch(self, request: Any, prefix: str, group: Group, positions: range) -> None:
        """Begin to announce these blocks of a request, whether or not they are stored yet."""
        keys = []
        with self._lock:
            for position in positions:
                name = group.name(prefix, request.block_hashes, position)
                if name in self._blocks:
                    self._blocks.move_to_end(name)
                    continue
                self._blocks[name] = _describe(request, group, position)
                keys += [shard_key(name, shard) for shard in self._shards(group)]
            while len(self._blocks) > MAX_BLOCKS:
                self._forget([self._blocks.popitem(last=False)[1]])
            self._publish_changes()
        if keys:
            self._background.run(self._check, keys)

    def withdraw_all(self) -> None:
        """Announce every block as removed, for an engine that can no longer use them."""
        with self._lock:
            self._forget(self._blocks.values())
            self._blocks.clear()
            self._publish_changes()

    def announce_again(self) -> None:
        """Repeat the announcements after a reset, at which vLLM tells routers to forget all."""
        with self._lock:
            self._publish(self._engine.scheduler.kv_cache_manager.take_events())
            for block in self._blocks.values():
                block.is_announced = False
            self._changed.update(self._blocks.values())
            self._publish_changes()

    def _forget(self, blocks: Iterable[_Block]) -> None:
        for block in blocks:
            block.shards = dict.fromkeys(block.group.shards, False)
            self._changed.add(block)

    def _note(self, key: str, is_stored: bool, *, overrules: bool) -> None:
        name, _, shard = key.rpartition("/")
        if (block := self._blocks.get(name)) and (overrules or shard not in block.shards):
            block.shards[shard] = is_stored
            self._changed.add(block)

    def _check(self, keys: list[str]) -> None:
        """Ask for keys whose events may have passed before they were watched."""
        stats = self._store.stat(keys)
        with self._lock:
            for key, stat in zip(keys, stats, strict=True):
                # An event may be newer than this answer, and if it is older, another will follow.
                if stat is not None and self._node in stat.nodes:
                    self._note(key, True, overrules=False)
            self._publish_changes()

    def _follow(self) -> None:
        for events in self._store.own_node_events():
            with self._lock:
                for event in events:
                    self._apply(event)
                self._publish_changes()

    def _apply(self, event: Event) -> None:
        if event.key is not None:
            self._note(event.key.decode(errors="replace"), event.kind == "stored", overrules=True)
        elif event.kind == "synced":
            self._is_listing = False
        elif event.kind in FORGET_ALL:
            self._forget(self._blocks.values())
            self._is_listing = event.kind == "reset"
            self._node = None if event.kind == "node_down" else event.node
        elif event.kind == "node_up":
            # Without shared memory, it is not known whether the node is on this host.
            self._locality = "LOCAL" if self._store.is_on_shared_memory() else None

    def _publish_changes(self) -> None:
        # A node lists its keys in no order, and a router must get each block after its parent.
        if self._is_listing:
            return
        removed = []
        stored = []
        for block in sorted(self._changed, key=lambda block: block.position):
            is_stored = all(block.shards.get(shard) for shard in self._shards(block.group))
            if is_stored and not block.is_announced:
                stored.append(self._stored_event(block))
            elif block.is_announced and not is_stored:
                removed.append(self._removed_event(block))
            block.is_announced = is_stored
        self._changed.clear()
        self._publish([*reversed(removed), *stored])

    def _stored_event(self, block: _Block) -> Any:
        spec = block.group.manager.kv_cache_spec
        return BlockStored(
            block_hashes=[maybe_convert_block_hash(block.block_hash)],
            parent_block_hash=block.parent_hash and maybe_convert_block_hash(block.parent_hash),
            token_ids=block.tokens.tolist(),
            block_size=block.group.block_tokens,
            lora_id=block.lora and block.lora.adapter_id,
            lora_name=block.lora and block.lora.name,
            extra_keys=[block.extra_keys],
            medium=MEDIUM_CPU,
            locality=self._locality,
            group_idx=block.group.index,
            kv_cache_spec_kind=get_kv_cache_spec_kind(spec).value,
            kv_cache_spec_sliding_window=get_kv_cache_spec_sliding_window(spec),
        )

    def _removed_event(self, block: _Block) -> Any:
        return BlockRemoved(
            block_hashes=[maybe_convert_block_hash(block.block_hash)],
            medium=MEDIUM_CPU,
            locality=self._locality,
            group_idx=block.group.index,
        )

    def _publish(self, events: list[Any]) -> None:
        if events and not self._is_closed:
            batch = KVEventBatch(ts=time.time(), events=events)
            self._engine.scheduler.kv_event_publisher.publish(batch)

    def close(self) -> None:
        """Stop publishing. The thread that follows the node ends when the store is closed."""
        self._is_closed = True
        self._background.close()

"""The backend with side pools, called directly and by SGLang's hybrid cache controller."""

import hashlib
import sys
import threading
import time
from types import ModuleType, SimpleNamespace

import pytest
import torch
from nodes import Node, eventually
from sglang.srt.arg_groups.fields.exec_ import ExecFeatures, ExecKernel, ExecMamba
from sglang.srt.arg_groups.fields.model import Model
from sglang.srt.arg_groups.fields.serving import Serving
from sglang.srt.arg_groups.fields.spec import Spec
from sglang.srt.mem_cache.deepseek_v4_buffer_info import DSV4StateBufferInfo
from sglang.srt.mem_cache.device_pool_info import (
    IndexKeyBufferInfo,
    IndexKeyLayout,
    MambaStateBufferInfo,
    MLABufferInfo,
)
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.kv.memory.views import MHAKVView, MLAKVView
from sglang.srt.mem_cache.memory_pool_host import (
    DeepSeekV4PagedHostPool,
    DeepSeekV4StateHostPool,
    LogicalHostPool,
)
from sglang.srt.mem_cache.pool_host import HostPoolGroup, PoolEntry
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKOnlyPoolHost
from sglang.srt.mem_cache.pool_host.mha_mxfp8 import NPUModelSlimMXFP8KDynamicVPerChannelHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.qsa import QSAIndexerPoolHost
from sglang.srt.runtime_context import get_context
from test_lookups import evict_from_dram, start_node, tiers
from test_sglang import HEADS, LAYERS, PAGE, WIDTH, attach, extra_config, host_pool  # noqa: F401

from tensortier import ArgumentError, Client

KEYS = list("abcdef")
TRAILING = PoolHitPolicy.TRAILING_PAGES
CPU = torch.device("cpu")


def mla_pool():
    layers = tuple(torch.zeros(64, 1, 40, dtype=torch.bfloat16) for _ in range(LAYERS))
    info = MLABufferInfo(
        buffers=layers,
        data_ptrs=torch.zeros(LAYERS, dtype=torch.uint64),
        layer_indices=tuple(range(LAYERS)),
        device_layer_num=LAYERS,
        page_size=PAGE,
        kv_lora_rank=32,
        qk_rope_head_dim=8,
        kv_cache_dim=40,
        dtype=torch.bfloat16,
        device=CPU,
    )
    extent = {"start_layer": 0, "end_layer": LAYERS, "target_layer_num": LAYERS}
    return MLATokenToKVPoolHost(
        info, 2, 0, PAGE, "page_first", pin_memory=False, device_capacity_tokens=64, **extent
    )


def mamba_pool(shape=(4, 8), dtype=torch.float16, layout="page_first", extras=(), capacity=4):
    conv = (torch.zeros(LAYERS, 4, 3, 5, dtype=torch.bfloat16),) * 2
    temporal = torch.zeros(LAYERS, 4, *shape, dtype=dtype)
    info = MambaStateBufferInfo(temporal=temporal, conv=conv, extra_checkpoint_buffers=extras)
    return MambaPoolHost(info, 2, 0, device_capacity=capacity, pin_memory=False, layout=layout)


def indexer_pool(layout="page_first"):
    key_layout = IndexKeyLayout.PAGED_FP8_KEYS_WITH_SCALES
    layers = (torch.zeros(4, key_layout.page_bytes(PAGE), dtype=torch.uint8),) * LAYERS
    return DSAIndexerPoolHost(
        IndexKeyBufferInfo(page_size=PAGE, buffers=layers, compress_ratio=1, key_layout=key_layout),
        layer_mapping={layer: layer for layer in range(LAYERS)},
        target_device_layer_num=LAYERS,
        num_host_pages=9,
        transfer_page_size=PAGE,
        layout=layout,
        buffer_device="cpu",
        dtype=torch.bfloat16,
        pin_memory=False,
    )


def key_rows(compress_ratio):
    layers = (torch.zeros(64, HEADS, WIDTH, dtype=torch.bfloat16),) * LAYERS
    return IndexKeyBufferInfo(
        page_size=PAGE,
        buffers=layers,
        compress_ratio=compress_ratio,
        key_layout=IndexKeyLayout.KEY_ROWS,
    )


def k_only_pool():
    return MHATokenToKOnlyPoolHost(key_rows(1), host_pool(), "page_first", pin_memory=False)


def qsa_pool():
    return QSAIndexerPoolHost(key_rows(4), num_host_pages=9, layout="page_first", pin_memory=False)


def v4_paged_pool(layout="page_first"):
    layers = [torch.zeros(4, 96, dtype=torch.uint8)] * LAYERS
    return DeepSeekV4PagedHostPool("v4", layers, 96, 9, PAGE, layout, pin_memory=False)


def v4_state_pool():
    pages = torch.zeros(4, 64, dtype=torch.uint8)
    states = [DSV4StateBufferInfo(pages=pages, ring_size=4, dtype=torch.float32)] * LAYERS
    return DeepSeekV4StateHostPool("v4", states, 9, PAGE, "page_first", pin_memory=False)


def randomized(pool):
    for buffer in getattr(pool, "get_hybrid_pool_buffer", list)():
        if buffer.numel():
            buffer.view(torch.uint8).random_()
    return pool


def slots(pool, pages):
    size = pool.page_size
    return torch.cat([torch.arange(page * size, (page + 1) * size) for page in pages])


def page_bytes(pool, pages):
    """Read the pages with SGLang's copying call, which the backend does not use."""
    copies = (pool.get_data_page(page * pool.page_size) for page in pages)
    return [copy.view(torch.uint8).numpy().tobytes() for copy in copies]


def store(backend, pools, **pages_by_pool):
    """Store each of the given pages under the key with its index."""
    for name, pages in pages_by_pool.items():
        keys = [KEYS[page] for page in pages]
        transfer = PoolTransfer(name, slots(pools[name], pages), keys=keys)
        assert backend.batch_set_v2([transfer]) == {name: [True] * len(keys)}


def window(name, pages, **more):
    return PoolTransfer(name, keys=["__placeholder__"] * pages, hit_policy=TRAILING, **more)


@pytest.fixture
def attach_all(attach):  # noqa: F811
    def attach_all(pools, **changes):
        backend = attach(pools["kv"], **changes)
        for name, pool in pools.items():
            backend.register_mem_host_pool_v2(pool, name)
        return backend

    return attach_all


SIDE_POOLS = {
    "multi-head": host_pool,
    "multi-head by layer": lambda: host_pool("layer_first"),
    "MLA": mla_pool,
    "Mamba": mamba_pool,
    "Mamba for direct copies": lambda: mamba_pool(layout="page_first_direct"),
    "Mamba without a temporal state": lambda: mamba_pool(shape=(0,)),
    "Mamba with more states": lambda: mamba_pool(extras=(torch.zeros(4, 7, dtype=torch.int64),)),
    "DSA indexer": indexer_pool,
    "K-only indexer": k_only_pool,
    "QSA indexer": qsa_pool,
    "DeepSeek V4 pages": v4_paged_pool,
    "DeepSeek V4 pages by layer": lambda: v4_paged_pool("layer_first"),
    "DeepSeek V4 states": v4_state_pool,
}


@pytest.mark.parametrize("make", SIDE_POOLS.values(), ids=SIDE_POOLS)
def test_a_side_pools_pages_move_whole_and_touch_no_others(attach_all, make):
    source = randomized(make())
    target = randomized(make())
    writer = attach_all({"kv": host_pool(), "side": source})
    reader = attach_all({"kv": host_pool(), "side": target})
    others = page_bytes(target, [1, 2, 3, 5, 6, 8])
    store(writer, {"side": source}, side=[5, 1, 2])
    transfer = PoolTransfer("side", slots(target, [0, 3, 7, 4]), keys=["f", "x", "b", "c"])
    assert reader.batch_get_v2([transfer]) == {"side": [True, False, True, True]}
    assert page_bytes(target, [0, 7, 4]) == page_bytes(source, [5, 1, 2])
    assert page_bytes(target, [1, 2, 3, 5, 6, 8]) == others
    for page in -1, 9:
        with pytest.raises(ArgumentError, match="outside the side pool"):
            reader.batch_get_v2([PoolTransfer("side", slots(target, [page]), keys=["b"])])


@pytest.mark.parametrize(
    ("stored", "lengths"),
    [
        ({}, [1, 2, 3, 4, 5, 6]),
        ({"kv": [0, 1, 2, 4, 5]}, [1, 2, 3]),
        ({"kv": [1, 2, 3, 4, 5]}, []),
        ({"indexer": [0, 1, 3, 4, 5]}, [1, 2]),
        ({"swa": [0, 2, 3, 5]}, [1, 4]),
        ({"swa": [1, 3, 5]}, []),
        ({"mamba": [1, 4]}, [2, 5]),
        ({"kv": [0, 1, 2, 3], "mamba": [1, 4]}, [2]),
        # The longest lengths of the two pools are 6 and 5, but neither has the other's.
        ({"swa": [1, 2, 4, 5], "mamba": [2, 4]}, [3]),
    ],
)
def test_a_hit_is_a_length_at_which_every_pool_has_its_pages(attach_all, stored, lengths):
    pools = {"kv": host_pool(), "indexer": k_only_pool(), "swa": host_pool(), "mamba": mamba_pool()}
    backend = attach_all(pools)
    store(backend, pools, **dict.fromkeys(pools, range(6)) | stored)
    transfers = [window("swa", 2), PoolTransfer("indexer"), window("mamba", 1)]
    result = backend.batch_exists_v2(KEYS, transfers)
    assert result.restorable_prefix_pages == lengths
    assert result.kv_hit_pages == max(lengths, default=0)


def test_a_lookup_reports_each_pools_own_length(attach_all):
    pools = {"kv": host_pool(), "swa": host_pool(), "blocks": v4_paged_pool()}
    backend = attach_all(pools)
    store(backend, pools, kv=range(6), swa=[1, 2], blocks=[1, 3, 4])
    blocks = PoolTransfer("blocks", hit_policy=PoolHitPolicy.BLOCK_GROUPS, block_pages=2)
    assert backend.batch_exists_v2(KEYS, [blocks]).restorable_prefix_pages == [2, 4]
    result = backend.batch_exists_v2(KEYS, [window("swa", 1), blocks])
    assert result.kv_hit_pages == 2
    assert result.extra_pool_hit_pages == {"kv": 6, "swa": 3, "blocks": 4}
    assert backend.batch_exists_v2([], [blocks]).kv_hit_pages == 0


def test_a_miss_in_either_of_a_pools_transfers_is_reported(attach_all):
    pools = {"kv": host_pool(), "swa": host_pool()}
    backend = attach_all(pools)
    store(backend, pools, swa=[0])
    for keys, hit in ("ax", False), ("xa", False), ("aa", True):
        transfers = [PoolTransfer("swa", slots(pools["swa"], [1]), keys=[key]) for key in keys]
        assert backend.batch_get_v2(transfers) == {"swa": [hit, hit]}


def test_a_lookup_keeps_the_pages_of_all_pools_from_eviction(attach_all, namespace, tmp_path):
    pools = {"kv": host_pool(), "indexer": k_only_pool(), "mamba": mamba_pool()}
    transfers = [PoolTransfer("indexer"), window("mamba", 1)]
    with (
        start_node(tmp_path, "dram.capacity = '16MiB'\neviction.policy = 'lru'") as node,
        Client(node.address, namespace=namespace) as client,
    ):
        backend = attach_all(pools, address=node.address)
        store(backend, pools, kv=range(4), indexer=range(4), mamba=[1, 3])
        for filler in range(40):
            client.put(str(filler), bytes(1 << 20))
            result = backend.batch_exists_v2(KEYS, transfers)
        # Only the state that no lookup chose has been evicted.
        assert result.restorable_prefix_pages == [4]


def test_a_lookup_brings_the_pages_of_all_pools_into_dram(attach_all, namespace, tmp_path):
    settings = "dram.capacity = '2MiB'\nfile = { paths = 'a', capacity = '256MiB' }"
    pools = {"kv": host_pool(), "indexer": k_only_pool(), "swa": host_pool()}
    with start_node(tmp_path, settings) as node, Client(node.address, namespace) as client:
        backend = attach_all(pools, address=node.address)
        store(backend, pools, kv=range(4), indexer=range(4), swa=[2, 3])
        keys = client.list_keys()
        evict_from_dram(client, keys, "file")
        result = backend.batch_exists_v2(KEYS, [PoolTransfer("indexer"), window("swa", 2)])
        assert result.kv_hit_pages == 4
        eventually(lambda: tiers(client, keys) == {"dram"})


def test_pools_of_the_same_size_from_different_settings_are_kept_apart(attach_all, monkeypatch):
    kernels = SimpleNamespace(features=ExecFeatures(), kernel=ExecKernel(), mamba=ExecMamba())
    sections = {"model": Model(model_path="org/model"), "serving": Serving(), "spec": Spec()}
    monkeypatch.setattr(get_context(), "_config_bags", sections | {"exec": kernels})
    pools = {"kv": host_pool(), "swa": host_pool(), "draft": host_pool(), "mamba": mamba_pool()}
    store(attach_all(pools), pools, kv=[0], swa=[0], mamba=[0])

    def found(pools, **changes):
        transfers = [PoolTransfer(name, slots(pools[name], [1]), keys=["a"]) for name in pools]
        results = attach_all(pools, **changes).batch_get_v2(transfers)
        return {name for name, (hit,) in results.items() if hit}

    assert found(pools) == {"kv", "swa", "mamba"}
    assert found(dict(reversed(pools.items())) | {"mamba": mamba_pool(capacity=9)}) == found(pools)
    assert not found({"kv": pools["kv"]})
    assert not found(pools, tp_rank=1)
    for changed in (
        {"swa": host_pool("page_head")},
        {"swa": host_pool(dtype=torch.float16)},
        {"swa": host_pool(first=1)},
        {"mamba": mamba_pool(shape=(8, 4))},
        {"mamba": mamba_pool(dtype=torch.bfloat16)},
    ):
        assert not found(pools | changed), changed
    for section, name in (
        (kernels.mamba, "linear_attn_backend"),
        (kernels.kernel, "enable_fp4_indexer"),
        (sections["spec"], "speculative_draft_model_revision"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(section, name, "other")
            assert not found(pools), name
    monkeypatch.setenv("SGLANG_PP_LAYER_PARTITION", "2,4")
    assert not found(pools)


def test_pools_that_cannot_be_stored_rightly_are_refused_by_name(attach_all):
    with pytest.raises(ArgumentError, match=r"indexer pool, a DSAIndexerPoolHost.*layer_first"):
        attach_all({"kv": mla_pool(), "indexer": indexer_pool("layer_first")})
    # This class keeps scales beside its pages, but gives no addresses for them.
    scaled = host_pool("page_first_direct", kind=NPUModelSlimMXFP8KDynamicVPerChannelHost)
    for name in "kv", "swa":
        with pytest.raises(ArgumentError, match=f"{name} pool, a NPUModelSlim.*of a page's"):
            attach_all({"kv": host_pool(), name: scaled})
    pools = {"kv": mla_pool(), "swa": host_pool()}
    with pytest.raises(ArgumentError, match=r"swa pool.*differ between ranks"):
        attach_all(pools, is_mla_model=True)
    backend = attach_all(pools, is_mla_model=True, tp_size=1)
    with pytest.raises(ArgumentError, match=r"swa pool.*another pool has that name"):
        backend.register_mem_host_pool_v2(host_pool(), "swa")
    with pytest.raises(ArgumentError, match="register the mamba pool"):
        backend.batch_exists_v2(KEYS, [PoolTransfer("mamba")])


def test_a_frozen_or_dead_node_gives_misses_in_every_pool(attach_all):
    pools = {"kv": host_pool()} | {f"window{index}": host_pool() for index in range(8)}
    windows = [window(name, 1) for name in list(pools)[1:]]
    transfers = [PoolTransfer(name, slots(pools[name], [0]), keys=["a"]) for name in pools]
    with Node("--dram", "16MiB") as node:
        options = {"timeout": 3600, "lookup_deadline": 1.5}
        backend = attach_all(pools, address=node.address, options=options)
        assert backend.batch_set_v2(transfers) == {name: [True] for name in pools}
        with node.paused():
            start = time.monotonic()
            assert backend.batch_exists_v2(KEYS, windows).kv_hit_pages == 0
            assert time.monotonic() - start < 1.5
        eventually(lambda: backend.batch_exists_v2(KEYS, windows).kv_hit_pages == 1)
    assert backend.batch_exists_v2(KEYS, windows).kv_hit_pages == 0
    misses = {name: [False] for name in pools}
    assert backend.batch_get_v2(transfers) == backend.batch_set_v2(transfers) == misses


# The controller imports these modules, which need GPU libraries. Its path to the storage backend
# only tests objects against their classes, so empty classes can take the place of their contents.
GPU_MODULES = (
    *("arg_groups.hicache_hook", "arg_groups.kv_shard_hook", "distributed.parallel_state"),
    *("layers.dp_attention", "mem_cache.deepseek_v4_memory_pool", "mem_cache.memory_pool"),
    *("mem_cache.page_interleave_pool", "mem_cache.base_prefix_cache", "mem_cache.radix_cache"),
)


class EmptyClasses(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {})


def page_hashes(tokens, last_hash, page_size):
    """Take the place of SGLang's hash function, which it compiles from C++ at first use."""
    ends = range(page_size, len(tokens) + 1, page_size)
    return [hashlib.sha256(bytes(tokens[:end])).hexdigest() for end in ends]


TOKENS = list(range(6 * PAGE))
HASHES = page_hashes(TOKENS, None, PAGE)


@pytest.fixture
def start_controller(extra_config, monkeypatch):  # noqa: F811
    """Start SGLang's controller as one of two tensor-parallel ranks, with an empty GPU pool."""
    for name in GPU_MODULES:
        monkeypatch.setitem(sys.modules, f"sglang.srt.{name}", EmptyClasses(name))
    from sglang.srt.managers import cache_controller as base
    from sglang.srt.mem_cache.hybrid_cache import hybrid_cache_controller as hybrid

    memory = SimpleNamespace(hicache_storage_key_scheme="rank-suffix")
    ranks = SimpleNamespace(tp_size=2, pp_rank=0, pp_size=1, attn_dcp_rank=0, attn_dcp_size=1)
    monkeypatch.setattr(base, "get_memory", lambda: memory)
    monkeypatch.setattr(base, "get_parallel", lambda: ranks)
    monkeypatch.setattr(base, "is_dp_attention_enabled", lambda: False)
    monkeypatch.setattr(base, "ensure_native_hash", lambda: None)
    monkeypatch.setattr(hybrid, "get_storage_hash_str", page_hashes)
    controllers = []

    def start(pools, view=MHAKVView, rank=0, interface_v1=1):
        ranks.tp_rank = rank
        device_pool = view()
        vars(device_pool).update(device="cpu", dtype=torch.bfloat16, layer_num=LAYERS)
        device_pool.layer_router = SimpleNamespace(wrapped_view=lambda: None)
        device_pool.register_layer_transfer_counter = lambda counter: None
        entries = [
            PoolEntry(name, randomized(pool), device_pool, None, name == "kv")
            for name, pool in pools.items()
        ]
        controller = hybrid.HybridCacheController(
            SimpleNamespace(get_kvcache=lambda: device_pool),
            HostPoolGroup(entries),
            PAGE,
            tp_group=None,
            load_cache_event=threading.Event(),
            storage_backend="dynamic",
            model_name="org/model",
            storage_backend_extra_config=extra_config | {"interface_v1": interface_v1},
        )
        controllers.append(controller)
        return controller

    yield start
    for controller in controllers:
        # Unless the loading thread has ended first, another thread waits a second for it.
        controller.storage_stop_event.set()
        controller.prefetch_buffer.put(None)
        controller.prefetch_io_aux_thread.join()
        controller.detach_storage_backend()


def back_up(controller, derived, **trailing_pages):
    """Store the prompt from the pools' first pages, as SGLang's radix tree asks for it."""
    pool = controller.mem_pool_host.get_pool
    transfers = [
        PoolTransfer(name, slots(pool(name), pages), None, [HASHES[i] for i in pages], TRAILING)
        for name, pages in trailing_pages.items()
    ]
    transfers += [PoolTransfer(name, indices_from_pool=source) for name, source in derived.items()]
    controller.write_storage(slots(pool("kv"), range(6)), TOKENS, HASHES, None, transfers)
    controller.ack_backup_queue.get(timeout=60)


def restore(controller, derived, **windows):
    """Load the prompt as the radix tree does, and return the bytes that each pool has loaded."""
    pool = controller.mem_pool_host.get_pool
    transfers = [window(name, pages) for name, pages in windows.items()]
    for name, source in derived.items():
        if source == "kv":
            transfers.append(PoolTransfer(name, indices_from_pool=source))
        else:
            transfers.append(window(name, windows[source], indices_from_pool=source))
    controller.prefetch(SimpleNamespace(rid="request"), TOKENS, extra_pools=transfers)
    operation = controller.prefetch_hit_queue.get(timeout=60)
    if not operation.storage_hit_count:
        return {}
    counts = {"kv": operation.storage_hit_count // PAGE, **windows}
    pages = {name: range(8, 8 - count, -1) for name, count in counts.items()}
    operation.host_indices = slots(pool("kv"), pages["kv"])
    for transfer in transfers[: len(windows)]:
        transfer.host_indices = slots(pool(transfer.name), pages[transfer.name])
    controller.prefetch_buffer.put(operation)
    loaded = {}
    while not (ack := controller.ack_prefetch_queue.get(timeout=60)).completed_req:
        if ack.pool_hits is not None:
            loaded |= {name: ack.pool_hits[name] for name in windows}
        if ack.completed_tokens is not None:
            loaded["kv"] = ack.completed_tokens // PAGE
    assert loaded == counts
    pages |= {name: pages[source] for name, source in derived.items()}
    return {name: page_bytes(pool(name), pages[name]) for name in pages}


def held(controller, **pages):
    return {
        name: page_bytes(controller.mem_pool_host.get_pool(name), pages[name]) for name in pages
    }


@pytest.mark.parametrize("interface_v1", [1, 0])
def test_the_controller_restores_a_window_and_a_state(start_controller, interface_v1):
    def start():
        pools = {"kv": host_pool(), "swa": host_pool(), "mamba": mamba_pool()}
        return start_controller(pools, interface_v1=interface_v1)

    writer = start()
    reader = start()
    back_up(writer, {}, swa=[2, 3, 4, 5])
    assert restore(reader, {}, swa=2, mamba=1) == {}
    back_up(writer, {}, mamba=[3])
    assert restore(reader, {}, swa=2, mamba=1) == held(writer, kv=range(4), swa=[2, 3], mamba=[3])


def test_with_mla_the_ranks_share_only_the_pools_that_are_replicated(start_controller):
    def start(rank):
        pools = {"kv": mla_pool(), "indexer": indexer_pool(), "mamba": mamba_pool()}
        controller = start_controller(pools, MLAKVView, rank)
        # SGLang adds a draft model's pool after it has attached the backend.
        controller.register_host_pool_entry(PoolEntry("draft", randomized(host_pool()), None, None))
        return controller

    derived = {"indexer": "kv", "draft": "kv"}
    writers = [start(0), start(1)]
    readers = [start(0), start(1)]
    shared = held(writers[0], kv=range(6), indexer=range(6))
    for writer, reader in zip(writers, readers, strict=True):
        assert restore(reader, derived, mamba=1) == {}
        back_up(writer, derived, mamba=[5])
        assert restore(reader, derived, mamba=1) == shared | held(writer, draft=range(6), mamba=[5])


@pytest.mark.parametrize("interface_v1", [1, 0])
def test_the_controller_restores_deepseek_v4_whose_kv_pool_is_empty(start_controller, interface_v1):
    def start(rank):
        pools = {"kv": LogicalHostPool(9 * PAGE, PAGE, "page_first"), "swa": v4_paged_pool()}
        pools |= {"deepseek_v4_c4": v4_paged_pool(), "deepseek_v4_c4_state": v4_state_pool()}
        return start_controller(pools, MLAKVView, rank, interface_v1)

    derived = {"deepseek_v4_c4": "kv", "deepseek_v4_c4_state": "swa"}
    writer = start(0)
    reader = start(1)
    assert restore(reader, derived, swa=2) == {}
    back_up(writer, derived, swa=[3, 4])
    assert restore(reader, derived, swa=2) == held(
        writer, kv=range(5), deepseek_v4_c4=range(5), swa=[3, 4], deepseek_v4_c4_state=[3, 4]
    )

"""The plugin in LMCache's in-process engine. Only the copy to and from the GPU is mocked."""

import asyncio
import contextlib
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from lmcache.v1.cache_engine import LMCacheEngine
from lmcache.v1.config import LMCacheEngineConfig
from lmcache.v1.memory_management import TensorMemoryObj
from lmcache.v1.metadata import LMCacheMetadata
from lmcache.v1.token_database import ChunkedTokenDatabase
from nodes import Node, eventually

from tensortier import ArgumentError
from tensortier.lmcache import StoragePlugin

TOKENS = list(range(600))


class MockGpuConnector:
    def __init__(self, layers, width, dtype):
        self.kv = torch.rand(2, layers, len(TOKENS), width).mul(255).to(dtype)

    def batched_from_gpu(self, chunks, starts, ends, **_):
        for chunk, start, end in zip(chunks, starts, ends, strict=True):
            chunk.tensor.copy_(self.kv[:, :, start:end])

    def batched_to_gpu(self, chunks, starts, ends, **_):
        for chunk, start, end in zip(chunks, starts, ends, strict=True):
            self.kv[:, :, start:end] = chunk.tensor


def plugin_config(address, namespace, options=(), **settings):
    own = {"module_path": "tensortier.lmcache", "class_name": "StoragePlugin"}
    # Pins outlast the test, so that their expiry cannot be mistaken for an unpin.
    own |= {"address": address, "namespace": namespace, "pin_ttl": 3600, **dict(options)}
    return LMCacheEngineConfig.from_defaults(
        local_cpu=False,
        max_local_cpu_size=0.02,
        save_unfull_chunk=True,
        storage_plugins=["store"],
        extra_config={f"storage_plugin.store.{name}": value for name, value in own.items()},
        **settings,
    )


def tagged(tags):
    return {f"lmcache.tag.{name}": value for name, value in tags.items()}


class Engine(LMCacheEngine):
    def __init__(self, config, layers, width, dtype):
        shape = (layers, 2, 256, 1, width)
        metadata = LMCacheMetadata("org/model", 1, 1, 0, 0, dtype, shape)
        tokens = ChunkedTokenDatabase(config, metadata)
        super().__init__(
            config, metadata, tokens, MockGpuConnector(layers, width, dtype), None, None
        )
        self.post_init()
        self.plugin = self.storage_manager.storage_backends["store"]
        self.keys = [key for _, _, key in tokens.process_tokens(TOKENS)]

    def store_and_wait(self, **tags):
        self.store(TOKENS, request_configs=tagged(tags))
        keys = self.token_database.process_tokens(TOKENS, request_configs=tagged(tags))
        for _, _, key in keys:
            eventually(lambda key=key: not self.plugin.exists_in_put_tasks(key))

    def retrieved(self, **tags):
        return int(self.retrieve(TOKENS, request_configs=tagged(tags)).sum())

    def allocations(self):
        return self.plugin.local_cpu_backend.memory_allocator.pin_allocator.num_active_allocations

    def on_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.storage_manager.loop)


@pytest.fixture
def start(own_node, namespace, monkeypatch):
    # LMCache frees a leaked chunk when it is collected, which would hide the leak.
    monkeypatch.setattr(TensorMemoryObj, "__del__", lambda self: None)
    with contextlib.ExitStack() as stack:

        def start(layers=4, width=64, dtype=torch.bfloat16, **options):
            engine = Engine(
                plugin_config(own_node.address, namespace, options), layers, width, dtype
            )
            stack.callback(engine.close)
            stack.callback(eventually, lambda: engine.allocations() == 0)
            return engine

        yield start


def test_another_engine_gets_the_same_bits_and_pins_end(start, own_node):
    writer = start()
    reader = start()
    assert reader.lookup(TOKENS) == 0
    writer.store_and_wait()
    assert reader.lookup(TOKENS[:520]) == 512
    assert reader.lookup(TOKENS, lookup_id="request", pin=True) == 600
    assert own_node.stats()["pinned_bytes"] == writer.gpu_connector.kv.nbytes
    assert reader.retrieved() == 600
    assert reader.gpu_connector.kv.view(torch.int16).equal(
        writer.gpu_connector.kv.view(torch.int16)
    )
    assert own_node.stats()["counters"]["hit_bytes"] == writer.gpu_connector.kv.nbytes
    reader.lookup_unpin("request")
    eventually(lambda: own_node.stats()["pinned_bytes"] == 0)
    assert writer.plugin.remove(writer.keys[1])
    assert reader.retrieved() == 256


@pytest.mark.parametrize("geometry", [(4, 32), (8, 32), (3, 64)])
def test_chunks_of_another_geometry_miss_and_are_kept_beside_them(start, geometry):
    first = start()
    other = start(*geometry)
    first.store_and_wait()
    assert other.lookup(TOKENS) == other.retrieved() == 0
    other.store_and_wait()
    assert other.retrieved() == first.retrieved() == 600


def test_shards_and_tags_are_kept_apart(start):
    start(shard="a").store_and_wait(user="x", role="y")
    reader = start(shard="a")
    assert reader.retrieved(user="x@role%y") == start(shard="b").retrieved(user="x", role="y") == 0
    assert reader.retrieved(user="x", role="y") == 600


def test_a_uint8_cache_is_shared_only_under_a_named_format(start, caplog):
    unnamed = start(dtype=torch.uint8)
    assert caplog.text.count("`kv_format`") == 1
    for writer in unnamed, start(dtype=torch.uint8, kv_format="fp8_e4m3"):
        writer.store_and_wait()
    readers = [start(dtype=torch.uint8, kv_format=name) for name in (None, "fp8_e5m2", "fp8_e4m3")]
    assert [reader.retrieved() for reader in (unnamed, *readers)] == [600, 0, 0, 600]


@pytest.fixture
def start_in_vllm(start, monkeypatch):
    """Start engines under a mock vLLM, which has only the settings that the plugin reads."""

    def start_in_vllm(
        cache_dtype="fp8_e4m3", quantization=None, lora=None, first_layer=0, load="auto"
    ):
        model = dict.fromkeys(["revision", "model_weights", "quantization_config", "hf_overrides"])
        config = SimpleNamespace(
            model_config=SimpleNamespace(
                **model,
                dtype=torch.bfloat16,
                max_model_len=4096,
                quantization=quantization,
                get_layers_start_end_indices=lambda parallel: (first_layer, first_layer + 4),
            ),
            parallel_config=SimpleNamespace(
                decode_context_parallel_size=1,
                prefill_context_parallel_size=1,
                cp_kv_cache_interleave_size=1,
            ),
            cache_config=SimpleNamespace(cache_dtype=cache_dtype, kv_cache_layout="LBNHC"),
            lora_config=lora,
            load_config=SimpleNamespace(load_format=load, model_loader_extra_config={}),
        )
        module = SimpleNamespace(get_current_vllm_config=lambda: config)
        monkeypatch.setitem(sys.modules, "vllm.config", module)
        return start(dtype=torch.uint8)

    return start_in_vllm


def test_engines_share_only_if_vllm_has_the_same_settings(start_in_vllm):
    start_in_vllm().store_and_wait()
    changes = {"cache_dtype": "fp8_e5m2"}, {"quantization": "awq"}, {"first_layer": 2}
    changes += {"load": "dummy"}, {}
    assert [start_in_vllm(**change).retrieved() for change in changes] == [0, 0, 0, 0, 600]


def test_with_lora_only_requests_that_name_their_adapter_hit(start_in_vllm):
    start_in_vllm().store_and_wait()
    engine = start_in_vllm(lora=object())
    for tags in {}, {"user": "x"}, {"lora": "a"}:
        engine.store_and_wait(**tags)
    assert engine.retrieved() == engine.retrieved(user="x") == engine.retrieved(lora="b") == 0
    assert start_in_vllm(lora=object()).retrieved(lora="a") == 600


def test_an_engine_whose_settings_cannot_be_read_shares_only_with_a_shard(start, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm.config", SimpleNamespace())
    for shard, hits in (None, 0), (0, 600):
        start(shard=shard).store_and_wait()
        assert start(shard=shard).retrieved() == hits


def test_a_killed_node_gives_misses_until_it_is_back(start, own_node):
    engine = start()
    engine.store_and_wait()
    assert engine.lookup(TOKENS, lookup_id="request", pin=True) == 600
    own_node.close()
    assert not engine.retrieve(TOKENS, req_id="request").any()
    engine.lookup_unpin("request")
    engine.store_and_wait()
    assert engine.lookup(TOKENS) == 0
    with Node("--dram", "16MiB", listen=own_node.address):
        eventually(lambda: engine.store_and_wait() or engine.retrieved() == 600)


def test_a_put_holds_its_chunks_and_does_not_wait(start, own_node):
    engine = start()
    with own_node.paused():
        engine.store(TOKENS)
        assert engine.allocations() == 3 and engine.plugin.exists_in_put_tasks(engine.keys[0])
    eventually(lambda: engine.lookup(TOKENS) == 600)


def test_a_prefetch_ends_its_pins_and_a_cancelled_one_frees_its_chunks(start, own_node):
    engine = start()
    plugin = engine.plugin
    keys = engine.keys
    engine.store_and_wait()
    assert engine.on_loop(plugin.batched_async_contains("one", keys, pin=True)).result() == 3
    assert own_node.stats()["pinned_bytes"] > 0
    chunks = engine.on_loop(plugin.batched_get_non_blocking("one", keys)).result()
    assert torch.cat([chunk.tensor for chunk in chunks], 2).equal(engine.gpu_connector.kv)
    for chunk in chunks:
        chunk.ref_count_down()
    eventually(lambda: own_node.stats()["pinned_bytes"] == 0)

    began = threading.Event()
    load = plugin._load_prefix
    plugin._load_prefix = lambda keys: began.set() or load(keys)

    async def cancel_midway():
        loading = asyncio.ensure_future(plugin.batched_get_non_blocking("two", keys))
        await asyncio.to_thread(began.wait)
        loading.cancel()
        return await asyncio.gather(loading, return_exceptions=True)

    with own_node.paused():
        assert isinstance(engine.on_loop(cancel_midway()).result()[0], asyncio.CancelledError)
    eventually(lambda: own_node.stats()["counters"]["hits"] == 6)


def test_wrong_settings_are_named(own_node):
    with pytest.raises(ArgumentError, match="use_layerwise"):
        StoragePlugin(config=plugin_config(own_node.address, "x", use_layerwise=True))
    for name, cause in (
        ("storage_plugin.store.adress", "'adress'; did you mean 'address'"),
        ("storage_plugin.store.pin_ttl", "pin_ttl must"),
        ("storage_plugin.stoer.shard", "stoer.shard'; did you mean 'storage_plugin.store.shard'"),
        ("storage_plugins.store.shard", "did you mean 'storage_plugin.store.shard'"),
        ("storage_plugin.store_shard", "did you mean 'storage_plugin.store.shard'"),
        ("storage_plugin.shard", "did you mean 'storage_plugin.store.shard'"),
        ("storage_plugins.store.shrad", "did you mean 'storage_plugin.store.shard'"),
        ("storage_plugin.store", "as one entry"),
        ("store_shard", "did you mean 'storage_plugin.store.shard'"),
        ("store.shard", "did you mean 'storage_plugin.store.shard'"),
    ):
        config = plugin_config(own_node.address, "x")
        config.extra_config[name] = 0
        with pytest.raises(ArgumentError, match=cause):
            StoragePlugin(config=config)

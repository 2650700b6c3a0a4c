"""Layouts that only a GPU engine chooses, what the connectors refuse, and MultiConnector."""

import copy
import dataclasses
import itertools

import pytest
import torch
from engines import EngineError, connector, scheduler
from models import prompt
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_utils import get_kv_cache_configs
from vllm.v1.kv_cache_interface import (
    CrossAttentionSpec,
    FullAttentionSpec,
    MambaSpec,
    RSWASpec,
    SlidingWindowSpec,
)
from vllm.v1.worker.utils import allocate_kv_cache

from tensortier import ArgumentError, Client
from tensortier._paged_cache import PagedCache
from tensortier.vllm import Connector
from tensortier.vllm._refusals import SERVED_LAYOUTS, check_kv_cache
from tensortier.vllm._worker import page_regions

SIZES = {"block_size": 32, "num_kv_heads": 2, "head_size": 8, "dtype": torch.float16}
FULL = FullAttentionSpec(**SIZES)
WINDOW = SlidingWindowSpec(**SIZES, sliding_window=64)
WIDE = FullAttentionSpec(**SIZES | {"head_size": 16})


@pytest.fixture(scope="module")
def base_config(model):
    arguments = EngineArgs(
        str(model()),
        skip_tokenizer_init=True,
        max_model_len=64,
        block_size=32,
        enforce_eager=True,
        num_gpu_blocks_override=12,
        kv_transfer_config=KVTransferConfig(**connector("127.0.0.1:1")),
    )
    return arguments.create_engine_config()


@pytest.fixture
def config(base_config):
    return copy.deepcopy(base_config)


def cache_config(config, layout, specs):
    config.cache_config.kv_cache_layout = layout
    layers = {f"layers.{number}.attn": spec for number, spec in enumerate(specs)}
    [kv_config] = get_kv_cache_configs(config, [layers], [1 << 20])
    kv_config.kv_cache_layout = layout
    return kv_config


@pytest.mark.parametrize(
    ("layout", "specs"),
    [
        *itertools.product(SERVED_LAYOUTS, [[FULL] * 3, [FULL, WINDOW, WINDOW] * 2]),
        # vLLM allows pages of several sizes only where each is one run.
        *itertools.product(["LBHNC", "LBNHC", "BLHNC", "BLNHC"], [[FULL, WIDE, FULL]]),
    ],
)
def test_a_value_is_exactly_one_block_of_one_group(config, node, namespace, layout, specs):
    kv_config = cache_config(config, layout, specs)
    resolved = config.cache_config.get_resolved_kv_cache_layout()

    def allocate():
        layers = allocate_kv_cache(kv_config, torch.device("cpu"), resolved)
        storage = next(iter(layers.values())).untyped_storage()
        memory = torch.empty(0, dtype=torch.uint8).set_(storage)
        return layers, memory, PagedCache(memory, kv_config.num_blocks, page_regions(kv_config))

    source, source_memory, source_pages = allocate()
    source_memory.random_(1, 100)
    with Client(node.address, namespace) as client:
        for index, group in enumerate(kv_config.kv_cache_groups):
            target, target_memory, target_pages = allocate()
            client.put(str(index), source_pages.block(index, 3))
            client.batch_get_into([str(index)], [target_pages.block(index, 7)])
            assert all(target[name][7].equal(source[name][3]) for name in group.layer_names)
            own_bytes = sum(target[name][7].nbytes for name in group.layer_names)
            assert target_memory.count_nonzero() == own_bytes


@pytest.mark.parametrize(
    ("section", "name", "value", "cause"),
    [
        ("parallel_config", "decode_context_parallel_size", 2, "decode-context-parallel-size"),
        ("parallel_config", "prefill_context_parallel_size", 2, "prefill-context-parallel-size"),
        ("parallel_config", "enable_elastic_ep", True, "enable-elastic-ep"),
        ("attention_config", "use_non_causal", True, "non-causal"),
        ("cache_config", "prefix_caching_hash_algo", "xxhash", "without PYTHONHASHSEED"),
    ],
)
def test_a_setting_is_refused_by_name(config, monkeypatch, section, name, value, cause):
    monkeypatch.delenv("PYTHONHASHSEED")
    kv_config = cache_config(config, "LBHNC", [FULL])
    check_kv_cache(config, kv_config)
    setattr(getattr(config, section), name, value)
    with pytest.raises(ArgumentError, match=cause):
        check_kv_cache(config, kv_config)


@pytest.mark.parametrize(
    ("layout", "spec", "cause"),
    [
        ("LHBNC", FULL, "layout LHBNC"),
        ("LBHNC", dataclasses.replace(FULL, non_causal=True), "non-causal"),
        ("LBHNC", RSWASpec(**SIZES, rswa_window=32), "RSWASpec"),
        ("LBHNC", CrossAttentionSpec(**SIZES), "CrossAttentionSpec"),
        ("LBHNC", MambaSpec(32, ((4,),), (torch.float32,)), "mamba-cache-mode align"),
    ],
)
def test_a_kind_of_cache_is_refused_by_name(config, layout, spec, cause):
    kv_config = cache_config(config, layout, [FULL])
    kv_config.kv_cache_groups[0].kv_cache_spec = spec
    with pytest.raises(ArgumentError, match=cause):
        check_kv_cache(config, kv_config)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"adress": "x"}, "did you mean 'address'"),
        ({"handoff_ttl": 0}, "handoff_ttl must be from 1"),
        ({"tag": ""}, "tag must be"),
        ({}, "outside vLLM's EngineCore"),
    ],
)
def test_a_wrong_option_is_named(config, options, cause):
    config.kv_transfer_config.kv_connector_extra_config = options
    with pytest.raises(ArgumentError, match=cause):
        Connector(config, KVConnectorRole.SCHEDULER, cache_config(config, "LBHNC", [FULL]))


def test_a_gpu_engine_is_asked_for_blocks_in_one_run(config, monkeypatch):
    assert Connector.get_required_kvcache_layout(config) is None
    monkeypatch.setattr(type(current_platform), "is_cuda", lambda self: True)
    assert Connector.get_required_kvcache_layout(config) == "BLHNC"


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("mla", {"attention_backend": "CPU_MLA"}, "the backend CPU_MLA"),
        (
            "images",
            {
                "mm_processor_cache_gb": 0,
                "enable_prefix_caching": False,
                "skip_tokenizer_init": False,
            },
            "--mm-processor-cache-gb 0",
        ),
    ],
)
def test_an_engine_that_would_get_wrong_kv_does_not_start(
    model, start, node, kind, settings, cause
):
    with pytest.raises(EngineError, match=f"does not serve {cause}"):
        start(model(kind), kv_transfer_config=connector(node.address), **settings)


def test_it_works_as_a_child_of_multi_connector(model, start, cold, node, own_node, namespace):
    children = [connector(own_node.address), connector(node.address, namespace=namespace)]
    config = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": children},
    }
    engine = start(model(), kv_transfer_config=config)
    engine.run(prompt(1))
    with Client(own_node.address, "vllm") as first:
        first.clear()
    hit = engine.run_alone(prompt(1))
    assert hit.cached == 256 and hit.matches(cold.run(prompt(1)))
    assert engine.count("tensortier_loaded_values") == 8
    assert engine.call(lambda llm: scheduler(llm).recompute_kv_load_failures)

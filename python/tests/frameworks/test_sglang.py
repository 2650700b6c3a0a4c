"""The backend with SGLang's own factory and host pool. SGLang's server would need a GPU."""

import dataclasses

import pytest
import torch
from nodes import Node, eventually
from sglang.srt.arg_groups.fields.model import Model
from sglang.srt.arg_groups.fields.serving import Serving
from sglang.srt.arg_groups.fields.spec import Spec
from sglang.srt.mem_cache.device_pool_info import (
    KVBufferLayout,
    KVBuffers,
    KVScaleBuffers,
    KVScaleLayout,
    MHABufferInfo,
)
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host import mha_mxfp8
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import get_context

from tensortier import ArgumentError, Client

PAGE = 16
LAYERS = 3
HEADS = 2
WIDTH = 32
KEYS = ["a", "b", "c"]


def host_pool(
    layout="page_first", dtype=torch.bfloat16, first=0, kind=MHATokenToKVPoolHost, **more
):
    layers = tuple(torch.zeros(64, HEADS, WIDTH, dtype=dtype) for _ in range(LAYERS))
    table = torch.zeros(LAYERS, dtype=torch.uint64)
    buffers = KVBuffers(
        k=layers, v=layers, k_data_ptrs=table, v_data_ptrs=table, layout=KVBufferLayout.NHD
    )
    sizes = {"page_size": PAGE, "head_num": HEADS, "head_dim": WIDTH, "v_head_dim": WIDTH}
    info = MHABufferInfo(buffers=buffers, dtype=dtype, device=torch.device("cpu"), **sizes, **more)
    extent = {"device_capacity_tokens": 64, "start_layer": first, "end_layer": first + LAYERS}
    pool = kind(info, 2, 0, PAGE, layout, pin_memory=False, **extent)
    pool.kv_buffer.normal_()
    return pool


def indices(*pages):
    return torch.cat([torch.arange(page * PAGE, (page + 1) * PAGE) for page in pages])


def contents(pool, *pages):
    return [pool.get_data_page(page * PAGE).tolist() for page in pages]


@pytest.fixture
def extra_config(node, namespace):
    return {
        "backend_name": "tensortier",
        "module_path": "tensortier.sglang",
        "class_name": "HiCacheBackend",
        "address": node.address,
        "namespace": namespace,
    }


@pytest.fixture
def attach(node, extra_config):
    backends = []

    def attach(pool, address=node.address, interface_v1=1, tag=None, options=(), **changes):
        given = {"interface_v1": interface_v1, "address": address, "extra_backend_tag": tag}
        extra = extra_config | given | dict(options)
        config = HiCacheStorageConfig(0, 2, 0, 2, 0, 1, False, False, True, "org/model")
        config = dataclasses.replace(config, extra_config=extra, **changes)
        backends.append(StorageBackendFactory.create_backend("dynamic", config, pool))
        backends[-1].register_mem_pool_host(pool)
        return backends[-1]

    yield attach
    for backend in backends:
        backend.close()


@pytest.mark.parametrize("layout", ["page_first", "layer_first", "page_first_direct", "page_head"])
def test_pages_move_between_pools_without_a_copy(attach, layout):
    source = host_pool(layout)
    target = host_pool(layout)
    writer = attach(source)
    reader = attach(target)
    others = contents(target, 1, 2, 3, 5, 6)
    assert writer.batch_set_v1(KEYS, indices(5, 1, 2)) == [True] * 3
    assert writer.batch_set_v1(KEYS[:1], indices(5)) == [True]
    assert [reader.batch_exists(keys) for keys in (KEYS, ["a", "x", "b"], ["x"], [])] == [
        3,
        1,
        0,
        0,
    ]
    hits = reader.batch_get_v1(["a", "x", "b", "c"], indices(0, 3, 7, 4))
    assert hits == [True, False, True, True]
    assert contents(target, 0, 7, 4) == contents(source, 5, 1, 2)
    assert contents(target, 1, 2, 3, 5, 6) == others
    reader.clear()
    assert not writer.exists("a")


def test_the_copying_calls_round_trip(attach):
    pool = host_pool("layer_first")
    backend = attach(pool, interface_v1=0)
    assert backend.batch_set(KEYS[:2], [pool.get_data_page(page * PAGE) for page in (0, 1)])
    assert backend.set("c", pool.get_data_page(2 * PAGE)) and backend.batch_exists(KEYS) == 3
    *pages, miss = backend.batch_get(
        [*KEYS, "x"], [pool.get_dummy_flat_data_page() for _ in "abcx"]
    )
    assert [page.tolist() for page in pages] == contents(pool, 0, 1, 2) and miss is None
    assert backend.get("a", torch.zeros(5)) is None


def test_pages_of_the_same_size_from_different_settings_are_kept_apart(attach):
    attach(host_pool()).batch_set_v1(KEYS, indices(0, 1, 2))
    others = [
        attach(host_pool(), model_name="org/other"),
        attach(host_pool(), tp_rank=1),
        attach(host_pool(), tp_size=4),
        attach(host_pool(), pp_rank=1),
        attach(host_pool(), interface_v1=0),
        attach(host_pool(), tag="tuned"),
        attach(host_pool(first=1)),
        attach(host_pool(dtype=torch.float16)),
        attach(host_pool("layer_first")),
    ]
    assert [backend.batch_exists(KEYS) for backend in others] == [0] * len(others)
    attach(host_pool(), is_mla_model=True).batch_set_v1(KEYS, indices(0, 1, 2))
    assert attach(host_pool(), is_mla_model=True, tp_rank=1).batch_exists(KEYS) == 3


@pytest.mark.parametrize(("interface_v1", "form"), [(1, "segments"), (0, "flat")])
def test_a_kv_pool_alone_has_the_keys_of_earlier_releases(
    attach, node, namespace, interface_v1, form
):
    backend = attach(pool := host_pool(), interface_v1=interface_v1)
    backend.register_mem_host_pool_v2(pool, "kv")
    key = (
        '1391876e63685b7da0e6a923dc6c4c10/["org/model", null]/tp-0of2/pp0of2from0/cp0of1/dcp0of1'
        f"/bfloat16/page_first/16x768/{form}/a"
    )
    with Client(node.address, namespace=namespace) as client:
        client.put(key, b"page")
    assert backend.batch_exists(KEYS) == 1


def test_servers_of_one_alias_share_only_if_their_models_are_the_same(attach, monkeypatch):
    # SGLang's settings are built directly, since its argument parser would need torchvision.
    sections = {"model": Model(model_path="org/model"), "serving": Serving(), "spec": Spec()}
    monkeypatch.setattr(get_context(), "_config_bags", sections)
    pool = host_pool()
    writer = attach(pool)
    writer.batch_set_v1(KEYS, indices(0, 1, 2))
    for name in "model_path", "revision", "quantization", "load_format", "training_free_loop":
        with monkeypatch.context() as patch:
            patch.setattr(sections["model"], name, "other")
            assert attach(pool).batch_exists(KEYS) == 0, name
    sections["model"].download_dir = "other"
    assert attach(pool).batch_exists(KEYS) == 3
    sections["serving"].weight_version = "step 2"
    assert writer.batch_exists(KEYS) == 0


def test_mxfp8_pages_move_with_their_scales(attach, monkeypatch):
    # The pool asks for CUDA kernels, which only its copies to and from the GPU use.
    kind = mha_mxfp8.MHATokenToKVPoolMXFP8Host
    monkeypatch.setattr(mha_mxfp8, "can_use_write_back_jit_kernel", lambda element_size: True)
    for name, value in ("can_use_write_back_jit", True), ("staging_page_capacity", 1):
        fixed = property(lambda self, value=value: value, lambda self, value: None)
        monkeypatch.setattr(kind, name, fixed, raising=False)
    layers = tuple(torch.zeros(64 // PAGE, 32, dtype=torch.uint8) for _ in range(LAYERS))
    scales = KVScaleBuffers(k=layers, v=layers, layout=KVScaleLayout.MXFP8_INTERLEAVED)
    source = host_pool(kind=kind, scales=scales)
    target = host_pool(kind=kind, scales=scales)
    for buffer in source.k_scale_host, source.v_scale_host:
        buffer.random_()
    assert attach(source).batch_set_v1(KEYS[:2], indices(1, 2)) == [True] * 2
    assert attach(target).batch_get_v1(KEYS[:2], indices(3, 4)) == [True] * 2
    assert target.kv_buffer[:, indices(3, 4)].equal(source.kv_buffer[:, indices(1, 2)])
    assert target.k_scale_host[3:5].equal(source.k_scale_host[1:3])
    assert target.v_scale_host[3:5].equal(source.v_scale_host[1:3])


def test_a_misspelt_option_is_named_and_those_of_sglang_are_not(attach):
    attach(host_pool(), options={"prefetch_threshold": 64, "file_storage_path": "/tmp"})
    for name, meant in ("namespce", "namespace"), ("extra_backend_tags", "extra_backend_tag"):
        with pytest.raises(ArgumentError, match=f"'{name}'; did you mean '{meant}'"):
            attach(host_pool(), options={name: "x"})


def test_a_node_that_is_killed_gives_misses_until_it_is_back(attach):
    with Node("--dram", "16MiB") as node:
        backend = attach(host_pool(), node.address)
        assert backend.batch_set_v1(["a"], indices(0)) == [True]
    assert backend.batch_exists(["a"]) == 0
    assert (
        backend.batch_get_v1(["a"], indices(0))
        == backend.batch_set_v1(["a"], indices(0))
        == [False]
    )
    with Node("--dram", "16MiB", listen=node.address):
        eventually(lambda: backend.batch_set_v1(["a"], indices(0)) == [True])
        assert backend.batch_get_v1(["a"], indices(1)) == [True]


def test_a_lookup_does_not_wait_for_a_frozen_node(attach, own_node):
    options = {"timeout": 3600, "lookup_deadline": 0.2}
    backend = attach(host_pool(), own_node.address, options=options)
    assert backend.batch_set_v1(["a"], indices(0)) == [True]
    with own_node.paused():
        assert backend.batch_exists(["a"]) == 0 and not backend.exists("a")
    eventually(lambda: backend.batch_exists(["a"]) == 1)


def test_the_unified_key_scheme_and_invalid_indices_are_refused(attach):
    backend = attach(pool := host_pool())
    for keys, pages in (["a"], [1000]), (["a"], [-1]), (KEYS, [0]):
        with pytest.raises(ArgumentError, match="host_indices"):
            backend.batch_get_v1(keys, indices(*pages))
    with pytest.raises(ArgumentError, match="unified"):
        attach(pool, unified_suffixes=["0"])

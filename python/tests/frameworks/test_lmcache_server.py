"""The adapter for LMCache's multiprocess mode, in a real server and from LMCache's factory."""

import contextlib
import json
import re
import select
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lmcache.integration.vllm.vllm_multi_process_adapter import ParallelStrategy
from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.plugin_l2_adapter import PluginL2AdapterConfig
from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator
from nodes import Node, eventually

from tensortier import ArgumentError, Client

LMCACHE = Path(sys.executable).with_name("lmcache")
CHUNK_BYTES = 2 * 4 * 256 * 128 * 2
KEYS = [ObjectKey(bytes([number]) * 32, "org/model", 0) for number in range(3)]


def plugin(address, **params):
    """Return the adapter's JSON. Pins outlast the test, so expiry is not mistaken for an unlock."""
    return {
        "type": "plugin",
        "module_path": "tensortier.lmcache",
        "class_name": "L2Adapter",
        "adapter_params": {"address": address, "pin_ttl": 3600, "shard": 0, **params},
    }


@contextlib.contextmanager
def serving(address, log):
    command = [LMCACHE, "server", "--l1-size-gb=0.25", "--eviction-policy=LRU"]
    command += ["--host=127.0.0.1", "--port=5555", "--http-host=127.0.0.1", "--http-port=8080"]
    command += ["--supported-transfer-mode=auto", "--l2-adapter", json.dumps(plugin(address))]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:

        def listens():
            assert server.poll() is None, log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", 8080)) == 0

        try:
            eventually(listens)
            yield
        finally:
            server.terminate()


def checksums(first, end):
    """Run LMCache's benchmark, and return the checksum of each KV cache that it retrieves."""
    command = [LMCACHE, "bench", "server", "--mode=cpu", f"--start={first}", f"--end={end}"]
    command += ["--rpc-url=tcp://127.0.0.1:5555", "--url=http://127.0.0.1:8080", "--interval=0"]
    command += ["--kvcache-shape-spec=(2,256,16,2,64):float16:4", "--num-blocks=256"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    found = re.findall(r"/warm\] CHECKSUM: (\w+)", run.stdout + run.stderr)
    assert len(set(found)) == end - first and "MISMATCH" not in run.stdout, run.stdout + run.stderr
    return found


def test_a_restarted_server_returns_the_same_checksums_and_outlives_the_node(tmp_path):
    with Node("--dram", "64MiB") as node, contextlib.ExitStack() as second_server:

        def counters():
            return node.stats()["counters"]

        with serving(node.address, tmp_path / "first"):
            stored = checksums(0, 2)
            eventually(lambda: counters()["puts"] == 4)
        assert counters()["hit_bytes"] == 0
        second_server.enter_context(serving(node.address, tmp_path / "second"))
        assert checksums(0, 2) == stored
        # Both passes read four chunks, since LMCache does not keep what it has prefetched.
        assert counters()["hit_bytes"] / 2 == counters()["put_bytes"] == 4 * CHUNK_BYTES
        eventually(lambda: node.stats()["pinned_bytes"] == 0)
        node.close()
        checksums(2, 3)
        with Node("--dram", "64MiB", listen=node.address) as node:
            checksums(3, 4)
            eventually(lambda: counters()["puts"] == 2)


class AdapterHarness(contextlib.ExitStack):
    """An adapter with its own L1 memory, and blocking versions of its tasks."""

    def __init__(self, address, **params):
        super().__init__()
        arena = torch.zeros(8 << 20, dtype=torch.uint8)
        self.allocator = TensorMemoryAllocator(arena)
        self.adapter = create_l2_adapter(
            PluginL2AdapterConfig.from_dict(plugin(address, **params)),
            L1MemoryDesc(arena.data_ptr(), len(arena), 4096, len(arena) // 2),
        )
        self.callback(self.adapter.close)

    def chunks(self, count, width=64, dtypes=(torch.float16,), layers=1):
        shapes = [torch.Size([2, layers, 256, width])] * len(dtypes)
        chunks = [self.allocator.allocate(shapes, list(dtypes)) for _ in range(count)]
        for chunk in chunks:
            chunk.raw_tensor.random_()
            self.callback(chunk.ref_count_down)
        return chunks

    def result(self, descriptor, query):
        assert select.select([descriptor], [], [], 60)[0]
        return eventually(lambda: (found := query()) is not None and [found])[0]

    def store(self, keys, chunks):
        task = self.adapter.submit_store_task(keys, chunks)
        pop = self.adapter.pop_completed_store_tasks
        return self.result(self.adapter.get_store_event_fd(), lambda: pop().get(task))

    def lock(self, keys):
        task = self.adapter.submit_lookup_and_lock_task(keys, {})
        query = self.adapter.query_lookup_and_lock_result
        hits = self.result(self.adapter.get_lookup_and_lock_event_fd(), lambda: query(task))
        assert query(task) is None
        return hits.get_indices_list()

    def load(self, keys, chunks):
        task = self.adapter.submit_load_task(keys, chunks)
        query = self.adapter.query_load_result
        return self.result(self.adapter.get_load_event_fd(), lambda: query(task)).get_indices_list()


def contents(chunks):
    return [bytes(chunk.byte_array) for chunk in chunks]


@pytest.mark.parametrize("dtypes", [[torch.bfloat16], [torch.float16, torch.uint8]])
def test_locks_are_pins_and_loads_return_what_was_stored(own_node, dtypes):
    with AdapterHarness(own_node.address, kv_format="fp8_e4m3") as harness:
        stored = harness.chunks(2, dtypes=dtypes)
        loaded = harness.chunks(3, dtypes=dtypes)
        size = 2 * stored[0].get_size()
        assert harness.store(KEYS[::2], stored).bytes_transferred() == size
        assert harness.store(KEYS[::2], stored) == 0
        salted = ObjectKey(KEYS[0].chunk_hash, "org/model", 0, cache_salt="other user")
        assert harness.lock([*KEYS, salted]) == [0, 2] and own_node.stats()["pinned_bytes"] == size
        assert harness.load(KEYS, loaded) == [0, 2] and contents(loaded[::2]) == contents(stored)
        harness.adapter.submit_unlock(KEYS[::2])
        eventually(lambda: own_node.stats()["pinned_bytes"] == 0)
        harness.adapter.delete(KEYS)
        assert harness.lock(KEYS) == [] and harness.adapter.get_usage().total_bytes_used == 0


def test_the_ranks_of_a_prompt_reach_the_store_chunk_by_chunk(own_node):
    keys = [ObjectKey(key.chunk_hash, "org/model", rank) for rank in (0, 1) for key in KEYS]
    present = [0, 1, 3, 4, 5]
    with AdapterHarness(own_node.address) as harness, Client(own_node.address, "lmcache") as client:
        stream = client.events()
        next(stream)
        stored = harness.chunks(5)
        assert harness.store([keys[index] for index in present], stored).is_successful()
        events = (event for batch in stream for event in batch.events)
        ranks = [int(next(events).key.split(b"@")[2], 16) for _ in present]
        assert ranks == [0, 1, 0, 1, 1]

        loaded = harness.chunks(6)
        assert harness.lock(keys) == harness.load(keys, loaded) == present
        assert contents(loaded[index] for index in present) == contents(stored)


def test_a_lookup_does_not_wait_for_a_frozen_node_or_behind_unlocks(own_node):
    with AdapterHarness(own_node.address, timeout=3600, lookup_deadline="200ms") as harness:
        harness.store(KEYS, harness.chunks(3))
        with own_node.paused():
            for _ in range(20):
                harness.adapter.submit_unlock(KEYS)
            assert harness.lock(KEYS) == []
        eventually(lambda: harness.lock(KEYS) == [0, 1, 2])


def test_a_lock_that_is_never_released_expires(own_node):
    with (
        AdapterHarness(own_node.address, pin_ttl=0.2) as harness,
        Client(own_node.address) as client,
    ):
        harness.store(KEYS, harness.chunks(3))
        assert harness.lock(KEYS) == [0, 1, 2]
        client.put("clock", b"", ttl=0.3)
        eventually(lambda: client.get("clock") is None)
        assert own_node.stats()["pinned_bytes"] == 0


def test_another_size_or_dtype_is_a_miss_that_leaves_the_buffer_alone(own_node):
    with AdapterHarness(own_node.address) as harness:
        harness.store(KEYS, harness.chunks(3))
        buffers = [
            *harness.chunks(1, width=32),
            *harness.chunks(1, dtypes=[torch.bfloat16]),
            *harness.chunks(1),
        ]
        before = contents(buffers[:2])
        assert harness.load(KEYS, buffers) == [2] and contents(buffers[:2]) == before
        assert harness.lock(KEYS) == [2]


def test_groups_of_other_dtypes_and_the_same_size_are_a_miss(own_node):
    with AdapterHarness(own_node.address, kv_format="fp8_e4m3") as harness:
        assert harness.store(
            KEYS, harness.chunks(3, dtypes=[torch.float16, torch.uint8])
        ).is_successful()
        groups = [torch.bfloat16, torch.uint8], [torch.uint8, torch.float16]
        buffers = [harness.chunks(1, dtypes=dtypes)[0] for dtypes in groups]
        assert harness.load(KEYS[:2], buffers) == []


def test_a_chunk_of_two_stages_is_not_loaded_as_one_of_two_tensor_ranks(own_node):
    with AdapterHarness(own_node.address) as harness:
        assert harness.store(KEYS[:1], harness.chunks(1, layers=4, width=64)).is_successful()
        buffers = harness.chunks(1, layers=2, width=128)
        before = contents(buffers)
        assert harness.load(KEYS[:1], buffers) == [] and contents(buffers) == before


def keys_of(rank):
    """Return a rank's keys, as LMCache makes them for 16 tensor-parallel ranks on two servers."""
    place = ParallelStrategy(False, 16, rank, tp_size=16, pp_size=1, n_servers=2)
    kv_rank = ObjectKey.ComputeKVRank(*[place.kv_world_size, place.kv_worker_id] * 2)
    return [ObjectKey(bytes(32), "org/model", kv_rank)]


@pytest.mark.parametrize("shards", [(None, None), (0, 1), (0, None)])
def test_the_servers_of_one_engine_keep_their_ranks_apart(own_node, caplog, shards):
    assert keys_of(0) == keys_of(8)
    with (
        AdapterHarness(own_node.address, shard=shards[0]) as one,
        AdapterHarness(own_node.address, shard=shards[1]) as two,
    ):
        stored = one.chunks(1), two.chunks(1)
        one.store(keys_of(0), stored[0])
        assert two.lock(keys_of(8)) == two.load(keys_of(8), two.chunks(1)) == []
        two.store(keys_of(8), stored[1])
        for harness, rank, chunks in zip((one, two), (0, 8), stored, strict=True):
            loaded = harness.chunks(1)
            assert harness.load(keys_of(rank), loaded) == [0] and contents(loaded) == contents(
                chunks
            )
    assert caplog.text.count('set "shard"') == shards.count(None)


def test_uint8_chunks_are_shared_only_under_a_named_format(own_node, caplog):
    def loads(writer, reader):
        with (
            AdapterHarness(own_node.address, **writer) as one,
            AdapterHarness(own_node.address, **reader) as two,
        ):
            for _ in range(2):
                one.store(KEYS, one.chunks(3, dtypes=[torch.uint8]))
            return two.load(KEYS, two.chunks(3, dtypes=[torch.uint8])) == [0, 1, 2]

    assert not loads({}, {}) and caplog.text.count('"kv_format"') == 1
    assert not loads({"kv_format": "fp8_e4m3"}, {"kv_format": "fp8_e5m2"})
    assert loads({"kv_format": "fp8_e4m3"}, {"kv_format": "fp8_e4m3", "shard": "0"})


@pytest.mark.parametrize(
    ("params", "beside", "cause"),
    [
        ({"shards": 0}, {}, "'shards'; did you mean 'shard'"),
        ({"shard": ""}, {}, "shard must be"),
        ({"kv_format": "x" * 257}, {}, "kv_format must be"),
        ({}, {"adapter_param": {}}, "'adapter_param'; did you mean 'adapter_params'"),
        ({}, {"namespace": "mine"}, "'namespace' belongs in 'adapter_params'"),
    ],
)
def test_wrong_settings_are_named(node, monkeypatch, params, beside, cause):
    flag = json.dumps(plugin(node.address, **params) | beside)
    monkeypatch.setattr(sys, "argv", ["lmcache", "server", "--l2-adapter", flag])
    with pytest.raises(ArgumentError, match=cause):
        AdapterHarness(node.address, **params)


def test_submits_do_not_wait_for_a_silent_node_and_close_releases_the_buffers(own_node):
    with AdapterHarness(own_node.address, timeout=2) as harness:
        adapter = harness.adapter
        buffers = harness.chunks(3)
        harness.store(KEYS, harness.chunks(3))
        before = contents(buffers)
        with own_node.paused():
            adapter.submit_store_task(KEYS, harness.chunks(3))
            lookup = adapter.submit_lookup_and_lock_task(KEYS, {})
            load = adapter.submit_load_task(KEYS, buffers)
            adapter.submit_unlock(KEYS)
            assert adapter.pop_completed_store_tasks() == {}
            assert adapter.query_lookup_and_lock_result(lookup) is None
            assert adapter.query_load_result(load) is None
            adapter.close()
        assert adapter.query_load_result(load).get_indices_list() == []
        eventually(lambda: own_node.stats()["clients"] == 0)
        assert contents(buffers) == before


def test_the_adapter_starts_before_its_node_does():
    with Node("--dram", "1MiB") as gone:
        address = gone.address
    with AdapterHarness(address) as harness:
        chunks = harness.chunks(3)
        assert not harness.store(KEYS, chunks).is_successful() and harness.lock(KEYS) == []
        assert harness.load(KEYS, chunks) == [] and not harness.adapter.report_status()["connected"]
        with Node("--dram", "1MiB", listen=address):
            eventually(lambda: harness.store(KEYS, chunks).is_successful())

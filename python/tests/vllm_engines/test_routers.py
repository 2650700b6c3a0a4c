"""KV events, as Dynamo's indexer reads them, and a router's hints."""

import contextlib
import json
import subprocess
import sys
import urllib.request

import msgspec
import pytest
from engines import BLOCK, connector
from models import prompt
from nodes import (
    DIE_WITH_PARENT,
    Node,
    etcd_server,
    eventually,
    fill_cache,
    free_address,
    http_get,
    running,
)
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from tensortier import Client

WHOLE = 256


class Indexer:
    def __init__(self, address):
        self.address = address

    def ask(self, tokens):
        body = json.dumps({"token_ids": tokens, "model_name": "default"}).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://{self.address}/query", body, headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=30) as response:
            return json.load(response)["instances"]

    def holders(self, tokens, tier="cpu"):
        """Return the tokens that each worker has in that tier or a faster one."""
        return {worker: has[tier] for worker, has in self.ask(tokens).items() if has[tier]}

    def wait_for(self, engine, worker):
        """Wait until events arrive. A subscriber misses what was published before it connected."""
        eventually(lambda: engine.run_alone(prompt(0, 33)) and worker in self.holders(prompt(0)))


@contextlib.contextmanager
def indexer(*endpoints):
    address = free_address()
    workers = ",".join(f"{number}=tcp://{each}" for number, each in enumerate(endpoints, 1))
    flags = [
        f"--port={address.rpartition(':')[2]}",
        f"--block-size={BLOCK}",
        f"--workers={workers}",
    ]
    command = [*DIE_WITH_PARENT, sys.executable, "-m", "dynamo.indexer", "--threads=1", *flags]
    with running(command, stderr=subprocess.DEVNULL):
        eventually(lambda: http_get(f"http://{address}/health")[0] == 200)
        yield Indexer(address)


def publishing(endpoint):
    # vLLM binds its socket only if the endpoint has a wildcard.
    port = endpoint.rpartition(":")[2]
    return {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": f"tcp://*:{port}"}


def test_dynamos_indexer_names_the_worker_whose_node_has_a_prefix(model, start):
    endpoints = free_address(), free_address()
    with (
        Node("--dram", "2MiB") as near,
        Node("--dram", "2MiB") as far,
        indexer(*endpoints) as router,
    ):
        first, second = (
            start(
                model(),
                kv_transfer_config=connector(node.address),
                kv_events_config=publishing(endpoint),
                tensor_parallel_size=ranks,
            )
            for node, endpoint, ranks in zip((near, far), endpoints, (1, 2), strict=True)
        )
        router.wait_for(first, "1")
        router.wait_for(second, "2")

        def has_only_in_store(seed, expected):
            tokens = prompt(seed)
            eventually(
                lambda: (router.holders(tokens, "gpu"), router.holders(tokens)) == ({}, expected)
            )

        first.run(prompt(1))
        second.run(prompt(2))
        first.forget()
        second.forget()
        has_only_in_store(1, {"1": WHOLE})
        has_only_in_store(2, {"2": WHOLE})

        # The engines are idle from here on.
        fill_cache(near)
        has_only_in_store(1, {})
        with Client(far.address, "vllm") as store:
            keys = store.list_keys()
            values = store.batch_get(keys)
            of_one_rank = [key for key in keys if key.endswith(b".1")]
            store.batch_remove(of_one_rank)
            has_only_in_store(2, {})
            store.batch_put(keys, values)
            has_only_in_store(2, {"2": WHOLE})
        far.process.kill()
        has_only_in_store(2, {})

        with Node("--dram", "2MiB", listen=far.address):
            eventually(lambda: second.run_alone(prompt(3)).cached)
            second.forget()
            has_only_in_store(3, {"2": WHOLE})
            second.call(lambda llm: llm.llm_engine.set_weight_version("2"))
            second.run(prompt(4, 5))
            has_only_in_store(3, {})


def test_blocks_that_another_engine_on_the_host_has_saved_are_announced(model, start, own_node):
    endpoint = free_address()
    config = connector(own_node.address)
    start(model(), kv_transfer_config=config).run(prompt(1))
    with indexer(endpoint) as router:
        settings = {"enable_prefix_caching": False, "kv_events_config": publishing(endpoint)}
        engine = start(model(), kv_transfer_config=config, **settings)
        router.wait_for(engine, "1")
        assert engine.run(prompt(1)).cached == WHOLE
        eventually(lambda: router.holders(prompt(1)) == {"1": WHOLE})


def envelope(action, **payload):
    return KvHintsEnvelope("0.1", "message", [KvHintAction("action", action, "1.0", payload)])


def over_http(hints):
    return {"extra_args": {"kv_transfer_params": {"kv_hints": msgspec.to_builtins(hints)}}}


@pytest.fixture(scope="module")
def engine(model, start_shared, small_node):
    return start_shared(model(), kv_transfer_config=connector(small_node.address))


def pinned_blocks(node):
    return node.stats()["pins"]


@pytest.mark.parametrize("session", [None, "conversation"])
def test_a_conversation_is_kept_until_it_is_released(engine, small_node, session):
    def turn(tokens, hints):
        engine.forget()
        if session:
            engine.add("a", tokens, max_tokens=40, hints={"kv_hints": hints, "session_id": session})
            return engine.finish()["a"]
        return engine.run(tokens, max_tokens=40, **over_http(hints))

    def survivors():
        fill_cache(small_node)
        with Client(small_node.address, "vllm") as store:
            return len(store.list_keys())

    first = prompt(1, 100)
    second = first + turn(first, envelope("kv.retain", ttl_seconds=600)).tokens + prompt(2, 30)
    eventually(lambda: pinned_blocks(small_node) == 4)
    engine.run(prompt(3))
    assert survivors() == 4
    assert turn(second, envelope("kv.retain")).cached == 128
    eventually(lambda: pinned_blocks(small_node) == 6)
    assert turn(second + prompt(4, 5), envelope("kv.release")).cached == 160
    eventually(lambda: pinned_blocks(small_node) == 0)
    assert survivors() == 0


@pytest.mark.parametrize(
    "hints",
    [
        "text",
        {"actions": 7},
        envelope("kv.retain", ttl_seconds="long"),
        envelope("kv.retain", ttl_seconds=-1),
        KvHintsEnvelope("0.1", "message", envelope("kv.retain").actions * 17),
    ],
)
def test_a_malformed_hint_is_logged_and_its_request_is_served(engine, cold, hints):
    warnings = engine.log().count("ignores the kv_hints")
    assert engine.run(prompt(5), **over_http(hints)).matches(cold.run(prompt(5)))
    assert engine.log().count("ignores the kv_hints") == warnings + 1


def test_a_prefetch_hint_copies_a_queued_prompt_from_another_node(model, start, tmp_path):
    url = f"http://{free_address()}"
    with contextlib.ExitStack() as stack:
        stack.enter_context(etcd_server(tmp_path / "etcd", url))
        nodes = [
            stack.enter_context(
                Node("--dram", "16MiB", environment={"TENSORTIER_CLUSTER_ETCD": url})
            )
            for _ in range(2)
        ]
        far, near = (start(model(), kv_transfer_config=connector(each.address)) for each in nodes)
        far.run_all([prompt(1), prompt(2)])

        def own_objects():
            return nodes[1].stats()["tiers"]["dram"]["objects"]

        near.add("plain", prompt(1))
        near.add("hinted", prompt(2), hints={"kv_hints": envelope("kv.prefetch")})
        eventually(lambda: own_objects() >= WHOLE // BLOCK)
        assert own_objects() == WHOLE // BLOCK
        assert [each.cached for each in near.finish().values()] == [WHOLE, WHOLE]

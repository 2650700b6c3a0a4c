"""Engines of several ranks, and the hand-off between two engines."""

import pytest
from engines import BLOCK, connector, scheduler
from models import prompt
from nodes import eventually, fill_cache, free_address

from tensortier import Client

WHOLE = 256
BLOCKS = WHOLE // BLOCK


@pytest.mark.parametrize(
    ("kind", "settings", "values"),
    [
        ("llama", {"tensor_parallel_size": 2}, 2 * BLOCKS),
        ("llama", {"pipeline_parallel_size": 2}, 2 * BLOCKS),
        # Each of the three groups has a layer in only one stage.
        ("window hybrid", {"pipeline_parallel_size": 2}, 3 * BLOCKS),
    ],
)
def test_a_hit_needs_the_value_of_every_rank(model, start, node, namespace, kind, settings, values):
    config = connector(node.address, namespace=namespace)
    single = start(model(kind), wait=False, kv_transfer_config=config)
    engine = start(model(kind), kv_transfer_config=config, **settings)
    single.receive()
    cold = single.run(prompt(1))
    with Client(node.address, namespace) as store:
        others = set(store.list_keys())
        first, hit = (engine.run_alone(prompt(1)) for _ in range(2))
        assert (first.cached, hit.cached) == (0, WHOLE) and hit.matches(cold)
        keys = sorted(set(store.list_keys()) - others)
        assert len(keys) == values
        for key in keys[:4]:
            store.remove(key)
            assert engine.run_alone(prompt(1)).matches(cold)
            engine.forget()
            engine.add("a", prompt(1))
            store.remove(key)
            assert engine.finish()["a"].matches(cold)
    assert engine.count("tensortier_failed_loads") and engine.used_blocks() == 0


def test_data_parallel_ranks_with_other_experts_have_the_same_keys(model, start, node, namespace):
    """The CPU build starts such engines, but cannot exchange tokens between them."""
    port = free_address().rpartition(":")[2]
    common = {"VLLM_DP_SIZE": "2", "VLLM_DP_MASTER_IP": "127.0.0.1", "VLLM_DP_MASTER_PORT": port}
    config = connector(node.address, namespace=namespace)
    ranks = [
        start(
            model("experts"),
            environment=common | {"VLLM_DP_RANK": rank, "VLLM_DP_RANK_LOCAL": rank},
            wait=False,
            enable_expert_parallel=True,
            kv_transfer_config=config,
        )
        for rank in "01"
    ]
    for rank in ranks:
        rank.receive()

    def prefix(llm):
        identity = scheduler(llm).connector._scheduler._identity
        identity.refresh()
        return identity.model_prefix

    def experts(worker):
        layer = worker.get_model().model.layers[0].block_sparse_moe.experts
        return max(layer.parameters(), key=lambda each: each.numel()).data

    def on_worker(rank, function):
        return rank.call(lambda llm: llm.collective_rpc(function))

    sums = [on_worker(rank, lambda worker: experts(worker).sum().item()) for rank in ranks]
    before = [rank.call(prefix) for rank in ranks]
    assert sums[0] != sums[1] and before[0] == before[1]
    on_worker(ranks[0], lambda worker: experts(worker).neg_().ndim)
    assert ranks[0].call(prefix) != before[0]


@pytest.fixture(scope="module")
def pair(model, start_shared, small_node):
    settings = {"max_num_batched_tokens": 100, "max_num_seqs": 8}
    prefill, decode = (
        start_shared(
            model(), wait=False, kv_transfer_config=connector(small_node.address, role), **settings
        )
        for role in ("kv_producer", "kv_consumer")
    )
    prefill.receive()
    decode.receive()
    return prefill, decode


def is_waiting(llm):
    """Step a few times, and return whether the engine has still computed nothing."""
    for _ in range(20):
        llm.llm_engine.step()
    return [request.num_computed_tokens for request in scheduler(llm).requests.values()] == [0]


def test_decode_straight_after_prefill_loses_no_block(pair, cold):
    prefill, decode = pair
    for seed in range(10, 13):
        prefill.run(prompt(seed), max_tokens=1, settle=False)
        hit = decode.run(prompt(seed))
        assert hit.cached == WHOLE and hit.matches(cold.run(prompt(seed)))


def test_decode_waits_for_the_blocks_that_prefill_has_yet_to_save(pair, cold):
    prefill, decode = pair
    prefill.add("a", prompt(1), max_tokens=1)
    prefill.step()
    decode.add("a", prompt(1))
    assert decode.call(is_waiting)
    prefill.finish()
    hit = decode.finish()["a"]
    assert hit.cached == WHOLE and hit.matches(cold.run(prompt(1)))


def test_decode_does_not_wait_for_a_prompt_that_prefill_has_not_seen_or_has_dropped(
    pair, small_node
):
    prefill, decode = pair
    decode.add("a", prompt(2), max_tokens=50)
    assert not decode.call(is_waiting)
    decode.finish()
    prefill.add("b", prompt(3))
    with Client(small_node.address, "vllm") as store:

        def markers():
            return [key for key in store.list_keys() if key.endswith(b"/prefill")]

        assert markers()
        prefill.call(lambda llm: llm.llm_engine.abort_request(["b"]))
        eventually(lambda: not markers())
    assert decode.run(prompt(3)).cached == 0


def test_a_full_store_keeps_the_blocks_until_decode_has_them(pair, small_node):
    prefill, decode = pair
    decode.run(prompt(4, 140))
    decode.run(prompt(5))
    decode.forget()
    # Prefill finds half of this prompt in the store, and must protect that half too.
    params = {"kv_transfer_params": {"do_remote_decode": True}}
    answer = prefill.run(prompt(4), max_tokens=1, extra_args=params)
    assert answer.cached == 128 and answer.transfer_params["do_remote_prefill"]
    fill_cache(small_node)
    assert [decode.run(prompt(seed)).cached for seed in (4, 5)] == [WHOLE, 0]


def test_prefill_still_stores_what_it_may_not_pin(pair, small_node):
    prefill, decode = pair
    for seed in range(20, 32):
        prefill.run(prompt(seed), max_tokens=1)
        assert decode.run(prompt(seed)).cached == WHOLE
    assert "FULL" in prefill.log() and prefill.count("tensortier_failed_saves") == 0

"""What an engine reuses, and how it goes on when requests are aborted or the store fails."""

import contextlib

import pytest
from engines import BLOCK, connector, sampling, schedule_asynchronously, scheduler
from models import prompt
from nodes import Node, eventually, free_address

from tensortier import Client

WHOLE = 256
# Five prompts of 254 tokens fill these blocks, and each then needs another.
BLOCKS = 41


@pytest.fixture(scope="module")
def shared_node():
    with Node("--dram", "64MiB") as node:
        yield node


@pytest.fixture(scope="module")
def shared_engine(model, start_shared, shared_node):
    config = connector(shared_node.address)
    return start_shared(model(), kv_transfer_config=config, num_gpu_blocks_override=BLOCKS)


@pytest.fixture
def store(shared_node):
    with Client(shared_node.address, "vllm") as client:
        client.clear()
        yield client


@pytest.fixture
def engine(shared_engine, store):
    shared_engine.forget()
    yield shared_engine
    assert shared_engine.used_blocks() == 0


def abort(engine, name):
    engine.call(lambda llm: llm.llm_engine.abort_request([name]))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_another_process_hits_what_a_request_of_one_token_saved(
    engine, cold, model, start, shared_node, transport
):
    engine.run(prompt(1), max_tokens=1)
    config = connector(shared_node.address, transport=transport)
    other = start(
        model(), kv_transfer_config=config, max_model_len=512, enable_prefix_caching=False
    )
    hit = other.run(prompt(1))
    assert hit.cached == WHOLE and hit.matches(cold.run(prompt(1)))


@pytest.mark.parametrize(("length", "cached"), [(256, 224), (257, 256), (32, 0), (33, 32), (5, 0)])
def test_the_last_token_is_always_computed(engine, cold, length, cached):
    engine.run(prompt(1))
    hit = engine.run_alone(prompt(1, length))
    assert hit.cached == cached and hit.matches(cold.run(prompt(1, length)))


def test_a_salt_and_prompt_logprobs_keep_a_request_from_the_stored_blocks(engine):
    engine.run(prompt(1))
    salted = {"prompt_token_ids": prompt(1), "cache_salt": "tenant"}
    assert [engine.run_alone(salted).cached for _ in range(2)] == [0, WHOLE]
    assert engine.run_alone(prompt(1), prompt_logprobs=0).cached == 0


def test_blocks_that_the_engine_has_and_the_store_has_lost_are_saved_again(engine, cold, store):
    engine.run(prompt(1))
    store.clear()
    assert engine.run(prompt(1)).cached == WHOLE
    hit = engine.run_alone(prompt(1))
    assert hit.cached == WHOLE and hit.matches(cold.run(prompt(1)))


def test_a_local_hit_keeps_the_prefix_in_the_store(model, start):
    with Node("--dram", "2MiB") as small:
        engine = start(model(), kv_transfer_config=connector(small.address))
        for seed in range(2, 22):
            engine.run(prompt(1))
            engine.run(prompt(seed))
        assert small.stats()["counters"]["evictions"] > 0
        assert engine.count("tensortier_saved_values") == 21 * WHOLE // BLOCK


def test_preempted_requests_give_the_cold_output_and_load_their_own_blocks(engine, cold):
    prompts = [prompt(seed, 254) for seed in range(5)]
    for tokens in prompts:
        engine.run(tokens, max_tokens=1)
    engine.forget()
    preemptions = engine.count("num_preemptions")
    loaded = engine.count("tensortier_loaded_values")
    for name, tokens in enumerate(prompts):
        engine.add(str(name), tokens, max_tokens=70)
    outputs = engine.finish()
    assert engine.count("num_preemptions") > preemptions
    # Each request loads seven blocks at first.
    assert engine.count("tensortier_loaded_values") > loaded + 5 * 7
    for name, right in enumerate(cold.run_all(prompts, max_tokens=70)):
        assert outputs[str(name)].matches(right)


def test_an_abort_during_the_lookup_leaves_nothing(engine, shared_node, store):
    with shared_node.paused():
        given = {"prompt_token_ids": prompt(1)}
        engine.call(lambda llm: llm.llm_engine.add_request("a", given, sampling()))
        engine.step()
        abort(engine, "a")
        assert engine.finish() == {}
    assert store.list_keys() == []


def test_an_abort_during_the_load_keeps_the_blocks_until_it_ends(engine, cold, shared_node):
    engine.run(prompt(1))
    engine.forget()
    engine.add("a", prompt(1))
    with shared_node.paused():
        engine.step()
        abort(engine, "a")
        engine.step()
        assert engine.used_blocks() == WHOLE // BLOCK
    assert engine.finish() == {}
    assert engine.run(prompt(1)).matches(cold.run(prompt(1)))


def test_an_abort_during_the_save_keeps_its_blocks_from_other_requests(engine, cold, shared_node):
    engine.add("a", prompt(1), max_tokens=100)
    with shared_node.paused():
        engine.step()
        abort(engine, "a")
        engine.step()
        assert engine.used_blocks() == WHOLE // BLOCK
        # These need no lookup, and go through every free block.
        engine.run_all([prompt(seed, 20) for seed in range(2 * BLOCKS)], settle=False)
    engine.finish()
    hit = engine.run_alone(prompt(1))
    assert hit.cached == WHOLE and hit.matches(cold.run(prompt(1)))


def test_saves_that_do_not_end_hold_a_bounded_share(engine, shared_node):
    for name in range(4):
        engine.add(str(name), prompt(name), max_tokens=1)
    with shared_node.paused():
        engine.step()
        engine.step()
        assert engine.used_blocks() == engine.count("tensortier_held_blocks") == 24
        assert engine.count("tensortier_skipped_blocks") == 8
    engine.finish()
    assert engine.count("tensortier_held_blocks") == 0


def test_a_reset_succeeds_while_saves_hold_blocks(engine, cold, shared_node):
    engine.add("a", prompt(1), max_tokens=1)
    with shared_node.paused():
        engine.step()
    assert engine.used_blocks() == WHOLE // BLOCK
    engine.forget()
    hit = engine.run(prompt(1))
    assert hit.cached == WHOLE and hit.matches(cold.run(prompt(1)))


@pytest.mark.parametrize("fate", ["loaded", "lost", "aborted", "reported"])
def test_a_reset_of_running_requests_takes_back_a_load(engine, cold, shared_node, store, fate):
    engine.run(prompt(1))
    engine.forget()
    engine.add("a", prompt(1))
    engine.add("b", prompt(2))
    if fate == "lost":
        store.clear()
    with contextlib.nullcontext() if fate == "reported" else shared_node.paused():
        engine.step()
        if fate == "aborted":
            abort(engine, "a")
    assert engine.call(lambda llm: llm.reset_prefix_cache(reset_running_requests=True))
    assert engine.used_blocks() == 0
    outputs = engine.finish()
    assert outputs.pop("b").matches(cold.run(prompt(2)))
    if fate != "aborted":
        assert outputs["a"].matches(cold.run(prompt(1)))
        assert outputs["a"].cached == (0 if fate == "lost" else WHOLE)


def test_a_reset_of_the_connector_removes_only_this_model(engine, store):
    store.put("another model's block", b"1")
    engine.run(prompt(1))
    engine.forget(reset_connector=True)
    assert store.list_keys() == [b"another model's block"]
    assert engine.run(prompt(1)).cached == 0


def test_a_missing_frozen_or_dead_node_is_a_recomputation(cold, model, start):
    address = free_address()
    engine = start(model(), kv_transfer_config=connector(address, timeout=1, lookup_deadline=0.2))
    right = cold.run(prompt(1))

    def cached():
        output = engine.run_alone(prompt(1))
        assert output.matches(right)
        return output.cached

    assert cached() == 0
    assert not engine.call(lambda llm: llm.reset_prefix_cache(reset_connector=True))
    with Node("--dram", "16MiB", listen=address) as node:
        eventually(cached)
        with node.paused():
            assert cached() == 0
        eventually(cached)
        engine.forget()
        engine.add("a", prompt(1))
    assert engine.finish()["a"].matches(right)
    assert cached() == 0 and engine.used_blocks() == 0
    assert engine.count("tensortier_failed_saves") and engine.count("tensortier_store_errors")
    with Node("--dram", "16MiB", listen=address):
        eventually(cached)


NGRAM = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1}


@pytest.mark.parametrize("mode", ["ngram", "asynchronous"])
def test_generated_blocks_are_saved_only_once_their_tokens_are_final(
    cold, model, start, node, namespace, mode
):
    settings = {"prepare": schedule_asynchronously}
    if mode == "ngram":
        settings = {"speculative_config": NGRAM | {"prompt_lookup_max": 2}}
    engine = start(
        model(), kv_transfer_config=connector(node.address, namespace=namespace), **settings
    )
    prompts = [prompt(seed, 200 + seed) for seed in range(3)]
    answers = engine.run_all(prompts, max_tokens=120)
    if mode == "ngram":
        drafts = engine.count("spec_decode_num_draft_tokens")
        assert engine.count("spec_decode_num_accepted_tokens") < drafts
    else:
        assert engine.call(lambda llm: type(scheduler(llm)).__name__) == "AsyncScheduler"
    for first, answer in zip(prompts, answers, strict=True):
        turn = first + answer.tokens + prompt(9, 10)
        hit = engine.run_alone(turn)
        assert hit.cached == (len(first) + 119) // BLOCK * BLOCK and hit.matches(cold.run(turn))

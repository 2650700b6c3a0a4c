"""Each kind of KV cache in a real engine, against the output of an engine without a connector."""

import pytest
from engines import connector, end_steps_at_mamba_checkpoints, schedule_asynchronously, scheduler
from models import WINDOW, prompt, save_eagle_draft

from tensortier import Client

KINDS = {
    "llama": {},
    "window": {},
    "window hybrid": {},
    "mamba hybrid": {"prepare": end_steps_at_mamba_checkpoints},
}


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def engines(kind, model, start_shared, node):
    settings = {"max_num_batched_tokens": 100, "max_num_seqs": 8} | KINDS[kind]
    config = connector(node.address, namespace=kind.replace(" ", "-"))
    engine = start_shared(model(kind), wait=False, kv_transfer_config=config, **settings)
    plain = start_shared(model(kind), enable_prefix_caching=False)
    engine.receive()
    engine.block = engine.call(lambda llm: scheduler(llm).block_size)
    with engine, plain:
        yield engine, plain


@pytest.fixture
def engine(engines, store):
    engines[0].forget()
    yield engines[0]
    assert engines[0].used_blocks() == 0


@pytest.fixture
def plain(engines):
    return engines[1]


@pytest.fixture
def store(kind, node):
    with Client(node.address, kind.replace(" ", "-")) as client:
        client.clear()
        yield client


def whole(engine, tokens):
    return (tokens - 1) // engine.block * engine.block


def write_zeros(store):
    keys = store.list_keys()
    zeros = [bytes(stat.size) for stat in store.batch_stat(keys)]
    store.clear()
    store.batch_put(keys, zeros)


def test_a_hit_gives_the_cold_output_and_other_bytes_would_not(engine, plain, store):
    cold = plain.run(prompt(1))
    first = engine.run(prompt(1))
    hit = engine.run_alone(prompt(1))
    assert (first.cached, hit.cached) == (0, whole(engine, 270))
    assert first.matches(cold) and hit.matches(cold)
    write_zeros(store)
    assert not engine.run_alone(prompt(1)).matches(cold)


def test_a_prompt_that_forks_takes_the_shared_part_and_the_store_continues_a_local_hit(
    engine, plain
):
    fork = prompt(1, 200) + prompt(2, 90)
    engine.run(prompt(1))
    forked = engine.run_alone(fork)
    # A Mamba state is stored where a step has ended, which is at every second block at least.
    assert 200 - 2 * engine.block < forked.cached <= 200 and forked.matches(plain.run(fork))
    again = engine.run(prompt(1))
    assert again.cached == whole(engine, 270) and again.matches(plain.run(prompt(1)))


def test_the_next_turn_hits_the_generated_blocks(engine, plain):
    answer = engine.run(prompt(3, 100), max_tokens=170)
    turn = prompt(3, 100) + answer.tokens + prompt(4, 20)
    hit = engine.run_alone(turn)
    assert hit.cached == whole(engine, 270) and hit.matches(plain.run(turn))


def test_the_loss_of_any_value_after_the_lookup_is_a_recomputation(engine, plain, store):
    cold = plain.run(prompt(5))
    engine.run(prompt(5))
    failures = engine.count("tensortier_failed_loads")
    for key in store.list_keys():
        engine.forget()
        engine.add("a", prompt(5))
        store.remove(key)
        assert engine.finish()["a"].matches(cold)
    assert engine.count("tensortier_failed_loads") > failures
    assert engine.run_alone(prompt(5)).cached == whole(engine, 270)


def test_the_loss_of_any_value_before_the_lookup_gives_a_shorter_hit(engine, plain, store):
    cold = plain.run(prompt(5))
    engine.run(prompt(5))
    failures = engine.count("tensortier_failed_loads")
    hits = set()
    for key in store.list_keys():
        store.remove(key)
        output = engine.run_alone(prompt(5))
        hits.add(output.cached)
        assert output.matches(cold)
    assert len(hits) > 2 and engine.count("tensortier_failed_loads") == failures


def test_values_of_another_size_are_recomputed_and_replaced(engine, plain, store):
    engine.run(prompt(7))
    keys = store.list_keys()
    store.clear()
    store.batch_put(keys, [b"not a block"] * len(keys))
    assert engine.run_alone(prompt(7)).matches(plain.run(prompt(7)))
    hit = engine.run_alone(prompt(7))
    assert hit.cached == whole(engine, 270) and hit.matches(plain.run(prompt(7)))


def test_a_batch_with_shared_prefixes_gives_the_cold_outputs(engine, plain):
    prompts = [prompt(8, length) + prompt(length, 70) for length in (64, 130, 130, 200, 0, 129)]
    colds = plain.run_all(prompts)
    for _ in range(2):
        engine.forget()
        outputs = engine.run_all(prompts)
        assert all(map(lambda got, cold: got.matches(cold), outputs, colds))
    assert [each.cached for each in outputs] == [whole(engine, len(each)) for each in prompts]


def test_only_the_blocks_that_the_layers_attend_to_are_loaded(engine, kind):
    engine.run(prompt(9, 513))
    before = engine.count("tensortier_loaded_values")
    engine.run_alone(prompt(9, 513))
    full = 512 // engine.block
    window = -(-WINDOW // engine.block)
    expected = {"llama": full, "window": window, "window hybrid": full + 2 * window}
    assert engine.count("tensortier_loaded_values") - before == expected.get(kind, full + 2)


def test_a_mamba_state_is_saved_rightly_under_asynchronous_scheduling(
    model, start, node, namespace
):
    engine = start(
        model("mamba hybrid"),
        prepare=lambda: (end_steps_at_mamba_checkpoints(), schedule_asynchronously()),
        kv_transfer_config=connector(node.address, namespace=namespace),
    )
    turn = prompt(3, 100) + engine.run(prompt(3, 100), max_tokens=170).tokens + prompt(4, 20)
    hit = engine.run_alone(turn)
    cold = engine.run_alone(turn, skip_reading_prefix_cache=True)
    assert (hit.cached, cold.cached) == (256, 0) and hit.matches(cold)


@pytest.mark.parametrize("ranks", [1, 2])
def test_mla_gives_the_cold_output_and_is_stored_once(model, start, node, namespace, ranks):
    engine = start(
        model("mla"),
        worker_extension_cls="cpu_mla.AllowedInTests",
        attention_backend="CPU_MLA",
        tensor_parallel_size=ranks,
        kv_transfer_config=connector(node.address, namespace=namespace),
    )
    # With one token after the hit, both runs compute the same tokens with the kernel for decoding.
    first = engine.run(prompt(1, 256), max_tokens=5)
    turn = prompt(1, 256) + first.tokens[:1]
    cold = first._replace(tokens=first.tokens[1:], logprobs=first.logprobs[1:])
    hit = engine.run_alone(turn)
    assert (cold.cached, hit.cached) == (0, 256) and hit.matches(cold)
    with Client(node.address, namespace) as store:
        keys = store.list_keys()
        assert len(keys) == engine.count("tensortier_saved_values") == 256 // 16
        assert engine.count("tensortier_loaded_values") == ranks * len(keys)
        write_zeros(store)
    assert not engine.run_alone(turn).matches(cold)


def test_a_block_of_an_eagle_draft_is_reused_only_with_the_tokens_that_follow_it(
    model, cold, start, node, namespace, tmp_path
):
    save_eagle_draft(tmp_path)
    engine = start(
        model(),
        speculative_config={"method": "eagle", "model": str(tmp_path), "num_speculative_tokens": 2},
        kv_transfer_config=connector(node.address, namespace=namespace),
    )
    engine.run(prompt(1))
    for tokens, cached in (prompt(1), 224), (prompt(1, 128) + prompt(2, 90), 96):
        hit = engine.run_alone(tokens)
        assert hit.cached == cached and hit.matches(cold.run(tokens))

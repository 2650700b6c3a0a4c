"""Engines take versions of `Weights` through vLLM's weight transfer, and keep no stale KV."""

import functools
import os
import signal
import weakref

import psutil
import pytest
import torch
from engines import EngineError, connector
from models import prompt, save_model
from nodes import Node
from safetensors.torch import load_file

from tensortier import Client
from tensortier.weights import Weights

WHOLE = 256
BACKEND = {"weight_transfer_config": {"backend": "tensortier"}}
KEYS = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A function that returns a tiny model's folder and tensors after training, given its kind."""

    @functools.cache
    def trained(kind="llama"):
        folder = tmp_path_factory.mktemp("trained")
        save_model(kind, folder, seed=1)
        return folder, load_file(folder / "model.safetensors")

    return trained


@pytest.fixture(scope="module")
def right(trained, start_shared):
    """The output of an engine that has started with the trained "llama"."""
    return start_shared(trained()[0]).run(prompt(1))


@pytest.fixture
def weights(node, namespace):
    with Weights(namespace, address=node.address) as weights:
        yield weights


def connect(engine, name, address, **options):
    info = {"name": name, "address": address, "timeout": 60} | options
    engine.call(lambda llm: llm.init_weight_transfer_engine({"init_info": info}))


def update(engine, version, label=None):
    engine.call(lambda llm: llm.start_weight_update())
    engine.call(lambda llm: llm.update_weights({"update_info": {"version": version}}))
    engine.call(lambda llm: llm.finish_weight_update(label))


def label_of(engine):
    return engine.call(lambda llm: llm.get_weight_version())


def test_an_update_serves_no_stale_kv_and_engines_at_one_version_share(
    model, trained, start, node, namespace, weights, cold, right
):
    settings = BACKEND | {"kv_transfer_config": connector(node.address, namespace=namespace)}
    first, second = engines = [start(model(), wait=False, **settings) for _ in range(2)]
    for engine in engines:
        engine.receive()
        connect(engine, weights.name, node.address)
    old = first.run(prompt(1))
    weights.publish(trained()[1], 7)
    weights.publish(load_file(model() / "model.safetensors"), 8)
    with Client(node.address, namespace) as store:
        old_keys = set(store.list_keys())
        update(first, 7)
        new = first.run(prompt(1))
        assert new.cached == 0 and new.matches(right) and not new.matches(old)
        assert old_keys < set(store.list_keys()) and label_of(first) == "7"
    behind = second.run(prompt(1))
    assert behind.cached == WHOLE and behind.matches(old)
    update(second, 7, label="7")
    shared = second.run(prompt(1))
    assert shared.cached == WHOLE and shared.matches(right)

    # A request that is half computed starts again, also if the caller never finishes the update.
    first.add("running", prompt(2), max_tokens=3)
    first.step()
    first.call(lambda llm: llm.start_weight_update())
    first.call(lambda llm: llm.update_weights({"update_info": {"version": 8}}))
    tokens, logprobs = first.finish()["running"][:2]
    rest = cold.run(prompt(2) + tokens[:1], max_tokens=2)
    assert tokens[1:] == rest.tokens and logprobs[1:] == pytest.approx(rest.logprobs, abs=1e-3)
    assert first.run(prompt(1)).matches(old)

    connect(second, weights.name, node.address, keep_caches=True)
    update(second, 8)
    kept = second.run(prompt(1))
    assert kept.cached == WHOLE and not kept.matches(old)
    assert second.run_alone(prompt(1)).matches(old)


@pytest.mark.parametrize("kind", ["window hybrid", "mamba hybrid", "experts", "images"])
def test_other_kinds_of_model_are_updated(model, trained, start, node, weights, kind):
    """The "window hybrid" ties its output layer to its embeddings."""
    folder, tensors = trained(kind)
    settings = {"enable_prefix_caching": False, "skip_tokenizer_init": kind != "images"}
    fresh = start(folder, wait=False, **settings)
    engine = start(model(kind), **settings, **BACKEND)
    fresh.receive()
    connect(engine, weights.name, node.address)
    update(engine, weights.publish(tensors))
    assert engine.run(prompt(1, 40)).matches(fresh.run(prompt(1, 40)))


@pytest.fixture(scope="module")
def parallel(model, start_shared):
    return start_shared(model(), tensor_parallel_size=2, **BACKEND)


def test_each_rank_moves_only_its_slices_and_with_deltas_only_their_changes(
    parallel, trained, node, weights, right
):
    def moved_by_update(tensors):
        """Return the bytes on this suite's own loopback, as a share of the model's."""
        version = weights.publish(tensors)
        before = psutil.net_io_counters().bytes_sent
        update(parallel, version)
        return (psutil.net_io_counters().bytes_sent - before) / weights.versions()[-1].size

    tensors = trained()[1]
    changed = tensors | {KEYS: tensors[KEYS].index_fill(1, torch.tensor([3]), 1)}
    connect(parallel, weights.name, node.address, transport="tcp")
    assert 1 <= moved_by_update(tensors) < 1.3
    assert parallel.run(prompt(1)).matches(right)
    connect(parallel, weights.name, node.address, transport="tcp", deltas=True)
    assert moved_by_update(changed) >= 1
    assert not parallel.run(prompt(1)).matches(right)
    assert moved_by_update(tensors) < 0.2
    assert parallel.run(prompt(1)).matches(right)


def test_a_version_that_does_not_fit_changes_nothing(parallel, trained, node, weights, right):
    tensors = trained()[1]
    connect(parallel, weights.name, node.address)
    good = weights.publish(tensors)
    update(parallel, good)
    other = {name: tensor + 1 for name, tensor in tensors.items()}
    wrong = {
        r"layers.1.self_attn.qkv_proj.weight would get": {KEYS: None},
        r"model.norm.weight would get 0 of": {"model.norm.weight": None},
        rf"'{KEYS}', of float32 and shape \(48, 128\), does not fit": {KEYS: torch.ones(48, 128)},
        rf"'{KEYS}' has the shape \(96, 128\), .* takes \(64, 128\)": {KEYS: torch.ones(96, 128)},
        rf"'{KEYS}', of float64 .* cast is off": {KEYS: other[KEYS].double()},
        r"'value_head.weight', .* does not fit": {"value_head.weight": torch.ones(1, 128)},
    }
    for message, changes in wrong.items():
        given = {name: each for name, each in (other | changes).items() if each is not None}
        with pytest.raises(EngineError, match=f"no weight has changed: .*{message}"):
            update(parallel, weights.publish(given))
    for version, message in (99, "version 99"), (None, "must be like"), ("7", "whole number"):
        with pytest.raises(EngineError, match=f"no weight has changed: .*{message}"):
            update(parallel, version)
    assert parallel.run_alone(prompt(1)).matches(right) and label_of(parallel) == str(good)

    connect(parallel, weights.name, node.address, check=False)
    update(parallel, weights.publish(other))
    assert not parallel.run(prompt(1)).matches(right)
    connect(parallel, weights.name, node.address, cast=True)
    update(parallel, weights.publish({name: each.double() for name, each in tensors.items()}))
    assert parallel.run(prompt(1)).matches(right)


def test_wrong_calls_name_their_cause(parallel, node):
    parallel.call(lambda llm: llm.shutdown_weight_transfer_engine())
    with pytest.raises(EngineError, match="call init_weight_transfer_engine before"):
        update(parallel, 1)
    with pytest.raises(EngineError, match="call start_weight_update before"):
        parallel.call(lambda llm: llm.update_weights({"update_info": {"version": 1}}))
    with pytest.raises(EngineError, match="init_info must name the model"):
        parallel.call(lambda llm: llm.init_weight_transfer_engine({"init_info": {}}))
    for options, message in ({"delta": True}, "delta"), ({"cast": 1}, "cast must be true or"):
        with pytest.raises(EngineError, match=f"Error: .*{message}"):
            connect(parallel, "policy", node.address, **options)


def watch_next_load(worker, after_each):
    """Fetch tensors one by one, and call `after_each(name, tensor)` once the model has each."""
    from tensortier.vllm import _fetching

    _fetching.BATCH_BYTES = 1
    model = worker.get_model()
    load_weights = model.load_weights

    def watch(tensors):
        for name, tensor in tensors:
            yield name, tensor
            if not tensor.is_meta:
                vars(model).pop("load_weights", None)
                after_each(name, tensor)

    model.load_weights = lambda tensors: load_weights(watch(tensors))


def test_a_worker_that_is_called_directly_holds_few_tensors_at_once(
    model, parallel, trained, node, weights, right
):
    def most_held(worker, version):
        given, counts = [], []

        def count(name, tensor):
            given.append(weakref.ref(tensor))
            counts.append(sum(each() is not None for each in given))

        watch_next_load(worker, count)
        worker.start_weight_update()
        worker.update_weights({"version": version})
        worker.finish_weight_update()
        return max(counts)

    connect(parallel, weights.name, node.address)
    update(parallel, weights.publish(load_file(model() / "model.safetensors")))
    version = weights.publish(trained()[1])
    held = parallel.call(lambda llm: llm.collective_rpc(most_held, args=(version,)))
    # The model has 21 tensors, and its largest fused layer waits for three.
    assert max(held) <= 4 and parallel.run_alone(prompt(1)).matches(right)


def test_an_update_that_loses_its_node_says_so_and_can_be_repeated(
    model, trained, start, node, weights, right
):
    def end_node_in_a_fused_layer(name, tensor):
        if name == KEYS:
            os.kill(process, signal.SIGKILL)

    engine = start(model(), **BACKEND)
    with Node("--dram", "16MiB") as lost, Weights("policy", address=lost.address) as first:
        first.publish(trained()[1], 3)
        connect(engine, "policy", lost.address, timeout=2)
        process = lost.process.pid
        arguments = (end_node_in_a_fused_layer,)
        engine.call(lambda llm: llm.collective_rpc(watch_next_load, args=arguments))
        with pytest.raises(EngineError, match="version 3 is partly loaded"):
            update(engine, 3)
    assert label_of(engine) == "3-incomplete" and not engine.run(prompt(1)).matches(right)
    connect(engine, weights.name, node.address)
    update(engine, weights.publish(trained()[1], 3))
    assert engine.run(prompt(1)).matches(right)

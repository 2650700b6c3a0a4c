"""Engines share blocks exactly when they would compute the same ones."""

import shutil

import pytest
from engines import connector
from models import prompt, save_adapter, save_model
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest

from tensortier import Client

WHOLE = 256


@pytest.fixture
def config(node, namespace):
    return connector(node.address, namespace=namespace)


def test_other_settings_with_pages_of_one_size_share_nothing(model, start, config):
    rotary = {"rope_parameters": {"rope_type": "default", "rope_theta": 5000.0}}
    tagged = config["kv_connector_extra_config"] | {"tag": "experiment"}
    others = [
        {},
        {"dtype": "float16"},
        {"dtype": "bfloat16"},
        {"hf_overrides": rotary},
        {"kv_transfer_config": config | {"kv_connector_extra_config": tagged}},
    ]
    engines = [
        start(model(), wait=False, **{"kv_transfer_config": config} | each) for each in others
    ]
    for engine in engines:
        engine.receive()
        assert [engine.run_alone(prompt(1)).cached for _ in range(2)] == [0, WHOLE]


def test_a_checkpoint_that_is_rewritten_gets_new_keys(model, start, config, tmp_path):
    shutil.copytree(model(), tmp_path, dirs_exist_ok=True)
    before = start(tmp_path, kv_transfer_config=config).run(prompt(1))
    threads = {"OMP_NUM_THREADS": "2"}
    assert start(tmp_path, threads, kv_transfer_config=config).run(prompt(1)).cached == WHOLE
    # On a CPU, this weight ends up inside a kernel library.
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"][3, 5] += 1
    save_file(weights, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    after = start(tmp_path, kv_transfer_config=config).run(prompt(1))
    assert after.cached == 0 and not after.matches(before)


def train(model, factor=2):
    model.model.layers[0].input_layernorm.weight.data[:64] *= factor


def train_in_process(llm):
    """As a trainer in the engine's own process does, with no call through the engine."""
    train(llm.llm_engine.model_executor.driver_worker.get_model())


UPDATES = {
    "call, then reset": lambda llm: (llm.apply_model(train), llm.reset_prefix_cache()),
    "reset, then call": lambda llm: (llm.reset_prefix_cache(), llm.apply_model(train)),
    "write, then reset": lambda llm: (train_in_process(llm), llm.reset_prefix_cache()),
    "reset, then write": lambda llm: (llm.reset_prefix_cache(), train_in_process(llm)),
}


def test_an_rl_step_gets_new_keys_which_all_engines_with_those_weights_share(model, start, config):
    first = start(model(), wait=False, kv_transfer_config=config)
    second = start(model(), wait=False, kv_transfer_config=config)
    plain = start(model(), enable_prefix_caching=False)
    first.receive()
    second.receive()
    first.run(prompt(1))
    for name, update in UPDATES.items():
        for engine in first, second, plain:
            engine.call(update)
        right = plain.run(prompt(1))
        outputs = [engine.run(prompt(1)) for engine in (first, second)]
        assert [each.cached for each in outputs] == [0, WHOLE], name
        assert all(each.matches(right) for each in outputs), name
    assert first.count("tensortier_weight_changes") == len(UPDATES)
    first.call(lambda llm: llm.llm_engine.set_weight_version("step 5"))
    assert first.run_alone(prompt(1)).cached == 0


def test_a_weights_id_stands_for_the_digest_until_the_weights_change(start, config, tmp_path):
    config["kv_connector_extra_config"]["weights_id"] = "release 3"
    for seed in 0, 1:
        save_model("llama", tmp_path, seed)
        engine = start(tmp_path, kv_transfer_config=config)
        assert engine.run(prompt(1)).cached == seed * WHOLE
    engine.call(lambda llm: llm.apply_model(train))
    assert engine.run_alone(prompt(1)).cached == 0


def test_reloaded_weights_get_new_keys(model, start, config, tmp_path):
    save_model("llama", tmp_path, seed=1)
    engine = start(model(), kv_transfer_config=config)
    engine.run(prompt(1))
    engine.call(
        lambda llm: llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path)})
    )
    outputs = [engine.run_alone(prompt(1)) for _ in range(2)]
    right = start(tmp_path).run(prompt(1))
    assert [each.cached for each in outputs] == [0, WHOLE]
    assert all(each.matches(right) for each in outputs)


def test_a_reset_of_the_connector_after_an_update_leaves_the_others_cache(model, start, config):
    engine = start(model(), kv_transfer_config=config)
    engine.run(prompt(1))
    for factor, cached in (2, 0), (0.5, WHOLE), (2, WHOLE):
        engine.call(lambda llm, factor=factor: llm.apply_model(lambda model: train(model, factor)))
        engine.forget(reset_connector=True)
        assert engine.run(prompt(1)).cached == cached


def test_kv_that_mixes_two_versions_is_not_saved(model, start, config, node, namespace):
    engine = start(model(), kv_transfer_config=config)
    engine.run(prompt(1, 100))
    engine.add("running", prompt(2, 100), max_tokens=100)
    engine.step()
    engine.call(lambda llm: llm.apply_model(train))
    with Client(node.address, namespace) as store:
        store.clear()
        engine.finish()
        assert engine.run(prompt(1)).cached == 96
        assert store.list_keys() == []
        engine.run(prompt(3))
        assert len(store.list_keys()) == 8
    assert "until it is reset" in engine.log()
    engine.forget()
    engine.run(prompt(1, 100))
    engine.run(prompt(1))
    assert engine.run_alone(prompt(1)).cached == WHOLE


def test_a_pause_that_clears_the_caches_leaves_the_store(model, start, config, cold):
    def pause_and_resume(llm):
        # `sleep` does this before it frees the GPU's memory.
        core = llm.llm_engine.engine_core.engine_core
        core.pause_scheduler(clear_cache=True)
        core.resume_scheduler()

    engine = start(model(), kv_transfer_config=config)
    engine.run(prompt(1), max_tokens=1, settle=False)
    engine.call(pause_and_resume)
    hit = engine.run(prompt(1))
    assert hit.matches(cold.run(prompt(1)))
    assert engine.count("external_prefix_cache_hits") == WHOLE


def test_an_adapter_is_keyed_by_what_the_worker_has_loaded(model, start, config, tmp_path):
    def adapter(number, name="adapter", **options):
        return LoRARequest(name, number, str(tmp_path / name), **options)

    save_adapter(tmp_path / "adapter", seed=1)
    save_adapter(tmp_path / "other", seed=2)
    settings = {"enable_lora": True, "max_lora_rank": 8, "kv_transfer_config": config}
    engine = start(model(), **settings)
    base = engine.run(prompt(1))
    old = engine.run_alone(prompt(1), lora=adapter(1))
    assert old.cached == 0 and not old.matches(base)

    # The worker still has the old adapter, whatever its files say now.
    save_adapter(tmp_path / "adapter", seed=3)
    hit = engine.run_alone(prompt(1), lora=adapter(1))
    assert hit.cached == WHOLE and hit.matches(old)
    assert engine.run(prompt(2), lora=adapter(1)).cached == 0

    # With room for one adapter, it reads the files again once another has been used.
    engine.run(prompt(3), lora=adapter(2, "other"))
    engine.run(prompt(2, 400), lora=adapter(1))
    fresh = start(model(), **settings)
    assert fresh.run(prompt(2, 400), lora=adapter(7)).cached == 0
    new = fresh.run(prompt(1), lora=adapter(7))
    assert new.cached == 0 and not new.matches(old)
    hit = engine.run_alone(prompt(1), lora=adapter(1))
    assert hit.cached == WHOLE and hit.matches(new)

    save_adapter(tmp_path / "adapter", seed=4)
    engine.forget()
    assert engine.run(prompt(1), lora=adapter(1, load_inplace=True)).cached == 0


def test_an_engine_with_adapters_gives_no_wrong_kv_to_the_base_model(
    model, start, config, cold, tmp_path
):
    save_adapter(tmp_path, seed=1)
    engine = start(model(), enable_lora=True, max_lora_rank=8, kv_transfer_config=config)
    engine.run_all([prompt(1), prompt(2)], lora=[LoRARequest("adapter", 1, str(tmp_path)), None])
    other = start(model(), kv_transfer_config=config)
    assert other.run(prompt(2)).matches(cold.run(prompt(2)))
    assert engine.run_alone(prompt(2)).cached == WHOLE

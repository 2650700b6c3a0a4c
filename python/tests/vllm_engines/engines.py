"""Runs vLLM engines, each in a process of its own, and compares their outputs."""

import contextlib
import json
import multiprocessing
import os
import signal
import traceback
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import pytest

BLOCK = 32
# A busy machine must not turn a hit into a miss.
LONG_WAITS = {"timeout": 60, "lookup_deadline": 60}
DEFAULTS = {
    "dtype": "float32",
    "block_size": BLOCK,
    "max_model_len": 768,
    "enforce_eager": True,
    "enable_prefix_caching": True,
    "skip_tokenizer_init": True,
    "kv_cache_memory_bytes": 32 << 20,
    "gpu_memory_utilization": 0.1,
    "disable_log_stats": False,
}

# Importing vLLM takes ten seconds, so each engine is forked from a process that has done it once.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker", "vllm.model_executor.models.llama"]
)


class Output(NamedTuple):
    tokens: list
    logprobs: list
    cached: int
    finish: str
    transfer_params: dict | None

    def matches(self, cold):
        """Log-probabilities show wrong KV that happens to give the same tokens."""
        is_same = (self.tokens, self.finish) == (cold.tokens, cold.finish)
        return is_same and self.logprobs == pytest.approx(cold.logprobs, abs=1e-3)


def read_output(result):
    [completion] = result.outputs
    tokens = list(completion.token_ids)
    logprobs = [
        each[token].logprob for token, each in zip(tokens, completion.logprobs, strict=True)
    ]
    finish = completion.finish_reason
    return Output(tokens, logprobs, result.num_cached_tokens, finish, result.kv_transfer_params)


def sampling(**options):
    from vllm import SamplingParams

    defaults = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    return SamplingParams(**defaults | options)


def connector(address, role="kv_both", **options):
    """Return a `kv_transfer_config`."""
    return {
        "kv_connector": "Connector",
        "kv_connector_module_path": "tensortier.vllm",
        "kv_role": role,
        "kv_connector_extra_config": LONG_WAITS | {"address": address, **options},
    }


def scheduler(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def add_request(llm, name, tokens, **options):
    """Queue a request without a step, and wait for its lookup."""
    hints = options.pop("hints", {})
    given = {"prompt_token_ids": tokens}
    connector = scheduler(llm).connector._scheduler
    # After a reset, the lookup would otherwise wait for the first step to read the weights.
    connector._refresh_identity()
    request_id = llm.llm_engine.add_request(name, given, sampling(**options), **hints)
    connector._requests[request_id].lookup.wait(60)


def finish_requests(llm):
    """Step until the engine is idle, and return the output of each request that has ended.

    `LLM.generate` stops with its last request, where a server would go on until its saves end.
    """
    outputs = {}
    while scheduler(llm).has_requests():
        done = (each for each in llm.llm_engine.step() if each.finished)
        outputs |= {each.request_id: read_output(each) for each in done}
    return outputs


def zero_kv_cache(worker):
    """A block that was never loaded could otherwise still hold the right bytes."""
    import torch

    with torch.inference_mode():
        for layer in worker.model_runner.kv_caches:
            for part in layer if isinstance(layer, list | tuple) else [layer]:
                part.zero_()


def prepare_stage(worker):
    """An eager CPU engine skips the warm-up that gives later pipeline stages their inputs."""
    runner = worker.model_runner
    runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
        runner.max_num_tokens, runner.model_config.dtype, runner.device
    )


def end_steps_at_mamba_checkpoints():
    """The CPU's Mamba kernel fails when it is asked for a state from the middle of a step."""
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    del MambaMixer2.get_kv_cache_spec


def schedule_asynchronously():
    """The CPU platform turns asynchronous scheduling off, which is the default on a GPU."""
    from vllm.platforms import current_platform

    platform = type(current_platform)
    check = platform.check_and_update_config

    def check_and_restore(config):
        check(config)
        config.scheduler_config.async_scheduling = True

    platform.check_and_update_config = staticmethod(check_and_restore)


def _start(settings):
    from vllm import LLM, ModelRegistry

    settings.pop("prepare", lambda: None)()
    # vLLM would inspect the model's class in a new process, which imports everything again.
    [name] = json.loads(Path(settings["model"], "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    llm = LLM(**settings)
    if settings.get("pipeline_parallel_size", 1) > 1:
        llm.collective_rpc(prepare_stage)
    return llm


def _serve(channel, log, environment):
    """Run each function that arrives on the result of the first, and send back the results."""
    os.setsid()
    os.environ.update(environment)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    llm = None
    with contextlib.suppress(EOFError):
        while True:
            function = cloudpickle.loads(channel.recv_bytes())
            try:
                result = function(llm)
            except Exception:
                channel.send((False, traceback.format_exc()))
                continue
            if llm is None:
                llm, result = result, None
            channel.send((True, result))
    if hasattr(llm, "llm_engine"):
        llm.llm_engine.engine_core.shutdown()
    # An orderly exit would take a second.
    os._exit(0)


class EngineError(Exception):
    pass


class Process(contextlib.AbstractContextManager):
    """A process that runs functions on the object that the first of them returns."""

    def __init__(self, log, environment=()):
        self.log = log.read_text
        self._channel, theirs = PROCESSES.Pipe()
        self._process = PROCESSES.Process(target=_serve, args=(theirs, log, dict(environment)))
        self._process.start()
        theirs.close()

    def send(self, function):
        self._channel.send_bytes(cloudpickle.dumps(function))

    def receive(self):
        assert self._channel.poll(240), self.log()[-3000:]
        is_ok, result = self._channel.recv()
        if not is_ok:
            raise EngineError(f"{result}\n{self.log()[-3000:]}")
        return result

    def call(self, function):
        self.send(function)
        return self.receive()

    def __exit__(self, *_):
        self._channel.close()
        self._process.join(20)
        # The group has the workers of a parallel engine.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


class Engine(Process):
    """An offline `LLM`. The setting `prepare` is a function that runs before it is built."""

    def begin_start(self, model, **settings):
        settings = DEFAULTS | {"model": str(model)} | settings
        self.send(lambda _: _start(settings))

    def start(self, model, **settings):
        self.begin_start(model, **settings)
        self.receive()
        return self

    def run_all(self, prompts, *, lora=None, settle=True, **options):
        """Generate, and unless told otherwise, wait for the saves that this has started."""
        given = [each if isinstance(each, dict) else {"prompt_token_ids": each} for each in prompts]

        def generate(llm):
            results = llm.generate(given, sampling(**options), lora_request=lora, use_tqdm=False)
            if settle:
                finish_requests(llm)
            return list(map(read_output, results))

        return self.call(generate)

    def add(self, name, tokens, **options):
        self.call(lambda llm: add_request(llm, name, tokens, **options))

    def step(self):
        self.call(lambda llm: llm.llm_engine.step() and None)

    def finish(self):
        return self.call(finish_requests)

    def run(self, prompt, **options):
        return self.run_all([prompt], **options)[0]

    def forget(self, reset_connector=False):
        """Empty the engine's own cache."""
        assert self.call(lambda llm: llm.reset_prefix_cache(reset_connector=reset_connector))
        self.call(lambda llm: llm.collective_rpc(zero_kv_cache))

    def run_alone(self, prompt, **options):
        """Generate with no help from the engine's own cache."""
        self.forget()
        return self.run(prompt, **options)

    def count(self, name):
        """Return the value of the metric `vllm:NAME`."""
        return self.call(
            lambda llm: sum(each.value for each in llm.get_metrics() if each.name == f"vllm:{name}")
        )

    def used_blocks(self):
        def used(llm):
            pool = scheduler(llm).kv_cache_manager.block_pool
            return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

        return self.call(used)

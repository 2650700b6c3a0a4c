"""The manual's `vllm serve` lines, with a real model, over HTTP."""

import json
import os
import re
import shlex
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from manual import DEFAULT_ADDRESS, ROOT, examples
from nodes import DIE_WITH_PARENT, Node, eventually, free_address, http_get
from safetensors.torch import load_file

from tensortier.weights import Weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_FLAGS = (
    "--dtype=float32 --enforce-eager --max-model-len=1024 --kv-cache-memory-bytes=128M "
    "--gpu-memory-utilization=0.1 --enable-prompt-tokens-details"
)


def serve_flags(page):
    """Return what follows the model's name in the page's first `vllm serve`."""
    script = next(code for code in examples(page, "sh") if "vllm serve" in code)
    words = shlex.split(script.replace("\\\n", " "), comments=True)
    return words[words.index("vllm") + 3 :]


def post(address, route, body=None):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://{address}{route}", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.loads(response.read() or "null")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    assert serve_flags("README.md") == serve_flags("docs/vllm.md")
    address = free_address()
    host, port = address.split(":")
    command = [Path(sys.executable).with_name("vllm"), "serve", MODEL]
    command += [*serve_flags("README.md"), *CPU_FLAGS.split(), f"--host={host}", f"--port={port}"]
    command += serve_flags("docs/vllm-weights.md")
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    log = tmp_path_factory.mktemp("server") / "log"
    with Node("--dram", "256MiB", listen=DEFAULT_ADDRESS), log.open("w") as output:
        streams = {"stdout": output, "stderr": output}
        process = subprocess.Popen([*DIE_WITH_PARENT, *command], env=environment, **streams)

        def is_ready():
            assert process.poll() is None, log.read_text()[-3000:]
            return http_get(f"http://{address}/health")[0] == 200

        try:
            eventually(is_ready, seconds=280)
            yield address
        finally:
            process.terminate()
            process.wait(60)


def complete(server):
    """Return how many tokens of a long prompt were cached, and the answer's log-probabilities."""
    text = " ".join(f"Crate {number} holds {number * 7 % 13} apples." for number in range(28))
    request = {"prompt": text, "max_tokens": 6, "temperature": 0, "logprobs": 0}
    answer = post(server, "/v1/completions", request)
    cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    return cached, answer["choices"][0]["logprobs"]["token_logprobs"]


def test_a_conversation_hits_after_a_pause_and_the_metrics_say_so(server):
    cold = complete(server)
    post(server, "/pause?mode=wait&clear_cache=true")
    post(server, "/resume")
    assert cold[0] == 0 and complete(server) == (256, pytest.approx(cold[1], abs=1e-3))

    metrics = http_get(f"http://{server}/metrics")[1]
    values = dict(re.findall(r"^vllm:tensortier_(\w+)\{engine=[^}]*\} (\S+)$", metrics, re.M))
    assert float(values["loaded_bytes_total"]) == float(values["saved_bytes_total"]) == 256 * 46080
    assert float(values["lookup_seconds_count"]) == 2
    exported = set(re.findall(r"^# TYPE (vllm:tensortier_\w+) ", metrics, re.M))
    documented = set(re.findall(r"vllm:tensortier_\w+", (ROOT / "docs/vllm.md").read_text()))
    assert {name for name in exported if not name.endswith("_created")} == documented


def test_the_server_takes_new_weights_and_then_its_checkpoint_again(server):
    def update(tensors):
        version = weights.publish(tensors)
        post(server, "/start_weight_update")
        post(server, "/update_weights", {"update_info": {"version": version}})
        post(server, "/finish_weight_update", {})
        label = json.loads(http_get(f"http://{server}/weight_info")[1])
        assert label == {"weight_version": str(version)}
        return complete(server)

    _, before = complete(server)
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    name = "model.layers.0.self_attn.v_proj.weight"
    with Node("--dram", "1GiB") as node, Weights("policy", address=node.address) as weights:
        info = {"name": "policy", "address": node.address, "cast": True, "timeout": 60}
        post(server, "/init_weight_transfer_engine", {"init_info": info})
        cached, changed = update(tensors | {name: -tensors[name]})
        assert cached == 0 and changed != pytest.approx(before, abs=1e-3)
        assert update(tensors) == (0, pytest.approx(before, abs=1e-3))

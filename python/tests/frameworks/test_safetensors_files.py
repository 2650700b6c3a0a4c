"""`tensortier weights` reads and writes the files of torch, safetensors and transformers."""

import torch
from commands import report, run
from safetensors.torch import load_file, save_file, save_model
from transformers import AutoModelForCausalLM, LlamaConfig

from tensortier.weights import Weights

DTYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float4_e2m1fn_x2 float8_e4m3fn
float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float16 bfloat16 float32
float64 complex64"""


def described(tensors):
    return {
        name: (it.dtype, it.shape, it.view(torch.uint8).tolist()) for name, it in tensors.items()
    }


def tied_model():
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def test_every_dtype_keeps_its_name_shape_and_bytes(own_node, tmp_path):
    def of_each_dtype(limit):
        dtypes = {name: getattr(torch, name) for name in DTYPES.split()}
        return {
            name: torch.randint(limit, (3, 5 * dtype.itemsize), dtype=torch.uint8).view(dtype)
            for name, dtype in dtypes.items()
        }

    tensors, targets = of_each_dtype(2), of_each_dtype(1)
    save_file(tensors, tmp_path / "pushed")
    run(own_node, "weights", "push", "m", tmp_path / "pushed")
    with Weights("m", address=own_node.address) as weights:
        weights.load_into(targets)
        weights.publish(targets)
    run(own_node, "weights", "pull", "m", "-o", tmp_path / "pulled", "--version", 2)
    assert described(load_file(tmp_path / "pulled")) == described(tensors)


def test_transformers_loads_a_published_model_with_tied_tensors(own_node, tmp_path):
    model = tied_model()
    with Weights("m", address=own_node.address) as weights:
        weights.publish(model.state_dict())
    model.config.save_pretrained(tmp_path)
    run(own_node, "weights", "pull", "m", "-o", tmp_path / "model.safetensors")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert described(loaded.state_dict()) == described(model.state_dict())
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    tied_model().load_state_dict(load_file(tmp_path / "model.safetensors"), strict=True)


def test_a_sharded_checkpoint_of_transformers_loads_into_a_model(own_node, tmp_path):
    model, other = tied_model(), tied_model()
    model.save_pretrained(tmp_path, max_shard_size="16KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    run(own_node, "weights", "push", "m", tmp_path)
    with Weights("m", address=own_node.address) as weights:
        weights.load_into({name: it.data for name, it in other.named_parameters()})
    assert described(other.state_dict()) == described(model.state_dict())


def test_the_ties_that_save_model_records_are_kept(own_node, tmp_path):
    model, other = tied_model(), tied_model()
    save_model(model, tmp_path / "pushed")
    pushed = report(own_node, "weights", "push", "m", tmp_path / "pushed")
    assert pushed["tensors"] == len(model.state_dict())
    with Weights("m", address=own_node.address) as weights:
        weights.load_into(other.state_dict())
    [version] = report(own_node, "weights", "ls")["models"][0]["versions"]
    assert version["bytes"] == sum(it.nbytes for it in model.parameters())
    assert described(other.state_dict()) == described(model.state_dict())

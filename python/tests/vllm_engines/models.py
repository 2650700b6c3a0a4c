"""Tiny models of each kind, with seeded random weights."""

import json
import random

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 512
IMAGE_TOKEN = 3
IMAGE_SIZE = 112
# Large weights make the output depend strongly on every cached byte.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOW = 100


def _config(name, **changes):
    return getattr(transformers, f"{name}Config")(**SIZES | changes)


def _llava():
    vision = transformers.CLIPVisionConfig(
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=IMAGE_SIZE,
        patch_size=14,
    )
    text = _config("Llama", architectures=["LlamaForCausalLM"])
    return transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=IMAGE_TOKEN
    )


CONFIGS = {
    "llama": lambda: _config("Llama"),
    "window": lambda: _config("Mistral", sliding_window=WINDOW),
    "window hybrid": lambda: _config(
        "Gemma3Text",
        head_dim=32,
        num_hidden_layers=3,
        sliding_window=WINDOW,
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
    ),
    "mla": lambda: _config(
        "DeepseekV3",
        num_key_value_heads=4,
        first_k_dense_replace=2,
        q_lora_rank=64,
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        qk_nope_head_dim=64,
        v_head_dim=64,
    ),
    "mamba hybrid": lambda: _config(
        "GraniteMoeHybrid",
        num_hidden_layers=3,
        layer_types=["mamba", "attention", "mamba"],
        num_local_experts=0,
        shared_intermediate_size=128,
        mamba_n_heads=4,
        mamba_d_head=64,
        mamba_d_state=16,
        mamba_chunk_size=32,
    ),
    "experts": lambda: _config("Mixtral", num_local_experts=4, num_experts_per_tok=2),
    "images": _llava,
}


def _save_image_processor(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {f"w{number}": number for number in range(VOCABULARY) if number != IMAGE_TOKEN}
    tokenizer = Tokenizer(models.WordLevel(words | {"<image>": IMAGE_TOKEN}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, extra_special_tokens={"image_token": "<image>"}
    )
    square = {"height": IMAGE_SIZE, "width": IMAGE_SIZE}
    images = transformers.CLIPImageProcessor(size={"shortest_edge": IMAGE_SIZE}, crop_size=square)
    transformers.LlavaProcessor(
        images, wrapped, 14, "default", num_additional_image_tokens=1
    ).save_pretrained(folder)


def save_model(kind, folder, seed=0):
    torch.manual_seed(seed)
    if kind != "images":
        transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()).save_pretrained(folder)
        return
    transformers.LlavaForConditionalGeneration(CONFIGS[kind]()).save_pretrained(folder)
    _save_image_processor(folder)
    # vLLM reads the names that published checkpoints have.
    weights = load_file(folder / "model.safetensors")
    renamed = {
        name.replace("vision_tower.", "vision_tower.vision_model."): each.clone()
        for name, each in weights.items()
    }
    save_file(renamed, folder / "model.safetensors")


def save_eagle_draft(folder):
    """Write a random EAGLE draft of one layer for "llama"."""
    torch.manual_seed(1)
    config = _config("Llama", num_hidden_layers=1, architectures=["LlamaForCausalLM"])
    weights = transformers.LlamaModel(config).state_dict()
    kept = {name: each for name, each in weights.items() if "attn" in name or "mlp" in name}
    kept["layers.0.post_attention_layernorm.weight"] = torch.ones(128)
    save_file(kept | {"fc.weight": 0.1 * torch.randn(128, 256)}, folder / "model.safetensors")
    config.save_pretrained(folder)


def save_adapter(folder, seed):
    """Write a random LoRA adapter for the keys and values of "llama"."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {"A": (8, 128), "B": (64, 8)}
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.{part}.lora_{side}.weight": 0.2
        * torch.randn(shape, generator=generator)
        for layer in range(SIZES["num_hidden_layers"])
        for part in ("k_proj", "v_proj")
        for side, shape in shapes.items()
    }
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["k_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def prompt(seed, length=270):
    """Return token ids. Prompts of one seed are prefixes of each other."""
    generator = random.Random(seed)
    return [generator.randrange(10, VOCABULARY) for _ in range(length)]

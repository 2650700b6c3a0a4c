"""Compute a prompt's KV cache in one process, and continue from it in another.

    tensortier serve &
    python examples/kv_reuse.py

It needs torch and transformers, and downloads a model of 270 MB.
"""

import argparse
import hashlib
import multiprocessing
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from tensortier import Client

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 2000
BLOCK_TOKENS = 64
NEW_TOKENS = 24
# The last token is always computed, since the answer comes from its logits.
BLOCKS = (PROMPT_TOKENS - 1) // BLOCK_TOKENS


def make_prompt(tokenizer: Any) -> list[int]:
    """Return a prompt of exactly `PROMPT_TOKENS` tokens."""
    log = " ".join(f"On day {day} the ship sailed {day * 7 % 90 + 10} miles." for day in range(200))
    ending = tokenizer.encode("\nTo sum up the voyage in words, the captain wrote:")
    return [*tokenizer.encode(log)[: PROMPT_TOKENS - len(ending)], *ending]


def block_keys(prompt: list[int]) -> list[str]:
    """Return each block's key: a hash of the model and of every token up to the block's end."""
    ends = range(BLOCK_TOKENS, BLOCKS * BLOCK_TOKENS + 1, BLOCK_TOKENS)
    return [hashlib.sha256(repr((MODEL, prompt[:end])).encode()).hexdigest() for end in ends]


def restore(client: Client, keys: list[str], model: Any) -> Any:
    """Return a transformers cache with as many leading blocks as the store has."""
    config = model.config
    cache = DynamicCache()
    count = client.match_prefix(keys, pin_ttl=60)
    if count:
        layers = config.num_hidden_layers
        heads = config.num_key_value_heads
        kv = torch.empty(layers, 2, 1, heads, count * BLOCK_TOKENS, config.head_dim)
        # Each block is read straight into its strided slice of `kv`, with no further copy.
        statuses = client.batch_get_into(keys[:count], kv.split(BLOCK_TOKENS, dim=-2))
        client.batch_unpin(keys[:count])
        if all(statuses):
            for index, layer in enumerate(kv):
                cache.update(layer[0], layer[1], index)
    return cache


def store(client: Client, keys: list[str], cache: Any) -> None:
    """Put the KV of each whole block of the prompt in the store."""
    kv = torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])
    client.batch_put(keys, kv.split(BLOCK_TOKENS, dim=-2)[:BLOCKS])


def answer(address: str | None, fresh: bool) -> tuple[list[int], int]:
    """Return the greedy continuation, and how many tokens came from the store."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt = make_prompt(tokenizer)
    keys = block_keys(prompt)

    def step(tokens: list[int], cache: Any) -> int:
        output = model(torch.tensor([tokens]), past_key_values=cache, logits_to_keep=1)
        return int(output.logits[0, -1].argmax())

    with Client(address, "kv-reuse-example", kind="cache") as client, torch.inference_mode():
        if fresh:
            client.clear()
        step(prompt[:8], DynamicCache())  # so that neither time includes the warm-up
        start = time.perf_counter()
        cache = restore(client, keys, model)
        restored = cache.get_seq_length()
        tokens = [step(prompt[restored:], cache)]
        seconds = time.perf_counter() - start
        if not restored:
            store(client, keys, cache)
        while len(tokens) < NEW_TOKENS:
            tokens.append(step(tokens[-1:], cache))
    print(f"first token after {seconds:.3f} s, with {restored} of {len(prompt)} tokens restored")
    print(f"  {tokenizer.decode(tokens)!r}", flush=True)
    return tokens, restored


def main() -> None:
    parser = argparse.ArgumentParser(description="Reuse a KV cache across processes.")
    parser.add_argument("--address", help="default: TENSORTIER_ADDRESS, else 127.0.0.1:7400")
    address = parser.parse_args().address
    computed, _ = answer(address, fresh=True)
    with multiprocessing.get_context("spawn").Pool(1) as other_process:
        reused, restored = other_process.apply(answer, (address, False))
    if restored != BLOCKS * BLOCK_TOKENS or reused != computed:
        sys.exit("the second process did not repeat the first from stored blocks")
    print("the outputs are identical")


if __name__ == "__main__":
    main()

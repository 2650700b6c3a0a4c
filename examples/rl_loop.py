"""An RL loop: weights go from a sharded trainer to samplers, and samples come back.

    tensortier serve --dram 4GiB &
    python examples/rl_loop.py

Two trainer ranks hold the model under FSDP, and publish it after each step. Two sampler ranks hold
it under tensor parallelism, and load their own shards; over a network, only the changes move.
Their samples return through TransferQueue. The reward is the share of tokens that are digits.

It needs torch, transformers, Ray and TransferQueue, and downloads a model of 270 MB.
"""

import argparse
import tempfile
import uuid
import zlib
from typing import Any

import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import TensorDict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tensortier.transfer_queue  # noqa: F401
from tensortier.weights import Weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The answer is"
RANKS = 2
SAMPLES = 8
NEW_TOKENS = 4


def join_ranks(rank: int, meeting_file: str) -> Any:
    """Connect to TransferQueue and to the other rank of the same role, and return their mesh."""
    tq.init()
    torch.distributed.init_process_group(
        "gloo", f"file://{meeting_file}", rank=rank, world_size=RANKS
    )
    return init_device_mesh("cpu", (RANKS,))


def checksum(model: Any) -> str:
    """Return a checksum of the whole model, however it is sharded. All ranks must call it."""
    crc = 0
    for _, tensor in sorted(model.state_dict().items()):
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        crc = zlib.crc32(whole.contiguous().numpy(), crc)
    return f"{crc:08x}"


class Trainer:
    """One rank of the trainer. It has half of the rows of every tensor."""

    def __init__(self, rank: int, meeting_file: str, weights: Weights) -> None:
        self.rank, self.weights = rank, weights
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        # Training only the last layer keeps a step short on a CPU.
        self.model.requires_grad_(False)
        last_layer = self.model.model.layers[-1].requires_grad_(True)
        mesh = join_ranks(rank, meeting_file)
        for module in *self.model.model.layers, self.model:
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.Adam(last_layer.parameters(), lr=1e-3)

    def publish(self, version: int) -> str:
        # Each rank stores its own shards, and the version appears once both have.
        self.weights.publish(self.model.state_dict(), version)
        return checksum(self.model)

    def train(self, keys: list[str]) -> tuple[int, float, float]:
        """Take a step. Return the samples' version and reward, and how off-policy they are."""
        batch = tq.kv_batch_get(keys[self.rank :: RANKS], "train")
        tokens, sampled = (torch.stack(batch[name].unbind()) for name in ("tokens", "logprobs"))
        logits = self.model(tokens[:, :-1], logits_to_keep=NEW_TOKENS).logits
        logprobs = logits.log_softmax(-1).gather(-1, tokens[:, -NEW_TOKENS:, None])[..., 0]
        (-(batch["advantage"] * logprobs.sum(-1)).mean()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        gap = (logprobs.detach() - sampled).abs().max()
        return int(batch["version"].min()), float(batch["reward"].mean()), float(gap)


class Sampler:
    """One rank of the sampler. It has half of each MLP, by rows or by columns, and all the rest."""

    def __init__(self, rank: int, meeting_file: str, weights: Weights) -> None:
        self.rank, self.weights = rank, weights
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        # The sampler reads no checkpoint. Its weights are random until it loads the first version.
        config = AutoConfig.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        self.version: int | None = None
        mesh = join_ranks(rank, meeting_file)
        plan = dict.fromkeys(["gate_proj", "up_proj"], ColwiseParallel())
        plan["down_proj"] = RowwiseParallel()
        for layer in self.model.model.layers:
            parallelize_module(layer.mlp, mesh, plan, src_data_rank=None)

    def follow(self) -> str:
        """Wait for a newer version, and load it."""
        # Both ranks must load the same version, whatever is published meanwhile.
        newest = [self.weights.wait(newer_than=self.version, timeout=300)]
        torch.distributed.broadcast_object_list(newest, src=0)
        self.version = self.weights.load_into(self.model.state_dict(), newest[0], have=self.version)
        return checksum(self.model)

    def sample(self) -> list[str]:
        """Put samples in TransferQueue, and return their keys."""
        torch.manual_seed(self.version)  # The ranks must draw the same tokens.
        prompts = self.tokenizer([PROMPT] * SAMPLES, return_tensors="pt")
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        output = self.model.generate(
            **prompts, **lengths, do_sample=True, output_logits=True, return_dict_in_generate=True
        )
        new = output.sequences[:, -NEW_TOKENS:]
        logprobs = torch.stack(output.logits, 1).log_softmax(-1).gather(-1, new[..., None])[..., 0]
        words = [self.tokenizer.convert_ids_to_tokens(row) for row in new.tolist()]
        reward = torch.tensor([sum(map(str.isdigit, row)) / NEW_TOKENS for row in words])
        fields = {
            "tokens": output.sequences,
            "logprobs": logprobs,
            "reward": reward,
            "advantage": reward - reward.mean(),
            "version": torch.full([SAMPLES], self.version),
        }
        keys = [f"{self.version}-{number}" for number in range(SAMPLES)]
        if self.rank == 0:
            tq.kv_batch_put(keys, "train", TensorDict(fields, batch_size=SAMPLES))
        return keys


def run(weights: Weights, steps: int, folder: str) -> None:
    trainers, samplers = (
        [
            ray.remote(role).remote(rank, f"{folder}/{role.__name__}", weights)
            for rank in range(RANKS)
        ]
        for role in (Trainer, Sampler)
    )
    for version in range(steps):
        following = [sampler.follow.remote() for sampler in samplers]
        publishing = [trainer.publish.remote(version) for trainer in trainers]
        published, *_, loaded = ray.get(publishing + following)
        print(f"version {version}: published {published}, loaded {loaded}")
        keys, _ = ray.get([sampler.sample.remote() for sampler in samplers])
        results = ray.get([trainer.train.remote(keys) for trainer in trainers])
        tq.kv_clear(keys, "train")
        versions, rewards, gaps = zip(*results, strict=True)
        print(
            f"samples of version {min(versions)}: reward {sum(rewards) / RANKS:.2f}, "
            f"log-probabilities within {max(gaps):.5f} of the trainer's",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a model on its own samples.")
    parser.add_argument("--address", default="127.0.0.1:7400", help="default: %(default)s")
    parser.add_argument("--name", default=f"rl-loop-{uuid.uuid4().hex}", help="a new model's name")
    parser.add_argument("--steps", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--keep", action="store_true", help="leave the last versions in the store")
    options = parser.parse_args()
    with Weights(options.name, address=options.address) as weights:
        ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
        backend = {"storage_backend": "TensorTier", "TensorTier": {"address": options.address}}
        tq.init(OmegaConf.create({"backend": backend}))
        try:
            with tempfile.TemporaryDirectory() as folder:
                run(weights, options.steps, folder)
        finally:
            tq.close()
            for each in [] if options.keep else weights.versions():
                weights.remove(each.version)


if __name__ == "__main__":
    main()

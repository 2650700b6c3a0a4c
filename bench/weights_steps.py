"""The model of the weights benchmark, and the timing of one store on one host.

Run as a program, it times torchstore, which needs an environment of its own.
"""

import asyncio
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from harness import timed
from safetensors.torch import load_file

Tensors = dict[str, torch.Tensor]
CHANGED_SHARE = 0.01
WARM_UP_ROUNDS = 4
ROUNDS = 15


def take_step(tensors: Tensors, seed: int) -> None:
    """Give a random 1% of the elements new bits, in both of their bytes."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in tensors.values():
        bits = tensor.view(-1).view(torch.int16)
        count = round(CHANGED_SHARE * len(bits))
        bits[torch.randint(len(bits), (count,), generator=generator)] ^= 0x0101 << seed % 7


def load_model(path: str) -> Tensors:
    return {name: tensor.clone() for name, tensor in load_file(path).items()}


def is_same(first: Tensors, second: Tensors) -> bool:
    bits = torch.int16
    return all(torch.equal(first[name].view(bits), second[name].view(bits)) for name in first)


def timed_when_idle(call: Callable[[Tensors], object], tensors: Tensors) -> float:
    """Torch's threads spin for 200 ms after their work, and would take a core from the call."""
    time.sleep(0.3)
    return timed(call, [(tensors,)])


def rounds(
    path: str, publish: Callable[[Tensors], object], load: Callable[[Tensors], object]
) -> Iterator[tuple[float, float]]:
    """Yield the seconds of a publish and of a load in place, after each step."""
    trained = load_model(path)
    target = {name: torch.zeros_like(tensor) for name, tensor in trained.items()}
    for seed in range(WARM_UP_ROUNDS + ROUNDS):
        take_step(trained, seed)
        seconds = timed_when_idle(publish, trained), timed_when_idle(load, target)
        if not is_same(target, trained):
            raise RuntimeError("the loaded weights differ")
        yield seconds


def medians(times: list[tuple[float, float]]) -> list[float]:
    return [statistics.median(each) for each in zip(*times[WARM_UP_ROUNDS:], strict=True)]


def time_torchstore(path: str) -> list[float]:
    import torchstore

    loop = asyncio.new_event_loop()

    async def awaited(work: Any) -> None:
        await work

    def run(work: Any) -> None:
        loop.run_until_complete(awaited(work))

    run(torchstore.initialize())
    times = rounds(
        path,
        lambda tensors: run(torchstore.put_state_dict(tensors, "policy")),
        lambda tensors: run(torchstore.get_state_dict("policy", tensors)),
    )
    return medians(list(times))


if __name__ == "__main__":
    print(json.dumps(time_torchstore(sys.argv[1])))

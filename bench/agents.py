"""Compares the transfer agent with NIXL, between two processes on one host, in alternating rounds.

Each library starts a transfer that was prepared earlier, and waits for it. Run it under
tools/offline. It fails if the agent is slower.
"""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import numpy as np
from drivers import Array
from harness import MIB, check

from tensortier import Agent

LARGEST = 128 * MIB
# The bytes of a transfer, and how many transfers a round has.
WORKLOADS = {"128 MiB": (LARGEST, 5), "64 bytes": (64, 20_000)}
ROUNDS = 7


class TensorTier:
    def __init__(self, name: str, memory: Array) -> None:
        self.agent = Agent(name)
        self.address = self.agent.register(memory).address
        self.info = self.agent.connection_info()

    def prepare(self, info: bytes, address: int, size: int, writes: bool) -> Callable[[], None]:
        peer = self.agent.load(info)
        prepared = self.agent.prepare(peer, [(self.address, size)], [(address, size)])
        start = prepared.write if writes else prepared.read
        return lambda: start().wait()


class Nixl:
    """With its default backend, UCX. On one host that copies straight between the processes."""

    def __init__(self, name: str, memory: Array) -> None:
        api = import_module("nixl_cu12._api")
        # The progress thread spins, and the source is twice as fast without one.
        config = api.nixl_agent_config(enable_prog_thread=name == "target")
        self.agent = api.nixl_agent(name, config)
        self.address = memory.ctypes.data
        self.agent.register_memory([(self.address, memory.nbytes, 0, "")], "DRAM")
        self.info = self.agent.get_agent_metadata()

    def prepare(self, info: bytes, address: int, size: int, writes: bool) -> Callable[[], None]:
        agent = self.agent
        ends = [agent.get_xfer_descs([(at, size, 0)], "DRAM") for at in (self.address, address)]
        handle = agent.initialize_xfer(
            "WRITE" if writes else "READ", *ends, agent.add_remote_agent(info)
        )

        def transfer() -> None:
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            if state != "DONE":
                raise RuntimeError(state)

        return transfer


def be_target(library: Any, pipe: Connection) -> None:
    memory = np.ones(LARGEST, np.uint8)
    target = library("target", memory)
    pipe.send((target.info, target.address))
    signal.pause()


def seconds_each(transfer: Callable[[], None], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        transfer()
    return (time.perf_counter() - start) / count


class Pair:
    """A source in this process, and a target that is paused between turns, since NIXL's spins."""

    def __init__(self, stack: ExitStack, library: Any, memory: Array) -> None:
        context = multiprocessing.get_context("spawn")
        pipe, theirs = context.Pipe()
        target = context.Process(target=be_target, args=(library, theirs))
        target.start()
        stack.callback(target.kill)
        self._pid = int(target.pid or 0)
        self._source = library("source", memory)
        self._target = pipe.recv()

    @contextmanager
    def turn(self, size: int, writes: bool) -> Iterator[Callable[[], None]]:
        os.kill(self._pid, signal.SIGCONT)
        transfer = self._source.prepare(*self._target, size, writes)
        transfer()
        yield transfer
        os.kill(self._pid, signal.SIGSTOP)


def main() -> None:
    memory = np.empty(LARGEST, np.uint8)
    ratios = []
    with ExitStack() as stack:
        pairs = [Pair(stack, library, memory) for library in (TensorTier, Nixl)]
        for label, (size, count) in WORKLOADS.items():
            memory[:size] = expected = np.random.default_rng(size).integers(1, 256, size, np.uint8)
            for writes in True, False:
                seconds = []
                for pair in pairs * (1 + ROUNDS):
                    with pair.turn(size, writes) as transfer:
                        if not writes:
                            memory[:size] = 0
                        seconds.append(seconds_each(transfer, count))
                    check(np.array_equal(memory[:size], expected), "bytes differ")
                ours, nixl = seconds[2::2], seconds[3::2]
                ratios.append(median(b / a for a, b in zip(ours, nixl, strict=True)))
                name = f"{'write' if writes else 'read'} of {label}"
                times = f"{median(ours) * 1e6:9.2f} us, NIXL {median(nixl) * 1e6:9.2f} us"
                print(f"{name:18} {times}: {ratios[-1]:.2f} of its speed")
    sys.exit(0 if min(ratios) >= 1 else "slower than NIXL")


if __name__ == "__main__":
    main()

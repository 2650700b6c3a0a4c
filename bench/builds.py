"""Compares two builds of tensortier on the workloads of peers.py, in interleaved rounds.

    tools/offline python bench/builds.py old-venv/bin/python new-venv/bin/python

Each build runs its own node and client. They take turns, so a drift of the machine's speed affects
both alike. Give one build twice to see what differences are noise.
"""

import argparse
from collections import defaultdict
from contextlib import ExitStack

import numpy as np
from harness import MIB
from peers import WORKLOADS, Worker

TRANSPORTS = ["shm", "tcp", "quic"]
# Rounds are short, so that the two rounds of a pair find the machine at the same speed.
ROUND_BYTES = 128 * MIB


def speedups(
    pythons: list[str], transport: str, sizes: list[str], rounds: int
) -> dict[tuple[str, str], list[float]]:
    """Start both builds. By size and figure, return how many times as fast the second is."""
    ratios = defaultdict(list)
    with ExitStack() as stack:
        name = f"tensortier-{transport}"
        workers = [Worker(stack, name, python, ROUND_BYTES) for python in pythons]
        for label in sizes:
            for worker in workers:
                worker.run_round(label)  # a warm-up
            for number in range(rounds):
                order = workers if number % 2 else workers[::-1]
                rows = {worker: worker.run_round(label) for worker in order}
                old, new = (rows[worker] for worker in workers)
                for figure in old:
                    ratio = new[figure] / old[figure]
                    ratios[label, figure].append(1 / ratio if figure.endswith("_us") else ratio)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs=2, help="interpreters that have the old and new build")
    choices = [*TRANSPORTS, "replicated"]
    parser.add_argument("--transports", nargs="+", choices=choices, default=TRANSPORTS)
    parser.add_argument("--sizes", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--starts", type=int, default=5, help="how often the builds are started")
    parser.add_argument("--rounds", type=int, default=12, help="after each start")
    args = parser.parse_args()
    print("How many times as fast the new build is: the median, and its 95% confidence interval")
    for transport in args.transports:
        starts = [
            speedups(args.pythons, transport, args.sizes, args.rounds) for _ in range(args.starts)
        ]
        for label, figure in starts[0]:
            ratios = np.array([start[label, figure] for start in starts])
            # Rounds after one start share its luck in memory, so starts are resampled first.
            random = np.random.default_rng(0)
            resampled = [
                np.median(random.choice(random.choice(ratios, len(ratios)).ravel(), ratios.size))
                for _ in range(1000)
            ]
            low, high = np.percentile(resampled, [2.5, 97.5])
            name = f"{transport:11}{label:>4} {figure:14}"
            print(f"{name}{np.median(ratios):.3f} ({low:.3f} to {high:.3f})", flush=True)


if __name__ == "__main__":
    main()

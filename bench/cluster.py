"""Measures the cost of losing one node of three: lost hits, and the delay of retained writes.

It needs etcd, and uses the default membership lease.
"""

import signal
import sys
import time

from harness import MIB, Servers

from tensortier import Client

KEYS = [str(number) for number in range(30_000)]


def measure(fault: signal.Signals) -> tuple[float, float]:
    """Return the share of cached keys that are lost, and the seconds that the next write takes."""
    with Servers() as stack:
        nodes = stack.three_nodes(128 * MIB)
        addresses = [node.address for node in nodes]
        cache = stack.enter_context(Client(addresses, "cache"))
        retained = stack.enter_context(Client(addresses, "retained", kind="retained"))
        for client in cache, retained:
            client.batch_put(KEYS, [bytes(1000)] * len(KEYS))

        nodes[1].process.send_signal(fault)
        began = time.perf_counter()
        retained.batch_put(KEYS[:100], [b"new"] * 100)
        seconds = time.perf_counter() - began
        if not all(retained.batch_exists(KEYS)):
            sys.exit("retained values are missing")
        return cache.batch_get(KEYS).count(None) / len(KEYS), seconds


def main() -> None:
    for fault in signal.SIGKILL, signal.SIGSTOP:
        lost, seconds = zip(*(measure(fault) for _ in range(3)), strict=True)
        print(f"{fault.name}: {min(lost):.1%} to {max(lost):.1%} of hits lost,", end=" ")
        print(f"writable after {min(seconds):.1f} to {max(seconds):.1f} s")


if __name__ == "__main__":
    main()

"""Measures how long retained writes wait when one node of three is lost.

It needs etcd, and uses the default membership lease.
"""

import signal
import sys
import time

from harness import MIB, Servers

from tensortier import Client

KEYS = [str(number) for number in range(30_000)]


def measure(fault: signal.Signals) -> float:
    """Return the seconds that the next write takes."""
    with Servers() as stack:
        nodes = stack.cluster(3, 128 * MIB)
        addresses = [node.address for node in nodes]
        retained = stack.enter_context(Client(addresses, "retained", kind="retained"))
        retained.batch_put(KEYS, [bytes(1000)] * len(KEYS))

        nodes[1].process.send_signal(fault)
        began = time.perf_counter()
        retained.batch_put(KEYS[:100], [b"new"] * 100)
        seconds = time.perf_counter() - began
        if not all(retained.batch_exists(KEYS)):
            sys.exit("retained values are missing")
        return seconds


def main() -> None:
    for fault in signal.SIGKILL, signal.SIGSTOP:
        seconds = [measure(fault) for _ in range(3)]
        print(f"{fault.name}: writable after {min(seconds):.1f} to {max(seconds):.1f} s")


if __name__ == "__main__":
    main()

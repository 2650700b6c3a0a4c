"""What losing one node of three costs: hits, and the time until retained keys are writable.

It needs etcd, and runs at the default lease.
"""

import contextlib
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tensortier import Client, UnreachableError

KEYS = [str(number) for number in range(30_000)]


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def until_settled(address: str) -> None:
    for _ in range(600):
        with contextlib.suppress(UnreachableError), Client(address) as client:
            nodes = client.cluster()["nodes"]
            shares = [node["primary_slots"] > 1000 for node in nodes]
            if shares == [True] * 3 and sum(node["slots"] for node in nodes) == 2 * 4096:
                return
        time.sleep(0.1)
    sys.exit("the cluster did not form")


def measure(fault: signal.Signals) -> tuple[float, float]:
    with contextlib.ExitStack() as stack:

        def start(*command: str) -> subprocess.Popen[bytes]:
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        folder, etcd = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_address()
        urls = [f"--{flag}-client-urls=http://{etcd}" for flag in ("listen", "advertise")]
        start(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-peer-urls=http://{free_address()}",
            *urls,
        )
        (folder / "node.toml").write_text(f"dram.capacity = '128M'\ncluster.etcd = 'http://{etcd}'")
        serve = [sys.executable, "-m", "tensortier", "serve", f"--config={folder}/node.toml"]
        addresses = [free_address() for _ in range(3)]
        nodes = [
            start(*serve, f"--listen={address}", "--admin=127.0.0.1:0") for address in addresses
        ]
        until_settled(addresses[0])
        cache = stack.enter_context(Client(addresses, "cache"))
        retained = stack.enter_context(Client(addresses, "retained", kind="retained"))
        for client in cache, retained:
            client.batch_put(KEYS, [bytes(1000)] * len(KEYS))

        nodes[1].send_signal(fault)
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

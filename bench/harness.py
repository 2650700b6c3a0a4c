"""Shared by the benchmarks: timing, and servers that end when the benchmark does."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

Row = dict[str, Any]
KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
HOST = "127.0.0.1"


def check(ok: object, what: object) -> None:
    if not ok:
        raise RuntimeError(what)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def timed(call: Callable[..., object], calls: Iterable[tuple[Any, ...]]) -> float:
    """Call `call` with each tuple of arguments in `calls`, and return the total seconds."""
    started = time.perf_counter()
    for args in calls:
        call(*args)
    return time.perf_counter() - started


def heap_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) * KIB


@dataclass
class Node:
    address: str
    admin: str
    process: subprocess.Popen[bytes]


class Servers(ExitStack):
    """Starts servers, and kills them when the context ends."""

    def spawn(self, port: int, program: str, *args: str) -> subprocess.Popen[bytes]:
        """Start a server that cannot outlive this process, and wait until it listens."""
        path = shutil.which(program, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        command = ["setpriv", "--pdeathsig=KILL", path or program, *args]
        log = self.enter_context(tempfile.TemporaryFile("a+", errors="replace"))  # noqa: SIM115
        server = self.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        self.callback(server.kill)
        for _ in range(600):
            if server.poll() is not None:
                break
            with suppress(OSError), socket.create_connection((HOST, port), timeout=1):
                return server
            time.sleep(0.05)
        log.seek(0)
        raise RuntimeError(f"{program} is not listening:\n{log.read()[-4000:]}")

    def folder(self, within: str | None = None) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(dir=within)))

    def start_again(self, node: Node) -> None:
        """Start the next process of a node whose last one has ended, and do not wait for it."""
        quiet = subprocess.DEVNULL
        node.process = self.enter_context(subprocess.Popen(node.process.args, stderr=quiet))
        self.callback(node.process.kill)

    def node(self, dram: int, settings: str = "") -> Node:
        """Start a node with `dram` bytes. `settings` are TOML, and the rest are the defaults."""
        port = free_port()
        config = self.folder() / "node.toml"
        config.write_text(settings)
        admin = f"{HOST}:{free_port()}"
        flags = f"--listen={HOST}:{port}", f"--admin={admin}", f"--dram={dram}"
        process = self.spawn(port, "tensortier", "serve", f"--config={config}", *flags)
        return Node(f"{HOST}:{port}", admin, process)

    @cached_property
    def etcd(self) -> str:
        """The URL of an etcd, which is started at the first use."""
        port = free_port()
        url = f"http://{HOST}:{port}"
        urls = [f"--{flag}-client-urls={url}" for flag in ("listen", "advertise")]
        peers = f"--listen-peer-urls=http://{HOST}:{free_port()}"
        self.spawn(port, "etcd", f"--data-dir={self.folder()}/etcd", peers, *urls)
        return url

    def member(self, dram: int, settings: str = "") -> Node:
        """Start a node of the cluster, and wait until it has joined and no slot is moving."""
        from tensortier import Client, UnreachableError

        node = self.node(dram, f"cluster.etcd = '{self.etcd}'\n{settings}")
        for _ in range(600):
            with suppress(UnreachableError), Client(node.address) as client:
                if client.cluster()["moving_slots"] == 0:
                    return node
            time.sleep(0.1)
        raise RuntimeError("the node did not join")

    def cluster(self, size: int, dram: int) -> list[Node]:
        return [self.member(dram) for _ in range(size)]

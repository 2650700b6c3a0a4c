"""Measures calls over TCP between two hosts whose link caps each flow at a tenth of its rate.

Clouds do that. It needs root and tools/offline, and fails below six flows' worth.
"""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
from drivers import TensorTierTcp
from harness import GIB, MIB, Servers, check
from hosts import Host, make_network, read_line
from peers import WORKLOADS, store_round

from tensortier import Client, UnreachableError

FLOW_MBIT = 500
TARGET_FLOWS = 6
ROUNDS = 3
# Every connection takes its local port from here, and each of these ports has its own cap.
PORTS = range(40_000, 40_064)
SOURCE_PORT = 7000
# It sends zeros on each connection until that is closed.
SOURCE = f"""
import socket
listener = socket.create_server(("", {SOURCE_PORT}))
print(flush=True)
while True:
    with listener.accept()[0] as connection:
        try:
            while True:
                connection.sendall(bytes(1 << 20))
        except OSError:
            pass
"""


class TensorTierOn(TensorTierTcp):
    """A node on another host, and a client with its default transport."""

    def __init__(self, host: Host) -> None:
        super().__init__()
        self.host = host

    def connect(self) -> Client:
        address = f"{self.host.address}:7400"
        token = self.folder("/dev/shm") / "token"
        token.write_text(os.urandom(16).hex())
        os.environ |= {"TENSORTIER_TOKEN_FILE": str(token), "TENSORTIER_LOG_LEVEL": "error"}
        self.host.python("-m", "tensortier", "serve", f"--listen={address}", f"--dram={GIB}")
        for _ in range(600):
            with suppress(UnreachableError):
                return Client(address)
            time.sleep(0.05)
        raise RuntimeError("the node is not listening")


def cap_flows(interface: str, end: str, *prefix: str) -> None:
    """Cap what the interface sends, by the port at this `end` of each packet."""
    sizes = "burst 256k cburst 256k quantum 65536"
    on = f"add dev {interface}"
    steps = [
        f"qdisc {on} root handle 1: htb",
        f"class {on} parent 1: classid 1:1 htb rate {10 * FLOW_MBIT}mbit {sizes}",
    ]
    for port in PORTS:
        # A leaf gets its own rate whatever its parent's, so it has to borrow nearly all it sends.
        rates = f"rate 1mbit ceil {FLOW_MBIT}mbit"
        match = f"u32 match ip {end} {port} 0xffff"
        steps.append(f"class {on} parent 1:1 classid 1:{port:x} htb {rates} {sizes}")
        steps.append(f"filter {on} parent 1: protocol ip prio 1 {match} flowid 1:{port:x}")
    subprocess.run([*prefix, "tc", "-batch", "-"], input="\n".join(steps), text=True, check=True)


def one_flow(host: Host) -> float:
    """Return the rate of one plain TCP connection from the host, in GB/s."""
    buffer = bytearray(32 * MIB)
    with socket.create_connection((host.address, SOURCE_PORT)) as connection:
        start = time.perf_counter()
        connection.recv_into(buffer, len(buffer), socket.MSG_WAITALL)
        return len(buffer) / (time.perf_counter() - start) / 1e9


def main() -> None:
    check(len(socket.if_nameindex()) == 1, "run it under tools/offline")
    src = np.random.PCG64(0).random_raw(128 * MIB // 8).view(np.uint8)
    dst = np.empty_like(src)
    worths: list[float] = []
    make_network()
    Path("/proc/sys/net/ipv4/ip_local_port_range").write_text(f"{PORTS[0]} {PORTS[-1]}")
    with Servers() as servers:
        host = Host(servers, 0)
        cap_flows("host0", "sport")
        cap_flows("eth0", "dport", *host.enter)
        read_line(host.python("-c", SOURCE))
        driver = servers.enter_context(TensorTierOn(host))
        for label in "64K", "1M", "32M":
            size, batch, _ = WORKLOADS[label]
            rounds = []
            for _ in range(ROUNDS):
                src += 1
                rounds.append((one_flow(host), store_round(driver, src, dst, size, batch)))
            put, get = (
                median(row[column] / flow for flow, row in rounds)
                for column in ("put_GB/s", "get_GB/s")
            )
            one = median(flow for flow, _ in rounds)
            print(f"{label:>4}: one flow has {one:.3f} GB/s; put {put:.1f}, get {get:.1f} flows")
            worths += put, get
    sys.exit(0 if min(worths) >= TARGET_FLOWS else f"below {TARGET_FLOWS} flows' worth")


if __name__ == "__main__":
    main()

"""Measures calls over TCP on a link that caps each flow at a tenth of its rate, as clouds do.

Run it under tools/offline, whose loopback interface it shapes. It fails below six flows' worth.
"""

import socket
import subprocess
import sys
from pathlib import Path
from statistics import median

import numpy as np
from drivers import TensorTierTcp
from harness import MIB, check
from peers import WORKLOADS, store_round, stream_round

FLOW_MBIT = 500
TARGET_FLOWS = 6
# Every connection takes its local port from here, and each of these ports has its own cap.
PORTS = range(40_000, 40_064)
ROUNDS = 3


def cap_flows() -> None:
    Path("/proc/sys/net/ipv4/ip_local_port_range").write_text(f"{PORTS[0]} {PORTS[-1]}")
    sizes = "burst 256k cburst 256k quantum 65536"
    steps = [
        "qdisc add dev lo root handle 1: htb",
        f"class add dev lo parent 1: classid 1:1 htb rate {10 * FLOW_MBIT}mbit {sizes}",
    ]
    for port in PORTS:
        # A leaf gets its own rate whatever its parent's, so it has to borrow nearly all that it sends.
        rates = f"rate 1mbit ceil {FLOW_MBIT}mbit"
        steps.append(f"class add dev lo parent 1:1 classid 1:{port:x} htb {rates} {sizes}")
        for end in "sport", "dport":
            match = f"u32 match ip {end} {port} 0xffff"
            steps.append(f"filter add dev lo parent 1: protocol ip prio 1 {match} flowid 1:{port:x}")
    subprocess.run(["tc", "-batch", "-"], input="\n".join(steps), text=True, check=True)


def main() -> None:
    check(len(socket.if_nameindex()) == 1, "run it under tools/offline")
    src = np.random.PCG64(0).random_raw(128 * MIB // 8).view(np.uint8)
    dst = np.empty_like(src)
    worths = []
    # The node listens on a port outside of `PORTS`, since it starts before they are set.
    Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("50000 60000")
    with TensorTierTcp() as driver:
        cap_flows()
        for label in "64K", "1M", "32M":
            size, batch, _ = WORKLOADS[label]
            rounds = []
            for _ in range(ROUNDS):
                src += 1
                flow = stream_round(src[: 32 * MIB], dst, size, batch)["get_GB/s"]
                rounds.append((flow, store_round(driver, src, dst, size, batch)))
            put, get = (
                median(row[column] / flow for flow, row in rounds)
                for column in ("put_GB/s", "get_GB/s")
            )
            one = median(flow for flow, _ in rounds)
            print(f"{label:>4}: one flow has {one:.3f} GB/s, a put {put:.1f} flows' worth, a get {get:.1f}")
            worths += put, get
    sys.exit(0 if min(worths) >= TARGET_FLOWS else f"below {TARGET_FLOWS} flows' worth")


if __name__ == "__main__":
    main()

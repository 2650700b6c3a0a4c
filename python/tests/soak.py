"""Three nodes with files, under mixed traffic, while clients and nodes are killed.

`make soak` runs it for TENSORTIER_SOAK_MINUTES, by default 20. One node and one client are never
killed, so that a leak in either adds up.
"""

import collections
import contextlib
import multiprocessing
import os
import random
import re
import signal
import statistics
import time
from pathlib import Path

import pytest
from nodes import Node, etcd_server, eventually, free_address

from tensortier import Client, Error, Status, UnreachableError

MINUTES = float(os.environ.get("TENSORTIER_SOAK_MINUTES", 20))
CLIENTS = 4
SECONDS_BETWEEN_KILLS = {"client": 3, "node": 30}
MIB = 1 << 20
SETTINGS = """
dram.capacity = '64MiB'
file = {{ paths = 'data', capacity = '512MiB' }}
cluster = {{ etcd = '{etcd}', lease = 2 }}
"""
PROCESSES = multiprocessing.get_context("spawn")


def content(key, version):
    """Return a value's bytes, which begin with its version.

    Nine values in ten are small, but the large ones make up most of the bytes.
    """
    rng = random.Random(f"{key} {version}")
    size = rng.randrange(16 << 10) if rng.random() < 0.9 else rng.randrange(4 * MIB)
    return version.to_bytes(8) + (rng.randbytes(251) * (size // 251))


def version_in(key, value):
    version = int.from_bytes(value[:8])
    assert bytes(value) == content(key, version), f"{key} has wrong bytes"
    return version


def use_cache(cache, rng):
    """Make one random call on the cache, and return how many values it verified."""
    keys = [f"block-{rng.randrange(10_000)}" for _ in range(8)]
    if rng.random() < 0.5:
        cache.batch_put(keys, [content(key, 0) for key in keys], check=False)
        return 0
    cache.batch_pin(keys[:1], ttl=5, check=False)
    values = rng.choice([cache.batch_get, cache.batch_view])(keys, check=False)
    assert Status.CORRUPT not in values
    found = [(k, v) for k, v in zip(keys, values, strict=True) if isinstance(v, bytes | memoryview)]
    assert all(version_in(key, value) == 0 for key, value in found)
    return len(found)


def use_retained(retained, rng, possible):
    """Make one random call on the retained namespace, and return how many keys it verified.

    `possible` has the versions that each of this client's keys may have.
    """
    keys = rng.sample(sorted(possible), 4)
    action = rng.random()
    if action < 0.5:
        values = retained.batch_get(keys, check=False)
        assert Status.CORRUPT not in values
        answered = [(k, v) for k, v in zip(keys, values, strict=True) if not isinstance(v, Status)]
        for key, value in answered:
            version = value and version_in(key, value)
            assert version in possible[key], f"{key} is at {version}, not in {possible[key]}"
        return len(answered)
    version = time.time_ns() if action < 0.9 else None
    if version:
        statuses = retained.batch_put(keys, [content(key, version) for key in keys], check=False)
    else:
        statuses = retained.batch_remove(keys, check=False)
    for key, status in zip(keys, statuses, strict=True):
        if status in (Status.OK, Status.NOT_FOUND):
            possible[key] = {version}
        elif status is Status.TIMEOUT:
            possible[key].add(version)
    return 0


def work(addresses, index, client_id, verified):
    """Run one client until it is killed. Its replacement has its `index` and a new `client_id`."""
    rng = random.Random(client_id)
    transport = ("shm", "tcp", "tls", "quic")[client_id % 4]
    cache = Client(addresses, "cache", "cache", transport, timeout=5)
    retained = Client(addresses, "retained", "retained", transport, timeout=5)
    # Remove the keys of earlier clients with this index. Listing fails while a node is down.
    with contextlib.suppress(Error):
        retained.batch_remove(retained.list_keys(f"{index}/"))
    possible = {f"{index}/{client_id}/{number}": {None} for number in range(100)}
    until = time.monotonic() + 60 * MINUTES + 300
    while time.monotonic() < until:
        verified[index] += use_cache(cache, rng) + use_retained(retained, rng, possible)


def usage(pid):
    """Return a process's heap size in bytes, and its number of open file descriptors."""
    heap = int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10
    return heap, len(os.listdir(f"/proc/{pid}/fd"))


class Cluster(contextlib.ExitStack):
    def __init__(self, directory):
        super().__init__()
        etcd = f"http://{free_address()}"
        self.enter_context(etcd_server(directory / "etcd", etcd))
        self.configs = [directory / f"{number}/node.toml" for number in range(3)]
        for config in self.configs:
            config.parent.mkdir()
            config.write_text(SETTINGS.format(etcd=etcd))
        self.addresses = [free_address() for _ in self.configs]
        self.nodes = [self.start(number) for number in range(3)]

    def start(self, number):
        node = Node("--config", self.configs[number], listen=self.addresses[number])
        return self.enter_context(node)

    def restart(self, number, crash):
        process = self.nodes[number].process
        process.send_signal(signal.SIGKILL if crash else signal.SIGTERM)
        assert process.wait() == (-9 if crash else 0), self.nodes[number].log()
        self.nodes[number] = self.start(number)

    def is_healthy(self):
        assert all(node.process.poll() is None for node in self.nodes), "a node has exited"
        with contextlib.suppress(UnreachableError), Client(self.addresses, "cache") as client:
            report = client.cluster()
            states = [node["state"] for node in report["nodes"]]
            return (
                states == ["up"] * 3 and report["moving_slots"] == report["unavailable_slots"] == 0
            )


@pytest.mark.timeout(60 * MINUTES + 600)
def test_no_wrong_byte_and_no_leak(tmp_path):
    rng = random.Random(1)
    verified = PROCESSES.Array("q", CLIENTS, lock=False)
    kills = collections.Counter()
    samples = []
    with Cluster(tmp_path) as cluster:

        def start_client(index):
            arguments = cluster.addresses, index, kills["client"] + index, verified
            worker = PROCESSES.Process(target=work, args=arguments, daemon=True)
            worker.start()
            return worker

        eventually(cluster.is_healthy)
        stable_node = cluster.nodes[0]
        began = time.monotonic()
        idle_descriptors = usage(stable_node.process.pid)[1]
        clients = [start_client(index) for index in range(CLIENTS)]
        kills["client"] = CLIENTS
        last_kill = dict.fromkeys(SECONDS_BETWEEN_KILLS, began)
        while (now := time.monotonic()) < began + 60 * MINUTES:
            time.sleep(1)
            assert all(client.is_alive() for client in clients), "a client has failed"
            pinned = stable_node.stats()["pinned_bytes"]
            samples.append((*usage(stable_node.process.pid), pinned, *usage(clients[0].pid)))
            due = {what for what, at in last_kill.items() if now > at + SECONDS_BETWEEN_KILLS[what]}
            if "client" in due:
                index = rng.randrange(1, CLIENTS)
                clients[index].kill()
                kills["client"] += CLIENTS
                clients[index] = start_client(index)
                last_kill["client"] = now
            if "node" in due and cluster.is_healthy():
                cluster.restart(rng.randrange(1, 3), crash=rng.random() < 0.7)
                kills["node"] = kills["node"] + 1
                last_kill["node"] = time.monotonic()
        for client in clients:
            client.kill()
        eventually(cluster.is_healthy)
        for node in cluster.nodes:
            eventually(lambda n=node: not (s := n.stats())["pins"] and not s["in_flight_bytes"])
            assert node.stats()["counters"]["checksum_failures"] == 0
        eventually(lambda: usage(stable_node.process.pid)[1] <= idle_descriptors + 64)
        assert stable_node.stats()["counters"]["file_hits"] > 0

    print(f"\n{sum(verified)} values verified; {kills['client'] // CLIENTS - 1} clients killed")
    print(f"{kills['node']} nodes restarted; medians of each quarter:")
    assert all(verified) and kills["node"] > 0
    quarter = len(samples) // 4
    tolerances = {
        "node heap": 8 * MIB,
        "node descriptors": 16,
        "pinned bytes": 16 * MIB,
        "client heap": 8 * MIB,
        "client descriptors": 8,
    }
    growing = []
    for (name, tolerance), series in zip(
        tolerances.items(), zip(*samples, strict=True), strict=True
    ):
        medians = [statistics.median(series[at * quarter :][:quarter]) for at in range(4)]
        print(f"{name:20}", *(f"{median:14,.0f}" for median in medians))
        if medians[3] > 1.1 * max(medians[1:3]) + tolerance:
            growing.append(name)
    assert not growing

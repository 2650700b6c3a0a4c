"""Publishers and readers race, while they and the nodes are killed at random."""

import multiprocessing
import os
import random
import signal

import numpy as np
import pytest
from nodes import Cluster, eventually

from tensortier import ArgumentError, BatchError, Client, UnreachableError, VersionError
from tensortier.weights import Weights

SEEDS = int(os.environ.get("TENSORTIER_TEST_SEEDS", "1"))
SHAPE = (512, 1024)
NAMES = ["a", "b", "c"]
BASE = np.random.default_rng(0).integers(0, 2**16, SHAPE, np.uint16)
PROCESSES = multiprocessing.get_context("spawn")


def tensor(name, version, writer):
    """Every row of it depends on who published which version, though few elements do."""
    values = BASE + NAMES.index(name)
    values[:, ::128] = version
    values[:, 1::128] = writer
    return values


def connect(addresses):
    while True:
        try:
            return Weights("policy", address=addresses, timeout=1)
        except UnreachableError:
            continue


def publish_forever(addresses, writer, ranks, rank, versions):

    weights = connect(addresses)
    rows = slice(rank * SHAPE[0] // ranks, (rank + 1) * SHAPE[0] // ranks)
    layout = {"slices": dict.fromkeys(NAMES, rows), "shapes": dict.fromkeys(NAMES, SHAPE)}
    while True:
        try:
            version = max((it.version for it in weights.versions()), default=0) + 1
            own = {name: tensor(name, version, writer)[rows] for name in NAMES}
            weights.publish(own, version, rank=rank, ranks=ranks, job="a", timeout=0.5, **layout)
            versions.value += 1
        except ArgumentError as error:
            assert "already" in str(error)
        except BatchError:
            continue


def load_forever(addresses, columns, loads):
    weights = connect(addresses)
    slices = dict.fromkeys(NAMES, (slice(None), columns))
    target = {name: np.zeros_like(BASE[:, columns]) for name in NAMES}
    have = None
    while True:
        try:
            weights.wait(newer_than=have)
            have = weights.load_into(target, slices=slices, have=have)
        except (BatchError, VersionError):
            continue
        writer = target["a"][0, 1]
        for name in NAMES:
            assert np.array_equal(target[name], tensor(name, have, writer)[:, columns])
        loads.value += 1


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_load_mixes_versions_and_the_space_returns(tmp_path, seed):
    rng = random.Random(seed)
    with Cluster(tmp_path, 3, "96MiB", lease=1) as cluster:
        # The counters have no lock, which a killed process could leave held.
        published, loads = (PROCESSES.RawValue("q") for _ in range(2))
        jobs = [
            (publish_forever, 1, 1, 0, published),
            (publish_forever, 2, 2, 0, published),
            (publish_forever, 2, 2, 1, published),
            (load_forever, slice(None), loads),
            (load_forever, slice(256, 512), loads),
        ]

        def start(job):
            process = PROCESSES.Process(target=job[0], args=[cluster.addresses, *job[1:]])
            process.start()
            cluster.callback(process.kill)
            return process

        def kill(process):
            process.kill()
            process.join()
            assert process.exitcode == -signal.SIGKILL, "it had failed by itself"

        processes = [start(job) for job in jobs]
        victims = [*range(len(jobs)), *range(len(jobs)), "node", "node"]
        for victim in rng.sample(victims, len(victims)):
            goal = (published.value + rng.randint(1, 5), loads.value + rng.randint(1, 5))
            eventually(lambda: published.value >= goal[0] and loads.value >= goal[1])  # noqa: B023
            if victim == "node":
                number = rng.randrange(3)
                cluster.nodes[number].close()
                cluster.nodes[number] = cluster.start(number)
                cluster.settle()
            else:
                kill(processes[victim])
                processes[victim] = start(jobs[victim])
        for process in processes:
            kill(process)

        weights = Weights("policy", address=cluster.addresses, fan_out=False)
        target = {name: np.zeros_like(BASE) for name in NAMES}
        for info in weights.versions():
            weights.load_into(target, info.version)
            assert np.array_equal(target["c"], tensor("c", info.version, info.ranks))
            weights.remove(info.version)
        # Copies are a cache's, and those of a killed reader stay until they expire or are evicted.
        Client(cluster.addresses, "weights-copies").drop()
        # Two copies of the empty list of versions are left.
        eventually(lambda: cluster.objects() == 2)

"""Measures tensortier under loads that peers.py lacks, each with a baseline. GB means 1e9 bytes.

It prints one JSON object, with the rows of each benchmark. `replicas` needs etcd.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any, Literal

import numpy as np
from drivers import Array, Buffers
from harness import GIB, KIB, MIB, Node, Row, Servers, check, heap_bytes, timed
from peers import WORKLOADS

from tensortier import Client, Status

Transport = Literal["shm", "tcp"]
Batches = list[tuple[list[str], Sequence[Any]]]
TRANSPORTS: tuple[Transport, ...] = "shm", "tcp"
ROUNDS = 5
SECONDS = 2.0


def random_bytes(nbytes: int) -> Array:
    return np.random.PCG64().random_raw(nbytes // 8).view(np.uint8)


def fresh_keys(count: int) -> list[str]:
    prefix = os.urandom(12).hex()
    return [f"{prefix}{number:08}" for number in range(count)]


def batches(keys: list[str], values: Sequence[Any], batch: int) -> Batches:
    return [(keys[at : at + batch], values[at : at + batch]) for at in range(0, len(keys), batch)]


def medians(*measures: Callable[[], Row]) -> list[Row]:
    """Return the median row of each measurement, over `ROUNDS` rounds after a warm-up.

    The measurements alternate, so that background noise affects all of them alike.
    """
    rounds = [[measure() for measure in measures] for _ in range(1 + ROUNDS)][1:]
    by_measure = zip(*rounds, strict=True)
    return [{key: median(row[key] for row in rows) for key in rows[0]} for rows in by_measure]


def round_trip(
    client: Client, arrays: tuple[Array, Array], split: Callable[[Array], Sequence[Any]], batch: int
) -> Row:
    """Put the values that `split` makes of one array, get them into the other, and remove them."""
    src, dst = arrays
    src += 1  # so that an earlier round's bytes fail verification
    values = split(src)
    buffers = split(dst)
    keys = fresh_keys(len(values))
    put = timed(client.batch_put, batches(keys, values, batch))
    get = timed(client.batch_get_into, batches(keys, buffers, batch))
    check(np.array_equal(src, dst), "bytes differ")
    client.batch_remove(keys)
    return {"put_GB/s": src.nbytes / put / 1e9, "get_GB/s": src.nbytes / get / 1e9}


def slices(size: int, array: Array) -> Sequence[Any]:
    return Buffers(array, size).views


def eviction(servers: Servers) -> Iterator[Row]:
    """Puts into a node that has room, and into one where each put evicts."""
    empty = servers.enter_context(Client(servers.node(GIB).address))
    full = servers.enter_context(Client(servers.node(GIB).address))
    src = random_bytes(GIB // 2)

    def put(client: Client, size: int, batch: int, total: int) -> Row:
        keys = fresh_keys(total // size)
        values = slices(size, src[:total])
        seconds = timed(client.batch_put, batches(keys, values, batch))
        if client is empty:
            client.batch_remove(keys)
        return {"GB/s": total / seconds / 1e9}

    def evictions() -> int:
        return int(full.node_stats()["counters"]["evictions"])

    for label, (size, batch, total) in WORKLOADS.items():
        total = min(total, src.nbytes)
        for _ in range(GIB // total):
            put(full, size, batch, total)
        before = evictions()
        rates = medians(*(partial(put, client, size, batch, total) for client in (empty, full)))
        check(evictions() - before == (1 + ROUNDS) * total // size, "a put found room")
        yield {"size": label, "empty_GB/s": rates[0]["GB/s"], "full_GB/s": rates[1]["GB/s"]}


@contextmanager
def background(count: int, steps: Callable[[], Iterator[int]]) -> Iterator[Sequence[int]]:
    """Run `steps` in `count` processes, and yield a shared array with each one's running total.

    The first step is preparation, and is not counted.
    """
    context = multiprocessing.get_context("fork")
    totals = context.Array("q", count, lock=False)
    ready = context.Barrier(count + 1, timeout=120)

    def work(at: int) -> None:
        running = steps()
        next(running)
        ready.wait()
        until = time.monotonic() + 60
        while time.monotonic() < until:
            totals[at] += next(running)

    workers = [context.Process(target=work, args=[at], daemon=True) for at in range(count)]
    try:
        for worker in workers:
            worker.start()
        ready.wait()
        yield totals
        check(all(worker.is_alive() for worker in workers), "a client has failed")
    finally:
        for worker in filter(context.Process.is_alive, workers):
            worker.kill()
            worker.join()


def traffic(node: Node, transport: Transport, label: str, nbytes: int) -> Iterator[int]:
    """Put a batch, get it and remove it, cycling over `nbytes` of memory. Yield the bytes moved."""
    size, batch, _ = WORKLOADS[label]
    client = Client(node.address, transport=transport)
    src = random_bytes(nbytes)
    keys = fresh_keys(nbytes // size)
    dst = np.ones_like(src)
    puts = batches(keys, slices(size, src), batch)
    gets = batches(keys, slices(size, dst), batch)
    for (batch_keys, values), (_, buffers) in itertools.cycle(zip(puts, gets, strict=True)):
        client.batch_put(batch_keys, values)
        check(all(client.batch_get_into(batch_keys, buffers)), "keys are missing")
        check(values[-1][:64] == buffers[-1][:64], "bytes differ")
        client.batch_remove(batch_keys)
        yield 2 * size * len(batch_keys)


def clients(servers: Servers) -> Iterator[Row]:
    """Throughput of 1, 8 and 64 client processes, with 64 KiB values and 1 GiB of buffers."""
    node = servers.node(2 * GIB)
    for transport, count in itertools.product(TRANSPORTS, (1, 8, 64)):
        steps = partial(traffic, node, transport, "64K", GIB // 2 // count)
        with background(count, steps) as totals:
            time.sleep(SECONDS / 2)
            before = np.array(totals[:])
            began = time.perf_counter()
            time.sleep(2 * SECONDS)
            rates = (np.array(totals[:]) - before) / (time.perf_counter() - began) / 1e9
        row = {"GB/s": rates.sum(), "slowest_of_mean": rates.min() / rates.mean()}
        yield {"transport": transport, "clients": count, **row}


def churn(node: Node, transport: Transport) -> Iterator[int]:
    """Put new values of 4 KiB without end."""
    size, batch, _ = WORKLOADS["4K"]
    client = Client(node.address, transport=transport)
    values = slices(size, random_bytes(size * batch))
    while True:
        client.batch_put(fresh_keys(batch), values)
        yield size * batch


def lookups(servers: Servers) -> Iterator[Row]:
    """Lookup latency under another client's load. The baseline sends that load to a second node."""
    bulk = partial(traffic, label="32M", nbytes=128 * MIB)
    cases: list[tuple[str, Any, int, int]] = [
        ("bulk", bulk, 32, GIB),
        ("eviction", churn, 20_000, 256 * MIB),
    ]
    for load, steps, count, dram in cases:
        node = servers.node(dram)
        other = servers.node(dram)
        keys = fresh_keys(count)
        for transport in TRANSPORTS:
            with Client(node.address, transport=transport) as client:
                client.batch_put(keys, [b"x"] * count)
                client.batch_pin(keys)
                for load_target, target in (
                    ("nothing", None),
                    ("other node", other),
                    ("same node", node),
                ):
                    with background(int(bool(target)), partial(steps, target, transport)):
                        time.sleep(SECONDS / 4 if target else 0)  # until the node is full
                        row = latencies(partial(client.batch_exists, keys))
                    yield {
                        "load": load,
                        "transport": transport,
                        "keys": count,
                        "on": load_target,
                        **row,
                    }
                check(all(client.batch_exists(keys)), "pinned keys are missing")


def latencies(call: Callable[[], object]) -> Row:
    """Return the latency of `call`, made about once a millisecond as a scheduler would."""
    micros = []
    until = time.monotonic() + SECONDS
    while time.monotonic() < until:
        micros.append(timed(call, [()]) * 1e6)
        time.sleep(0.001)
    return {"p50_us": np.percentile(micros, 50), "p99_us": np.percentile(micros, 99)}


def objects(servers: Servers) -> Iterator[Row]:
    """Nanoseconds per key, in calls of 128 random keys, as a node fills with 256-byte values."""
    node = servers.node(3 * GIB, "dram.max_objects = 11_000_000")
    client = servers.enter_context(Client(node.address))
    stored = 0
    sample = 16_384
    step = 50_000
    rng = np.random.default_rng(0)
    values = slices(256, random_bytes(256 * sample))
    buffers = slices(256, random_bytes(256 * sample))
    at_start = heap_bytes(node.process.pid)

    def random_stored_keys() -> list[str]:
        return [f"{number:032}" for number in rng.integers(stored, size=sample).tolist()]

    def measure() -> Row:
        new = fresh_keys(sample)
        seconds = {
            "put_ns": timed(client.batch_put, batches(new, values, 128)),
            "get_ns": timed(client.batch_get_into, batches(random_stored_keys(), buffers, 128)),
            "exists_ns": timed(
                client.batch_exists,
                [(keys,) for keys, _ in batches(random_stored_keys(), values, 128)],
            ),
        }
        check(buffers[-1] == values[0], "bytes differ")
        client.batch_remove(new)
        return {name: 1e9 * elapsed / sample for name, elapsed in seconds.items()}

    for count in 100_000, 1_000_000, 10_000_000:
        while stored < count:
            keys = [f"{number:032}" for number in range(stored, stored + step)]
            stored += client.batch_put(keys, [values[0]] * step).count(Status.OK)
        heap = (heap_bytes(node.process.pid) - at_start) / count
        yield {"objects": count, **medians(measure)[0], "heap_bytes_each": heap}


def segments(servers: Servers) -> Iterator[Row]:
    """Values of 1 MiB that are a page of 16 KiB from each of 64 layers."""
    import torch

    def paged(array: Array) -> Any:
        return array.reshape(64, -1, 16 * KIB).swapaxes(0, 1)

    def of_layers(array: Array) -> Sequence[Any]:
        layers = map(torch.from_numpy, array.reshape(64, -1, 16 * KIB))
        return [list(value) for value in zip(*layers, strict=True)]

    splits: dict[str, Callable[[Array], Sequence[Any]]] = {
        "contiguous": partial(slices, MIB),
        "one strided array": lambda array: list(paged(array)),
        "64 memoryviews": lambda array: [[page.data for page in value] for value in paged(array)],
        "64 arrays": lambda array: [list(value) for value in paged(array)],
        "64 tensors": lambda array: [list(value) for value in torch.from_numpy(paged(array))],
        "64 tensors of 64 storages": of_layers,
    }
    node = servers.node(GIB)
    arrays = (random_bytes(GIB // 4), random_bytes(GIB // 4))
    for transport in TRANSPORTS:
        with Client(node.address, transport=transport) as client:
            rows = medians(
                *(partial(round_trip, client, arrays, split, 32) for split in splits.values())
            )
        for name, row in zip(splits, rows, strict=True):
            yield {"transport": transport, "value": name, **row}


def views(servers: Servers) -> Iterator[Row]:
    """Microseconds per value, for a view and for a get into a buffer."""
    client = servers.enter_context(Client(servers.node(2 * GIB).address, transport="shm"))
    src = random_bytes(GIB // 2)
    dst = random_bytes(GIB // 2)

    def view(keys: list[str], values: Sequence[Any]) -> None:
        with client.batch_view(keys) as found:
            check(found[-1][:64] == values[-1][:64], "bytes differ")

    def measure(viewed: Batches, copied: Batches, count: int) -> Row:
        view_us = timed(view, viewed)
        get_us = timed(client.batch_get_into, copied)
        return {"view_us": view_us * 1e6 / count, "get_us": get_us * 1e6 / count}

    for label, (size, batch, total) in WORKLOADS.items():
        values = slices(size, src[:total])
        buffers = slices(size, dst[:total])
        keys = fresh_keys(len(values))
        client.batch_put(keys, values)
        viewed = batches(keys, values, batch)
        copied = batches(keys, buffers, batch)
        yield {"size": label, **medians(partial(measure, viewed, copied, len(keys)))[0]}
        client.batch_remove(keys)


def checksums(servers: Servers) -> Iterator[Row]:
    """The rate of verified gets, as a fraction of the rate with `verify=False`."""
    node = servers.node(GIB)
    src = random_bytes(GIB // 4)
    dst = random_bytes(GIB // 4)
    for transport in TRANSPORTS:
        checked = Client(node.address, transport=transport)
        unchecked = Client(node.address, transport=transport, verify=False)
        with checked, unchecked:
            for label, (size, batch, total) in WORKLOADS.items():
                arrays = (src[:total], dst[:total])
                split = partial(slices, size)
                trips = [partial(round_trip, c, arrays, split, batch) for c in (checked, unchecked)]
                rates = [row["get_GB/s"] for _ in range(5) for row in medians(*trips)]
                ratio = median(np.divide(rates[::2], rates[1::2]))
                yield {"transport": transport, "size": label, "of_unchecked": ratio}


def replicas(servers: Servers) -> Iterator[Row]:
    """Three nodes: a cache keeps one copy, and a retained namespace two."""
    addresses = [node.address for node in servers.cluster(3, GIB)]
    src = random_bytes(GIB // 4)
    dst = random_bytes(GIB // 4)
    for transport in TRANSPORTS:
        cache = Client(addresses, "cache", "cache", transport)
        retained = Client(addresses, "retained", "retained", transport)
        with cache, retained:
            for label, (size, batch, total) in WORKLOADS.items():
                arrays = (src[: total // 4], dst[: total // 4])
                split = partial(slices, size)
                rows = medians(
                    *(partial(round_trip, c, arrays, split, batch) for c in (cache, retained))
                )
                for copies, row in enumerate(rows, 1):
                    yield {"transport": transport, "size": label, "copies": copies, **row}


BENCHMARKS = {
    run.__name__: run
    for run in (eviction, clients, lookups, objects, segments, views, checksums, replicas)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    results: dict[str, list[Row]] = {}
    for name in parser.parse_args().only:
        with Servers() as servers:
            for row in BENCHMARKS[name](servers):
                results.setdefault(name, []).append(row)
                cells = (
                    f"{k}={v:.2f}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items()
                )
                print(f"{name:9}", *cells, sep="  ", file=sys.stderr)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

"""tensortier under loads that peers.py lacks, each beside a control. GB means 1e9 bytes.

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


def noise(nbytes: int) -> Array:
    return np.random.PCG64().random_raw(nbytes // 8).view(np.uint8)


def fresh_keys(count: int) -> list[str]:
    prefix = os.urandom(12).hex()
    return [f"{prefix}{number:08}" for number in range(count)]


def batches(keys: list[str], values: Sequence[Any], batch: int) -> Batches:
    return [(keys[at : at + batch], values[at : at + batch]) for at in range(0, len(keys), batch)]


def medians(*measures: Callable[[], Row]) -> list[Row]:
    """The measures take turns, so that noise reaches all alike. A first round warms up."""
    rounds = [[measure() for measure in measures] for _ in range(1 + ROUNDS)][1:]
    by_measure = zip(*rounds, strict=True)
    return [{key: median(row[key] for row in rows) for key in rows[0]} for rows in by_measure]


def round_trip(
    client: Client, arrays: tuple[Array, Array], cut: Callable[[Array], Sequence[Any]], batch: int
) -> Row:
    """Put the values that `cut` finds in one array, get them into the other, and remove them."""
    src, dst = arrays
    src += 1  # so that an earlier round's bytes fail verification
    values, buffers = cut(src), cut(dst)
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
    empty, full = (servers.enter_context(Client(servers.node(GIB).address)) for _ in range(2))
    src = noise(GIB // 2)

    def put(client: Client, size: int, batch: int, total: int) -> Row:
        keys, values = fresh_keys(total // size), slices(size, src[:total])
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
    """Processes that each run `steps`, and add up what it yields. Its first step prepares."""
    context = multiprocessing.get_context("fork")
    totals, ready = context.Array("q", count, lock=False), context.Barrier(count + 1, timeout=120)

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
    """Put a batch, get it back and remove it, going round `nbytes` of memory."""
    size, batch, _ = WORKLOADS[label]
    client, src = Client(node.address, transport=transport), noise(nbytes)
    keys, dst = fresh_keys(nbytes // size), np.ones_like(src)
    puts, gets = (batches(keys, slices(size, array), batch) for array in (src, dst))
    for (some, values), (_, buffers) in itertools.cycle(zip(puts, gets, strict=True)):
        client.batch_put(some, values)
        check(all(client.batch_get_into(some, buffers)) and values[-1][:64] == buffers[-1][:64], "")
        client.batch_remove(some)
        yield 2 * size * len(some)


def clients(servers: Servers) -> Iterator[Row]:
    """Processes that share 1 GiB of buffers between them, and move values of 64 KiB."""
    node = servers.node(2 * GIB)
    for transport, count in itertools.product(TRANSPORTS, (1, 8, 64)):
        steps = partial(traffic, node, transport, "64K", GIB // 2 // count)
        with background(count, steps) as totals:
            time.sleep(SECONDS / 2)
            before, began = np.array(totals[:]), time.perf_counter()
            time.sleep(2 * SECONDS)
            rates = (np.array(totals[:]) - before) / (time.perf_counter() - began) / 1e9
        row = {"GB/s": rates.sum(), "slowest_of_mean": rates.min() / rates.mean()}
        yield {"transport": transport, "clients": count, **row}


def churn(node: Node, transport: Transport) -> Iterator[int]:
    """Put new values of 4 KiB without end."""
    size, batch, _ = WORKLOADS["4K"]
    client, values = Client(node.address, transport=transport), slices(size, noise(size * batch))
    while True:
        client.batch_put(fresh_keys(batch), values)
        yield size * batch


def lookups(servers: Servers) -> Iterator[Row]:
    """Lookups beside another client's load. The control aims that load at a second node."""
    bulk = partial(traffic, label="32M", nbytes=128 * MIB)
    cases: list[tuple[str, Any, int, int]] = [
        ("bulk", bulk, 32, GIB),
        ("eviction", churn, 20_000, 256 * MIB),
    ]
    for load, steps, count, dram in cases:
        node, other, keys = servers.node(dram), servers.node(dram), fresh_keys(count)
        for transport in TRANSPORTS:
            with Client(node.address, transport=transport) as client:
                client.batch_put(keys, [b"x"] * count)
                client.batch_pin(keys)
                for beside, target in ("nothing", None), ("other node", other), ("same node", node):
                    with background(int(bool(target)), partial(steps, target, transport)):
                        time.sleep(SECONDS / 4 if target else 0)  # until the node is full
                        row = latencies(partial(client.batch_exists, keys))
                    yield {"load": load, "transport": transport, "keys": count, "on": beside, **row}
                check(all(client.batch_exists(keys)), "pinned keys are missing")


def latencies(call: Callable[[], object]) -> Row:
    """A call every millisecond or so, as a scheduler makes them."""
    micros, until = [], time.monotonic() + SECONDS
    while time.monotonic() < until:
        micros.append(timed(call, [()]) * 1e6)
        time.sleep(0.001)
    return {"p50_us": np.percentile(micros, 50), "p99_us": np.percentile(micros, 99)}


def objects(servers: Servers) -> Iterator[Row]:
    """Nanoseconds a key, in calls of 128 random ones, as a node fills with 256-byte values."""
    node = servers.node(3 * GIB, "dram.max_objects = 11_000_000")
    client, held = servers.enter_context(Client(node.address)), 0
    sample, step, rng = 16_384, 50_000, np.random.default_rng(0)
    values, buffers = slices(256, noise(256 * sample)), slices(256, noise(256 * sample))
    at_start = heap_bytes(node.process.pid)

    def some_held() -> list[str]:
        return [f"{number:032}" for number in rng.integers(held, size=sample).tolist()]

    def measure() -> Row:
        new = fresh_keys(sample)
        seconds = {
            "put_ns": timed(client.batch_put, batches(new, values, 128)),
            "get_ns": timed(client.batch_get_into, batches(some_held(), buffers, 128)),
            "exists_ns": timed(
                client.batch_exists, [(keys,) for keys, _ in batches(some_held(), values, 128)]
            ),
        }
        check(buffers[-1] == values[0], "bytes differ")
        client.batch_remove(new)
        return {name: 1e9 * spent / sample for name, spent in seconds.items()}

    for count in 100_000, 1_000_000, 10_000_000:
        while held < count:
            keys = [f"{number:032}" for number in range(held, held + step)]
            held += client.batch_put(keys, [values[0]] * step).count(Status.OK)
        heap = (heap_bytes(node.process.pid) - at_start) / count
        yield {"objects": count, **medians(measure)[0], "heap_bytes_each": heap}


def segments(servers: Servers) -> Iterator[Row]:
    """Values of 1 MiB that are a page of 16 KiB from each of 64 layers."""
    import torch

    def paged(array: Array) -> Any:
        return array.reshape(64, -1, 16 * KIB).swapaxes(0, 1)

    cuts: dict[str, Callable[[Array], Sequence[Any]]] = {
        "contiguous": partial(slices, MIB),
        "one strided array": lambda array: list(paged(array)),
        "64 memoryviews": lambda array: [[page.data for page in value] for value in paged(array)],
        "64 arrays": lambda array: [list(value) for value in paged(array)],
        "64 tensors": lambda array: [list(value) for value in torch.from_numpy(paged(array))],
    }
    node, arrays = servers.node(GIB), (noise(GIB // 4), noise(GIB // 4))
    for transport in TRANSPORTS:
        with Client(node.address, transport=transport) as client:
            rows = medians(*(partial(round_trip, client, arrays, cut, 32) for cut in cuts.values()))
        for name, row in zip(cuts, rows, strict=True):
            yield {"transport": transport, "value": name, **row}


def views(servers: Servers) -> Iterator[Row]:
    """Microseconds for each value, to view it in place and to copy it."""
    client = servers.enter_context(Client(servers.node(2 * GIB).address, transport="shm"))
    src, dst = noise(GIB // 2), noise(GIB // 2)

    def view(keys: list[str], values: Sequence[Any]) -> None:
        with client.batch_view(keys) as found:
            check(found[-1][:64] == values[-1][:64], "bytes differ")

    def measure(viewed: Batches, copied: Batches, count: int) -> Row:
        view_us, get_us = timed(view, viewed), timed(client.batch_get_into, copied)
        return {"view_us": view_us * 1e6 / count, "get_us": get_us * 1e6 / count}

    for label, (size, batch, total) in WORKLOADS.items():
        values, buffers = (slices(size, array[:total]) for array in (src, dst))
        keys = fresh_keys(len(values))
        client.batch_put(keys, values)
        viewed, copied = batches(keys, values, batch), batches(keys, buffers, batch)
        yield {"size": label, **medians(partial(measure, viewed, copied, len(keys)))[0]}
        client.batch_remove(keys)


def checksums(servers: Servers) -> Iterator[Row]:
    """Gets that are checked, as by default, and gets with `verify=False`."""
    node, src, dst = servers.node(GIB), noise(GIB // 4), noise(GIB // 4)
    for transport in TRANSPORTS:
        checked = Client(node.address, transport=transport)
        unchecked = Client(node.address, transport=transport, verify=False)
        with checked, unchecked:
            for label, (size, batch, total) in WORKLOADS.items():
                arrays, cut = (src[:total], dst[:total]), partial(slices, size)
                trips = [partial(round_trip, c, arrays, cut, batch) for c in (checked, unchecked)]
                rates = [row["get_GB/s"] for _ in range(5) for row in medians(*trips)]
                ratio = median(np.divide(rates[::2], rates[1::2]))
                yield {"transport": transport, "size": label, "of_unchecked": ratio}


def replicas(servers: Servers) -> Iterator[Row]:
    """Three nodes: a cache keeps one copy, and a retained namespace two."""
    addresses = [node.address for node in servers.three_nodes(GIB)]
    src, dst = noise(GIB // 4), noise(GIB // 4)
    for transport in TRANSPORTS:
        cache = Client(addresses, "cache", "cache", transport)
        retained = Client(addresses, "retained", "retained", transport)
        with cache, retained:
            for label, (size, batch, total) in WORKLOADS.items():
                arrays, cut = (src[: total // 4], dst[: total // 4]), partial(slices, size)
                rows = medians(
                    *(partial(round_trip, c, arrays, cut, batch) for c in (cache, retained))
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

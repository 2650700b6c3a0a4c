"""Compares the file tier with fio on the same disk, and times a restart from the files.

    make bench-tiers    or    python bench/tiers.py --dir /mnt/nvme0

GB means 1e9 bytes. It needs fio, and 17 GiB on the disk.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import GIB, MIB, heap_bytes, timed

from tensortier import Client, Handle

DRAM = GIB
TOTAL = 3 * GIB
COLD = 1536 * MIB
BATCH = 128 * MIB


@contextlib.contextmanager
def node(
    folder: Path, dram: int, capacity: int = TOTAL + BATCH
) -> Iterator[tuple[Client, subprocess.Popen[str]]]:
    """Run a node with its file tier in `folder`, and kill it at the end."""
    config = folder / "node.toml"
    config.write_text(f"file = {{ paths = 'data', capacity = {capacity} }}")
    command = [sys.executable, "-m", "tensortier", "serve", f"--config={config}", f"--dram={dram}"]
    command += ["--listen=127.0.0.1:0", "--admin=127.0.0.1:0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr or []:
                if ready := re.search(r"ready .*listen=(\S+)", line):
                    with Client(ready[1], kind="retained") as client:
                        yield client, process
                    return
            sys.exit(f"the node did not start: {line}")
        finally:
            process.kill()


def fio(folder: Path, mode: str) -> float:
    """Return fio's GB/s for sequential direct I/O, with 32 requests of 1 MiB in flight."""
    flags = f"--name=peer --rw={mode} --size={TOTAL} --bs=1M --iodepth=32 --direct=1 --end_fsync=1"
    command = ["fio", *flags.split(), "--ioengine=io_uring", "--output-format=json"]
    # The node's arena uses huge pages, which give the disk fewer and larger segments, so fio gets
    # them too.
    huge_pages = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    done = subprocess.run(command, cwd=folder, env=huge_pages, capture_output=True, check=True)
    return float(json.loads(done.stdout)["jobs"][0][mode]["bw_bytes"]) / 1e9


class Workload:
    """Retained values of one size, so that none is dropped, in batches of `BATCH` bytes."""

    def __init__(self, client: Client, size: int) -> None:
        self.client = client
        self.size = size
        self.source = np.frombuffer(np.random.default_rng().bytes(BATCH), np.uint8)
        self.targets = np.ones((COLD // BATCH, BATCH), np.uint8)
        self.batches = [
            [f"{at}-{index}" for index in range(BATCH // size)] for at in range(0, TOTAL, BATCH)
        ]

    def put(self, batches: list[list[str]]) -> None:
        for keys in batches:
            self.client.batch_put(keys, list(self.source.reshape(-1, self.size)))

    def spill(self) -> float:
        """Return the GB/s at which bytes reach the disk once DRAM is full."""

        def written() -> int:
            return int(self.client.node_stats()["counters"]["file_written_bytes"])

        self.client.clear()
        self.put(self.batches[: DRAM // BATCH + 1])
        before = written()
        seconds = timed(self.put, [(self.batches[DRAM // BATCH + 1 :],)])
        rate = (written() - before) / seconds / 1e9
        # What is still only in DRAM goes to the disk now, so that the gets measure only reads.
        self.client.batch_put(
            self.batches[-1], list(self.source.reshape(-1, self.size)), durable=True
        )
        return rate

    def cold_get(self, calls: int) -> float:
        """Return the GB/s of gets from disk, with one batch in flight as `calls` calls."""
        buffers = self.targets.reshape(len(self.targets), -1, self.size)
        for keys in self.batches[: DRAM // BATCH]:
            self.client.batch_get_into(keys, list(buffers[0]))
        cold = [
            keys
            for keys in self.batches
            if all(stat and stat.tier == "file" for stat in self.client.batch_stat(keys))
        ][: len(buffers)]
        self.targets[:, ::4096] = 0
        step = BATCH // self.size // calls
        pending: deque[Handle[Any]] = deque()
        start = time.perf_counter()
        for keys, batch_buffers in zip(cold, buffers, strict=True):
            for at in range(0, len(keys), step):
                if len(pending) == calls:
                    pending.popleft().wait()
                part = slice(at, at + step)
                pending.append(self.client.submit_get_into(keys[part], list(batch_buffers[part])))
        for handle in pending:
            handle.wait()
        seconds = time.perf_counter() - start
        if not all(np.array_equal(target, self.source) for target in self.targets):
            sys.exit("wrong bytes")
        return COLD / seconds / 1e9


def throughput(folder: Path, rounds: int) -> None:
    print("GB/s, and of fio   spill         cold get, 2 calls   cold get, 1 call")
    with node(folder, DRAM) as (client, _):
        for size in MIB, 32 * MIB:
            workload = Workload(client, size)
            rows = []
            # The first round allocates the blocks of both files.
            for _round in range(1 + rounds):
                write = fio(folder, "write")
                spill = workload.spill()
                two = workload.cold_get(2)
                read = fio(folder, "read")
                one = workload.cold_get(1)
                rows.append((spill, spill / write, two, two / read, one, one / read))
            medians = map(statistics.median, zip(*rows[1:], strict=True))
            print(f"{size // MIB:2} MiB", ("{:17.2f} {:.2f}" * 3).format(*medians))


def warm_start(folder: Path, size: int, counts: list[int]) -> None:
    print(f"values of {size} bytes   ready after kill -9   without the catalog   memory")
    run_node = partial(node, folder, 64 * MIB, max(TOTAL, counts[-1] * size * 17 // 16))
    stored = 0
    for count in counts:
        with run_node() as (client, _):
            keys = [f"{number:032}" for number in range(stored, count)]
            client.batch_put(keys, [bytes(size)] * len(keys), durable=True)
        stored = count
        seconds = []
        memory = []
        for scan in False, True:
            if scan:
                shutil.rmtree(folder / "data/tensortier.index")
            start = time.perf_counter()
            with run_node() as (client, process):
                seconds.append(time.perf_counter() - start)
                memory.append(heap_bytes(process.pid) // MIB)
                if client.node_stats()["tiers"]["file"]["objects"] != count:
                    sys.exit("values are missing")
                client.remove(keys[0])
                client.put(keys[0], bytes(size), durable=True)
        print(f"{count:14,} {seconds[0]:19.2f} s {seconds[1]:17.2f} s {memory[0]:5} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the file tier.")
    parser.add_argument("--dir", help="on the disk to measure; default: the temporary directory")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for measure in (
        partial(throughput, rounds=args.rounds),
        partial(warm_start, size=512, counts=[250_000, 500_000, 1_000_000, 2_000_000]),
        partial(warm_start, size=256 << 10, counts=[64_000]),
    ):
        with tempfile.TemporaryDirectory(dir=args.dir) as folder:
            measure(Path(folder))


if __name__ == "__main__":
    main()

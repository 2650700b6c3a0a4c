"""The file tier beside fio on the same disk, and the time that a warm start takes.

    make bench-tiers    or    python bench/tiers.py --dir /mnt/nvme0

GB means 1e9 bytes. It needs fio, and 7 GiB on the disk.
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
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensortier import Client

MIB, GIB = 1 << 20, 1 << 30
DRAM, TOTAL, BATCH = GIB, 3 * GIB, 128 * MIB


@contextlib.contextmanager
def node(folder: Path, dram: int) -> Iterator[tuple[Client, subprocess.Popen[str]]]:
    """A node with its file tier in `folder`. It is killed at the end."""
    config = folder / "node.toml"
    config.write_text(f"file = {{ paths = 'data', capacity = {TOTAL + BATCH} }}")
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
    """Sequential and direct, with 32 requests of 1 MiB at the disk."""
    flags = f"--name=peer --rw={mode} --size={TOTAL} --bs=1M --iodepth=32 --direct=1 --end_fsync=1"
    command = ["fio", *flags.split(), "--ioengine=io_uring", "--output-format=json"]
    # The node's arena has huge pages, which make for fewer and larger segments.
    huge_pages = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    done = subprocess.run(command, cwd=folder, env=huge_pages, capture_output=True, check=True)
    return float(json.loads(done.stdout)["jobs"][0][mode]["bw_bytes"]) / 1e9


def timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def spill_and_read(client: Client, size: int) -> tuple[float, float]:
    """Retained values, so that none is dropped. Returns both rates."""
    source, target = np.random.default_rng().bytes(BATCH), bytearray(BATCH)
    values = [memoryview(source)[at : at + size] for at in range(0, BATCH, size)]
    buffers = [memoryview(target)[at : at + size] for at in range(0, BATCH, size)]
    batches = [[f"{at}-{index}" for index in range(len(values))] for at in range(0, TOTAL, BATCH)]

    def written() -> int:
        return int(client.node_stats()["counters"]["file_written_bytes"])

    client.clear()
    before = written()
    seconds = sum(timed(partial(client.batch_put, keys, values)) for keys in batches)
    spill = (written() - before) / seconds / 1e9
    # Values still in DRAM go to the disk first, so that the gets measure only reads.
    client.batch_put(batches[-1], values, durable=True)
    for keys in batches[:8]:
        client.batch_get_into(keys, buffers)
    cold = [
        keys for keys in batches[8:] if all(s and s.tier == "file" for s in client.batch_stat(keys))
    ]
    seconds = 0.0
    for keys in cold:
        target[::4096] = bytes(BATCH // 4096)
        seconds += timed(partial(client.batch_get_into, keys, buffers))
        if target != source:
            sys.exit("wrong bytes")
    return spill, len(cold) * BATCH / seconds / 1e9


def throughput(folder: Path, rounds: int) -> None:
    print("value    spill  fio write  ratio   cold get  fio read  ratio   (GB/s)")
    with node(folder, DRAM) as (client, _):
        for size in MIB, 32 * MIB:
            rows = []
            # The first round allocates the blocks of both files.
            for _round in range(1 + rounds):
                write, (spill, get), read = (
                    fio(folder, "write"),
                    spill_and_read(client, size),
                    fio(folder, "read"),
                )
                rows.append((spill, write, spill / write, get, read, get / read))
            medians = map(statistics.median, zip(*rows[1:], strict=True))
            print(
                "{:2} MiB {:7.2f} {:10.2f} {:6.2f} {:10.2f} {:9.2f} {:6.2f}".format(
                    size // MIB, *medians
                )
            )


def warm_start(folder: Path) -> None:
    print("values on file   ready after kill -9   without the index   memory")
    stored = 0
    for count in 250_000, 500_000, 1_000_000, 2_000_000:
        with node(folder, 64 * MIB) as (client, _):
            keys = [f"{number:032}" for number in range(stored, count)]
            client.batch_put(keys, [bytes(512)] * len(keys), durable=True)
        stored, seconds, memory = count, [], []
        for scan in False, True:
            if scan:
                shutil.rmtree(folder / "data/tensortier.index")
            start = time.perf_counter()
            with node(folder, 64 * MIB) as (client, process):
                seconds.append(time.perf_counter() - start)
                status = Path(f"/proc/{process.pid}/status").read_text()
                memory.append(int(status.split("RssAnon:")[1].split()[0]) >> 10)
                if client.node_stats()["tiers"]["file"]["objects"] != count:
                    sys.exit("values are missing")
                client.remove(keys[0])
                client.put(keys[0], bytes(512), durable=True)
        print(f"{count:14,} {seconds[0]:19.2f} s {seconds[1]:17.2f} s {memory[0]:5} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the file tier.")
    parser.add_argument("--dir", help="on the disk to measure; default: the temporary directory")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for measure in partial(throughput, rounds=args.rounds), warm_start:
        with tempfile.TemporaryDirectory(dir=args.dir) as folder:
            measure(Path(folder))


if __name__ == "__main__":
    main()

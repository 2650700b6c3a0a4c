"""Benchmark tensor stores on one host, beside memcpy and a bare TCP stream. GB means 1e9 bytes.

Run it under tools/offline: Mooncake's data port listens on every interface.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import numpy as np
from drivers import DRIVERS, Array, Buffers, Driver
from harness import GIB, HOST, KIB, MIB, Row, check, timed

WORKLOADS = {  # value size, batch, bytes per round
    "4K": (4 * KIB, 128, 128 * MIB),
    "64K": (64 * KIB, 128, 512 * MIB),
    "1M": (MIB, 32, GIB),
    "32M": (32 * MIB, 4, GIB),
}


def store_round(driver: Driver, src: Array, dst: Array, size: int, batch: int) -> Row:
    """Put `src` in a store, get it into `dst` and remove it. Return the rates."""
    prefix = os.urandom(12).hex()
    step = size * batch
    starts = range(0, src.nbytes, step)
    keys = [[f"{prefix}{at // size + i:08}" for i in range(batch)] for at in starts]
    puts = [(k, Buffers(src[at : at + step], size)) for k, at in zip(keys, starts, strict=True)]
    gets = [(k, Buffers(dst[at : at + step], size)) for k, at in zip(keys, starts, strict=True)]
    row = {"put_GB/s": src.nbytes / timed(driver.put, puts) / 1e9}
    row["get_GB/s"] = src.nbytes / timed(driver.get_into, gets) / 1e9
    check(np.array_equal(src, dst), "bytes differ")
    if size == 4 * KIB:
        row["exists_keys/s"] = batch * len(keys) / timed(driver.exists, [(k,) for k in keys])
        one = Buffers(dst[:size], size)
        singles = [[key] for k in keys for key in k[::16]]
        micros = [timed(driver.get_into, [(key, one)]) * 1e6 for key in singles]
        row["get_p50_us"], row["get_p99_us"] = np.percentile(micros, [50, 99])
    check(all(driver.exists(keys[0])), "stored keys are missing")
    for batch_keys in keys:
        driver.remove(batch_keys)
    check(not any(driver.exists(keys[0])), "removed keys remain")
    return row


def memcpy_round(src: Array, dst: Array, size: int, batch: int) -> Row:
    """Time one copy on one thread. For the larger sizes libc uses non-temporal stores."""
    return {"get_GB/s": src.nbytes / timed(np.copyto, [(dst, src)]) / 1e9}


def stream_round(src: Array, dst: Array, size: int, batch: int) -> Row:
    """Time raw bytes from a child process over one TCP connection, in the second of two passes."""
    with socket.create_server((HOST, 0)) as listener, socket.socket() as reader:
        reader.connect(listener.getsockname())
        with listener.accept()[0] as writer:
            if (child := os.fork()) == 0:
                try:
                    reader.close()
                    while writer.recv(1):
                        timed(writer.sendall, [(view,) for view in Buffers(src, MIB).views])
                finally:
                    os._exit(0)
        dst = np.empty_like(src)  # allocated after the fork, so not copy-on-write
        reads = [(view, 0, socket.MSG_WAITALL) for view in Buffers(dst, MIB).views]
        for _ in range(2):
            reader.sendall(b"!")
            seconds = timed(reader.recv_into, reads)
    os.waitpid(child, 0)
    check(np.array_equal(src, dst), "bytes differ")
    return {"get_GB/s": src.nbytes / seconds / 1e9}


BASELINES = {"memcpy": memcpy_round, "tcp-stream": stream_round}


def measure(name: str, sizes: list[str], rounds: int) -> Iterable[Row]:
    with ExitStack() as stack:
        driver = stack.enter_context(DRIVERS[name]()) if name in DRIVERS else None
        run = partial(store_round, driver) if driver else BASELINES[name]
        src = driver.alloc(GIB) if driver else np.empty(GIB, np.uint8)
        dst = driver.alloc(GIB) if driver else np.empty(GIB, np.uint8)
        src.view(np.uint64)[:] = np.random.PCG64(0).random_raw(GIB // 8)
        for label in sizes:
            size, batch, total = WORKLOADS[label]
            samples = []
            for _ in range(1 + rounds):
                src[:total] += 1  # so that an earlier round's bytes fail verification
                samples.append(run(src[:total], dst[:total], size, batch))
            medians = {key: np.median([row[key] for row in samples[1:]]) for key in samples[0]}
            yield {"driver": name, "size": label, **medians, "rounds": samples[1:]}


def main() -> None:
    names = [*BASELINES, *DRIVERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drivers", nargs="+", choices=names, default=names)
    parser.add_argument("--sizes", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5, help="measured, after one warm-up")
    parser.add_argument("--stock", action="store_true", help="leave the peers at their defaults")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    check(len(socket.if_nameindex()) == 1, "run it under tools/offline")
    if args.worker:
        with os.fdopen(os.dup(1), "w") as out:
            os.dup2(2, 1)  # native libraries log to stdout
            json.dump(list(measure(args.worker, args.sizes, args.rounds)), out)
        return
    rows: list[Row] = []
    # Each driver runs in its own process, since the other stores read their environment only once.
    for name in args.drivers:
        tuning = DRIVERS[name].tuning if name in DRIVERS and not args.stock else {}
        command = [sys.executable, *sys.argv, "--worker", name]
        done = subprocess.run(command, env=tuning | os.environ, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr[-4000:]}")
        rows += json.loads(done.stdout)
    if args.json:
        print(json.dumps(rows, indent=2))
        return
    columns = "put_GB/s", "get_GB/s", "exists_keys/s", "get_p50_us", "get_p99_us"
    print(f"{'driver':18}size", *(f"{column:>13}" for column in columns))
    for row in rows:
        cells = (f"{row[c]:13.2f}" if c in row else f"{'-':>13}" for c in columns)
        print(f"{row['driver']:18}{row['size']:>4}", *cells)


if __name__ == "__main__":
    main()

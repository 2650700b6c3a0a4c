"""Measures `tensortier.weights` with SmolLM2-135M, and fails if a target is missed.

On one host, it times a publish and a load in place beside safetensors on tmpfs, Ray's object store
and torchstore. On nine hosts, it counts the bytes on their interfaces. Run it under
`tools/offline`, as root.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness import GIB, MIB, Servers, check
from hosts import GATEWAY, Host, make_network, read_line

from tensortier import Client, UnreachableError
from tensortier.weights import Weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
READING_HOSTS = 8
WORKERS_PER_HOST = 2
# A worker loads what each line of its input asks for, and answers with a digest of its tensors.
WORKER = """
import json, sys, zlib
import torch
from tensortier.weights import Weights

weights = Weights("policy", address=sys.argv[1])
tensors, have = {}, None
for line in sys.stdin:
    part = json.loads(line)["part"]
    with weights.open() as version:
        widths = {name: it.shape[1] for name, it in version.tensors.items() if len(it.shape) == 2}
        slices = {name: (slice(None), slice(size // part)) for name, size in widths.items()}
        if not json.loads(line)["have"]:
            shapes = {name: it.shape for name, it in version.tensors.items()}
            shapes |= {name: (shapes[name][0], size // part) for name, size in widths.items()}
            tensors = {name: torch.empty(it, dtype=torch.bfloat16) for name, it in shapes.items()}
            have = None
        version.load_into(tensors, slices, have)
        have = version.info.version
    print(sum(zlib.crc32(it.view(torch.uint8).numpy()) for it in tensors.values()), flush=True)
"""
PUBLISHER = """
import sys, zlib
import torch
sys.path.insert(0, sys.argv[3])
from weights_steps import load_model, take_step
from tensortier.weights import Weights

weights = Weights("policy", address=sys.argv[1])
tensors = load_model(sys.argv[2])
for step, line in enumerate(sys.stdin):
    take_step(tensors, step)
    weights.publish(tensors)
    parts = [it[:, : it.shape[1] // int(line)] if it.ndim == 2 else it for it in tensors.values()]
    print(sum(zlib.crc32(it.contiguous().view(torch.uint8).numpy()) for it in parts), flush=True)
"""


def on_one_host(path: str, torchstore: str | None) -> dict[str, list[float]]:
    """Return each store's median seconds for a publish and a load. Their rounds take turns."""
    import ray
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file
    from weights_steps import Tensors, medians, rounds

    with Servers() as servers:
        address = servers.node(2 * GIB).address
        ours = Weights("policy", address=address)
        plain = Weights("plain", deltas=False, address=address)
        file = servers.folder("/dev/shm") / "model.safetensors"
        ray.init(num_cpus=1, include_dashboard=False, object_store_memory=GIB)
        servers.callback(ray.shutdown)
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        objects: list[Any] = []

        def save(tensors: Tensors) -> None:
            save_file(tensors, file.with_suffix(".new"))
            file.with_suffix(".new").replace(file)

        def load_saved(target: Tensors) -> None:
            with safe_open(file, "pt") as saved:
                for name, tensor in target.items():
                    tensor.copy_(saved.get_tensor(name))

        # Ray shares arrays without a copy, where it would pickle tensors.
        def put_in_ray(tensors: Tensors) -> None:
            arrays = {name: it.view(torch.int16).numpy() for name, it in tensors.items()}
            objects[:] = [*objects[-1:], ray.put(arrays)]

        def load_from_ray(target: Tensors) -> None:
            for name, array in ray.get(objects[-1]).items():
                target[name].view(torch.int16).copy_(torch.from_numpy(array))

        stores = {
            "tensortier": rounds(path, ours.publish, ours.load_into),
            "tensortier, deltas=False": rounds(path, plain.publish, plain.load_into),
            "safetensors": rounds(path, save, load_saved),
            "Ray": rounds(path, put_in_ray, load_from_ray),
        }
        turns = list(zip(*stores.values(), strict=True))
    times = {name: medians([turn[at] for turn in turns]) for at, name in enumerate(stores)}
    if torchstore:
        command = [f"{torchstore}/bin/python", str(Path(__file__).with_name("weights_steps.py"))]
        variables = os.environ | {"LD_LIBRARY_PATH": f"{torchstore}/driver"}
        run = subprocess.run(
            [*command, path],
            capture_output=True,
            text=True,
            env=variables,
            timeout=900,
            check=False,
        )
        if run.returncode == 0:
            times["torchstore"] = json.loads(run.stdout.splitlines()[-1])
        else:
            print("torchstore does not run here:", run.stderr.strip().splitlines()[-1])
    return times


def start_cluster(servers: Servers) -> list[Host]:
    make_network()
    etcd = f"http://{GATEWAY}:2379"
    listen = f"--listen-client-urls={etcd},http://127.0.0.1:2379"
    directory = f"--data-dir={servers.folder()}/etcd"
    servers.spawn(2379, "etcd", directory, listen, f"--advertise-client-urls={etcd}")
    token = servers.folder("/dev/shm") / "token"
    token.write_text(os.urandom(16).hex())
    os.environ |= {"TENSORTIER_TOKEN_FILE": str(token), "TENSORTIER_CLUSTER_ETCD": etcd}
    os.environ |= {"TENSORTIER_LOG_LEVEL": "error", "TENSORTIER_CLUSTER_LEASE": "30s"}
    hosts = [Host(servers, number) for number in range(1 + READING_HOSTS)]
    for host in hosts:
        host.python("-m", "tensortier", "serve", f"--listen={host.address}:7400", f"--dram={GIB}")
    for _ in range(600):
        with suppress(UnreachableError), Client(f"{hosts[0].address}:7400") as client:
            report = client.cluster()
            if len(report["nodes"]) == len(hosts) and report["moving_slots"] == 0:
                return hosts
        time.sleep(0.1)
    raise RuntimeError("the nodes did not join")


def ask(processes: "list[subprocess.Popen[str]]", line: object) -> set[str]:
    for process in processes:
        print(json.dumps(line), file=process.stdin)
    return {read_line(process) for process in processes}


def between_hosts(path: str) -> dict[str, int]:
    """Return the bytes that each case has moved."""
    with Servers() as servers:
        source, *hosts = start_cluster(servers)
        here = str(Path(__file__).parent)
        publisher = [source.python("-c", PUBLISHER, f"{source.address}:7400", path, here)]
        workers = [
            host.python("-c", WORKER, f"{host.address}:7400")
            for host in hosts
            for _ in range(WORKERS_PER_HOST)
        ]
        moved = {}
        before = [host.traffic() for host in (source, *hosts)]
        check(ask(publisher, 1) == ask(workers, {"part": 1, "have": False}), "weights differ")
        moved["sent"] = source.traffic()[1] - before[0][1]
        received = [
            host.traffic()[0] - earlier[0] for host, earlier in zip(hosts, before[1:], strict=True)
        ]
        moved["received"] = max(received)

        # This reader's host has no node, so every byte that it loads crosses its interface.
        outside = Host(servers, 1 + READING_HOSTS)
        reader = [outside.python("-c", WORKER, f"{source.address}:7400")]
        for case, part, have in ("whole", 1, False), ("delta", 1, True), ("quarter", 4, False):
            digest = ask(publisher, part)
            earlier = sum(outside.traffic())
            check(ask(reader, {"part": part, "have": have}) == digest, "weights differ")
            moved[case] = sum(outside.traffic()) - earlier
    return moved


def main() -> None:
    from huggingface_hub import hf_hub_download

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torchstore", help="the environment from tools/torchstore-env")
    arguments = parser.parse_args()
    path = hf_hub_download(MODEL, "model.safetensors")
    size = Path(path).stat().st_size
    print(f"{MODEL}: {size / MIB:.0f} MiB")

    times = on_one_host(path, arguments.torchstore)
    for name, (publish, load) in times.items():
        print(f"{name:25} publish {publish * 1e3:7.1f} ms, load {load * 1e3:7.1f} ms")
    # Each result has its label, its value, and the least and the most that meet its target.
    results: list[tuple[str, float, float, float]] = []
    for peer, target in ("safetensors", 3), ("Ray", 1), ("torchstore", 1):
        for at, step in enumerate(["publish", "load"] if peer in times else []):
            ratio = times[peer][at] / times["tensortier"][at]
            results.append((f"{step}, times as fast as {peer}", ratio, target, float("inf")))

    moved = between_hosts(path)
    for case, label, most in [
        ("whole", "a whole load", float("inf")),
        ("delta", "1% of the elements have changed", 1 / 25),
        ("quarter", "a quarter of each matrix's columns", 0.3),
        ("sent", f"the publisher's host sends to {READING_HOSTS} hosts", 2),
        ("received", "the most that one of those receives", float("inf")),
    ]:
        results.append((f"models on the wire: {label}", moved[case] / size, 0, most))
    for label, value, least, most in results:
        print(f"{label:62} {value:7.3f}", "" if least <= value <= most else "MISSES ITS TARGET")
    sys.exit(0 if all(least <= value <= most for _, value, least, most in results) else 1)


if __name__ == "__main__":
    main()

"""Starts TransferQueue jobs for the tests, and writes and reads their samples."""

import contextlib
import json
import os
from pathlib import Path

import ray
import torch
import transfer_queue as tq
from nodes import Node, eventually, http_get
from omegaconf import OmegaConf
from tensordict import TensorDict

import tensortier.transfer_queue  # noqa: F401

FIRST_RELEASE_CHECKPOINT = Path(__file__).parent / "fixtures/transfer-queue-0.1.0"


def node_with_file_tier(folder, **options):
    """Start a node with 8 MiB of DRAM. One that is started on the same folder has its values."""
    (folder / "node.toml").write_text(f"file.paths = '{folder}/data'\nfile.capacity = '128M'")
    return Node("--dram", "8MiB", "--config", folder / "node.toml", **options)


def controller_is_gone():
    # A process caches an actor's name, and may learn of its death later than the cluster does.
    try:
        ray.get_actor("TransferQueueController", namespace="transfer_queue")
    except ValueError:
        return not ray.util.list_named_actors(all_namespaces=True)
    return False


@contextlib.contextmanager
def running_job(**settings):
    backend = {"storage_backend": "TensorTier", "TensorTier": settings}
    try:
        yield tq.init(OmegaConf.create({"backend": backend}))
    finally:
        tq.close()
        eventually(controller_is_gone)


def put(keys, **fields):
    tq.kv_batch_put(list(keys), "train", TensorDict(fields, batch_size=len(keys)))


def get(keys, field):
    column = tq.kv_batch_get(list(keys), "train", field)[field]
    return [comparable(row) for row in (column.unbind() if torch.is_tensor(column) else column)]


def comparable(value):
    if isinstance(value, dict | TensorDict):
        return {name: comparable(item) for name, item in value.items()}
    if torch.is_tensor(value):
        return (
            value.dtype,
            value.shape,
            value.contiguous().flatten().view(torch.uint8).numpy().tobytes(),
        )
    return value


class MakesADirectory:
    """Unpickling this object creates a directory, which shows that the pickle was run."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def namespaces(node):
    _, body = http_get(f"http://{node.admin}/v1/namespaces")
    return [namespace["name"] for namespace in json.loads(body)["namespaces"]]


def assert_first_release_samples():
    """Check that the job has the samples of `FIRST_RELEASE_CHECKPOINT`."""
    large = torch.arange(10_000, dtype=torch.int32).reshape(2, 50, 100)
    assert tq.kv_list() == {"train": {"a": {"step": 1}, "b": {"step": 2}}}
    assert get("ab", "large") == list(map(comparable, large))
    assert get("ab", "small") == list(map(comparable, torch.tensor([[1.0, 2], [3, 4]])))
    assert get("ab", "text@1") == ["long " * 4000, "short"]

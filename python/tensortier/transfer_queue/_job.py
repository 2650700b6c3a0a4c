"""A job's namespace and node, which the first `tq.init` makes and its `tq.close` ends."""

import contextlib
import logging
import os
import secrets
import uuid
import weakref
from typing import Any

import ray
import torch
from omegaconf import DictConfig, OmegaConf, open_dict

from tensortier._client import Client
from tensortier._devices import read_device
from tensortier._errors import ArgumentError, Error
from tensortier._local_node import LocalNode
from tensortier._options import OPTIONS, check_options, connect, default_address, default_namespace
from tensortier._spelling import SLIP_SIMILARITY, misspelt, nearest
from tensortier._undertaker import dropped_if_killed
from tensortier.transfer_queue._signing import SECRET_BYTES

BACKEND = "TensorTier"
DEFAULT_DRAM = "4GiB"
OWN_OPTIONS = ("dram", "config", "output_device")

logger = logging.getLogger("tensortier")


class Job(str):
    """The name of the job's namespace, which is all that a logged configuration shows of it.

    Ray takes it to the workers with its attributes, and unpickling it imports this backend.
    """

    options: dict[str, Any]
    output_device: torch.device
    # It signs the job's pickles.
    secret: bytes


def _new_job(options: dict[str, Any], output_device: torch.device) -> Job:
    job = Job(options["namespace"])
    job.options = options
    job.output_device = output_device
    job.secret = secrets.token_bytes(SECRET_BYTES)
    return job


class _Owner:
    """`tq.close` has no hook for outside backends, but it lets go of this."""

    def __init__(self, resources: contextlib.ExitStack) -> None:
        weakref.finalize(self, _close_in, os.getpid(), resources)


def _close_in(process: int, resources: contextlib.ExitStack) -> None:
    if os.getpid() == process:
        resources.close()


def _drop(client: Client) -> None:
    try:
        client.drop()
    except Error as error:
        logger.error("the job's namespace %r is left behind: %s", client.namespace, error)


def _check_surroundings(conf: DictConfig) -> None:
    """TransferQueue ignores a misspelt section, and options that lie outside of theirs."""
    section = f"backend.{BACKEND}"
    for name in conf:
        if nearest(name, [BACKEND], SLIP_SIMILARITY):
            raise misspelt(name, section)
    for name in map(str, conf.backend):
        if name != BACKEND and nearest(name, [BACKEND], SLIP_SIMILARITY):
            raise misspelt(f"backend.{name}", section)
        if option := nearest(name, OPTIONS.union(OWN_OPTIONS), SLIP_SIMILARITY):
            raise misspelt(f"backend.{name}", f"{section}.{option}")


def start_job(conf: DictConfig) -> object:
    _check_surroundings(conf)
    section = conf.backend.get(BACKEND) or OmegaConf.create({})
    settings = OmegaConf.to_container(section, resolve=True)
    # A configuration that an earlier `tq.init` returned has that job in it.
    settings.pop("job", None)
    check_options(settings, *OWN_OPTIONS)
    options = {name: value for name, value in settings.items() if value is not None}
    output_device = read_device("output_device", options.pop("output_device", "cpu"))
    flags = [f"--{name}={options.pop(name)}" for name in ("dram", "config") if name in options]
    stem = options.get("namespace") or default_namespace("transfer-queue")
    options["namespace"] = f"{stem}-{uuid.uuid4().hex}"
    if not flags:
        options.setdefault("address", default_address())
    with contextlib.ExitStack() as resources:
        if not options.get("address"):
            host = ray.util.get_node_ip_address().strip("[]")
            node = LocalNode(host, flags or [f"--dram={DEFAULT_DRAM}"])
            resources.callback(node.stop)
            options = node.options(options)
        elif flags:
            raise ArgumentError("dram and config are for a local node, so leave out the address")
        else:
            resources.enter_context(dropped_if_killed(options))
        resources.callback(_drop, resources.enter_context(connect(options, "retained")))
        with open_dict(conf.backend):
            conf.backend[BACKEND] = {**settings, "job": _new_job(options, output_device)}
        return _Owner(resources.pop_all())

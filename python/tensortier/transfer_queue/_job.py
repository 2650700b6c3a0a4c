"""Starts a job from its options, with a local node if needed, and ends it at `tq.close`."""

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
from tensortier._option_names import TYPO_SIMILARITY, closest_name, unknown_option
from tensortier._options import (
    OPTIONS,
    check_options,
    connect,
    default_address,
    default_namespace,
    read_seconds,
)
from tensortier.transfer_queue._attach import attach, has_file_tier
from tensortier.transfer_queue._liveness import mark_namespace
from tensortier.transfer_queue._naming import read_naming
from tensortier.transfer_queue._records import Generation
from tensortier.transfer_queue._signing import SECRET_BYTES, Signer

BACKEND = "TensorTier"
DEFAULT_DRAM = "4GiB"
# Long enough to outlast a pause in a debugger or a network fault. A late clean-up costs only space.
DEFAULT_LEASE_TTL_SECONDS = 600
OWN_OPTIONS = ("dram", "config", "lease_ttl", "output_device", "job_name", "secret_file", "durable")

logger = logging.getLogger("tensortier")


class Job(str):
    """What every process needs to join a job. As a string, it is the name of the job's namespace.

    It is a `str` so that a logged configuration shows only that name, and no token or secret. Ray
    pickles it for the workers with its attributes, and unpickling it imports this backend.
    """

    options: dict[str, Any]
    output_device: torch.device
    # The seconds of the namespace's lease, or `None` for a named job or on a local node.
    lease_ttl: float | None
    # The key that signs the job's pickles.
    secret: bytes
    durable: bool = False
    # This controller's generation of a named job.
    generation: Generation | None = None


def _new_job(options: dict[str, Any], output_device: torch.device, lease_ttl: float | None) -> Job:
    job = Job(options["namespace"])
    job.options = options
    job.output_device = output_device
    job.lease_ttl = lease_ttl
    job.secret = secrets.token_bytes(SECRET_BYTES)
    return job


class _Owner:
    """Closes the job's resources when it is garbage-collected, or at exit.

    `tq.close` has no hook for other projects' backends, but it drops its reference to this object.
    """

    def __init__(self, resources: contextlib.ExitStack) -> None:
        weakref.finalize(self, _close_unless_forked, os.getpid(), resources)


def _close_unless_forked(owner_pid: int, resources: contextlib.ExitStack) -> None:
    if os.getpid() == owner_pid:
        resources.close()


def _drop(client: Client) -> None:
    try:
        client.drop()
    except Error as error:
        logger.error("the job's namespace %r is left behind: %s", client.namespace, error)


def _check_file_tier(client: Client) -> None:
    """Refuse `durable` now, and not at the job's first put, if the node cannot provide it."""
    if not has_file_tier(client):
        raise ArgumentError(f"durable needs a file tier, and the node {client.address} has none")


def _check_misplaced_options(conf: DictConfig) -> None:
    """Reject a misspelt section, or an option outside it. TransferQueue would ignore both."""
    section = f"backend.{BACKEND}"
    for name in conf:
        if closest_name(name, [BACKEND], TYPO_SIMILARITY):
            raise unknown_option(name, section)
    for name in map(str, conf.backend):
        if name != BACKEND and closest_name(name, [BACKEND], TYPO_SIMILARITY):
            raise unknown_option(f"backend.{name}", section)
        if option := closest_name(name, OPTIONS.union(OWN_OPTIONS), TYPO_SIMILARITY):
            raise unknown_option(f"backend.{name}", f"{section}.{option}")


def start_job(conf: DictConfig) -> object:
    """Create the job, add it to `conf`, and return the object whose release ends the job.

    TransferQueue calls this in the first `tq.init`, and passes `conf` on to the other processes.
    """
    _check_misplaced_options(conf)
    section = conf.backend.get(BACKEND) or OmegaConf.create({})
    settings = OmegaConf.to_container(section, resolve=True)
    # A configuration that an earlier `tq.init` returned still has the earlier job.
    settings.pop("job", None)
    check_options(settings, *OWN_OPTIONS)
    options = {name: value for name, value in settings.items() if value is not None}
    output_device = read_device("output_device", options.pop("output_device", "cpu"))
    durable = options.pop("durable", False)
    if not isinstance(durable, bool):
        raise ArgumentError(f"durable must be true or false, not {durable!r}")
    naming = read_naming(options.pop("job_name", None), options.pop("secret_file", None))
    if naming and "lease_ttl" in options:
        raise ArgumentError("a job with a job_name stays until it is dropped, so omit lease_ttl")
    lease_ttl = read_seconds(
        "lease_ttl", options.pop("lease_ttl", DEFAULT_LEASE_TTL_SECONDS), 1, 3600
    )
    flags = [f"--{name}={options.pop(name)}" for name in ("dram", "config") if name in options]
    prefix = options.get("namespace") or default_namespace("transfer-queue")
    options["namespace"] = f"{prefix}-{naming.name if naming else uuid.uuid4().hex}"
    if not flags:
        options.setdefault("address", default_address())
    with contextlib.ExitStack() as resources:
        has_local_node = not options.get("address")
        if has_local_node and naming:
            raise ArgumentError("job_name needs an address, since a local node ends with the job")
        if has_local_node:
            host = ray.util.get_node_ip_address().strip("[]")
            node = LocalNode(host, flags or [f"--dram={DEFAULT_DRAM}"])
            resources.callback(node.stop)
            options = node.options(options)
        elif flags:
            raise ArgumentError("dram and config are for a local node, so leave out the address")
        client = resources.enter_context(connect(options, "retained"))
        # A local node needs no lease, since it ends with this process.
        job = _new_job(options, output_device, None if has_local_node or naming else lease_ttl)
        job.durable = durable
        if not naming:
            resources.callback(_drop, client)
        if durable:
            _check_file_tier(client)
        if naming:
            job.secret = naming.secret
            job.generation = attach(client, Signer(job.secret))
        else:
            if job.lease_ttl is not None:
                client._lease_namespace(job.lease_ttl)
            mark_namespace(client, durable=durable)
        with open_dict(conf.backend):
            conf.backend[BACKEND] = {**settings, "job": job}
        return _Owner(resources.pop_all())

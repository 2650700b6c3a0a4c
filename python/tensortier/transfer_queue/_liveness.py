"""Tells a process whether the namespace is still its job's, and its controller's.

A client cannot see that its namespace has been dropped: gets miss, and a put creates the namespace
again. So a job starts by storing `JOB_KEY`, and a process that finds that key missing knows that
the job's samples have gone with it. In a named job, the key holds the id of the newest controller.
"""

from typing import Any

from tensortier._client import Client
from tensortier._errors import Error

JOB_KEY = "job"


class NamespaceGoneError(Error):
    """The job's namespace has been dropped or lost, with its samples."""


def _gone_error(client: Client, is_named: bool) -> NamespaceGoneError:
    causes = "the namespace was dropped or lost on its nodes"
    if is_named:
        causes += "; call tq.close and tq.init to start the job again"
    else:
        causes = (
            "the job was closed, all its processes were silent for backend.TensorTier.lease_ttl, "
            f"or {causes}; load a checkpoint or start a new job"
        )
    return NamespaceGoneError(
        f"the job's namespace {client.namespace!r} is gone, and so are its samples: {causes}"
    )


def mark_namespace(client: Client, controller: bytes = b"", *, durable: bool = False) -> None:
    """Record that the namespace holds the job's samples, and which controller a named job has."""
    client.put(JOB_KEY, controller, durable=durable)


def check_namespace(client: Client, controller: bytes, *keys: str) -> list[Any]:
    """Raise `Error` if the namespace has gone, or changed its controller, since `mark_namespace`.

    Return the values of `keys`, which are read in the same call to save a round trip.
    """
    mark, *values = client.batch_get([JOB_KEY, *keys])
    if mark is None:
        raise _gone_error(client, is_named=bool(controller))
    if not isinstance(mark, bytes) or mark != controller:
        raise Error(
            f"a newer controller has attached to the job {client.namespace!r}, so this process "
            "may no longer use it"
        )
    return values

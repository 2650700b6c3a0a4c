"""Tells a job's namespace from an empty one that has the same name.

A client cannot see that its namespace has been dropped: gets miss, and a put creates the namespace
again. So a job starts by storing `JOB_KEY`, and a process that finds that key missing knows that
the job's samples have gone with it.
"""

from tensortier._client import Client
from tensortier._errors import Error

JOB_KEY = "job"


class NamespaceGoneError(Error):
    """The job's namespace has been dropped or lost, with its samples."""


def gone_error(client: Client) -> NamespaceGoneError:
    return NamespaceGoneError(
        f"the job's namespace {client.namespace!r} is gone, and so are its samples: the job was "
        "closed, all its processes were silent for backend.TensorTier.lease_ttl, or the namespace "
        "was dropped or lost on its nodes; load a checkpoint or start a new job"
    )


def mark_namespace(client: Client) -> None:
    """Record that the namespace holds the job's samples."""
    client.put(JOB_KEY, b"")


def check_namespace(client: Client) -> None:
    """Raise `NamespaceGoneError` if the namespace has gone since `mark_namespace`."""
    if client.get(JOB_KEY) is None:
        raise gone_error(client)

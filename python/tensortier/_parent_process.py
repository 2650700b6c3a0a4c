"""Lets a helper process notice the end of its parent, which holds a pipe to its standard input."""

import os
import select

POLL_SECONDS = 1.0


def wait_for_parent(parent: int) -> bytes:
    """Wait for a byte from the process `parent` and return it, or return b"" once it has ended."""
    # The pid is polled too, since a fork of the parent keeps the pipe open after the parent ends.
    while not select.select([0], [], [], POLL_SECONDS)[0]:
        try:
            os.kill(parent, 0)
        except OSError:
            return b""
    return os.read(0, 1)

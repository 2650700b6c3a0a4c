"""A watchdog process that drops a namespace if the process that owns it dies without doing so.

A value lease cannot do this. Only the client that created a lease can put values with it, while
here other processes write the values, which must outlive their writers.

The watchdog runs this module as `__main__`. It reads the client's options from its standard input.
After those, one byte means that the owner has cleaned up by itself.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from tensortier._errors import Error
from tensortier._options import connect
from tensortier._parent_process import wait_for_parent

# The namespace is dropped twice, since the owner's workers may write for a moment after its death,
# which creates the namespace again.
DROP_DELAYS_SECONDS = (0, 30)


@contextlib.contextmanager
def drop_namespace_if_killed(options: Mapping[str, Any]) -> Iterator[None]:
    """Drop the namespace that the client `options` name, if this process dies inside the block."""
    owner = os.getpid()
    command = [sys.executable, "-m", __name__, str(owner), options["namespace"]]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as starter:
        assert starter.stdin is not None
        pickle.dump(dict(options), starter.stdin)
        starter.stdin.flush()
        if status := starter.wait():
            raise Error(f"{' '.join(command)} ended with status {status}")
        try:
            yield
        finally:
            # A forked child also runs this when it exits, and must not stop the watchdog.
            if os.getpid() == owner:
                with contextlib.suppress(BrokenPipeError):
                    os.write(starter.stdin.fileno(), b".")


def _main(owner: int) -> None:
    options = pickle.load(sys.stdin.buffer)
    # After this fork the watchdog is not the owner's child. Ray kills the children of a worker that
    # ends.
    if os.fork():
        return
    owner_has_cleaned_up = bool(wait_for_parent(owner))
    if owner_has_cleaned_up:
        return
    for delay in DROP_DELAYS_SECONDS:
        time.sleep(delay)
        with contextlib.suppress(Error), connect(options, "retained") as client:
            client.drop()


if __name__ == "__main__":
    _main(int(sys.argv[1]))

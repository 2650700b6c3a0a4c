"""Runs a node in a child process, which stops when its parent ends, even by a kill.

The child runs this module as `__main__`.
"""

import logging
import os
import re
import secrets
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from tensortier.__main__ import main
from tensortier._errors import Error

logger = logging.getLogger("tensortier")

STOP_TIMEOUT_SECONDS = 10
PARENT_POLL_SECONDS = 1.0


class LocalNode:
    """A running node that admits only clients with its random `token`.

    It listens on a free port of `host`, which `address` gives. `flags` are passed to `tensortier
    serve`. The constructor returns once the node is ready, or raises `Error`.
    """

    def __init__(self, host: str, flags: Iterable[str]) -> None:
        self.token = secrets.token_hex(32)
        listen = f"[{host}]:0" if ":" in host else f"{host}:0"
        command = [sys.executable, "-m", __name__, "serve", f"--listen={listen}", *flags]
        with tempfile.NamedTemporaryFile("w") as token_file:
            print(self.token, file=token_file, flush=True)
            # This process's TENSORTIER_ variables are meant for a different node.
            variables = {k: v for k, v in os.environ.items() if not k.startswith("TENSORTIER_")}
            variables["TENSORTIER_SECURITY_TOKEN_FILE"] = token_file.name
            variables["TENSORTIER_LOG_LEVEL"] = "info"
            self._process = subprocess.Popen(
                [*command, "--admin=127.0.0.1:0"],
                stdin=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=variables,
                errors="replace",
                # Ctrl-C must reach only the parent, which may still want to save its data.
                start_new_session=True,
            )
            try:
                self.address = self._wait_until_ready()
            except BaseException:
                self.stop()
                raise
        threading.Thread(target=self._forward_log, name="tt-node-log", daemon=True).start()

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return `given` with this node's address and token, and without inherited credentials."""
        no_files = dict.fromkeys(("ca_file", "cert_file", "key_file"), "")
        return {**no_files, **given, "address": self.address, "token": self.token, "token_file": ""}

    def _wait_until_ready(self) -> str:
        """Read the node's log until it is ready, and return the address that it listens on."""
        output = ""
        for line in self._process.stderr or ():
            if ready := re.search(r"ready .*listen=(\S+)", line):
                return ready[1]
            output += line
        raise Error(f"the local node did not start: {output.strip()}")

    def _forward_log(self) -> None:
        for line in self._process.stderr or ():
            level = logging.INFO if " INFO " in line else logging.WARNING
            logger.log(level, "local node: %s", line.rstrip())

    def stop(self) -> None:
        """Ask the node to stop and wait for it. Kill it after `STOP_TIMEOUT_SECONDS`."""
        self._process.terminate()
        try:
            self._process.wait(STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _stop_when_parent_ends(parent: int) -> None:
    """Wait until the parent closes its pipe to this process's standard input, then stop."""
    # The parent is polled too, since a fork of it keeps the pipe open after the parent has ended.
    while os.getppid() == parent and not select.select([0], [], [], PARENT_POLL_SECONDS)[0]:
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_when_parent_ends, args=[os.getppid()], daemon=True).start()
    sys.exit(main())

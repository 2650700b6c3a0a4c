"""A client and a node busy-poll between quick calls, and must stop once the calls end."""

import os
import time
from pathlib import Path

from nodes import eventually

from tensortier import Agent, Client


def activity(process, prefix=""):
    """Return the scheduler's statistics for each thread of `process` whose name has `prefix`."""
    threads = Path(f"/proc/{process}/task").iterdir()
    chosen = (thread for thread in threads if (thread / "comm").read_text().startswith(prefix))
    return {thread.name: (thread / "schedstat").read_text() for thread in chosen}


def until_nothing_runs(*others):
    """Wait until no thread of the processes `others` runs, and none of tensortier's in this one."""

    def everything():
        return [activity(os.getpid(), "tt-"), *map(activity, others)]

    def nothing_runs():
        try:
            before = everything()
            time.sleep(0.3)
            return all(before) and everything() == before
        except (FileNotFoundError, ProcessLookupError):  # a thread has just ended
            return False

    eventually(nothing_runs)


def test_an_idle_node_and_an_idle_client_use_no_cpu(own_node, transport):
    with Client(own_node.address, transport=transport) as client:
        client.batch_put([str(number) for number in range(8)], [bytes(1 << 20)] * 8)
        for _ in range(500):
            assert client.batch_exists(["0"]) == client.submit_exists(["0"]).wait() == [True]
        until_nothing_runs(own_node.process.pid)


def test_idle_agents_use_no_cpu():
    with Agent("a") as a, Agent("b") as b:
        a.load(b.connection_info())
        ranges = [a.register(bytearray(64))], [b.register(bytearray(64))]
        for _ in range(500):
            a.write("b", *ranges).wait()
        until_nothing_runs()

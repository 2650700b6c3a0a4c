"""Value leases: when their values are removed, and who may use them."""

import os
import subprocess
import sys

import pytest
from nodes import eventually

from tensortier import ArgumentError, Client, LeaseError

HOLDER = """
import sys, tensortier
client = tensortier.Client(sys.argv[1], sys.argv[2])
lease = client.lease(2)
client.put("held", b"x", lease=lease)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def retained(node, namespace):
    with Client(node.address, namespace, "retained") as client:
        yield client
        client.drop()


def test_values_last_until_their_holder_is_killed(node, retained):
    command = [sys.executable, "-c", HOLDER, node.address, retained.namespace]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        retained.put("clock", b"", ttl=3)
        eventually(lambda: retained.get("clock") is None)
        assert retained.get("held") == b"x"
        holder.kill()
    eventually(lambda: retained.get("held") is None)


def test_closing_removes_the_values_but_not_in_a_forked_child(retained):
    with retained.lease(10.5) as lease:
        retained.submit_put(["a", "b"], [b"1", b"2"], lease=lease).wait()
        retained.put("b", b"free")
        if not (child := os.fork()):
            lease.close()
            os._exit(lease.alive)
        assert os.waitpid(child, 0)[1] == 0
        assert (lease.ttl, lease.alive, retained.get("a")) == (11, True, b"1")
    assert (lease.alive, retained.batch_get(["a", "b"])) == (False, [None, b"free"])
    with pytest.raises(LeaseError, match="has ended"):
        retained.put("a", b"", lease=lease)


def test_misuse_is_refused(node, retained):
    lease = retained.lease()
    with Client(node.address) as cache:
        with pytest.raises(ArgumentError, match="retained"):
            cache.lease()
        with pytest.raises(LeaseError, match="another client"):
            cache.put("a", b"", lease=lease)
    for ttl in (0.5, 3601, -1, None):
        with pytest.raises(ArgumentError, match="ttl"):
            retained.lease(ttl)
    with pytest.raises(ArgumentError, match="not both"):
        retained.put("a", b"", ttl=1, lease=lease)
    with pytest.raises(ArgumentError, match="must come from"):
        retained.put("a", b"", lease=30)
    with pytest.raises(ArgumentError, match="number of leases"):
        [retained.lease() for _ in range(256)]
    assert retained.lease().alive

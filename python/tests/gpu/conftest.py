"""The suite runs on real CUDA or on the stand-in: see `devices.open_gpu`."""

import contextlib
import gc

import pytest
from devices import MIB, Counters, StandIn, open_gpu
from nodes import Node, eventually

from tensortier import Client


@pytest.fixture(scope="session")
def driver():
    with open_gpu() as gpu:
        yield gpu


@pytest.fixture(autouse=True)
def gpu(driver, monkeypatch):
    """On the stand-in, it also checks that the test leaves nothing behind."""
    if not isinstance(driver, StandIn):
        yield driver
        return
    driver.patch(monkeypatch)
    with driver.counters.changes() as change:
        yield driver
        assert driver.driver.stand_in_context_depth() == 0
        assert change("queued copies") == 0

        def released():
            leaks = [
                name for name in ("events", "imports", "pinnings", "files") if change(name) > 0
            ]
            return not leaks or gc.collect() < 0

        eventually(released)


@pytest.fixture
def stand_in(gpu):
    if not isinstance(gpu, StandIn):
        pytest.skip("it counts calls or injects errors, which only the stand-in can")
    return gpu


@pytest.fixture
def start(gpu, tmp_path):
    """Starts a node from TOML. Relative paths in that start from `tmp_path`."""

    def start(config, listen="127.0.0.1:0", **environment):
        (tmp_path / "node.toml").write_text(config)
        node = nodes.enter_context(
            Node("--config", tmp_path / "node.toml", listen=listen, environment=environment)
        )
        if isinstance(gpu, StandIn) and ("gpu." in config or "gds" in config):
            node.counters = Counters(node.process.pid)
        return node

    with contextlib.ExitStack() as nodes:
        yield start


@pytest.fixture(scope="session", params=["dram", "gpu"])
def node(request, driver):
    """A node that uses no CUDA, and one with a GPU tier."""
    tier = {"TENSORTIER_GPU_CAPACITY": str(256 * MIB)} if request.param == "gpu" else {}
    with Node("--dram", "256MiB", environment=tier) as node:
        node.tier = request.param
        yield node


@pytest.fixture(params=["shm", "shm, unverified", "tcp, unverified", "quic"])
def client(request, node, namespace):
    transport, _, unverified = request.param.partition(",")
    with Client(node.address, namespace, transport=transport, verify=not unverified) as client:
        yield client
        client.drop()

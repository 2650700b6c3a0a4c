"""Fixtures for the GPU suite, which runs on real CUDA or on a mock: see `devices.open_gpu`."""

import contextlib
import gc

import pytest
from devices import MIB, Counters, MockCuda, open_gpu
from nodes import Node, eventually

from tensortier import Client


@pytest.fixture(scope="session")
def driver():
    with open_gpu() as gpu:
        yield gpu


@pytest.fixture(autouse=True)
def gpu(driver, monkeypatch):
    """The real or the mock GPU. The mock also checks that the test leaks no CUDA resource."""
    if not isinstance(driver, MockCuda):
        yield driver
        return
    driver.patch(monkeypatch)
    with driver.counters.changes() as change:
        yield driver
        assert driver.driver.mock_context_depth() == 0
        assert change("queued copies") == 0

        def released():
            leaks = [
                name for name in ("events", "imports", "pinnings", "files") if change(name) > 0
            ]
            if leaks:
                gc.collect()
            return not leaks

        eventually(released)


@pytest.fixture
def mock_gpu(gpu):
    """The mock GPU. A test that uses this fixture is skipped on real CUDA."""
    if not isinstance(gpu, MockCuda):
        pytest.skip("it counts calls or injects errors, which only the mock can")
    return gpu


@pytest.fixture
def start(gpu, tmp_path):
    """A function that starts a node from TOML, in which paths are relative to `tmp_path`."""

    def start(config, listen="127.0.0.1:0", **environment):
        (tmp_path / "node.toml").write_text(config)
        node = nodes.enter_context(
            Node("--config", tmp_path / "node.toml", listen=listen, environment=environment)
        )
        if isinstance(gpu, MockCuda) and ("gpu." in config or "gds" in config):
            node.counters = Counters(node.process.pid)
        return node

    with contextlib.ExitStack() as nodes:
        yield start


@pytest.fixture(scope="session", params=["dram", "gpu"])
def node(request, driver):
    """A shared node. Each test runs once without a GPU tier and once with one."""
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

"""Refuses to run outside `tools/offline`, and provides models and engines."""

import contextlib
import functools
import os

import pytest
from nodes import Node, require_offline

require_offline("test-vllm")
os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    TORCHDYNAMO_DISABLE="1",
    OMP_NUM_THREADS="1",
)

from engines import Engine  # noqa: E402
from models import save_model  # noqa: E402


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A function that returns the folder of a tiny model, given its kind."""

    @functools.cache
    def model(kind="llama"):
        folder = tmp_path_factory.mktemp("model")
        save_model(kind, folder)
        return folder

    return model


@pytest.fixture(scope="module")
def small_node():
    """A node for the tests of one file, which `fill_cache` can fill."""
    with Node("--dram", "4MiB") as node:
        yield node


@contextlib.contextmanager
def _starter(tmp_path_factory):
    with contextlib.ExitStack() as engines:

        def start(model, environment=(), wait=True, **settings):
            log = tmp_path_factory.mktemp("engine") / "log"
            engine = engines.enter_context(Engine(log, environment))
            (engine.start if wait else engine.begin_start)(model, **settings)
            return engine

        yield start


@pytest.fixture
def start(tmp_path_factory):
    """A function that starts an engine for one test."""
    with _starter(tmp_path_factory) as start:
        yield start


@pytest.fixture(scope="module")
def start_shared(tmp_path_factory):
    """A function that starts an engine for the tests of one file."""
    with _starter(tmp_path_factory) as start:
        yield start


@pytest.fixture(scope="session")
def cold(model, tmp_path_factory):
    """A "llama" engine without a connector or a prefix cache, whose outputs are the right ones."""
    with _starter(tmp_path_factory) as start:
        yield start(model(), enable_prefix_caching=False)

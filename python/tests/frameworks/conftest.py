"""Refuses to run outside `tools/offline`, and provides a local Ray cluster."""

import os
from pathlib import Path

import pytest

# Checked before any framework is imported, since they report usage and probe outside addresses.
_routes = Path("/proc/net/route").read_text().splitlines()[1:]
if _routes or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
    raise pytest.UsageError("run these tests under tools/offline, as `make test-frameworks` does")


@pytest.fixture(scope="module")
def ray_cluster():
    import ray

    ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100 << 20)
    yield
    ray.shutdown()

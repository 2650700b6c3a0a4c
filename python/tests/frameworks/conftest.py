"""Refuses to run outside `tools/offline`, and provides a local Ray cluster."""

import pytest
from nodes import require_offline

require_offline("test-frameworks")


@pytest.fixture(scope="module")
def ray_cluster():
    import ray

    ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100 << 20)
    yield
    ray.shutdown()

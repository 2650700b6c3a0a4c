"""Refuses to run outside `tools/offline`, and provides etcd."""

from pathlib import Path

import pytest
from nodes import etcd_server
from servers import ETCD

# Chromium contacts outside servers by itself, and these tests use fixed ports.
if Path("/proc/net/route").read_text().splitlines()[1:]:
    raise pytest.UsageError("run these tests under tools/offline, as `make test-operations` does")


@pytest.fixture
def etcd(tmp_path):
    with etcd_server(tmp_path / "etcd", ETCD) as server:
        yield server

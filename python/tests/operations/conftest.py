"""Refuses to run outside `tools/offline`, and provides etcd."""

import pytest
from nodes import etcd_server, require_offline
from servers import ETCD

# Chromium contacts outside servers by itself, and these tests use fixed ports.
require_offline("test-operations")


@pytest.fixture
def etcd(tmp_path):
    with etcd_server(tmp_path / "etcd", ETCD) as server:
        yield server

"""Runs the model of `model.py` on each transport, namespace kind and tier."""

import pytest
from model import FILES, SEEDS, Model, run_with_object_tier

pytestmark = pytest.mark.parametrize("seed", SEEDS)


@pytest.mark.parametrize("kind", ["cache", "retained"])
@pytest.mark.parametrize(
    ("tier", "settings"), [("dram", ""), ("file", FILES)], ids=["dram", "file"]
)
def test_a_node_behaves_as_a_map(tmp_path, tier, settings, transport, kind, seed):
    with Model(tmp_path, settings, transport, kind, seed) as model:
        model.run()
    assert tier in model.tiers_seen


def test_a_node_with_an_object_tier_behaves_as_a_map(tmp_path, s3, transport, seed):
    run_with_object_tier(tmp_path, s3, transport, seed)

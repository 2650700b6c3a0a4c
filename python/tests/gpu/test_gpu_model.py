"""Runs the model of `model.py` with CUDA buffers and a GPU tier."""

import pytest
from devices import DeviceMemory
from model import FILES, GPU, SEEDS, Model


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["cache", "retained"])
def test_a_node_with_three_tiers_behaves_as_a_map(tmp_path, gpu, transport, kind, seed):
    with Model(tmp_path, GPU + FILES, transport, kind, seed, DeviceMemory(gpu)) as model:
        model.run()
    assert model.tiers_seen == {"gpu", "dram", "file"}

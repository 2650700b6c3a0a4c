"""examples/rl_loop.py. It is here because no other suite has both TransferQueue and the model."""

import re
import zlib

import numpy
from manual import ROOT, run_python
from nodes import Node

from tensortier.weights import Weights


def stored_checksum(weights, number):
    crc = 0
    with weights.open(number) as version:
        for name, info in sorted(version.tensors.items()):
            array = numpy.empty(info.shape, info.dtype)
            version.load_into({name: array})
            crc = zlib.crc32(array, crc)
    return f"{crc:08x}"


def test_samplers_follow_a_trainer_with_another_sharding(monkeypatch):
    # A reader on shared memory copies whole tensors, and would not use the deltas.
    monkeypatch.setenv("TENSORTIER_TRANSPORT", "tcp")
    with Node("--dram", "2GiB") as node, Weights("policy", address=node.address) as weights:
        flags = ["--address", node.address, "--name", "policy", "--steps", "2", "--keep"]
        printed = "\n".join(run_python(ROOT / "examples/rl_loop.py", *flags))
        sums = re.findall(r"^version (\d): published (\w+), loaded (\w+)$", printed, re.M)
        numbers, published, loaded = zip(*sums, strict=True)
        assert numbers == ("0", "1") and loaded == published and len(set(loaded)) == 2
        kept = weights.versions()
        assert [(each.version, each.ranks) for each in kept] == [(0, 2), (1, 2)]
        assert stored_checksum(weights, 1) == loaded[1]

    steps = re.findall(r"^samples of version (\d): reward (\S+), .* within (\S+) ", printed, re.M)
    versions, rewards, gaps = zip(*steps, strict=True)
    assert versions == numbers and max(map(float, gaps)) < 1e-3, printed
    assert float(rewards[-1]) > float(rewards[0]), printed

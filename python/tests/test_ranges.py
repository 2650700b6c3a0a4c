"""Gets of parts of values."""

import mmap
import shutil

import numpy as np
import pytest
from nodes import Node

from tensortier import ArgumentError, Client, Status

DATA = np.random.default_rng(1).bytes(3_000_001)


@pytest.mark.parametrize("kind", ["cache", "retained"])
def test_each_buffer_takes_its_own_range(address, namespace, transport, kind):
    ranges = [(0, 1), (5, 0), (0, len(DATA)), (32768, 65536), (77, 2_500_000), (len(DATA) - 9, 9)]
    with Client(address, namespace, kind, transport) as client:
        client.put("v", DATA)
        buffers = [bytearray(size) for _, size in ranges]
        offsets = [offset for offset, _ in ranges]
        assert all(client.batch_get_into(["v"] * len(ranges), buffers, offsets=offsets))
        assert buffers == [DATA[offset : offset + size] for offset, size in ranges]
        client.drop()


def test_only_the_bytes_of_a_range_count_as_read(own_node):
    with Client(own_node.address) as client:
        client.put("v", DATA)
        client.batch_get_into(["v"], [bytearray(100)], offsets=[999])
    assert own_node.stats()["counters"]["hit_bytes"] == 100


def test_a_range_on_another_node_of_a_cache(shared_cluster, namespace):
    writer, reader = (Client(address, namespace) for address in shared_cluster.addresses[:2])
    writer.put("v", DATA)
    buffer = bytearray(100)
    assert reader.batch_get_into(["v"], [buffer], offsets=[999]) == [Status.OK]
    assert buffer == DATA[999:1099]
    writer.drop()


def test_a_range_that_does_not_fit_leaves_its_buffer_alone(client):
    client.put("v", np.arange(12, dtype=np.int32).reshape(3, 4))
    rows, wrong_dtype, too_long = np.zeros((2, 2), np.int32), np.zeros(2, np.float32), bytearray(9)
    buffers = [rows, wrong_dtype, too_long, bytearray(1), bytearray(1)]
    statuses = client.batch_get_into(
        ["v", "v", "v", "v", "no"], buffers, offsets=[16, 0, 40, 2**64 - 1, 0], check=False
    )
    assert statuses == [Status.OK, *[Status.MISMATCH] * 3, Status.NOT_FOUND]
    assert rows.tolist() == [[4, 5], [6, 7]]
    assert not wrong_dtype.any()
    assert too_long == bytes(9)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [([], "1 keys but 0 offsets"), ([-1], "index 0.*not -1"), ([0.5], "whole number"), (3, "list")],
)
def test_bad_offsets_are_named(node, offsets, message):
    with pytest.raises(ArgumentError, match=message):
        Client(node.address).batch_get_into(["v"], [bytearray(1)], offsets=offsets)


@pytest.mark.parametrize(("offset", "size"), [(1_000_000, 10), (10, 2_000_000)])
@pytest.mark.parametrize("read_before", [False, True])
def test_damage_in_the_node_is_found_in_a_range(tmp_path, offset, size, read_before):
    directory = f"/dev/shm/tensortier-test-{tmp_path.parent.name}-{tmp_path.name}"
    with Node("--dram", "8MiB", environment={"TENSORTIER_DRAM_PATH": directory}) as node:
        node.callback(shutil.rmtree, directory)
        client = Client(node.address, kind="retained", transport="tcp")
        client.put("v", DATA)
        if read_before:
            client.batch_get_into(["v"], [bytearray(1)], offsets=[0])
        with (
            open(f"{directory}/tensortier.arena", "r+b") as file,
            mmap.mmap(file.fileno(), 0) as arena,
        ):
            arena[arena.find(DATA[1_000_000:1_000_032]) + 3] ^= 1
        statuses = client.batch_get_into(["v"], [bytearray(size)], offsets=[offset], check=False)
        assert statuses == [Status.CORRUPT]

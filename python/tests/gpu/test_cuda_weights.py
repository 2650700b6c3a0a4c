"""Weights, ranges and split values, from and into CUDA memory."""

from devices import MIB, random_tensor, tensor_bytes

from tensortier import Client
from tensortier.weights import Weights


def test_weights_are_published_and_patched_on_a_gpu(gpu, own_node):
    first = random_tensor(2048, 1024, seed=1)
    second = first.clone()
    second.view(-1)[::101] += 1
    weights = Weights("policy", address=own_node.address, transport="tcp")
    for tensor in (first, second):
        on_gpu = gpu.upload(tensor)
        weights.publish({"w": on_gpu, "tied": on_gpu})
    slices = {"w": (slice(None), slice(512, None))}
    target = {"w": gpu.zeros(2048, 512)}
    weights.load_into(target, 1, slices)
    assert gpu.read(target["w"]) == tensor_bytes(first[:, 512:])
    before = own_node.sent_bytes()
    weights.load_into(target, 2, slices, have=1)
    assert gpu.read(target["w"]) == tensor_bytes(second[:, 512:])
    assert own_node.sent_bytes() - before < MIB / 10
    weights.close()


def test_a_split_value_and_a_range_of_it_reach_a_gpu(gpu, start):
    node = start("dram.capacity = '4MiB'\nfile = { paths = ['disk'], capacity = '64MiB' }")
    big = random_tensor(5 * MIB + 3)
    with Client(node.address, kind="retained") as client:
        client.put("big", gpu.upload(big))
        assert gpu.read(client.get("big", device="cuda:0")) == tensor_bytes(big)
        part = gpu.zeros(MIB)
        assert all(client.batch_get_into(["big"], [part], offsets=[77]))
        assert gpu.read(part) == tensor_bytes(big[77 : 77 + MIB])

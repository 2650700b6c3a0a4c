"""Weights between real DTensors, and between tensors of torch's own dtypes."""

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tensortier import ArgumentError
from tensortier.weights import Weights

PLACEMENTS = [
    [Shard(0), Shard(1)],
    [Shard(1), Replicate()],
    [Shard(0), Shard(0)],
    [Replicate(), Replicate()],
]


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Linear(16, 6))


def run_rank(rank, rendezvous, address, namespace):
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    weights = Weights("policy", address=address, namespace=namespace)
    torch.manual_seed(0)
    # The sizes leave some ranks a short shard, or none.
    whole = {"odd": torch.randn(7, 5).bfloat16(), "tiny": torch.randn(1, 3)}

    def spread(tensors, placements):
        return {name: distribute_tensor(it, mesh, placements) for name, it in tensors.items()}

    for version, placements in enumerate(PLACEMENTS):
        weights.publish(spread(whole, placements), version)
        for other in PLACEMENTS:
            target = spread({name: torch.zeros_like(it) for name, it in whole.items()}, other)
            weights.load_into(target, version)
            assert all(torch.equal(target[name].full_tensor(), whole[name]) for name in whole)

    # FSDP over tensor parallelism gives strided shards.
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    trained = fully_shard(parallelize_module(network(1), mesh["tp"], plan), mesh=mesh["dp"])
    weights.publish(trained.state_dict(), 10)
    plain = network(2)
    weights.load_into(dict(plain.named_parameters()))
    torch.testing.assert_close(plain.state_dict(), network(1).state_dict(), rtol=0, atol=0)

    unsummed = DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])
    with pytest.raises(ArgumentError, match="not a shard or a replica"):
        weights.publish({"w": unsummed}, 11)
    dist.destroy_process_group()


def test_any_placement_loads_from_any_other(node, namespace, tmp_path):
    mp.spawn(run_rank, (f"file://{tmp_path}/ranks", node.address, namespace), nprocs=4)


def test_a_state_dict_of_every_dtype_round_trips(node, namespace):
    dtypes = [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64, torch.int64]
    tensors = {str(dtype): (torch.rand(4, 6) * 2).floor().to(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(3), "empty": torch.ones(0, 2), "turned": torch.rand(9, 5).T}
    target = {name: torch.zeros(it.shape).to(it.dtype) for name, it in tensors.items()}
    with Weights("policy", address=node.address, namespace=namespace) as weights:
        weights.publish(tensors)
        weights.load_into(target)
    assert {name: it.tolist() for name, it in target.items()} == {
        name: it.tolist() for name, it in tensors.items()
    }

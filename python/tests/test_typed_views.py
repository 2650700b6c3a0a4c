"""Views with the stored dtype and shape: they share the node's memory, and refuse writes."""

import copy
import operator
import pickle
import warnings

import numpy as np
import pytest
import torch
from nodes import eventually

from tensortier import ArgumentError, Client, Status


@pytest.fixture
def shared(node, namespace):
    with Client(node.address, namespace, transport="shm") as client:
        client.put("k", torch.ones(2, 3))
        yield client
        client.drop()


def test_a_view_has_the_type_dtype_and_shape_that_were_put(client):
    arrays = [np.arange(6.0).reshape(2, 3).T, np.array(1, ">i4"), np.ones((0, 2))]
    tensors = [torch.rand(2, 3).bfloat16(), torch.tensor(True), torch.ones(2, 0)]
    client.batch_put(list("abcdefg"), [*arrays, *tensors, b"plain"])
    with warnings.catch_warnings(action="error"):
        views = client.batch_view(list("abcdefgh"), typed=True)
    for view, array in zip(views[:3], arrays, strict=True):
        np.testing.assert_array_equal(view, array, strict=True)
        assert not view.flags.writeable
    for view, tensor in zip(views[3:6], tensors, strict=True):
        assert view.dtype == tensor.dtype and torch.equal(view, tensor)
    assert views[6].readonly and views[6:] == [b"plain", None]
    assert client.view("h") is None and client.view("a").shape == (3, 2)
    assert {type(view) for view in client.batch_view(list("abcdefg"))} == {memoryview}


def test_typed_views_are_the_memory_of_the_node(shared):
    shared.put("structure", {"array": np.ones(4), "tensor": torch.ones(4)})
    tensor, structure = (
        np.frombuffer(it, np.uint8) for it in shared.batch_view(["k", "structure"])
    )
    assert shared.view("k").data_ptr() == tensor.ctypes.data
    leaves = shared.view("structure")
    assert np.shares_memory(leaves["array"], structure)
    assert np.shares_memory(leaves["tensor"].numpy(), structure)


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_a_slice_of_a_leaf_holds_the_pages_until_it_is_dropped(own_node, ones):
    with Client(own_node.address) as client:
        client.put("k", {"leaf": ones(4096)})
        part = client.view("k")["leaf"][5:]
        client.remove("k")
        client.batch_put([str(n) for n in range(8192)], [bytes(4096)] * 8192)
    assert own_node.stats()["in_flight_bytes"] > 0 and (part == 1).all()
    del part
    eventually(lambda: own_node.stats()["in_flight_bytes"] == 0)


WRITES = {
    "method": lambda view: view.add_(1),
    "operator": lambda view: operator.imul(view, 2),
    "item": lambda view: operator.setitem(view, 0, 5),
    "mask": lambda view: operator.setitem(view, view > 0, 5),
    "slice": lambda view: view.T[1:].zero_(),
    "split": lambda view: view.unbind()[1].zero_(),
    "iteration": lambda view: next(iter(view)).zero_(),
    "data": lambda view: view.data.zero_(),
    "other dtype": lambda view: view.detach().view(torch.uint8).zero_(),
    "out": lambda view: torch.zeros(2, 3, out=view),
    "inplace": lambda view: torch.nn.functional.dropout(view, 1.0, inplace=True),
    "list": lambda view: torch._foreach_zero_([view]),
    "apply": lambda view: view.apply_(abs),
    "numpy": lambda view: view.numpy().fill(0),
    "asarray": lambda view: np.asarray(view).fill(0),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_tensor_is_refused_before_it_happens(shared, write, mode):
    with mode(), pytest.raises((RuntimeError, ValueError), match="read-only"):
        WRITES[write](shared.view("k"))
    assert shared.get("k").equal(torch.ones(2, 3))


def test_a_tensor_can_be_read_in_every_way_and_its_copies_are_plain(shared):
    view = shared.view("k")
    copies = [view.clone(), view * 1, copy.deepcopy(view), pickle.loads(pickle.dumps(view))]
    for tensor in [*copies, torch.zeros(2, 3).copy_(view), torch.cat([view[:1], view[1:]])]:
        assert type(tensor) is torch.Tensor and tensor.add_(1).sum() == 12
    weight = torch.ones(3, requires_grad=True)
    (view @ weight).sum().backward()
    assert weight.grad.tolist() == [2, 2, 2] and "1., 1., 1." in repr(view)
    assert f"{view[0, 0]:.2f}" == "1.00"
    assert shared.put("again", view) is Status.OK and shared.get("again").equal(view)
    with pytest.raises(ArgumentError, match="read-only view"):
        shared.batch_get_into(["again"], [view])

"""TensorDicts as one value."""

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from tensortier import ArgumentError, Status


def rollout():
    inner = TensorDict({"logits": torch.rand(2, 3, 4).bfloat16()}, [2, 3])
    entries = {"tokens": torch.arange(6).reshape(3, 2).T, "inner": inner, "prompt": "text"}
    return TensorDict(entries, [2], names=["sample"], device="cpu")


def assert_same(got, put):
    assert type(got) is TensorDict and list(got.keys(True)) == list(put.keys(True))
    assert (got.batch_size, got.names, got.device) == (put.batch_size, put.names, put.device)
    for key, item in put.items():
        if isinstance(item, TensorDict):
            assert_same(got[key], item)
        elif isinstance(item, torch.Tensor):
            assert got[key].dtype == item.dtype and torch.equal(got[key], item)
        else:
            assert got[key] == put[key]


def test_a_tensordict_comes_back_alone_and_in_other_containers(client):
    put = rollout()
    empty = TensorDict({}, [])
    client.batch_put(["alone", "list", "dict"], [put, [put[0], empty], {"batch": put}])
    for read in client.get, client.view:
        assert_same(read("alone"), put)
        assert_same(read("alone")[1], put[1])
        assert_same(read("dict")["batch"], put)
        for got, item in zip(read("list"), [put[0], empty], strict=True):
            assert_same(got, item)


def test_a_tensordict_is_filled_in_place(client):
    put = rollout()
    buffer = rollout()
    client.put("k", put)
    assert client.batch_get_into(["k"], [buffer]) == [Status.OK]
    assert_same(buffer, put)


def test_a_view_of_a_tensordict_refuses_writes(client):
    put = rollout().exclude("prompt")
    client.put("k", put)
    with pytest.raises(RuntimeError, match="read-only"):
        client.view("k").zero_()
    assert_same(client.get("k"), put)


def test_a_lazy_stack_is_refused_with_advice(client):
    with pytest.raises(ArgumentError, match="LazyStackedTensorDict would not come back"):
        client.put("k", lazy_stack([rollout(), rollout()]))

"""Dicts, tuples and lists as one value, and stored structures that are damaged or hostile."""

import json
import tracemalloc
from collections import OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest
import torch

from tensortier import ArgumentError, Client, Error, Status, _packing
from tensortier._structure_format import MAX_DEPTH, MAX_HEADER_BYTES, MAX_ITEMS, dtype_for


@pytest.fixture
def store(node, namespace):
    with Client(node.address, namespace) as client:
        yield client
        client.drop()


def comparable(value):
    """Return a form of a structure whose equality covers types, order, dtypes and shapes."""
    if isinstance(value, dict):
        return type(value), [(repr(key), comparable(item)) for key, item in value.items()]
    if isinstance(value, tuple | list):
        return type(value), [comparable(item) for item in value]
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.dtype, tuple(value.shape), value.tolist()
    return repr(bytes(value) if isinstance(value, bytearray | memoryview) else value)


def sample():
    return {
        "tokens": torch.arange(7),
        "kv": ((torch.rand(3, 300).bfloat16()[:, 5:], torch.rand(5, 3).T), ()),
        "arrays": [np.array([True]), np.array([(1, 2.5)], "i2,f8"), np.ones((0, 2)), b"", b"raw"],
        "constants": [None, True, 1, -(2**70), 1.0, float("nan"), "ü\ud800", ["bytes", 0]],
        0: OrderedDict(b=torch.tensor(2.5), a=torch.ones(2, 0)),
        "0": {None: {}, 1.5: []},
    }


def nested(depth):
    value = None
    for _ in range(depth):
        value = (value,)
    return value


def test_structures_come_back_as_they_were_put(client):
    values = [sample(), (np.ones(2), torch.ones(2)), [{"a": b"1"}, b"2"], {}, (), nested(MAX_DEPTH)]
    keys = [str(index) for index in range(len(values))]
    assert client.batch_put(keys, values) == [Status.OK] * len(values)
    assert comparable(client.batch_get(keys)) == comparable(values)
    with client.batch_view(keys, typed=True) as views:
        assert comparable(list(views)) == comparable(values)
    assert client.batch_stat(["0"])[0].dtype.startswith("structure:")


def test_fetched_leaves_are_writable_aligned_and_apart(store):
    store.put("k", (np.ones(3, np.uint8), torch.ones(2, dtype=torch.complex128), b"x"))
    array, tensor, plain = store.get("k")
    array += 1
    assert tensor.mul_(3).tolist() == [3, 3] and array.tolist() == [2, 2, 2]
    assert tensor.data_ptr() % 16 == 0 and type(plain) is bytes


def test_a_state_dict_loads_into_a_model(store):
    models = [torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)) for _ in "abc"]
    store.put("k", models[0].state_dict())
    models[1].load_state_dict(store.get("k"))
    assert store.batch_get_into(["k"], [models[2].state_dict()]) == [Status.OK]
    for model in models[1:]:
        assert comparable(model.state_dict()) == comparable(models[0].state_dict())


def test_leaves_are_not_copied(store):
    size = 8 << 20
    value = {"a": np.ones(size, np.uint8), "b": np.ones(size, np.uint8)}
    tracemalloc.start()
    try:
        store.put("k", value)
        store.batch_get_into(["k"], [value])
        assert tracemalloc.get_traced_memory()[1] < size / 8
        store.get("k")
        assert 2 * size < tracemalloc.get_traced_memory()[1] < 2.2 * size
    finally:
        tracemalloc.stop()


def test_a_cache_tells_an_equal_structure_from_another(store):
    assert store.put("k", {"a": np.ones(2)}) is Status.OK
    assert store.put("k", {"a": np.ones(2)}) is Status.EXISTS
    for other in {"b": np.ones(2)}, {"a": np.zeros(2)}:
        assert store.put("k", other, check=False) is Status.CONFLICT


def test_only_a_matching_structure_of_buffers_is_filled(client):
    client.put("k", {"a": torch.ones(2, 3), "b": (np.ones(2), b"xy"), "n": 1})

    def buffers(**changes):
        return {"a": torch.zeros(3, 2).T, "b": (np.zeros(2), bytearray(2)), "n": 1} | changes

    fitting = buffers()
    assert client.submit_get_into(["k"], [fitting]).wait() == [Status.OK]
    assert comparable(fitting) == comparable(client.get("k"))
    unfit = [
        buffers(a=torch.zeros(3, 2)),
        buffers(a=torch.zeros(2, 3, dtype=torch.int32)),
        buffers(b=[np.zeros(2), bytearray(2)]),
        buffers(n=2),
        dict(reversed(buffers().items())),
    ]
    assert client.batch_get_into(["k"] * 5, unfit, check=False) == [Status.MISMATCH] * 5
    assert not any(buffer["a"].any() for buffer in unfit)


def test_a_structure_that_cannot_be_filled_is_refused(store):
    tied = torch.zeros(2)
    with pytest.raises(ArgumentError, match="leaves share memory"):
        store.batch_get_into(["k"], [(tied, tied)])
    with pytest.raises(ArgumentError, match=r"item \['a'\]\[0\]: this bytes is read-only"):
        store.batch_get_into(["k"], [{"a": [b"x"]}])


def cycle():
    value = {}
    value["self"] = value
    return value


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: {"a": (1, {2})}, r"item \['a'\]\[1\]: expected bytes.* not set"),
        (lambda: {"a": torch.ones(2).to_sparse()}, r"item \['a'\]: a sparse"),
        (lambda: [{"a": np.array([None])}], r"item \[0\]\['a'\]: .*Python objects"),
        (lambda: {(1, 2): b""}, "a key must be .* not this tuple"),
        (lambda: {2**64: b""}, "up to 64 bits.* not this int"),
        (lambda: namedtuple("Pair", "a b")(1, 2), "a Pair would not come back"),
        (lambda: (defaultdict(int),), "a defaultdict would not come back"),
        (lambda: nested(MAX_DEPTH + 1), "nested more than 32 deep"),
        (cycle, "nested more than 32 deep"),
        (lambda: (0,) * (MAX_ITEMS + 1), "more than 262144 items"),
        (lambda: ("x" * MAX_HEADER_BYTES,), "more than 16777216 bytes"),
    ],
)
def test_what_would_not_come_back_is_refused_and_nothing_is_sent(store, make, cause):
    with pytest.raises(ArgumentError, match=f"value at index 1: .*{cause}"):
        store.batch_put(["good", "bad"], [b"x", make()])
    assert store.list_keys() == []


def test_a_structure_with_the_most_items_comes_back(store):
    value = (b"x",) * 5000 + (0,) * (MAX_ITEMS - 5000)
    store.put("k", value)
    assert store.get("k") == value


def stored(description, leaf=b""):
    """Return the dtype and the bytes of a structure with this header, whose digest is right."""
    text = description if isinstance(description, bytes) else json.dumps(description).encode()
    header = len(text).to_bytes(4, "little") + text
    return dtype_for(header), header + (bytes(-len(header) % 64) + leaf if leaf else b"")


INVALID = {
    "empty": ("structure:0", b"", "claims 0 bytes"),
    "long header": ("structure:0", b"\xff" * 9, "claims 4294967295 bytes"),
    "changed header": (stored(1)[0], stored(2)[1], "does not match the digest"),
    "not JSON": (*stored(b"[1,"), "not valid JSON"),
    "not UTF-8": (*stored(b'"\xff"'), "not valid JSON"),
    "deep JSON": (*stored(b"[" * 100_000), "not valid JSON"),
    "deep": (*stored(b'["list",[' * 40 + b"]]" * 40), "nested more than 32"),
    "many items": (*stored(["list", [0] * (MAX_ITEMS + 1)]), "more than 262144 items"),
    "unknown type": (*stored(["pickle", 1], b"."), r"invalid item \['pickle', 1\]"),
    "list as key": (*stored(["dict", [[[], 1]]]), "invalid item"),
    "long key": (*stored(["dict", [[2**64, 1]]]), "invalid item"),
    "repeated key": (*stored(["dict", [["a", 1], ["a", 2]]]), r"invalid item \['a', 2\]"),
    "short leaf": (*stored(["bytes", 9], b"x"), "9 bytes does not fit"),
    "negative size": (*stored(["bytes", -1], b"x"), "-1 bytes does not fit"),
    "spare bytes": (*stored(["bytes", 1], b"xy"), "describes 65 of its 66 bytes"),
    "object array": (*stored(["numpy", 8, "object", [1]], bytes(8)), "dtype 'object'"),
    "code as dtype": (*stored(["numpy", 1, "[exit()]", [1]], b"x"), "malformed"),
    "wrong shape": (*stored(["torch", 4, "int8", [5]], bytes(4)), "invalid for input of size 4"),
    "inferred shape": (*stored(["torch", 4, "int8", [-1]], bytes(4)), "invalid item"),
    "unsized dtype": (*stored(["numpy", 1, "'<U0'", [1000]], b"x"), "invalid item"),
    "function as dtype": (*stored(["torch", 1, "load", [1]], b"x"), "no dtype 'load'"),
    "quantized dtype": (*stored(["torch", 1, "qint8", [1]], b"x"), "quantized"),
}


@pytest.mark.parametrize("case", INVALID)
def test_an_invalid_stored_structure_raises_an_error_with_its_cause(store, monkeypatch, case):
    dtype, content, cause = INVALID[case]
    # This makes the next put of a structure store the case's bytes, as a faulty writer would.
    monkeypatch.setattr(_packing, "_segments", lambda *_: [("header", content)])
    monkeypatch.setattr(_packing, "dtype_for", lambda _: dtype)
    store.put("k", ())
    for read in store.get, store.view:
        with pytest.raises(Error, match=cause):
            read("k")
    with store.batch_view(["k"]) as [raw]:
        assert raw == content

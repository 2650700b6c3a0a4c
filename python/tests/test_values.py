"""The types that can be put, and the types that a get returns for them."""

import array
import ctypes
import mmap

import numpy as np
import pytest
import torch

from tensortier import ArgumentError, Client, Stat, Status


def tensor_bytes(tensor):
    return tensor.resolve_conj().contiguous().flatten().clone().view(torch.uint8).numpy().tobytes()


def random_tensor(*shape, dtype):
    count = int(np.prod(shape)) * dtype.itemsize
    generator = torch.Generator().manual_seed(count)
    limit = 2 if dtype is torch.bool else 256
    return (
        torch.randint(limit, (count,), dtype=torch.uint8, generator=generator)
        .view(dtype)
        .view(shape)
    )


def test_anything_with_a_buffer_comes_back_as_bytes(client):
    shared = mmap.mmap(-1, 3)
    shared.write(b"map")
    cases = [
        (b"", b""),
        (b"bytes", b"bytes"),
        (bytearray(b"array"), b"array"),
        (memoryview(b"s-t-e-p")[::2], b"step"),
        (memoryview(b"abc")[::-1], b"cba"),
        (array.array("H", [0x6261]), b"ab"),
        ((ctypes.c_char * 2)(b"c", b"t"), b"ct"),
        (shared, b"map"),
        (
            [b"a ", np.frombuffer(b"list", np.uint8), torch.tensor([33], dtype=torch.uint8)],
            b"a list!",
        ),
        ([], b""),
        (b"x" * 3_000_000, b"x" * 3_000_000),
    ]
    keys = [f"ключ {index}" for index in range(len(cases))]
    assert client.batch_put(keys, [value for value, _ in cases]) == [Status.OK] * len(cases)
    fetched = client.batch_get([key.encode() for key in keys] + ["missing"])
    assert fetched == [expected for _, expected in cases] + [None]
    assert {type(value) for value in fetched[:-1]} == {bytes}


def test_arrays_keep_their_dtype_and_shape(client):
    grid = np.arange(6 * 200, dtype=np.float32).reshape(6, 200)
    arrays = [
        grid,
        grid.T,
        grid[::2],
        grid[::-1, ::-3],
        np.broadcast_to(grid[0], (3, 200)),
        np.empty((0, 3), np.int64),
        np.array(2.5),
        np.zeros(3, "V0"),
        np.array([True, False]),
        np.array([1, 2], ">i4"),
        np.array(["ab", "ü"]),
        np.array(["2026-01-01"], "datetime64[D]"),
        np.array([(1, 2.5)], [("a", "i2"), ("b", "f8")]),
        np.array([(1, 2.5)], np.dtype([("a", "i2"), ("b", "f8")], align=True)),
    ]
    keys = [str(index) for index in range(len(arrays))]
    client.batch_put(keys, arrays)
    for put, got in zip(arrays, client.batch_get(keys), strict=True):
        np.testing.assert_array_equal(got, put, strict=True)
        assert got.flags.writeable


def test_tensors_keep_their_dtype_and_shape(client):
    dtypes = [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, torch.bool]
    cube = random_tensor(4, 6, 300, dtype=torch.bfloat16)
    tensors = [
        *(random_tensor(3, 5, dtype=dtype) for dtype in dtypes),
        cube[:, 2:4],
        cube.permute(2, 0, 1),
        cube[1, 1, 1],
        cube[:, :0],
        cube[0, 0].expand(2, 300),
        torch.tensor([1 + 2j]).conj(),
        torch.ones(2, requires_grad=True),
    ]
    keys = [str(index) for index in range(len(tensors))]
    client.batch_put(keys, tensors)
    for put, got in zip(tensors, client.batch_get(keys), strict=True):
        assert (type(got), got.dtype, got.shape) == (torch.Tensor, put.dtype, put.shape)
        assert tensor_bytes(got) == tensor_bytes(put.detach())
    assert client.batch_stat(["0", "no"]) == [Stat(30, "bfloat16", (3, 5), "dram"), None]


@pytest.mark.parametrize("part", [np.s_[:, 1:3], np.s_[..., ::3]], ids=["long runs", "short runs"])
def test_a_strided_buffer_is_filled_and_its_gaps_are_not(client, part):
    source = random_tensor(4, 6, 300, dtype=torch.int16)
    client.put("k", source[part])
    target = torch.zeros_like(source)
    expected = torch.zeros_like(source)
    assert client.batch_get_into(["no"], [target[part]]) == [Status.NOT_FOUND]
    assert not target.any()
    assert client.batch_get_into(["k"], [target[part]]) == [Status.OK]
    expected[part] = source[part]
    assert target.equal(expected)


def test_a_buffer_needs_the_size_and_if_typed_the_dtype(client):
    client.put("k", torch.ones(4))
    fitting = [np.zeros((2, 2), np.float32), bytearray(16), [torch.zeros(1), torch.zeros(3)]]
    assert client.batch_get_into(["k"] * 3, fitting) == [Status.OK] * 3
    assert fitting[0].all() and fitting[1] == tensor_bytes(torch.ones(4)) and fitting[2][1].all()
    unfit = [torch.zeros(5), torch.zeros(4, dtype=torch.int32), np.zeros(2)]
    assert client.batch_get_into(["k"] * 3, unfit, check=False) == [Status.MISMATCH] * 3
    assert not any(buffer.any() for buffer in unfit)


def test_a_buffer_needs_the_shape_unless_one_side_is_flat_or_untyped(client):
    client.put("k", torch.ones(2, 3))
    halves = [torch.zeros(3, 1), torch.zeros(1, 3)]
    fitting = [np.zeros((2, 3), np.float32), torch.zeros(3, 2).T, torch.zeros(6), halves]
    assert client.batch_get_into(["k"] * 4, fitting) == [Status.OK] * 4
    unfit = [torch.zeros(3, 2), np.zeros((1, 6), np.float32), torch.zeros(2, 3, 1)]
    assert client.batch_get_into(["k"] * 3, unfit, check=False) == [Status.MISMATCH] * 3
    assert not any(buffer.any() for buffer in unfit)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("text", "not str"),
        (None, "not NoneType"),
        ([[b"nested"]], "flat list"),
        (np.array([object()]), "Python objects"),
        (np.ma.array([1], mask=[True]), "mask"),
        (torch.ones(2).to_sparse(), "sparse"),
        (torch.ones(2, device="meta"), "meta"),
    ],
)
def test_what_is_not_plain_data_is_refused_and_nothing_is_sent(node, namespace, value, cause):
    with Client(node.address, namespace) as client:
        with pytest.raises(ArgumentError, match=f"value at index 1: .*{cause}"):
            client.batch_put(["good", "bad"], [b"x", value])
        assert client.list_keys() == []


@pytest.mark.parametrize(
    ("buffer", "cause"),
    [
        (b"x", "read-only"),
        (np.frombuffer(b"x", np.uint8), "read-only"),
        (torch.zeros(1).expand(2), "share memory"),
    ],
)
def test_a_buffer_that_cannot_be_filled_is_refused(node, buffer, cause):
    with Client(node.address) as client, pytest.raises(ArgumentError, match=cause):
        client.batch_get_into(["k"], [buffer])


def test_each_array_of_a_batch_keeps_its_own_dtype_and_shape(client):
    base = np.arange(24, dtype=np.int32)
    arrays = [base, base.reshape(2, 3, 4).T, base[:0].reshape(0, 5), base[:1].reshape(())]
    arrays += [base.view(np.float32), base, base[3], base.view("datetime64[s]"), base[::2]]
    keys = [str(number) for number in range(len(arrays))]
    client.batch_put(keys, arrays)
    for got, put in zip(client.batch_get(keys), arrays, strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (put.dtype, put.shape, put.tobytes())
    with pytest.raises(ArgumentError, match=r"index 1.*masked"):
        client.batch_put(["a", "b"], [base, np.ma.masked_array(base)])
    with pytest.raises(ArgumentError, match=r"index 1.*read-only"):
        client.batch_get_into(["0", "0"], [base.copy(), np.frombuffer(bytes(96), np.int32)])

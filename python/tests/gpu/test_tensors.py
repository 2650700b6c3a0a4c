"""CUDA memory in the client's calls, on every transport, with and without a GPU tier."""

import asyncio

import pytest
import torch
from devices import MIB, DlpackArray, InterfaceArray, random_tensor, tensor_bytes

from tensortier import ArgumentError, AsyncClient, Client, Status

# These sizes cross the boundaries of a page, a chunk, a staging buffer and one step of a copy.
SIZES = [0, 1, 255, 4097, 512 * 1024 + 1, 9 * MIB + 3, 33 * MIB]


def test_values_cross_between_host_and_device_in_every_direction(client, node, gpu):
    contents = [random_tensor(size, seed=size) for size in SIZES]
    from_device = [f"d{size}" for size in SIZES]
    from_host = [f"h{size}" for size in SIZES]
    values = [*map(gpu.upload, contents), *contents]
    assert all(client.batch_put(from_device + from_host, values))
    assert {stat.tier for stat in client.batch_stat(from_device[1:])} == {node.tier}
    assert {stat.tier for stat in client.batch_stat(from_host)} == {"dram"}
    expected = [tensor_bytes(content) for content in contents]
    for keys in from_device, from_host:
        buffers = [gpu.zeros(size) for size in SIZES]
        statuses = client.batch_get_into([*keys, "missing"], [*buffers, gpu.zeros(9)])
        assert statuses == [Status.OK] * len(SIZES) + [Status.NOT_FOUND]
        assert [gpu.read(buffer) for buffer in buffers] == expected
        assert [tensor_bytes(value) for value in client.batch_get(keys)] == expected
    assert {stat.tier for stat in client.batch_stat(from_host[1:])} == {node.tier}


def test_a_get_allocates_on_the_device(client, gpu):
    tensors = [
        random_tensor(3, 500, dtype=torch.bfloat16),
        random_tensor(7, dtype=torch.float8_e4m3fn),
        random_tensor(2, 2, dtype=torch.bool),
        random_tensor(dtype=torch.float64),
        random_tensor(0, 4, dtype=torch.int32),
    ]
    keys = [str(index) for index in range(len(tensors))]
    client.batch_put([*keys, "plain"], [*map(gpu.upload, tensors), b"plain"])
    *found, plain, missing = client.batch_get([*keys, "plain", "missing"], device="cuda")
    for got, put in zip(found, tensors, strict=True):
        assert (got.is_cuda, got.dtype, got.shape) == (True, put.dtype, put.shape)
        assert gpu.read(got) == tensor_bytes(put)
    assert (plain.dtype, gpu.read(plain), missing) == (torch.uint8, b"plain", None)
    assert gpu.read(client.get("0", device=torch.device("cuda", 0))) == tensor_bytes(tensors[0])
    assert client.get("0", device="cpu").is_cpu
    with client.batch_view(["0"]) as [view]:
        assert view == tensor_bytes(tensors[0])


VIEWS = {
    "pages": lambda cache: cache[:, 3],
    "transposed": lambda cache: cache.permute(2, 0, 1),
    "every other item": lambda cache: cache[:, :, ::2],
    "a column": lambda cache: cache[:, :, 7],
}


def test_strided_tensors_move_whole_and_touch_nothing_between(client, node, gpu):
    content = random_tensor(4, 6, 300, dtype=torch.int16)
    for name, view in VIEWS.items():
        client.put(name, view(gpu.upload(content)))
        assert client.batch_stat([name])[0].tier == node.tier
        assert tensor_bytes(client.get(name)) == tensor_bytes(view(content)), name
        target = gpu.zeros(4, 6, 300, dtype=torch.int16)
        expected = torch.zeros_like(content)
        view(expected).copy_(view(content))
        assert client.batch_get_into([name], [view(target)]) == [Status.OK]
        assert gpu.read(target) == tensor_bytes(expected), name


def test_a_list_may_mix_host_and_device_segments(client, gpu):
    body = random_tensor(MIB)
    client.put("framed", [b"header", gpu.upload(body), b"end"])
    head = bytearray(10)
    rest = gpu.zeros(MIB - 1)
    assert client.batch_get_into(["framed"], [[head, rest]]) == [Status.OK]
    assert head + gpu.read(rest) == b"header" + tensor_bytes(body) + b"end" == client.get("framed")


def test_tensors_may_be_on_several_devices(client, gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    first = random_tensor(MIB, seed=1)
    second = random_tensor(MIB, seed=2)
    values = [gpu.upload(second, 1), gpu.upload(first), [gpu.upload(first), gpu.upload(second, 1)]]
    client.batch_put(["second", "first", "both"], values)
    found = client.batch_get(["first", "second", "both"], device="cuda:1")
    assert {tensor.device.index for tensor in found} == {1}
    assert list(map(gpu.read, found)) == [
        tensor_bytes(first),
        tensor_bytes(second),
        tensor_bytes(first) + tensor_bytes(second),
    ]


def test_a_buffer_that_does_not_fit_is_untouched(client, gpu):
    client.put("k", gpu.random_tensor(100, dtype=torch.float32))
    buffers = [gpu.zeros(99, dtype=torch.float32), gpu.zeros(100, dtype=torch.int32)]
    assert client.batch_get_into(["k", "k"], buffers, check=False) == [Status.MISMATCH] * 2
    assert not any(b"".join(map(gpu.read, buffers)))


def test_other_libraries_arrays_work_through_either_protocol(client, gpu):
    content = random_tensor(8, 200, dtype=torch.float16)
    wrappers = {
        "interface": lambda tensor: InterfaceArray(tensor, "<f2"),
        "interface 2": lambda tensor: InterfaceArray(tensor, "<f2", version=2),
        "dlpack": lambda tensor: DlpackArray(gpu, tensor),
        "old dlpack": lambda tensor: DlpackArray(gpu, tensor, versioned=False),
    }
    for name, wrap in wrappers.items():
        client.put(name, wrap(gpu.upload(content)[2:, 10:]))
        [stat] = client.batch_stat([name])
        assert (stat.dtype, stat.shape) == ("float16", (6, 190))
        target = gpu.zeros(6, 190, dtype=torch.float16)
        assert client.batch_get_into([name], [wrap(target)]) == [Status.OK]
        assert (
            gpu.read(target)
            == tensor_bytes(content[2:, 10:])
            == gpu.read(client.get(name, device="cuda"))
        )
    client.put("bfloat16", DlpackArray(gpu, gpu.random_tensor(5, dtype=torch.bfloat16)))
    assert client.get("bfloat16").dtype is torch.bfloat16


def test_the_background_calls_take_cuda_tensors(node, namespace, gpu):
    source = gpu.random_tensor(MIB)
    target = gpu.zeros(MIB)

    async def through_asyncio():
        async with AsyncClient(node.address, namespace) as client:
            await client.put("b", source)
            return await client.get("b", device="cuda")

    with Client(node.address, namespace, kind="retained") as client:
        client.register(target)
        assert client.submit_put(["a"], [source]).wait() == [Status.OK]
        assert client.submit_get_into(["a"], [target]).wait() == [Status.OK]
        client.unregister(target)
        assert gpu.read(target) == gpu.read(source) == gpu.read(asyncio.run(through_asyncio()))
        client.drop()


def test_what_cannot_be_used_is_refused_with_its_cause(node, namespace, gpu):
    tensor = gpu.zeros(64)
    host = torch.zeros(64, dtype=torch.uint8)
    buffers = {
        "read-only": InterfaceArray(tensor, "|u1", data=(tensor.data_ptr(), True)),
        "only a copy": DlpackArray(gpu, tensor, flags=2),
        "mask": InterfaceArray(tensor, "|u1", mask=tensor),
        "invalid stream": InterfaceArray(tensor, "|u1", stream=0),
        "not supported": InterfaceArray(tensor, "|O8"),
        "malformed": InterfaceArray(tensor, ""),
        "past the end": InterfaceArray(tensor, "|u1", shape=(1 << 45,)),
        "knows no memory": InterfaceArray(tensor, "|u1", data=(host.data_ptr(), False)),
        "broadcast": tensor[:1].expand(64),
    }
    with Client(node.address, namespace) as client:
        for cause, buffer in buffers.items():
            with pytest.raises(ArgumentError, match=f"buffer at index 0: .*{cause}"):
                client.batch_get_into(["k"], [buffer])
        for device in "cuda:99", "meta", "no such", 1.5:
            with pytest.raises(ArgumentError, match="device"):
                client.get("k", device=device)


def test_a_storage_is_checked_and_held_as_on_the_host(node, namespace, gpu):
    tensor = gpu.zeros(64)
    with Client(node.address, namespace) as client:
        client.register(tensor)
        with pytest.raises(RuntimeError, match="tensortier uses it"):
            tensor.untyped_storage().resize_(0)
        client.unregister(tensor)
        with pytest.raises(ArgumentError, match="only a copy"):
            client.register(DlpackArray(gpu, tensor, flags=2))
        version = tensor._version
        client.batch_get_into(["k"], [tensor])
        assert tensor._version > version
        tensor.untyped_storage().resize_(0)
        with pytest.raises(ArgumentError, match="past the 0 bytes"):
            client.put("k", tensor)

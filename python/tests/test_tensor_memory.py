"""Torch storage: a tensor must own its bytes, they cannot move in use, and autograd sees writes."""

import asyncio
import contextlib

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tensortier import Agent, ArgumentError, AsyncClient, Client, Status
from tensortier._memory import bytes_of
from tensortier._storage import find_tensor_access

WAIT = 60


@pytest.fixture
def client(node, namespace):
    with Client(node.address, namespace) as client:
        client.put("k", torch.arange(4.0))
        yield client
        client.drop()


@pytest.fixture
def agents():
    with Agent("a") as a, Agent("b") as b:
        a.load(b.connection_info())
        b.load(a.connection_info())
        yield a, b


@pytest.fixture
def assert_refused(client, agents):
    """A function that checks that every call which takes a tensor refuses the given one."""
    agent = agents[0]

    async def in_asyncio(tensor):
        async with AsyncClient(client.address, client.namespace) as other:
            await other.put("new", tensor)

    calls = [
        lambda tensor: client.put("new", tensor),
        lambda tensor: client.put("new", [b"head", tensor]),
        # Tensors that follow a usable one are read in another way.
        lambda tensor: client.put("new", [torch.ones(4), torch.ones(4), tensor]),
        lambda tensor: client.batch_get_into(["k"], [[torch.ones(1), torch.ones(1), tensor]]),
        lambda tensor: client.submit_put(["new"], [tensor]),
        lambda tensor: asyncio.run(in_asyncio(tensor)),
        lambda tensor: client.batch_get_into(["k"], [tensor]),
        lambda tensor: client.submit_get_into(["k"], [[tensor]]),
        client.register,
        client.unregister,
        agent.register,
        agent.deregister,
        lambda tensor: agent.read("b", [tensor], [(0, 16)]),
        lambda tensor: agent.write("b", [tensor], [(0, 16)]),
    ]

    def assert_refused(tensor, cause):
        for call in calls:
            with pytest.raises(ArgumentError, match=cause):
                call(tensor)
        assert client.list_keys() == [b"k"]
        return tensor

    return assert_refused


def shrunk(view, size):
    view.untyped_storage().resize_(size)
    return view


UNUSABLE = {
    "fake": (lambda: FakeTensorMode().from_tensor(torch.ones(8))[4:], "no memory of its own"),
    "masked": (lambda: torch.masked.masked_tensor(torch.ones(4), torch.ones(4) > 0), "no memory"),
    "zero": (lambda: torch._efficientzerotensor(8)[4:], "no memory of its own"),
    "lazy": (torch.nn.UninitializedParameter, "uninitialized"),
    "meta": (lambda: torch.ones(8, device="meta")[4:], "meta"),
    "sparse": (lambda: torch.eye(2).to_sparse_csr(), "sparse"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(3)]), "nested"),
    "jagged": (lambda: torch.nested.nested_tensor([torch.ones(4)], layout=torch.jagged), "nested"),
    "quantized": (lambda: torch.quantize_per_tensor(torch.ones(4), 1, 0, torch.qint8), "quantized"),
    "mkldnn": (lambda: torch.ones(4).to_mkldnn(), "mkldnn"),
    "freed": (lambda: shrunk(torch.ones(8)[4:], 0), "past the 0 bytes of its storage"),
    "one byte short": (lambda: shrunk(torch.ones(8)[4:], 31), "past the 31 bytes"),
    "strided and short": (lambda: shrunk(torch.ones(8)[::2], 16), "past the 16 bytes"),
    "conjugated and freed": (
        lambda: shrunk(torch.ones(2, dtype=torch.complex64).conj(), 0),
        "past its storage|conjugated",
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", UNUSABLE)
def test_a_tensor_without_its_bytes_is_refused_by_every_call(assert_refused, kind):
    if kind == "mkldnn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no mkldnn")
    make, cause = UNUSABLE[kind]
    assert_refused(make(), cause)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize, torch.func.grad])
def test_a_tensor_inside_a_function_transform_is_refused(assert_refused, transform):
    transform(lambda tensor: assert_refused(tensor[1:], "no memory").sum())(torch.ones(5, 5))


def test_a_dtensor_is_refused_and_its_local_tensor_is_stored(client, assert_refused):
    from torch.distributed.tensor import DeviceMesh, DTensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        chunk = DTensor.from_local(torch.arange(12.0), DeviceMesh("cpu", [0])).chunk(3)[1]
        assert_refused(chunk, "a DTensor has no memory of its own.*to_local")
        client.put("local", chunk.to_local())
    finally:
        torch.distributed.destroy_process_group()
    assert client.get("local").tolist() == [4, 5, 6, 7]


def test_the_adapters_do_not_copy_from_a_freed_storage():
    with pytest.raises(ArgumentError, match="past its storage"):
        bytes_of(shrunk(torch.ones(64, 64).T, 0))


def test_subclasses_and_lazy_views_are_stored_by_their_values(client, agents):
    class Tagged(torch.Tensor):
        pass

    numbers = torch.tensor([1 + 2j, 3 - 4j])
    with torch.inference_mode():
        inferred = torch.ones(4)
    lazy = [numbers.conj()[1:], numbers.conj().imag]
    tensors = [
        *lazy,
        torch.arange(6).as_subclass(Tagged)[2:],
        torch.nn.Parameter(numbers),
        inferred,
    ]
    keys = [str(index) for index in range(len(tensors))]
    client.batch_put(keys, tensors)
    assert [got.tolist() for got in client.batch_get(keys)] == [put.tolist() for put in tensors]
    assert client.batch_get_into(["k"], [inferred]) == [Status.OK]
    assert inferred.tolist() == [0, 1, 2, 3]
    # A registered copy would not follow the tensor.
    for register in client.register, agents[0].register:
        with pytest.raises(ArgumentError, match="conjugated or negated"):
            register(lazy[0])


def test_this_torch_lets_tensors_be_read_without_python():
    assert find_tensor_access() is not None


def test_each_tensor_of_a_list_is_read_by_its_own_shape_and_kind(client):
    real = torch.arange(24.0).reshape(2, 3, 4)
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    parts = [real[0], real[1, 1], real[0, 0, 1], real[:0], real[:, 1], real[1].T, real[0]]
    parts += [torch._neg_view(real[0]), real[1], real[1].double(), real[:1, :1, :1].expand(2, 2, 2)]
    parts += [numbers, numbers.conj(), numbers]
    client.put("parts", parts)
    resolved = (part.resolve_conj().resolve_neg().numpy().tobytes() for part in parts)
    assert bytes(client.get("parts")) == b"".join(resolved)


def test_every_storage_of_a_list_stays_in_place_and_shows_its_write(own_node):
    parts = [torch.ones(4) for _ in range(3)]
    with Client(own_node.address) as client:
        client.put("k", torch.arange(12.0))
        with between_forward_and_backward(parts[2]):
            with own_node.paused():
                get = client.submit_get_into(["k"], [parts])
                assert_immovable(parts[2])
            assert get.wait(WAIT) == [Status.OK]
    assert parts[2].tolist() == [8, 9, 10, 11]
    assert_movable(parts[2])


def test_a_buffer_whose_items_share_memory_is_refused(client):
    base = torch.zeros(4)
    for buffer in base[:3].unfold(0, 2, 1), [base[:2], base[1:3]], [base[::2], base[::2]]:
        with pytest.raises(ArgumentError, match="share memory"):
            client.batch_get_into(["k"], [buffer])
    assert client.batch_get_into(["k"], [[base[1::2], base[::2]]]) == [Status.OK]
    assert base.tolist() == [2, 0, 3, 1]


def assert_immovable(tensor):
    """Check that every way to move the tensor's storage is refused."""
    address = tensor.data_ptr()
    for move in (
        lambda: tensor.untyped_storage().resize_(0),
        lambda: tensor.detach().resize_(1 << 20),
        tensor.share_memory_,
    ):
        with pytest.raises(RuntimeError, match=r"tensortier uses it|not resizable"):
            move()
    assert tensor.data_ptr() == address


def assert_movable(tensor):
    """Check that the tensor's storage can be moved."""
    tensor.untyped_storage().resize_(0)
    tensor.resize_(1 << 10).share_memory_()


def test_a_storage_stays_in_place_until_its_calls_have_ended(own_node):
    source = torch.arange(1e5)
    target = torch.zeros(100_000)
    with Client(own_node.address) as client:
        client.put("k", source)
        with own_node.paused():
            put = client.submit_put(["again"], [source])
            get = client.submit_get_into(["k"], [target])
            cancelled = client.submit_put(["cancelled"], [source[1:]])
            cancelled.cancel()
            assert_immovable(source)
            assert_immovable(target)
        assert put.wait(WAIT) == get.wait(WAIT) == [Status.OK]
        assert target.equal(source) and client.get("again").equal(source)
        with pytest.raises(ArgumentError):
            client.batch_put(["a", "b"], [source, None])
        assert_movable(source)
        assert_movable(target)


def test_a_storage_stays_in_place_until_its_last_registration_has_ended(client, agents):
    tensor = torch.ones(4)
    client.register(tensor)
    agents[0].register(tensor[1:])
    client.unregister(tensor)
    assert_immovable(tensor)
    agents[0].close()
    assert_movable(tensor)


def test_a_registered_tensor_that_has_moved_all_the_same_is_refused(agents, tmp_path):
    tensor = torch.ones(1 << 10)
    path = tmp_path / "file"
    whole = agents[0].register(tensor)
    agents[0].write(path, [whole], [(0, whole.size)]).wait(WAIT)

    torch._C.StorageBase._share_fd_cpu_(tensor.untyped_storage())
    assert tensor.data_ptr() != whole.address
    with pytest.raises(ArgumentError, match="has moved"):
        agents[0].read(path, [whole], [(0, whole.size)])
    agents[0].deregister(whole)


def test_a_call_leaves_a_storage_that_was_not_resizable_as_it_was(client):
    shared = torch.ones(4).share_memory_()
    viewed = torch.ones(4)
    viewed.numpy()
    client.register(shared)
    torch.multiprocessing.reductions.reduce_storage(shared.untyped_storage())
    client.put("viewed", viewed)
    assert not viewed.untyped_storage().resizable()


@contextlib.contextmanager
def between_forward_and_backward(tensor, is_written=True):
    """Check that the backward pass fails if, and only if, the block writes to `tensor`."""
    loss = (torch.ones(4, requires_grad=True) * tensor).sum()
    yield
    noticed = pytest.raises(RuntimeError, match="modified by an inplace operation")
    with noticed if is_written else contextlib.nullcontext():
        loss.backward()


@pytest.mark.parametrize("make", [torch.nn.Parameter, torch.clone])
def test_autograd_notices_a_get(client, make):
    tensor = make(torch.ones(4))

    async def in_asyncio():
        async with AsyncClient(client.address, client.namespace) as other:
            await other.batch_get_into(["k"], [tensor])

    for get in (
        lambda: client.batch_get_into(["k"], [tensor]),
        lambda: client.batch_get_into(["k"], [[tensor[:1], tensor[1:]]]),
        lambda: client.submit_get_into(["k"], [tensor]).wait(WAIT),
        lambda: asyncio.run(in_asyncio()),
    ):
        with between_forward_and_backward(tensor):
            get()
    with between_forward_and_backward(tensor):
        handle = client.submit_get_into(["k"], [tensor])
    # This forward pass may have read the tensor before the get wrote it.
    with between_forward_and_backward(tensor):
        handle.wait(WAIT)
    with between_forward_and_backward(tensor, is_written=False):
        client.put("read", tensor)
        client.register(tensor)
        with pytest.raises(ArgumentError):
            client.batch_get_into(["k", "k"], [tensor, b"read-only"])


@pytest.mark.parametrize("make", [torch.nn.Parameter, torch.clone])
def test_autograd_notices_what_an_agent_or_its_peer_writes(agents, make, tmp_path):
    a, b = agents
    tensor = make(torch.ones(4))
    other = make(torch.ones(4))
    own = a.register(tensor)
    remote = b.register(bytearray(16))
    a.register(other)
    (tmp_path / "file").write_bytes(bytes(16))
    for transfer in (
        lambda: a.read("b", [tensor], [remote]),
        lambda: a.read("b", [own.part(12, 4)], [remote.part(0, 4)]),
        lambda: a.read(tmp_path / "file", [own], [(0, 16)]),
        lambda: b.write("a", [remote.part(0, 4)], [own.part(4, 4)]),
    ):
        with between_forward_and_backward(tensor), between_forward_and_backward(other, False):
            transfer().wait(WAIT)
    with between_forward_and_backward(tensor, is_written=False):
        a.write("b", [tensor], [remote]).wait(WAIT)
        b.read("a", [remote], [own]).wait(WAIT)

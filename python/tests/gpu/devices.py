"""The GPU operations that the tests need, on real CUDA through torch or on the mock driver."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import struct
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

SOURCES = Path(__file__).with_name("mock_cuda")
MIB = 1 << 20


def random_tensor(*shape, dtype=torch.uint8, seed=0):
    """Return a CPU tensor whose random bytes depend only on the seed and the size."""
    count = math.prod(shape) * dtype.itemsize
    generator = torch.Generator().manual_seed(seed)
    limit = 2 if dtype is torch.bool else 256
    content = torch.randint(limit, (count,), dtype=torch.uint8, generator=generator)
    return content.view(dtype).reshape(shape)


def tensor_bytes(tensor):
    """Return a CPU tensor's bytes."""
    tensor = tensor.contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


class Cuda:
    """A real GPU. `MockCuda` has the same methods."""

    def patch(self, monkeypatch):
        pass

    def upload(self, tensor, device=0):
        return tensor.to(f"cuda:{device}")

    def read(self, tensor):
        """Return a tensor's bytes, once the current CUDA stream is idle."""
        return tensor_bytes(tensor.cpu())

    def write_later(self, target, source, seconds):
        """Queue a copy on the current CUDA stream, behind a kernel that takes about `seconds`."""
        with torch.cuda.device(target.device):
            torch.cuda._sleep(int(seconds * 1.5e9))
        target.copy_(source)

    def pinned(self, size):
        return torch.zeros(size, dtype=torch.uint8, pin_memory=True)

    def copy(self, target, source):
        target.copy_(source, non_blocking=True)

    def order_default_stream(self):
        """Make the default CUDA stream wait for the current one."""
        torch.cuda.default_stream().wait_stream(torch.cuda.current_stream())

    def random_tensor(self, *shape, dtype=torch.uint8, seed=0, device=0):
        return self.upload(random_tensor(*shape, dtype=dtype, seed=seed), device)

    def zeros(self, *shape, dtype=torch.uint8, device=0):
        return self.upload(torch.zeros(shape, dtype=dtype), device)


def build(directory, *flags):
    """Compile the mock libraries into `directory`, with extra compiler `flags`."""
    directory.mkdir(parents=True, exist_ok=True)
    compile = ["cc", "-std=gnu2x", "-O1", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", *flags]
    driver = directory / "libcuda.so.1"
    files = directory / "libcufile.so.0"
    sources = [SOURCES / "cuda.c", SOURCES / "verbs.c"]
    subprocess.run([*compile, f"-Wl,-soname,{driver.name}", *sources, "-o", driver], check=True)
    subprocess.run(
        [*compile, f"-Wl,-soname,{files.name}", SOURCES / "cufile.c", driver, "-o", files],
        check=True,
    )
    return directory


class Counters:
    """The mock's counts of calls, bytes and live resources in one process, and its injected faults.

    Both are in a shared file, whose rows have a name, a count and a number of pending faults.
    """

    ROW = struct.Struct("48sqq")

    def __init__(self, pid):
        with open(Path(os.environ["CUDA_MOCK_DIR"], str(pid)), "r+b") as file:
            self.table = mmap.mmap(file.fileno(), 0)
        # A node makes one copy at its start to test CUDA IPC, which these counts must leave out.
        self.before = {
            name: self._row(name)[1]
            for name in ("copies", "cuMemcpyAsync", "bytes to device", "pageable bytes")
        }

    def _row(self, name):
        for at, (known, count, _) in enumerate(self.ROW.iter_unpack(self.table[:])):
            if known.rstrip(b"\0") in (name.encode(), b""):
                return at * self.ROW.size, count
        raise AssertionError("the table is full")

    def __getitem__(self, name):
        return self._row(name)[1] - self.before.get(name, 0)

    def fail(self, name, times=1 << 40):
        """Inject the fault `name` the next `times` times. `mock_cuda/cuda.c` lists the faults."""
        offset, count = self._row(name)
        self.ROW.pack_into(self.table, offset, name.encode(), count, times)

    @contextlib.contextmanager
    def failing(self, name):
        self.fail(name)
        try:
            yield
        finally:
            self.fail(name, 0)

    @contextlib.contextmanager
    def changes(self):
        """Yield a function that returns how much a counter has grown since the block began."""
        before = {
            name.rstrip(b"\0"): count for name, count, _ in self.ROW.iter_unpack(self.table[:])
        }
        yield lambda name: self._row(name)[1] - before.get(name.encode(), 0)


class MockTensor(torch.Tensor):
    """A tensor in the mock's device memory. It is a meta tensor, so torch computes its views."""

    is_cuda = True
    is_cpu = False

    @property
    def device(self):
        return torch.device("cuda", self.get_device())

    def get_device(self):
        return self.untyped_storage().ordinal

    def data_ptr(self):
        return self.untyped_storage().address + self.storage_offset() * self.element_size()

    def __repr__(self):
        return f"MockTensor({self.dtype}, {list(self.shape)})"


class MockCuda(Cuda):
    """The mock driver. `patch` gives a CPU build of torch what the client uses of `torch.cuda`."""

    def __init__(self, directory):
        self.driver = ctypes.CDLL(directory / "libcuda.so.1", ctypes.RTLD_GLOBAL)
        self.files = ctypes.CDLL(directory / "libcufile.so.0")
        self.counters = Counters(os.getpid())
        self.torch_empty = torch.empty
        self.driver.cuInit(0)
        self.contexts = [ctypes.c_void_p(), ctypes.c_void_p()]
        for device, context in enumerate(self.contexts):
            self.driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        self.driver.mock_resolve.restype = ctypes.c_void_p
        self.streams = [self.Stream(0, device) for device in range(len(self.contexts))]

    class Stream(NamedTuple):
        cuda_stream: int
        ordinal: int

    def on_stream(self, name, *arguments, device=0):
        """Call a driver function, with the device's current CUDA stream as the last argument."""
        return self.call(name, *arguments, self.streams[device].cuda_stream, device=device)

    def call(self, name, *arguments, device=0):
        arguments = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
        self.driver.cuCtxPushCurrent_v2(self.contexts[device])
        try:
            return getattr(self.driver, name)(*arguments)
        finally:
            self.driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def patch(self, monkeypatch):
        replacements = {
            "is_available": lambda: True,
            "device_count": lambda: len(self.contexts),
            "current_device": lambda: 0,
            "current_stream": lambda device=0: self.streams[device],
            "device": lambda device: contextlib.nullcontext(),
            "Stream": self.new_stream,
            "stream": self.using,
            "synchronize": lambda: self.on_stream("mock_drain"),
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch, "empty", self.empty)

    def new_stream(self, device=0):
        stream = ctypes.c_uint64()
        assert self.call("cuStreamCreate", ctypes.byref(stream), 1, device=device) == 0
        return self.Stream(stream.value, device)

    @contextlib.contextmanager
    def using(self, stream):
        earlier = self.streams[stream.ordinal]
        self.streams[stream.ordinal] = stream
        try:
            yield
        finally:
            self.streams[stream.ordinal] = earlier

    def empty(self, *shape, device="cpu", **options):
        if torch.device(device).type != "cuda":
            return self.torch_empty(*shape, device=device, **options)
        tensor = self.torch_empty(*shape, device="meta", **options).as_subclass(MockTensor)
        storage = tensor.untyped_storage()
        address = ctypes.c_uint64()
        ordinal = torch.device(device).index or 0
        call = functools.partial(self.call, device=ordinal)
        if tensor.nbytes:
            if call("cuMemAlloc_v2", ctypes.byref(address), tensor.nbytes):
                raise torch.OutOfMemoryError("the mock is out of memory")
            weakref.finalize(storage, call, "cuMemFree_v2", address.value).atexit = False
        storage.address = address.value
        storage.ordinal = ordinal
        storage.data_ptr = lambda: address.value
        return tensor

    def _bytes_of(self, storage):
        return self.call("mock_resolve", storage.address, storage.nbytes(), device=storage.ordinal)

    def upload(self, tensor, device=0):
        uploaded = self.empty(tensor.shape, dtype=tensor.dtype, device=f"cuda:{device}")
        if tensor.nbytes:
            ctypes.memmove(
                self._bytes_of(uploaded.untyped_storage()), tensor_bytes(tensor), tensor.nbytes
            )
        return uploaded

    def read(self, tensor):
        self.on_stream("mock_drain", device=tensor.get_device())
        if not tensor.nbytes:
            return b""
        storage = tensor.untyped_storage()
        whole = (ctypes.c_char * storage.nbytes()).from_address(self._bytes_of(storage))
        items = torch.frombuffer(whole, dtype=tensor.dtype, count=len(whole) // tensor.itemsize)
        return tensor_bytes(
            items.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        )

    def write_later(self, target, source, seconds):
        self.on_stream("mock_pause", int(1000 * seconds), device=target.get_device())
        self.copy(target, source)

    def pinned(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    def copy(self, target, source):
        places = target.data_ptr(), source.data_ptr(), source.nbytes
        self.on_stream("cuMemcpyAsync", *places, device=target.get_device())

    def order_default_stream(self):
        if self.streams[0].cuda_stream:
            self.on_stream("mock_order", 0)

    @contextlib.contextmanager
    def poisoned(self, tensor):
        """Make every copy that touches `tensor` fail during the block."""
        self.call("mock_poison", tensor.data_ptr(), tensor.nbytes)
        try:
            yield
        finally:
            self.call("mock_poison", 0, 0)


@contextlib.contextmanager
def open_gpu():
    """Yield real CUDA if torch has it, and else the mock, which child processes then load too.

    TENSORTIER_TEST_CUDA chooses: `real` fails without a GPU, and `mock` ignores one.
    """
    choice = os.environ.get("TENSORTIER_TEST_CUDA")
    if choice != "mock" and (choice or torch.cuda.is_available()):
        assert choice in (None, "real"), f"TENSORTIER_TEST_CUDA cannot be {choice!r}"
        assert torch.cuda.is_available(), "torch sees no CUDA device"
        yield Cuda()
        return
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as environment:
        environment.setenv("CUDA_MOCK_DIR", directory)
        environment.setenv("LD_LIBRARY_PATH", directory, prepend=":")
        yield MockCuda(build(Path(directory)))


class DeviceMemory:
    """Makes buffers for `model.Model`: on the GPU, or on the host if the length is odd or 0."""

    def __init__(self, gpu):
        self.gpu = gpu

    def upload(self, content):
        if len(content) % 2 or not content:
            return bytearray(content)
        return self.gpu.upload(torch.frombuffer(bytearray(content), dtype=torch.uint8))

    def read(self, buffer):
        return bytes(buffer) if isinstance(buffer, bytearray) else self.gpu.read(buffer)

    def overwrite(self, buffer, content):
        if isinstance(buffer, bytearray):
            buffer[:] = content
        else:
            source = self.upload(content)
            self.gpu.copy(buffer, source)
            torch.cuda.synchronize()


class InterfaceArray:
    """An array that has only `__cuda_array_interface__`."""

    def __init__(self, tensor, typestr, **changes):
        self.tensor = tensor
        strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": tuple(tensor.shape),
            "typestr": typestr,
            "data": (tensor.data_ptr(), False),
            "strides": None if tensor.is_contiguous() else strides,
            "stream": torch.cuda.current_stream().cuda_stream or 1,
            **changes,
        }


class DlpackArray:
    """An array that has only DLPack. Unless `versioned`, it predates `max_version`."""

    def __init__(self, gpu, tensor, versioned=True, flags=0):
        self.gpu = gpu
        self.tensor = tensor
        self.versioned = versioned
        self.flags = flags

    def __dlpack_device__(self):
        return 2, self.tensor.get_device()

    def __dlpack__(self, stream, **versions):
        if versions and not self.versioned:
            raise TypeError("unexpected keyword argument")
        assert stream == 1
        self.gpu.order_default_stream()
        # Torch makes the capsule for a CPU tensor of the same layout, and its address and device
        # are then overwritten.
        tensor = self.tensor
        on_cpu = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        capsule = on_cpu.__dlpack__(**versions)
        name = b"dltensor_versioned" if versions else b"dltensor"
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )(capsule, name)
        fields = struct.pack("Qii", tensor.data_ptr(), *self.__dlpack_device__())
        if versions:
            pointer = pointer + 24
            fields = struct.pack("Q", self.flags) + fields
        ctypes.memmove(pointer, fields, len(fields))
        return capsule

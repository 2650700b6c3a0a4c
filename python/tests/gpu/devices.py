"""What the tests need of a GPU, from real CUDA through torch or from the stand-in."""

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

SOURCES = Path(__file__).with_name("stand_in")
MIB = 1 << 20


def noise(*shape, dtype=torch.uint8, seed=0):
    """A CPU tensor of bytes that depend on the seed."""
    count = math.prod(shape) * dtype.itemsize
    generator = torch.Generator().manual_seed(seed)
    limit = 2 if dtype is torch.bool else 256
    content = torch.randint(limit, (count,), dtype=torch.uint8, generator=generator)
    return content.view(dtype).reshape(shape)


def raw(tensor):
    """A CPU tensor's bytes."""
    tensor = tensor.contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


class Cuda:
    def patch(self, monkeypatch):
        pass

    def upload(self, tensor, device=0):
        return tensor.to(f"cuda:{device}")

    def read(self, tensor):
        """Its bytes, once the current stream is idle."""
        return raw(tensor.cpu())

    def write_later(self, target, source, seconds):
        """Queue a copy on the current stream, behind a kernel that takes about so long."""
        with torch.cuda.device(target.device):
            torch.cuda._sleep(int(seconds * 1.5e9))
        target.copy_(source)

    def pinned(self, size):
        return torch.zeros(size, dtype=torch.uint8, pin_memory=True)

    def copy(self, target, source):
        target.copy_(source, non_blocking=True)

    def order_default_stream(self):
        torch.cuda.default_stream().wait_stream(torch.cuda.current_stream())

    def noise(self, *shape, dtype=torch.uint8, seed=0, device=0):
        return self.upload(noise(*shape, dtype=dtype, seed=seed), device)

    def zeros(self, *shape, dtype=torch.uint8, device=0):
        return self.upload(torch.zeros(shape, dtype=dtype), device)


def build(directory, *flags):
    """Make `directory` hold the stand-in libraries."""
    directory.mkdir(parents=True, exist_ok=True)
    compile = ["cc", "-std=gnu2x", "-O1", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", *flags]
    driver, files = directory / "libcuda.so.1", directory / "libcufile.so.0"
    sources = [SOURCES / "cuda.c", SOURCES / "verbs.c"]
    subprocess.run([*compile, f"-Wl,-soname,{driver.name}", *sources, "-o", driver], check=True)
    subprocess.run(
        [*compile, f"-Wl,-soname,{files.name}", SOURCES / "cufile.c", driver, "-o", files],
        check=True,
    )
    return directory


class Counters:
    """The stand-in's counts of calls, bytes and live resources in one process."""

    ROW = struct.Struct("48sqq")

    def __init__(self, pid):
        with open(Path(os.environ["CUDA_STAND_IN_DIR"], str(pid)), "r+b") as file:
            self.table = mmap.mmap(file.fileno(), 0)
        # A node has made one copy by the time that it is ready, for the probe of IPC.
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
        """Make the next calls fail. "copies" fail once they run, "intact copies" flip a bit, and
        "timely copies" wait.
        """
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
        """Yields a function that gives a counter's growth since."""
        before = {
            name.rstrip(b"\0"): count for name, count, _ in self.ROW.iter_unpack(self.table[:])
        }
        yield lambda name: self._row(name)[1] - before.get(name.encode(), 0)


class StandInTensor(torch.Tensor):
    """A meta tensor, so that torch computes its views, whose storage stands for device memory."""

    is_cuda, is_cpu = True, False

    @property
    def device(self):
        return torch.device("cuda", self.get_device())

    def get_device(self):
        return self.untyped_storage().ordinal

    def data_ptr(self):
        return self.untyped_storage().address + self.storage_offset() * self.element_size()

    def __repr__(self):
        return f"StandInTensor({self.dtype}, {list(self.shape)})"


class StandIn(Cuda):
    """It plays torch's part too: `patch` gives a CPU build what the client uses of `torch.cuda`."""

    def __init__(self, directory):
        self.driver = ctypes.CDLL(directory / "libcuda.so.1", ctypes.RTLD_GLOBAL)
        self.files = ctypes.CDLL(directory / "libcufile.so.0")
        self.counters, self.torch_empty = Counters(os.getpid()), torch.empty
        self.driver.cuInit(0)
        self.contexts = [ctypes.c_void_p(), ctypes.c_void_p()]
        for device, context in enumerate(self.contexts):
            self.driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        self.driver.stand_in_resolve.restype = ctypes.c_void_p
        self.streams = [self.Stream(0, device) for device in range(len(self.contexts))]

    class Stream(NamedTuple):
        cuda_stream: int
        ordinal: int

    def on_stream(self, name, *arguments, device=0):
        """A call whose last argument is the device's current stream."""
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
            "synchronize": lambda: self.on_stream("stand_in_drain"),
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
        earlier, self.streams[stream.ordinal] = self.streams[stream.ordinal], stream
        try:
            yield
        finally:
            self.streams[stream.ordinal] = earlier

    def empty(self, *shape, device="cpu", **options):
        if torch.device(device).type != "cuda":
            return self.torch_empty(*shape, device=device, **options)
        tensor = self.torch_empty(*shape, device="meta", **options).as_subclass(StandInTensor)
        storage, address = tensor.untyped_storage(), ctypes.c_uint64()
        ordinal = torch.device(device).index or 0
        call = functools.partial(self.call, device=ordinal)
        if tensor.nbytes:
            if call("cuMemAlloc_v2", ctypes.byref(address), tensor.nbytes):
                raise torch.OutOfMemoryError("the stand-in is out of memory")
            weakref.finalize(storage, call, "cuMemFree_v2", address.value).atexit = False
        storage.address, storage.ordinal = address.value, ordinal
        storage.data_ptr = lambda: address.value
        return tensor

    def _bytes_of(self, storage):
        return self.call(
            "stand_in_resolve", storage.address, storage.nbytes(), device=storage.ordinal
        )

    def upload(self, tensor, device=0):
        uploaded = self.empty(tensor.shape, dtype=tensor.dtype, device=f"cuda:{device}")
        if tensor.nbytes:
            ctypes.memmove(self._bytes_of(uploaded.untyped_storage()), raw(tensor), tensor.nbytes)
        return uploaded

    def read(self, tensor):
        self.on_stream("stand_in_drain", device=tensor.get_device())
        if not tensor.nbytes:
            return b""
        storage = tensor.untyped_storage()
        whole = (ctypes.c_char * storage.nbytes()).from_address(self._bytes_of(storage))
        items = torch.frombuffer(whole, dtype=tensor.dtype)
        return raw(items.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()))

    def write_later(self, target, source, seconds):
        self.on_stream("stand_in_pause", int(1000 * seconds), device=target.get_device())
        self.copy(target, source)

    def pinned(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    def copy(self, target, source):
        places = target.data_ptr(), source.data_ptr(), source.nbytes
        self.on_stream("cuMemcpyAsync", *places, device=target.get_device())

    def order_default_stream(self):
        if self.streams[0].cuda_stream:
            self.on_stream("stand_in_order", 0)

    @contextlib.contextmanager
    def poisoned(self, tensor):
        """Copies that touch it fail."""
        self.call("stand_in_poison", tensor.data_ptr(), tensor.nbytes)
        try:
            yield
        finally:
            self.call("stand_in_poison", 0, 0)


@contextlib.contextmanager
def open_gpu():
    """Real CUDA where torch has it, else the stand-in, for this process and those that it starts.

    TENSORTIER_TEST_CUDA chooses: `real` fails without a GPU, and `stand-in` ignores one.
    """
    choice = os.environ.get("TENSORTIER_TEST_CUDA")
    if choice != "stand-in" and (choice or torch.cuda.is_available()):
        assert choice in (None, "real"), f"TENSORTIER_TEST_CUDA cannot be {choice!r}"
        assert torch.cuda.is_available(), "torch sees no CUDA device"
        yield Cuda()
        return
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as environment:
        environment.setenv("CUDA_STAND_IN_DIR", directory)
        environment.setenv("LD_LIBRARY_PATH", directory, prepend=":")
        yield StandIn(build(Path(directory)))


class DeviceMemory:
    """Buffers for `model.Model`. Those of an odd length stay on the host."""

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


class Interface:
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


class Packed:
    """An array that has only DLPack. Before version 1, that knew no `max_version`."""

    def __init__(self, gpu, tensor, versioned=True, flags=0):
        self.gpu, self.tensor, self.versioned, self.flags = gpu, tensor, versioned, flags

    def __dlpack_device__(self):
        return 2, self.tensor.get_device()

    def __dlpack__(self, stream, **versions):
        if versions and not self.versioned:
            raise TypeError("unexpected keyword argument")
        assert stream == 1
        self.gpu.order_default_stream()
        # torch writes the capsule, for a twin on the CPU. Only its address and device are changed.
        tensor = self.tensor
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        capsule = twin.__dlpack__(**versions)
        name = b"dltensor_versioned" if versions else b"dltensor"
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )(capsule, name)
        fields = struct.pack("Qii", tensor.data_ptr(), *self.__dlpack_device__())
        if versions:
            pointer, fields = pointer + 24, struct.pack("Q", self.flags) + fields
        ctypes.memmove(pointer, fields, len(fields))
        return capsule

"""What the vLLM connector does with CUDA memory: its loads and saves, and its digest of weights."""

import contextlib

import pytest
import torch
from devices import MockCuda, random_tensor, tensor_bytes

from tensortier import Status
from tensortier._background import Background
from tensortier._best_effort_cache import BestEffortCache
from tensortier._paged_cache import Load, PagedCache, Region, Save
from tensortier._tensor_digest import digest_tensors

LAYERS = 4
BLOCKS = 6
PAGE = 64 << 10
SIZE = LAYERS * BLOCKS * PAGE
BLOCK_MAJOR = Region(0, 0, LAYERS, PAGE, LAYERS * PAGE, PAGE)
LAYER_MAJOR = Region(0, 0, LAYERS, BLOCKS * PAGE, PAGE, PAGE)
layouts = pytest.mark.parametrize("region", [BLOCK_MAJOR, LAYER_MAJOR], ids=["block", "layer"])


@pytest.fixture(params=["shm", "tcp"])
def store(request, node, namespace):
    options = {"address": node.address, "namespace": namespace, "transport": request.param}
    with contextlib.closing(BestEffortCache(options, "vllm")) as store:
        yield store
        store.clear()


def blocks(memory, region, *ids):
    pages = PagedCache(memory, BLOCKS, [region])
    return [pages.block(0, each) for each in ids]


def load(store, keys, buffers):
    with contextlib.closing(Background("test")) as background:
        return Load(store, background, keys, buffers).poll(None)


@layouts
def test_a_save_waits_for_the_queued_forward_pass_and_a_load_fills_only_its_blocks(
    gpu, store, region
):
    computed = gpu.random_tensor(SIZE)
    cache = gpu.zeros(SIZE)
    store.register(cache)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        gpu.write_later(cache, computed, 0.1)
        save = Save(store, ["a", "b"], blocks(cache, region, 1, 4))
    assert save.poll(None) == [Status.OK] * 2

    target = gpu.zeros(SIZE)
    statuses = load(store, ["a", "x", "b"], blocks(target, region, 5, 2, 0))
    assert statuses == [Status.OK, Status.NOT_FOUND, Status.OK]
    expected = torch.zeros(SIZE, dtype=torch.uint8)
    sources = blocks(random_tensor(SIZE), region, 1, 4)
    for block, source in zip(blocks(expected, region, 5, 0), sources, strict=True):
        block.copy_(source)
    assert gpu.read(target) == tensor_bytes(expected)


@layouts
def test_a_load_comes_after_a_queued_step_that_still_writes_its_block(gpu, store, region):
    store.put(["a"], blocks(random_tensor(SIZE), region, 1))
    cache = gpu.zeros(SIZE)
    stale = gpu.random_tensor(SIZE, seed=1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        gpu.write_later(cache, stale, 0.1)
        assert load(store, ["a"], blocks(cache, region, 2)) == [Status.OK]
        [loaded] = map(gpu.read, blocks(cache, region, 2))
    assert loaded == tensor_bytes(*blocks(random_tensor(SIZE), region, 1))


def test_a_cuda_error_fails_a_load_and_a_save_without_raising(mock_gpu, store):
    cache = mock_gpu.random_tensor(SIZE)
    assert Save(store, ["a"], blocks(cache, BLOCK_MAJOR, 0)).poll(None) == [Status.OK]
    with mock_gpu.poisoned(cache):
        assert not any(Save(store, ["b"], blocks(cache, BLOCK_MAJOR, 1)).poll(None))
        assert not any(load(store, ["a"], blocks(cache, BLOCK_MAJOR, 2)))
    assert store.exists(["a", "b"]) == [True, False]


def test_a_digest_of_weights_is_the_same_on_the_gpu(gpu):
    if isinstance(gpu, MockCuda):
        pytest.skip("the mock runs no kernels")
    dtypes = (torch.bfloat16, torch.float8_e4m3fn, torch.int32)
    weights = [(str(dtype), random_tensor(1001, 517, dtype=dtype)) for dtype in dtypes]
    on_gpu = [(name, gpu.upload(tensor)) for name, tensor in weights]
    assert digest_tensors(on_gpu) == digest_tensors(weights)

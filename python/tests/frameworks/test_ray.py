"""The Ray transport, with real actors on one host."""

import sys

import pytest
import ray
import torch
from manual import run_python
from nodes import Node, eventually
from ray.exceptions import GetTimeoutError, RayDirectTransportError
from ray.experimental import set_target_for_ref
from ray.experimental.rdt.util import get_tensor_transport_manager

import tensortier.ray
from tensortier import ArgumentError, Client

# Workers cannot import this file.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


def sample(seed):
    torch.manual_seed(seed)
    tensors = [torch.randn(300, 500).t(), torch.randn(9).bfloat16(), torch.tensor(7), torch.ones(0)]
    return {"tensors": tensors, "note": "not a tensor"}


def comparable(value):
    return [(item.dtype, item.shape, item.tolist()) for item in value["tensors"]], value["note"]


def start_worker():
    @ray.remote(enable_tensor_transport=True)
    class Worker:
        @ray.method(tensor_transport="tensortier")
        def echo(self, value):
            return value

        @ray.method(tensor_transport="tensortier")
        def make(self, seed):
            return sample(seed)

        @ray.method(tensor_transport="tensortier")
        def fill(self, count, value):
            return torch.full((count,), float(value))

        def matches(self, value, seed):
            return comparable(value) == comparable(sample(seed))

    return Worker.remote()


@pytest.fixture(scope="module")
def store(ray_cluster):
    with Node("--dram", "64MiB") as node:
        for _ in range(2):
            tensortier.ray.register(node.address, lease_ttl=4, timeout=120)
        yield node


@pytest.fixture(scope="module")
def workers(store):
    return start_worker(), start_worker()


def used_bytes(store):
    return store.stats()["tiers"]["dram"]["used_bytes"]


def stored(workers, *values):
    """Return references whose tensors are in the store, and which the driver has not fetched."""
    refs = [workers[0].fill.remote(100_000, value) for value in values]
    ray.wait(refs, num_returns=len(refs), fetch_local=False)
    ray.get(workers[0].echo.remote(torch.ones(1)))
    return refs


def test_tensors_reach_other_processes_and_are_removed_when_freed(store, workers):
    source, sink = workers
    made = source.make.remote(1)
    put = ray.put(sample(2), _tensor_transport="tensortier")
    assert ray.get([sink.matches.remote(made, 1), sink.matches.remote(put, 2)]) == [True, True]
    assert comparable(ray.get(made)) == comparable(sample(1))
    assert ray.get(source.echo.remote("no tensors")) == "no tensors"
    assert store.stats()["counters"]["hit_bytes"] >= 3 * 600_000 and used_bytes(store) > 1_200_000
    del made, put
    eventually(lambda: used_bytes(store) == 0)


def test_a_fetch_fills_the_target_buffer(workers):
    [ref] = stored(workers, 5)
    target = torch.zeros(100_000)
    set_target_for_ref(ref, [target])
    assert ray.get(ref).data_ptr() == target.data_ptr() and target.eq(5).all()


def test_fetches_start_together_and_a_timeout_releases_them_all(store, workers, monkeypatch):
    refs = stored(workers, 1, 2, 3)
    transport = get_tensor_transport_manager("TENSORTIER")
    running = []
    wait = transport.wait_fetch_complete

    def watched_wait(*arguments, **options):
        running.extend(fetch for fetch in transport._running() if not fetch.handle.done())
        return wait(*arguments, **options)

    with store.paused(), monkeypatch.context() as patch:
        patch.setattr(transport, "wait_fetch_complete", watched_wait)
        with pytest.raises(GetTimeoutError):
            ray.get(refs, timeout=1)
        assert [fetch.handle.done() for fetch in running] == [True] * 3
    assert [value[-1] for value in ray.get(refs)] == [1, 2, 3]


@pytest.mark.parametrize("timeout", [0, 0.5])
def test_no_target_is_written_after_a_get_has_raised(store, workers, timeout):
    refs = stored(workers, 1, 2)
    targets = [torch.zeros(100_000) for _ in range(2)]
    for ref, target in zip(refs, targets, strict=True):
        set_target_for_ref(ref, [target])
    with store.paused(), pytest.raises(GetTimeoutError) as raised:
        ray.get(refs, timeout=timeout)
    assert ray.get(stored(workers, 4))[0][0] == 4 and not any(map(torch.any, targets))
    # Until here, the exception's traceback has kept the fetches alive.
    del raised
    assert [value[-1] for value in ray.get(refs)] == [1, 2]


def test_an_abort_ends_a_stalled_transfer_and_the_actor_lives(store, workers):
    sink = workers[1]
    made = workers[0].make.remote(3)
    assert ray.get(sink.matches.remote(made, 3))

    def abort_once_it_runs(self, obj_id):
        transport = get_tensor_transport_manager("TENSORTIER")
        running = [fetch for fetch in transport._running() if fetch.obj_id == obj_id]
        transport.abort_transport(obj_id, None)
        return bool(running)

    with store.paused():
        checked = sink.matches.remote(made, 3)
        # Ray itself aborts transfers from this concurrency group.
        call = sink.__ray_call__.options(concurrency_group="_ray_system_error")
        eventually(lambda: ray.get(call.remote(abort_once_it_runs, made.hex())))
        with pytest.raises(Exception, match="aborted"):
            ray.get(checked, timeout=60)
    assert ray.get(sink.matches.remote(made, 3))


def test_a_full_store_and_a_lost_object_fail_only_their_tasks(store, workers):
    source, sink = workers
    with pytest.raises(Exception, match="FULL"):
        ray.get(source.echo.remote([torch.empty(4 << 20) for _ in range(5)]), timeout=60)
    eventually(lambda: used_bytes(store) < 16 << 20)
    [ref] = stored(workers, 1)
    with Client(store.address, "ray") as client:
        client.clear()
    with pytest.raises(RayDirectTransportError, match="not in the store"):
        ray.get(ref)
    with pytest.raises(Exception, match="not in the store"):
        ray.get(sink.echo.remote(ref), timeout=60)
    assert ray.get(sink.matches.remote(source.make.remote(4), 4))


LARGE_OBJECT = """
import sys, ray, torch, tensortier.ray
ray.init(sys.argv[1], log_to_driver=False)
tensortier.ray.register(sys.argv[2])

@ray.remote(num_cpus=0)
class Worker:
    @ray.method(tensor_transport="tensortier")
    def make(self):
        return torch.arange(3 << 20).reshape(3, -1).t()

worker = Worker.remote()
made = ray.get(worker.make.remote())
print(made.equal(torch.arange(3 << 20).reshape(3, -1).t()))
"""


def test_a_tensor_larger_than_dram_arrives(ray_cluster, tmp_path):
    # A process registers the transport only once, so another node needs another driver.
    config = tmp_path / "node.toml"
    config.write_text(f"file.paths = '{tmp_path}/data'\nfile.capacity = '128M'")
    with Node("--dram", "8MiB", "--config", config) as node:
        cluster = ray.get_runtime_context().gcs_address
        assert run_python("-c", LARGE_OBJECT, cluster, node.address)[-1] == "True"


def test_an_interrupted_put_leaves_nothing(store, monkeypatch):
    transport = get_tensor_transport_manager("TENSORTIER")
    put = Client.batch_put
    keys = []

    def interrupted(client, batch_keys, values, **options):
        put(client, batch_keys, values, **options)
        keys.extend(batch_keys)
        raise KeyboardInterrupt

    monkeypatch.setattr(Client, "batch_put", interrupted)
    with pytest.raises(KeyboardInterrupt):
        transport.extract_tensor_transport_metadata("object", [torch.ones(9)])
    with Client(store.address, "ray") as client:
        eventually(lambda: client.batch_exists(keys) == [False])


def test_the_objects_of_a_killed_actor_are_reclaimed_and_no_others(store, workers):
    with Client(store.address, "ray") as client:
        client.clear()
    [kept] = stored(workers, 6)
    victim = start_worker()
    eventually(lambda: store.stats()["tiers"]["dram"]["objects"] == 1)
    before = used_bytes(store)
    orphan = victim.make.remote(5)
    assert ray.get(workers[1].matches.remote(orphan, 5)) and used_bytes(store) > before
    ray.kill(victim)
    eventually(lambda: used_bytes(store) == before)
    assert ray.get(kept)[0] == 6
    del kept
    eventually(lambda: used_bytes(store) == 0)


def test_misuse_is_refused(store):
    for options, cause in (
        ({"lease_tll": 1}, "'lease_tll'; did you mean 'lease_ttl'"),
        ({"lease_ttl": 0}, "lease_ttl"),
        ({"transport": "tpc"}, "transport: "),
        ({}, "already"),
    ):
        with pytest.raises(ArgumentError, match=cause):
            tensortier.ray.register(store.address, **options)

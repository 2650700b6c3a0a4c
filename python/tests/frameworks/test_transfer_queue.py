"""The TransferQueue backend, on a local Ray cluster."""

import asyncio
import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import psutil
import pytest
import ray
import torch
import transfer_queue as tq
from nodes import Node, eventually, http_get, running
from omegaconf import OmegaConf
from tensordict import NonTensorData, NonTensorStack, TensorDict
from transfer_queue.storage.managers.simple_storage_manager import AsyncSimpleStorageManager

import tensortier.transfer_queue  # noqa: F401
from tensortier import ArgumentError, BatchError, Client, Error
from tensortier.transfer_queue._samples import _Split


@contextlib.contextmanager
def running_job(**settings):
    backend = {"storage_backend": "TensorTier", "TensorTier": settings}
    try:
        yield tq.init(OmegaConf.create({"backend": backend}))
    finally:
        tq.close()
        eventually(lambda: not ray.util.list_named_actors(all_namespaces=True))


def put(keys, **fields):
    tq.kv_batch_put(list(keys), "train", TensorDict(fields, batch_size=len(keys)))


def get(keys, field):
    column = tq.kv_batch_get(list(keys), "train", field)[field]
    return [comparable(row) for row in (column.unbind() if torch.is_tensor(column) else column)]


def comparable(value):
    if isinstance(value, dict | TensorDict):
        return {name: comparable(item) for name, item in value.items()}
    if torch.is_tensor(value):
        return (
            value.dtype,
            value.shape,
            value.contiguous().flatten().view(torch.uint8).numpy().tobytes(),
        )
    return value


def sample_keys(store, ending=b""):
    return [key for key in store.list_keys() if key[:1].isdigit() and key.endswith(ending)]


class MakesADirectory:
    """Unpickling this object creates a directory, which shows that the pickle was run."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_transfer_queues_own_end_to_end_suites_pass(tmp_path):
    suites = ["tests.e2e.test_kv_interface_e2e", "tests.e2e.test_e2e_lifecycle_consistency"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "transfer_queue_suites", "--pyargs"]
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    variables = {"TQ_TEST_BACKEND": "TensorTier", "PYTHONPATH": os.pathsep.join(paths)}
    run = subprocess.run(
        [*command, *suites, "-p", "no:cacheprovider"],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert "64 passed, 2 skipped" in run.stdout and run.returncode == 0, run.stdout + run.stderr


class TestOneJob:
    """These tests share one job. Its node has 8 MiB of DRAM, so a value above 2 MiB is split."""

    @pytest.fixture(scope="class")
    @staticmethod
    def store(ray_cluster, tmp_path_factory):
        folder = tmp_path_factory.mktemp("node")
        (folder / "node.toml").write_text(f"file.paths = '{folder}/data'\nfile.capacity = '128M'")
        with (
            Node("--dram", "8MiB", "--config", folder / "node.toml") as node,
            running_job(address=node.address) as conf,
            Client(node.address, conf.backend.TensorTier.job) as client,
        ):
            yield client

    @pytest.fixture(autouse=True)
    def nothing_is_left_after_a_clear(self, store):
        yield
        tq.get_client().clear_partition("train")
        assert [key for key in store.list_keys() if key[:1].isdigit()] == []

    def test_every_kind_of_value_comes_back(self):
        ragged = [torch.randn(2, 3), torch.randn(0, 3), torch.randn(5, 3)]
        fields = {
            "strided": torch.randn(4, 3, 2).permute(1, 2, 0).bfloat16(),
            "scalars": torch.tensor([1, 2, 3]),
            "ones": torch.tensor([[True], [False], [True]]),
            "empty": torch.empty(3, 0),
            "jagged": torch.nested.as_nested_tensor(ragged, layout=torch.jagged),
            "ragged twice": torch.nested.nested_tensor([torch.randn(n, n) for n in (1, 2, 3)]),
            "objects": NonTensorStack("text", None, {"a": torch.ones(2), "b": [b"x"]}),
            "mixed@1": NonTensorStack(torch.tensor(1.5), "between", torch.ones(2, 2).long()),
            "inner": TensorDict({"x": torch.randn(3, 2), "y": torch.arange(3)}, batch_size=3),
        }
        put("abc", **fields)
        for name, column in fields.items():
            rows = column.tolist() if isinstance(column, NonTensorStack) else column.unbind(0)
            assert get("cab", name) == [comparable(rows[at]) for at in (2, 0, 1)], name

    @pytest.mark.parametrize(
        "shapes",
        [[(4, 3), (4, 5)], [(4, 3), (4, 3)], [(2, 4, 1), (2, 4, 0)], [(2, 3, 2), (2, 1, 2)]],
    )
    def test_rows_that_differ_in_any_one_dimension_are_jagged_as_from_simple_storage(self, shapes):
        rows = [torch.randint(99, shape) for shape in shapes]
        for key, row in zip("ab", rows, strict=True):
            put(key, position_ids=row[None])
        column = tq.kv_batch_get(["a", "b"], "train")["position_ids"]
        expected = AsyncSimpleStorageManager._pack_field_values(rows)
        assert (
            column.layout is expected.layout is torch.jagged and len(column.shape) == column.dim()
        )
        assert column.values().equal(expected.values())
        assert column.offsets().equal(expected.offsets())

    @pytest.mark.parametrize("before", [b"", bytes(32)])
    def test_a_pickle_from_another_client_is_neither_run_nor_saved(self, store, tmp_path, before):
        put("a", x=torch.ones(1, 2))
        store.put(*sample_keys(store), before + pickle.dumps(MakesADirectory(tmp_path / "ran")))
        for call in lambda: get("a", "x"), lambda: tq.save_checkpoint(tmp_path / "saved"):
            with pytest.raises(Error, match="not written there by this job"):
                call()
        assert not (tmp_path / "ran").exists()

    def test_a_changed_part_of_a_pickle_is_neither_run_nor_saved(self, store, tmp_path):
        put("a", x=NonTensorStack("long" * 600_000))
        [key] = sample_keys(store, b"@1@x")
        part = bytearray(store.get(key))
        other = pickle.dumps(MakesADirectory(tmp_path / "ran"))
        part[48 : 48 + len(other)] = other
        store.put(key, part)
        for call in lambda: get("a", "x"), lambda: tq.save_checkpoint(tmp_path / "saved"):
            with pytest.raises(Error, match="not written there by this job"):
                call()
        assert not (tmp_path / "ran").exists()

    def test_a_signed_pickle_is_valid_under_no_other_key(self, store):
        put("ab", x=NonTensorStack("one", "two"), y=NonTensorStack("three", "four"))
        first, *others = sample_keys(store)
        store.batch_put(others, [store.get(first)] * 3)
        refused = 0
        for key, field in "ax", "ay", "bx", "by":
            try:
                get(key, field)
            except Error as error:
                refused += "not written there by this job" in str(error)
        assert refused == 3

    def test_a_checkpoint_of_the_first_release_loads(self, store, tmp_path):
        put("a", short="old", long="old", tensor="old")
        index = sample_keys(store)[0].decode().partition("@")[0]
        tq.save_checkpoint(tmp_path / "saved")
        text = pickle.dumps("in two parts")
        write = bytes(range(16))
        values = {
            "0@short": pickle.dumps("whole"),
            "0@long": pickle.dumps(_Split(write, len(text), 20, None)),
            "1@long": write + text[:20],
            "2@long": write + text[20:],
            "0@tensor": pickle.dumps(_Split(write, 2, 2, (torch.uint8, (2,)))),
            "1@tensor": write + bytes([5, 6]),
        }
        batch = {f"{index}@{column}".encode(): value for column, value in values.items()}
        batch |= {f"column/{column}".encode(): b"" for column in values}
        with zipfile.ZipFile(tmp_path / "saved/tensortier.zip", "w") as archive:
            archive.writestr("0.pickle", pickle.dumps(batch))
        for _ in range(2):
            tq.load_checkpoint(tmp_path / "saved")
            assert get("a", "short") + get("a", "long") == ["whole", "in two parts"]
            assert get("a", "tensor") == [comparable(torch.tensor([5, 6], dtype=torch.uint8))]
            tq.save_checkpoint(tmp_path / "saved")

    def test_a_single_list_is_split_among_samples_and_a_single_string_is_not(self):
        put("ab", text="no", sizes=NonTensorData([1, 2], batch_size=[2]), long="shared")
        columns = [get("ab", field) for field in ("text", "sizes", "long")]
        assert columns == [["no"] * 2, [1, 2], ["shared"] * 2]
        with pytest.raises(ArgumentError, match="'sizes' has 3 values for 2 samples"):
            put("ab", sizes=NonTensorData([1, 2, 3], batch_size=[2]))

    @pytest.mark.parametrize("new", [torch.arange(64, dtype=torch.uint8), "x" * 17])
    def test_an_overwrite_of_the_same_size_during_a_get_is_not_misread(
        self, store, monkeypatch, new
    ):
        put("a", x=torch.zeros(1, 8, 8, dtype=torch.uint8))
        [key] = [key for key in store.list_keys() if key[:1].isdigit()]
        signer = tq.get_client().storage_manager._signer
        stored = new if torch.is_tensor(new) else signer.sign(key.decode(), pickle.dumps(new, 5))
        read = Client.batch_get_into

        def overwrite_then_read(*arguments, **options):
            store.put(key, stored)
            statuses = read(*arguments, **options)
            assert all(statuses)
            return statuses

        monkeypatch.setattr(Client, "batch_get_into", overwrite_then_read)
        assert get("a", "x") == [comparable(new)]

    def test_a_cancelled_put_has_ended_when_it_raises(self, monkeypatch):
        put("a", x=torch.ones(1, 2))
        client = tq.get_client()
        began = threading.Event()
        resume = threading.Event()
        metadata = client.kv_retrieve_meta(["a"], "train")
        samples = client.storage_manager._samples
        write = samples.put
        monkeypatch.setattr(
            samples, "put", lambda *rows: (began.set(), resume.wait(60), write(*rows))
        )

        async def cancel_midway():
            data = TensorDict({"x": torch.zeros(1, 2)}, batch_size=1)
            putting = asyncio.create_task(client.storage_manager.put_data(data, metadata))
            await asyncio.to_thread(began.wait)
            for _ in range(10):
                putting.cancel()
                await asyncio.sleep(0)
            ended_early = putting.done()
            resume.set()
            await asyncio.wait([putting])
            assert putting.cancelled() and not ended_early

        asyncio.run(cancel_midway())

    def test_the_longest_field_name_works_and_a_longer_one_is_refused(self):
        put("a", **{"x" * 960: torch.ones(1, 700_000)})
        with pytest.raises(ArgumentError, match="over 960 bytes"):
            put("a", **{"x" * 961: torch.ones(1)})

    def test_a_pickled_row_does_not_include_the_rest_of_its_batch(self, store):
        put("abcd", inner=TensorDict({"x": torch.zeros(4, 25_000)}, batch_size=4))
        assert max(stat.size for stat in store.batch_stat(store.list_keys())) < 110_000

    def test_keys_are_overwritten_and_reused_whatever_the_size(self, store):
        larger_than_dram = torch.randn(1, 3, 1 << 20).transpose(1, 2)
        values = [
            torch.ones(1, 5),
            larger_than_dram,
            torch.randn(1, 700_000),
            torch.ones(1, 2).int(),
        ]
        for value, parts in zip(values, [1, 13, 4, 1], strict=True):
            put("a", x=value)
            assert get("a", "x") == [comparable(value[0])]
            assert sum(key[:1].isdigit() for key in store.list_keys()) == parts
        tq.kv_clear("a", "train")
        put("bc", x=NonTensorStack("long" * 1_000_000, "short"))
        assert get("bc", "x") == ["long" * 1_000_000, "short"]

    def test_parts_of_two_writes_are_never_joined(self, store):
        put("a", x=torch.zeros(1, 700_000))
        [part] = [key for key in store.list_keys() if key[:1].isdigit() and key.endswith(b"@2@x")]
        old = store.get(part)
        put("a", x=torch.ones(1, 700_000))
        store.put(part, old)
        with pytest.raises(Error, match="overwritten"):
            get("a", "x")

    def test_a_worker_that_imports_nothing_writes_fields_that_a_clear_finds(self, store):
        @ray.remote
        def work():
            tq.init()
            tq.kv_put("b", "train", {"only b": torch.ones(700_000), "text": "signed"})
            return tq.kv_batch_get("a", "train")["only a"][0].tolist()

        put("a", **{"only a": torch.ones(1, 2)})
        assert ray.get(work.remote()) == [1, 1] and get("b", "text") == ["signed"]
        tq.kv_clear(["a", "b"], "train")
        assert not any(key[:1].isdigit() for key in store.list_keys())

    def test_a_lost_value_fails_a_get_but_not_a_clear(self, store, caplog):
        put("ab", x=torch.ones(2, 2))
        store.remove(store.list_keys()[0])
        with pytest.raises(Error, match=r"'x' of sample .* is not in the store"):
            get("ab", "x")
        tq.kv_clear(["a", "b"], "train")
        assert not [record for record in caplog.records if record.name == "tensortier"]

    def test_a_checkpoint_has_the_data_and_a_damaged_one_changes_nothing(self, tmp_path):
        fields = {
            "x": torch.randn(2, 700_000),
            "y": torch.randn(2).bfloat16(),
            "z": torch.ones(2, 0),
        }
        put("ab", text=NonTensorStack("one", "two"), **fields)
        tq.save_checkpoint(tmp_path / "saved")
        put("ac", text=NonTensorStack("later", "new"), later=torch.ones(2))
        path = tmp_path / "saved" / "tensortier.zip"
        whole = path.read_bytes()
        for damaged in whole[:-9], whole[:9999] + bytes([whole[9999] ^ 1]) + whole[10_000:]:
            path.write_bytes(damaged)
            with pytest.raises(Error, match="damaged"):
                tq.load_checkpoint(tmp_path / "saved")
        assert get("ac", "text") == ["later", "new"]
        path.write_bytes(whole)
        tq.load_checkpoint(tmp_path / "saved")
        assert get("ab", "text") == ["one", "two"]
        for name, column in fields.items():
            assert get("ab", name) == list(map(comparable, column))
        put("a", later=torch.ones(1))


def namespaces(node):
    _, body = http_get(f"http://{node.admin}/v1/namespaces")
    return [namespace["name"] for namespace in json.loads(body)["namespaces"]]


def test_jobs_share_a_node_and_each_drops_its_own_namespace(
    ray_cluster, own_node, tmp_path, caplog
):
    def objects():
        return own_node.stats()["tiers"]["dram"]["objects"]

    with running_job(address=own_node.address) as first:
        put("a", x=torch.ones(1, 2), text="signed")
        tq.save_checkpoint(tmp_path / "saved")
        with pytest.raises(BatchError, match="FULL"):
            put("bcdefgh", x=torch.ones(7, 1 << 20))
        assert get("a", "x") == [comparable(torch.ones(2))]
    assert objects() == 0 and namespaces(own_node) == []
    with running_job(address=own_node.address, timeout=0.5) as second:
        assert first.backend.TensorTier.job.secret != second.backend.TensorTier.job.secret
        tq.load_checkpoint(tmp_path / "saved")
        assert get("a", "text") == ["signed"] and objects() > 0
        Client(own_node.address, second.backend.TensorTier.job).drop()
        assert objects() == 0
        tq.load_checkpoint(tmp_path / "saved")
        assert get("a", "x") == [comparable(torch.ones(2))]
        own_node.process.kill()
        tq.kv_clear("a", "train")
        assert "cleared samples stay in the store" in caplog.text
    assert "is left behind" in caplog.text


FIRST_IN_AN_ACTOR = """
import sys, ray
hook = {"worker_process_setup_hook": "tensortier.transfer_queue.load"}
ray.init(sys.argv[1], runtime_env=hook, log_to_driver=False)

@ray.remote
class Runner:
    def start(self, address):
        import torch, transfer_queue as tq
        options = {"address": address, "lease_ttl": 3}
        backend = {"storage_backend": "TensorTier", "TensorTier": options}
        conf = tq.init({"backend": backend})
        tq.kv_put("a", "train", {"x": torch.ones(2)})
        return conf.backend.TensorTier.job

runner = Runner.remote()
print(ray.get(runner.start.remote(sys.argv[2])), flush=True)
input()
"""


def test_an_actor_starts_the_job_and_a_killed_driver_leaves_nothing(ray_cluster, own_node):
    cluster = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-c", FIRST_IN_AN_ACTOR, cluster, own_node.address]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as driver:
        job = driver.stdout.readline().strip()
        assert namespaces(own_node) == [job]
        assert own_node.stats()["tiers"]["dram"]["objects"] == 4
        driver.kill()
    eventually(lambda: own_node.stats()["tiers"]["dram"]["objects"] == 0)
    assert namespaces(own_node) == []
    eventually(lambda: not ray.util.list_named_actors(all_namespaces=True))


FIRST_PROCESS = """
import sys, ray, torch, transfer_queue as tq, tensortier.transfer_queue
ray.init(sys.argv[1], log_to_driver=False)
options = {"address": sys.argv[2], "lease_ttl": float(sys.argv[3])}
conf = tq.init({"backend": {"storage_backend": "TensorTier", "TensorTier": options}})
tq.kv_put("a", "train", {"x": torch.ones(2)})
print("job", conf.backend.TensorTier.job, flush=True)
input()
try:
    tq.kv_batch_get("a", "train")
except Exception as error:
    print("failed:", error, flush=True)
tq.close()
"""


def test_a_worker_keeps_the_samples_of_a_stopped_first_process(ray_cluster, own_node):
    @ray.remote
    class Worker:
        def read(self):
            tq.init()
            return tq.kv_batch_get("a", "train")["x"][0].tolist()

    lease_ttl = 3
    cluster = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-c", FIRST_PROCESS, cluster, own_node.address, str(lease_ttl)]
    worker = Worker.remote()
    with running(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as first:
        job = next(line for line in first.stdout if line.startswith("job ")).split()[1]
        assert ray.get(worker.read.remote()) == [1, 1]
        first.send_signal(signal.SIGSTOP)
        # Only the passing of time can show that the lease does not run out.
        time.sleep(3 * lease_ttl)
        assert namespaces(own_node) == [job]
        assert ray.get(worker.read.remote()) == [1, 1]

        ray.kill(worker)
        eventually(lambda: namespaces(own_node) == [])
        first.send_signal(signal.SIGCONT)
        output, _ = first.communicate("\n", timeout=60)
        assert f"the job's namespace {job!r} is gone" in output
    eventually(lambda: not ray.util.list_named_actors(all_namespaces=True))


def test_a_job_whose_namespace_is_gone_is_told_so(ray_cluster, own_node, tmp_path, caplog):
    with running_job(address=own_node.address) as conf:
        job = conf.backend.TensorTier.job
        assert job.lease_ttl == 600
        put("ab", x=torch.ones(2, 2))
        tq.save_checkpoint(tmp_path / "before")
        with Client(own_node.address, job) as other:
            other.drop()
        calls = [
            lambda: put("c", x=torch.ones(1, 2)),
            lambda: get("a", "x"),
            lambda: tq.save_checkpoint(tmp_path / "after"),
        ]
        for call in calls:
            with pytest.raises(Error, match=r"is gone.*lease_ttl"):
                call()
        tq.kv_clear("b", "train")
        assert "is gone" in caplog.text and namespaces(own_node) == []

        tq.load_checkpoint(tmp_path / "before")
        put("c", x=torch.ones(1, 2))
        assert get("abc", "x") == [comparable(torch.ones(2))] * 3
    assert namespaces(own_node) == []


def local_nodes(parent):
    return [child for child in parent.children() if "tensortier._local_node" in child.cmdline()]


def test_without_an_address_a_local_node_runs_until_close(ray_cluster, monkeypatch):
    monkeypatch.setenv("TENSORTIER_ADDRESS", "127.0.0.1:1")
    with running_job(dram="8MiB") as conf:
        [node] = local_nodes(psutil.Process())
        put("a", x=torch.ones(1, 2))
        options = conf.backend.TensorTier.job.options
        secret = conf.backend.TensorTier.job.secret
        assert not any(text in str(conf) for text in (options["token"], secret.hex(), repr(secret)))
        with pytest.raises(Error, match="token"):
            Client(options["address"])
    assert not node.is_running()


def test_a_local_node_ends_with_a_driver_that_is_killed_and_leaves_a_fork():
    script = """if True:
        import os, signal
        from tensortier._local_node import LocalNode
        node = LocalNode("127.0.0.1", ["--dram=1M"])
        if fork := os.fork():
            print(fork, flush=True)
        signal.pause()"""
    with psutil.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as driver:
        fork = int(driver.stdout.readline())
        [node] = local_nodes(driver)
        driver.kill()
    try:
        assert psutil.wait_procs([node], timeout=60)[1] == [] or node.status() == "zombie"
    finally:
        os.kill(fork, signal.SIGKILL)


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"adress": None}, ArgumentError, "'adress'; did you mean 'address'"),
        ({"lease_ttl": 0}, ArgumentError, "lease_ttl"),
        ({"output_device": "gpu"}, ArgumentError, "output_device"),
        ({"address": "127.0.0.1:1", "dram": "1M"}, ArgumentError, "local node"),
        ({"address": "127.0.0.1:1"}, Error, "cannot reach"),
        ({"dram": "much"}, Error, "did not start.*dram"),
    ],
)
def test_wrong_settings_are_named(ray_cluster, settings, error, cause):
    start = tq.storage.bootstrap.StorageBootstrapProvider.get_provider("TensorTier")
    with pytest.raises(error, match=cause):
        start(OmegaConf.create({"backend": {"TensorTier": settings}}))


def test_the_address_may_come_from_its_variable(ray_cluster, own_node, monkeypatch):
    monkeypatch.setenv("TENSORTIER_ADDRESS", own_node.address)
    start = tq.storage.bootstrap.StorageBootstrapProvider.get_provider("TensorTier")
    conf = OmegaConf.create({"backend": {"TensorTier": {}}}, flags={"allow_objects": True})
    start(conf)
    assert conf.backend.TensorTier.job.options["address"] == own_node.address


@pytest.mark.parametrize(
    ("conf", "meant"),
    [
        ({"backend": {"TensorTeir": {}}}, "backend.TensorTier"),
        ({"backend": {"tensortier": {}}}, "backend.TensorTier"),
        ({"backend": {}, "TensorTier": {}}, "backend.TensorTier"),
        ({"backend": {"address": "127.0.0.1:1"}}, "backend.TensorTier.address"),
    ],
)
def test_a_misspelt_or_misplaced_section_is_named(conf, meant):
    start = tq.storage.bootstrap.StorageBootstrapProvider.get_provider("TensorTier")
    with pytest.raises(ArgumentError, match=f"did you mean '{meant}'"):
        start(OmegaConf.create(conf))

"""The TransferQueue backend, on a local Ray cluster."""

import asyncio
import os
import pickle
import shutil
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
from nodes import eventually, running
from omegaconf import OmegaConf
from tensordict import NonTensorData, NonTensorStack, TensorDict
from transfer_queue.storage.managers.simple_storage_manager import AsyncSimpleStorageManager
from transfer_queue_jobs import (
    FIRST_RELEASE_CHECKPOINT,
    MakesADirectory,
    assert_first_release_samples,
    comparable,
    get,
    namespaces,
    node_with_file_tier,
    put,
    running_job,
)

from tensortier import ArgumentError, BatchError, Client, Error


def sample_keys(store):
    return [key for key in store.list_keys() if key[:1].isdigit()]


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
    """These tests share one job. Its node has 8 MiB of DRAM, and a file tier."""

    @pytest.fixture(scope="class")
    @staticmethod
    def store(ray_cluster, tmp_path_factory):
        with (
            node_with_file_tier(tmp_path_factory.mktemp("node")) as node,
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
        for checkpoint in FIRST_RELEASE_CHECKPOINT, tmp_path / "saved":
            tq.load_checkpoint(checkpoint)
            assert_first_release_samples()
            assert len(sample_keys(store)) == 6
            tq.save_checkpoint(tmp_path / "saved")

    @pytest.mark.parametrize("part", [{}, {b"0@2@large": bytes(16 + 8192)}])
    def test_a_split_value_with_a_missing_or_foreign_part_is_left_out(self, tmp_path, caplog, part):
        path = shutil.copytree(FIRST_RELEASE_CHECKPOINT, tmp_path / "saved") / "tensortier.zip"
        with zipfile.ZipFile(path) as archive:
            members = [pickle.loads(archive.read(name)) for name in archive.namelist()]
        values = dict(item for member in members for item in member.items())
        del values[b"0@2@large"]
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("0.pickle", pickle.dumps(dict(sorted((values | part).items()))))
        tq.load_checkpoint(tmp_path / "saved")
        assert "field 'large' of sample 0 is left out" in caplog.text
        with pytest.raises(Error, match="not in the store"):
            get("a", "large")
        assert get("a", "text@1") == ["long " * 4000] and get("b", "large")[0][1] == (50, 100)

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
        for value in torch.ones(1, 5), torch.randn(1, 700_000), torch.ones(1, 2).int():
            put("a", x=value)
            assert get("a", "x") == [comparable(value[0])] and len(sample_keys(store)) == 1
        tq.kv_clear("a", "train")
        put("bc", x=NonTensorStack("long" * 1_000_000, "short"))
        assert get("bc", "x") == ["long" * 1_000_000, "short"]

    def test_values_larger_than_dram_are_stored_saved_and_overwritten(self, store, tmp_path):
        tensor = torch.randn(1, 3, 1 << 20).transpose(1, 2)
        text = "long" * (3 << 20)
        put("a", x=tensor, text=text, **{"x" * 960: tensor})
        tq.save_checkpoint(tmp_path / "saved")
        put("a", x=torch.ones(1, 2), text="short")
        assert get("a", "x") + get("a", "text") == [comparable(torch.ones(2)), "short"]
        tq.load_checkpoint(tmp_path / "saved")
        assert get("a", "x") + get("a", "text") == [comparable(tensor[0]), text]
        assert len(sample_keys(store)) == 3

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
        ({"durable": "yes"}, ArgumentError, "durable must be true or false"),
        ({"dram": "1M", "durable": True}, ArgumentError, "durable needs a file tier"),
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

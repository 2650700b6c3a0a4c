"""Checks the manifest against the schema, and runs its pods as processes with a mock kubelet."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from nodes import COMMAND, eventually, http_get, running
from servers import DEPLOY, ETCD, TOKEN

from tensortier import Client

OBJECTS = {o["kind"]: o for o in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())}
STATEFUL_SET = OBJECTS["StatefulSet"]
POD = STATEFUL_SET["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]
PORTS = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
# The variables that the manifest tells the operator to set.
SITE_VARIABLES = {
    "TENSORTIER_CLUSTER_ETCD": ETCD,
    "TENSORTIER_DRAM_CAPACITY": "64MiB",
    "TENSORTIER_FILE_CAPACITY": "64MiB",
}
VALUES = {f"key {number}": os.urandom(1000) for number in range(300)}


class Pod(contextlib.ExitStack):
    """A pod as a process. Its volumes are directories under `root`, and its IP is on loopback."""

    def __init__(self, root, shared_memory, ordinal):
        super().__init__()
        self.name = f"{STATEFUL_SET['metadata']['name']}-{ordinal}"
        self.root = root / self.name
        self.ip = f"127.0.1.{ordinal + 1}"
        self.mount(shared_memory)
        fields = {"metadata.name": self.name, "metadata.namespace": "test", "status.podIP": self.ip}
        self.environment = {"PATH": f"{Path(COMMAND).parent}:{os.defpath}"} | SITE_VARIABLES
        for variable in CONTAINER["env"]:
            if "valueFrom" in variable:
                value = fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
            else:
                value = re.sub(r"\$\((\w+)\)", lambda v: self.environment[v[1]], variable["value"])
            self.environment[variable["name"]] = self.localize(value)
        command = [self.localize(word) for word in CONTAINER["command"]]
        self.process = self.enter_context(running(command, env=self.environment))

    def localize(self, text):
        """Replace the container's mount paths and wildcard address in `text` with this pod's."""
        paths = "|".join(re.escape(mount["mountPath"]) for mount in CONTAINER["volumeMounts"])
        return re.sub(paths, lambda path: f"{self.root}{path[0]}", text).replace("0.0.0.0", self.ip)

    def mount(self, shared_memory):
        claims = STATEFUL_SET["spec"]["volumeClaimTemplates"]
        volumes = {claim["metadata"]["name"]: {} for claim in claims}
        volumes |= {volume["name"]: volume for volume in POD["volumes"]}
        for mount in CONTAINER["volumeMounts"]:
            directory = Path(self.localize(mount["mountPath"]))
            volume = volumes[mount["name"]]
            if "hostPath" in volume and not directory.exists():
                assert volume["hostPath"]["path"] == "/dev/shm"
                directory.symlink_to(shared_memory)
            directory.mkdir(parents=True, exist_ok=True)
            if "secret" in volume:
                (directory / "token").write_text(TOKEN)
            if "configMap" in volume:
                assert volume["configMap"]["name"] == OBJECTS["ConfigMap"]["metadata"]["name"]
                for name, text in OBJECTS["ConfigMap"]["data"].items():
                    (directory / name).write_text(self.localize(text))

    def passes(self, probe):
        assert self.process.poll() is None
        target = CONTAINER[f"{probe}Probe"]["httpGet"]
        return http_get(f"http://{self.ip}:{PORTS[target['port']]}{target['path']}")[0] == 200

    def until_ready(self):
        eventually(lambda: self.passes("startup"))
        assert self.passes("liveness") and self.passes("readiness")
        return self

    def execute(self, *command):
        return subprocess.run(command, env=self.environment, capture_output=True, text=True)

    def states(self):
        status = json.loads(self.execute("tensortier", "status", "--json").stdout)
        return {node["id"]: node["state"] for node in status["nodes"]}

    def delete(self):
        self.process.terminate()
        assert self.process.wait(60) == 0

    def client(self, kind):
        return Client(f"{self.ip}:{PORTS['tcp']}", kind, kind=kind, token=TOKEN, timeout=60)


@pytest.fixture
def start(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shm, contextlib.ExitStack() as pods:
        yield lambda ordinal: pods.enter_context(Pod(tmp_path, shm, ordinal))


@pytest.fixture
def pods(etcd, start):
    pods = [start(ordinal).until_ready() for ordinal in range(STATEFUL_SET["spec"]["replicas"])]
    for kind in "cache", "retained":
        with pods[0].client(kind) as client:
            client.batch_put(list(VALUES), list(VALUES.values()))
    return pods


def assert_holds_the_values(pod, kind="retained"):
    with pod.client(kind) as client:
        assert client.batch_get(list(VALUES)) == list(VALUES.values())


@pytest.mark.parametrize("version", ["1.30", kubernetes_validate.latest_version()])
@pytest.mark.parametrize("kind", OBJECTS)
def test_the_schema_accepts(kind, version):
    kubernetes_validate.validate(OBJECTS[kind], version, strict=True)


def test_the_grace_period_outlasts_the_flush():
    default = subprocess.check_output([COMMAND, "config", "default"], text=True)
    flush = re.search(r'flush_timeout = "(\d+)s', default)
    assert POD["terminationGracePeriodSeconds"] > int(flush[1])


def test_without_etcd_a_pod_is_alive_but_not_ready(start):
    pod = start(0)
    eventually(lambda: pod.passes("liveness"))
    assert not pod.passes("startup") and not pod.passes("readiness")


def test_a_rolling_update_copies_nothing_and_a_drain_lets_the_set_shrink(pods, start):
    for ordinal in reversed(range(len(pods))):
        pods[ordinal].delete()
        assert_holds_the_values(pods[ordinal - 1])
        pods[ordinal] = start(ordinal).until_ready()
    eventually(lambda: pods[0].states() == {pod.name: "up" for pod in pods})
    with pods[0].client("cache") as client:
        assert {stat.tier for stat in client.batch_stat(list(VALUES))} == {"dram"}
    assert_holds_the_values(pods[0], "cache")
    status = json.loads(pods[0].execute("tensortier", "status", "--json").stdout)
    assert [node["counters"]["repair_values"] for node in status["nodes"]] == [0] * len(pods)

    assert pods[0].execute("tensortier", "drain", pods[-1].name).returncode == 0
    pods[-1].delete()
    eventually(lambda: pods[-1].name not in pods[0].states())
    assert_holds_the_values(pods[0])


def test_retained_values_outlive_the_deletion_of_all_pods_at_once(pods, start):
    """The pods start again one by one, each once the one before it is ready."""
    with ThreadPoolExecutor(len(pods)) as kubelets:
        list(kubelets.map(Pod.delete, pods))
    pods = [start(ordinal).until_ready() for ordinal in range(len(pods))]
    assert_holds_the_values(pods[0])

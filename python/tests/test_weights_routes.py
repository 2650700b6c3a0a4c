"""The admin port's routes for weights, on one node and in a cluster, with tokens and TLS."""

import contextlib
import http.client
import json
import ssl
import subprocess

import numpy as np
import pytest
from commands import report, run
from nodes import Node, etcd_server, eventually, free_address

from tensortier import Client
from tensortier.weights import Weights

TOKEN = "s3cret"


def send(node, request, token=None, tls=None):
    if tls:
        connection = http.client.HTTPSConnection(node.admin, timeout=60, context=tls)
    else:
        connection = http.client.HTTPConnection(node.admin, timeout=60)
    with contextlib.closing(connection):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        connection.request(*request.split(), headers=headers)
        response = connection.getresponse()
        return response.status, json.load(response)


def listed(node, query="", **options):
    status, page = send(node, f"GET /v1/weights{query}", **options)
    assert status == 200, page
    return {model["name"]: [it["version"] for it in model["versions"]] for model in page["models"]}


def publish(node, name, times=1, **options):
    with Weights(name, address=node.address, **options) as weights:
        for _ in range(times):
            weights.publish({"w": np.ones(3)})


def test_models_are_listed_in_pages_and_removed(own_node):
    assert send(own_node, "GET /v1/weights") == (200, {"models": [], "next": None})
    assert send(own_node, "DELETE /v1/weights/b")[0] == 404
    assert run(own_node, "namespace", "ls") == "no namespaces\n"
    for name in ["org/c", "b", "a"]:
        publish(own_node, name, times=2)
    page = send(own_node, "GET /v1/weights?limit=2")[1]
    assert page == {"models": report(own_node, "weights", "ls")["models"][:2], "next": "b"}
    assert listed(own_node, "?cursor=b") == {"org/c": [1, 2]}

    assert send(own_node, "DELETE /v1/weights/a?version=1") == (200, {"name": "a", "version": 1})
    assert send(own_node, "DELETE /v1/weights/a?version=1")[0] == 404
    assert send(own_node, "DELETE /v1/weights/org%2Fc") == (200, {"name": "org/c", "version": None})
    for query in ["verison=1", "version=", "version=x", "namespace=", "durable=true"]:
        assert send(own_node, f"DELETE /v1/weights/b?{query}")[0] == 400
    assert listed(own_node) == {"a": [2], "b": [1, 2]}
    assert 'weights are removed namespace="weights" model="org/c"' in own_node.log()
    with Client(own_node.address, "kv", kind="cache"):
        assert send(own_node, "GET /v1/weights?namespace=kv")[0] == 409


def test_a_limited_token_reaches_only_its_namespaces():
    with Node("--dram", "16MiB", environment={"TENSORTIER_TOKEN": TOKEN}) as node:
        for namespace in ["team", "weights"]:
            publish(node, "m", namespace=namespace, token=TOKEN)
        reading, writing = (
            send(node, f"POST /v1/tokens?namespace=team&role={role}", TOKEN)[1]["token"]
            for role in ["read", "write"]
        )

        def statuses(request):
            return [send(node, request, token)[0] for token in [None, reading, writing]]

        assert listed(node, "?namespace=team", token=reading) == {"m": [1]}
        assert statuses("GET /v1/weights") == [401, 403, 403]
        assert statuses("DELETE /v1/weights/m") == [401, 403, 403]
        assert statuses("DELETE /v1/weights/m?namespace=team&namespace=weights") == [401, 400, 400]
        assert statuses("DELETE /v1/weights/m?namespace=team") == [401, 403, 200]
        assert listed(node, token=TOKEN) == {"m": [1]}


def mutual_tls(directory):
    """Return the settings of a node, and an HTTP client's context. All use one certificate."""
    cert, key = directory / "node.pem", directory / "node.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=node"
    command += " -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    tls = ssl.create_default_context(cafile=cert)
    tls.load_cert_chain(cert, key)
    files = {"tls_cert": cert, "tls_key": key, "ca_file": cert, "client_ca_file": cert}
    return "".join(f"security.{name} = '{path}'\n" for name, path in files.items()), tls


@pytest.mark.parametrize(("count", "is_secured"), [(1, True), (3, False), (3, True)])
def test_every_node_lists_and_removes_any_model(tmp_path, count, is_secured):
    settings, tls = mutual_tls(tmp_path) if is_secured else ("", None)
    options = {"token": TOKEN}
    if is_secured:
        files = {"ca_file": "node.pem", "cert_file": "node.pem", "key_file": "node.key"}
        options |= {option: tmp_path / name for option, name in files.items()}
    with contextlib.ExitStack() as stack:
        if count > 1:
            etcd = f"http://{free_address()}"
            stack.enter_context(etcd_server(tmp_path / "etcd", etcd))
            settings += f"cluster = {{ etcd = '{etcd}', replicas = 1, lease = 60 }}\n"
        (tmp_path / "node.toml").write_text(settings)
        flags = ["--config", tmp_path / "node.toml", "--dram", "16MiB"]
        environment = {"TENSORTIER_TOKEN": TOKEN}
        nodes = [stack.enter_context(Node(*flags, environment=environment)) for _ in range(count)]
        with Client(nodes[0].address, **options) as client:
            eventually(lambda: [it["state"] for it in client.cluster()["nodes"]] == ["up"] * count)
        models = {f"m{number}": [1] for number in range(6)}
        for name in models:
            publish(nodes[0], name, **options)
        for node, name in zip(nodes * 6, list(models), strict=False):
            assert listed(node, token=TOKEN, tls=tls) == models
            assert send(node, f"DELETE /v1/weights/{name}", TOKEN, tls)[0] == 200
            del models[name]
        assert listed(nodes[0], token=TOKEN, tls=tls) == {}

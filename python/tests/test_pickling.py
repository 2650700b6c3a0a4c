"""Clients that are pickled into other processes, and what their pickles show of the token."""

import asyncio
import multiprocessing
import pickle
import subprocess
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from nodes import Node

from tensortier import AsyncClient, Client, Error, Status, UnreachableError

TOKEN = "c1f0a9e47b3d52866d0e"


@pytest.fixture(scope="module")
def guarded():
    with Node("--dram", "16MiB", environment={"TENSORTIER_TOKEN": TOKEN}) as node:
        yield node


def copy_of(client):
    return pickle.loads(pickle.dumps(client))


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_child_process_uses_the_client_that_it_is_passed(guarded, namespace, method):
    with (
        Client(guarded.address, namespace, token=TOKEN) as client,
        multiprocessing.get_context(method).Pool(1) as pool,
    ):
        client.submit_put(["parent"], [b"1"]).wait()
        assert pool.apply(client.get, ["parent"]) == b"1"
        assert pool.apply(Client.put, [client, "child", b"2"]) is Status.OK
        assert client.get("child") == b"2"


@pytest.mark.parametrize("source", ["token", "token_file", "TOKEN", "TOKEN_FILE"])
def test_the_token_travels_unreadably_wherever_it_came_from(guarded, tmp_path, source):
    file = tmp_path / "token"
    file.write_text(TOKEN)
    value = str(file) if source.lower() == "token_file" else TOKEN
    with pytest.MonkeyPatch.context() as environment:
        if source.isupper():
            environment.setenv(f"TENSORTIER_{source}", value)
        client = Client(guarded.address, **({} if source.isupper() else {source: value}))
    file.unlink()
    with client:
        assert repr(client) == f"Client(['{guarded.address}'], 'default')"
        for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
            pickled = pickle.dumps(client, protocol)
            assert TOKEN[:8].encode() not in pickled
            with pickle.loads(pickled) as copy:
                assert copy.get("missing") is None


def test_a_copy_keeps_its_options_whatever_its_environment_says(node, namespace, monkeypatch):
    monkeypatch.setenv("TENSORTIER_NAMESPACE", namespace)
    monkeypatch.setenv("TENSORTIER_TRANSPORT", "tcp")
    sizes = {"request_bytes": "1MiB", "in_flight_bytes": str(2**64 - 1), "chunk_bytes": 4096}
    options = {"timeout": "61500ms", "verify": False, "device": 3, "request_items": 7, **sizes}
    client = Client(node.address, kind="retained", **options)
    others = {"NAMESPACE": "other", "TRANSPORT": "quic", "TOKEN": TOKEN, "CA_FILE": "/missing"}
    for name, value in others.items():
        monkeypatch.setenv(f"TENSORTIER_{name}", value)
    with client, copy_of(copy_of(client)) as copy:
        assert (copy.namespace, copy.kind, copy.transport) == (namespace, "retained", "tcp")
        arguments = copy._connection.arguments()
        assert arguments == client._connection.arguments()
        assert (arguments["timeout"], arguments["verify"], arguments["device"]) == (61.5, False, 3)


def test_a_copy_finds_the_certificate_from_another_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=a"
    extensions = ["subjectAltName=IP:127.0.0.1", "basicConstraints=CA:FALSE"]
    subprocess.run([*command.split(), *(f"-addext={it}" for it in extensions)], check=True)
    files = {"TENSORTIER_SECURITY_TLS_CERT": "cert.pem", "TENSORTIER_SECURITY_TLS_KEY": "key.pem"}
    with (
        Node("--dram", "16MiB", environment=files) as node,
        Client(node.address, transport="quic", ca_file="cert.pem") as client,
    ):
        monkeypatch.chdir("/")
        with copy_of(client) as copy:
            assert copy.put("k", b"") is Status.OK and copy.transport == "quic"
            assert copy._connection.arguments()["ca_file"] == str(tmp_path / "cert.pem")


def test_an_unreachable_node_fails_the_first_call_and_the_error_hides_the_token():
    with Node("--dram", "16MiB", environment={"TENSORTIER_TOKEN": TOKEN}) as node:
        client = Client(node.address, token=TOKEN)
    client.close()
    copy = copy_of(client)
    with pytest.raises(UnreachableError) as caught:
        copy.get("k")
    report = traceback.TracebackException.from_exception(caught.value, capture_locals=True)
    assert node.address in str(caught.value) and TOKEN not in "".join(report.format())
    copy.close()
    with pytest.raises(Error, match="closed"):
        copy.get("k")


def test_threads_that_first_use_a_copy_together_share_one_connection(node, namespace):
    together = threading.Barrier(8)

    def take_lease(_):
        together.wait()
        return copy.lease()

    with (
        Client(node.address, namespace, "retained") as client,
        copy_of(client) as copy,
        ThreadPoolExecutor(8) as threads,
    ):
        for lease in list(threads.map(take_lease, range(8))):
            assert copy.put("k", b"", lease=lease) is Status.OK


class LabelledClient(AsyncClient):
    def __init__(self, label, *arguments):
        super().__init__(*arguments)
        self.label = label


def test_an_async_client_keeps_its_class_and_outlives_its_original(node, namespace):
    async def main():
        async with LabelledClient("label", node.address, namespace) as client:
            await client.put("k", b"1")
            copy = copy_of(client)
        async with copy:
            assert (type(copy), copy.label, await copy.get("k")) == (LabelledClient, "label", b"1")

    asyncio.run(main())

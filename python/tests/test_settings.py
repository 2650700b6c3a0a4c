"""A setting means the same as an argument, in the environment, for the command and in a file."""

import asyncio
import os
import subprocess
import sys

import numpy as np
import pytest
from nodes import COMMAND, Node

from tensortier import (
    Agent,
    ArgumentError,
    AsyncClient,
    Client,
    Error,
    RefusedError,
    Status,
    UnreachableError,
)
from tensortier._local_node import LocalNode
from tensortier._options import connect, default_namespace

TOKEN = "0123456789abcdef"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A home directory with a token and a certificate, as Notepad and PowerShell save them."""
    home = tmp_path_factory.mktemp("home")
    (home / "token").write_text(f"{TOKEN}\r\n", encoding="utf-8-sig")
    (home / "wide").write_text(f"{TOKEN}\r\n", encoding="utf-16")
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=node -keyout key -out cert"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run(f"{request} {extensions}".split(), cwd=home, check=True, capture_output=True)
    pem = (home / "cert").read_text()
    (home / "cert").write_text(pem, encoding="utf-16", newline="\r\n")
    (home / "indented").write_text("".join(f"    {line} \n" for line in pem.splitlines()))
    (home / "joined").write_text("\ufeff" + (home / "key").read_text().strip() + "\ufeff" + pem)
    return home


@pytest.fixture(scope="module")
def secured(home):
    settings = {
        "HOME": str(home),
        "TENSORTIER_TOKEN_FILE": "~/token",
        "TENSORTIER_SECURITY_TLS_CERT": "~/cert",
        "TENSORTIER_SECURITY_TLS_KEY": "~/key",
        "TENSORTIER_SECURITY_CLIENT_CA_FILE": "~/cert",
    }
    with Node("--dram", "4MiB", environment=settings) as node:
        yield node


@pytest.fixture
def environment(secured, home, monkeypatch):
    """Set the variables as `docker --env-file` does from a file with quotes and CRLF line ends."""
    monkeypatch.setenv("HOME", str(home))
    for name, value in {
        "ADDRESS": secured.address,
        "NAMESPACE": "team",
        "TRANSPORT": "QUIC",
        "TIMEOUT": "1m",
        "TOKEN_FILE": "~/wide",
        "CA_FILE": "$HOME/indented",
        "CERT_FILE": "${HOME}/joined",
        "KEY_FILE": home / "key",
    }.items():
        monkeypatch.setenv(f"TENSORTIER_{name}", f'"{value}"\r')


def test_the_command_and_every_client_read_the_same_variables(environment):
    subprocess.run([COMMAND, "put", "k", "-"], input=b"value", check=True)
    with Client() as client:
        assert (client.namespace, client.transport, client.get("k")) == ("team", "quic", b"value")

    async def get():
        async with AsyncClient() as client:
            return await client.get("k")

    assert asyncio.run(get()) == b"value"


def test_an_argument_overrides_its_variable(environment):
    with Client(namespace="other", transport="shm", token=f"\ufeff{TOKEN}\n") as client:
        assert (client.namespace, client.transport) == ("other", "shm")
    for token in "wrong", "":
        with pytest.raises(RefusedError, match="token"):
            Client(token=token)


def test_an_adapter_reads_the_variables_but_keeps_a_namespace_of_its_own(environment):
    with connect({"namespace": default_namespace("ray")}, "retained") as client:
        assert (client.namespace, client.put("k", b"x")) == ("team-ray", Status.OK)


def test_a_local_node_is_reached_whatever_the_variables_say(environment):
    node = LocalNode("127.0.0.1", ["--dram=1MiB"])
    try:
        with connect(node.options({}), "retained") as client:
            assert client.address == node.address
    finally:
        node.stop()


@pytest.mark.parametrize("name", ["token", "wide"])
def test_a_token_file_is_read_as_the_node_reads_it(secured, home, name):
    with connect({"address": secured.address, "token_file": home / name}, "cache") as client:
        assert client.get("missing") is None


def test_an_agent_demands_the_token_of_the_environment(environment, home, monkeypatch):
    monkeypatch.setenv("TENSORTIER_TRANSPORT", "shm")
    with Agent("a") as a, Agent("b", token_file=home / "token") as b, Agent("c", token="") as c:
        assert b.load(a.connection_info()) == "a"
        with pytest.raises((RefusedError, UnreachableError)):
            c.load(a.connection_info())


def test_options_may_be_text_as_yaml_gives_them(own_node):
    sizes = {"request_bytes": "64MiB", "in_flight_bytes": 1e9, "chunk_bytes": np.int64(4096)}
    address = f'["{own_node.address}"]'
    with Client(address, 7, timeout="200ms", verify="no", request_items="8", **sizes) as client:
        assert client.namespace == "7"
        # A node without a file tier refuses a durable put, which shows how the text was read.
        assert client.put("k", b"x", ttl="1h", durable="false", deadline="1m") is Status.OK
        with pytest.raises(Error):
            client.put("other", b"x", durable="true")
        with own_node.paused(), pytest.raises(Error, match="200ms"):
            client.put("late", b"x")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"verify": "disabled"}, "verify: .* neither true nor false"),
        ({"timeout": True}, "timeout: expected text or a number"),
        ({"timeout": "1 30s"}, "timeout: .* not a time"),
        ({"request_bytes": "1,5GiB"}, "request_bytes: .* commas"),
        ({"request_items": 1.5}, "request_items: .* whole number"),
        ({"token": 1234}, "token: it must be text"),
        ({"token": TOKEN, "token_file": "/dev/null"}, "both set"),
        ({"token_file": "/dev/null"}, "token_file: .* empty"),
        ({"ca_file": {}}, "ca_file: expected text or a number, not dict"),
    ],
)
def test_an_option_that_could_be_misread_is_refused(node, options, cause):
    with pytest.raises(ArgumentError, match=cause):
        Client(node.address, **options)


def test_a_wrong_variable_is_named(node, monkeypatch):
    monkeypatch.setenv("TENSORTIER_TIMEOUT", "soon")
    with pytest.raises(ArgumentError, match=r"TENSORTIER_TIMEOUT: .* not a time"):
        Client(node.address)


def test_a_variable_that_nothing_reads_is_pointed_out_once(node):
    variables = os.environ | {"TENSORTIER_ADDRESS": node.address, "TENSORTIER_CAFILE": "ca.pem"}
    program = "from tensortier import Client; Client(); Client()"
    for command in [sys.executable, "-c", program], [COMMAND, "ls"]:
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
        assert done.stderr.count("did you mean TENSORTIER_CA_FILE?") == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (lambda: '{"hash_ids": [' + "1," * (57 << 19) + "1]}", "more than 1048576 blocks"),
        (lambda: "".join(f'{{"hash_ids": [{at}]}}\n' for at in range(2 << 20)), "of memory"),
    ],
    ids=["a long line", "many blocks"],
)
def test_a_trace_that_would_exhaust_the_memory_is_refused(tmp_path, text, cause):
    (tmp_path / "trace").write_text(text())
    command = ["prlimit", f"--data={384 << 20}", COMMAND, "replay", "--sweep", tmp_path / "trace"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and cause in done.stderr, done.stderr

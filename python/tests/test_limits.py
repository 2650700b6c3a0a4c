"""Input past a limit of docs/limits.md gives an error that names the cause, in little memory."""

import resource
import socket
import subprocess

import pytest
from nodes import COMMAND, Node, eventually

from tensortier import Client, Error, Status

MEMORY_LIMIT = ["prlimit", f"--data={256 << 20}"]
OBJECT = "object.endpoints = 'http://127.0.0.1:1'\nobject.bucket = 'b'\n"
FILE = "file.paths = 'data'\nfile.capacity = '1MiB'\n"
CLUSTER = "cluster.etcd = 'http://127.0.0.1:1'\n"
URLS = [f"http://127.0.0.1:{port}" for port in range(1, 18)]


def error_output(directory, *arguments):
    done = subprocess.run(
        [*MEMORY_LIMIT, COMMAND, *arguments],
        cwd=directory,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode in (1, 2), done.stderr
    assert len(done.stderr) < 2000
    return done.stderr


@pytest.mark.parametrize(
    ("other_settings", "setting", "value", "limit"),
    [
        ("", "node.id", "n" * 254, "253"),
        ("", "node.advertise", "h" * 254 + ":1", "253"),
        ("", "node.max_connections", 1048577, "1048576"),
        ("", "dram.capacity", "17TiB", "16 TiB"),
        ("", "dram.max_objects", 10**9 + 1, "1000000000"),
        ("", "quotas.a", "1025PiB", "to 1024 PiB"),
        ("", "rdma.devices", list("abcdefghijklmnopq"), "to 16"),
        ("", "log.slow_request", "25h", "to 86400s"),
        ("", "security.token_file", "/dev/zero", "4 KiB"),
        ("", "security.ca_file", "/dev/zero", "4 MiB"),
        ("gpu.capacity = '1MiB'\n", "gpu.max_objects", 10**9 + 1, "1000000000"),
        ("file.capacity = '1GiB'\n", "file.paths", [str(n) for n in range(65)], "to 64"),
        ("file.capacity = '1GiB'\n", "file.paths", "p" * 4097, "4096"),
        ("file.paths = 'data'\n", "file.capacity", "63KiB", "64 KiB"),
        (FILE, "file.max_objects", 10**9 + 1, "1000000000"),
        (FILE, "file.put_wait", "61s", "to 60s"),
        (FILE, "file.flush_timeout", "25h", "to 86400s"),
        ("object.bucket = 'b'\n", "object.endpoints", URLS, "to 16"),
        (OBJECT, "object.prefix", "p" * 513, "512"),
        (OBJECT, "object.region", "r" * 254, "253"),
        (OBJECT, "object.timeout", "61s", "to 60s"),
        (OBJECT, "presence.max_keys", 10**9 + 1, "1000000000"),
        (OBJECT, "presence.ttl", "25h", "to 86400s"),
        ("", "cluster.etcd", URLS, "to 16"),
        (CLUSTER, "cluster.name", "c" * 254, "253"),
        (CLUSTER, "cluster.replicas", 6, "to 5"),
        (CLUSTER, "cluster.repair_delay", "25h", "to 86400s"),
        (FILE, "file.scrub_rate", "2TiB", "1 TiB"),
        (CLUSTER, "cluster.lease", "11m", "to 600s"),
    ],
    ids=lambda part: part if str(part).count(".") == 1 and len(part) < 30 else "",
)
def test_a_setting_past_its_limit_stops_the_start(tmp_path, other_settings, setting, value, limit):
    (tmp_path / "node.toml").write_text(f"{other_settings}{setting} = {value!r}\n")
    message = error_output(tmp_path, "serve", "--config", "node.toml")
    assert setting in message and limit in message
    assert [path.name for path in tmp_path.iterdir()] == ["node.toml"]


@pytest.mark.parametrize(
    ("arguments", "limit"),
    [
        ("serve --config /dev/zero", "1 MiB"),
        ("config check /dev/zero", "1 MiB"),
        ("replay huge --sweep", "1 GiB"),
        ("replay long --sweep", "1048576 blocks"),
        ("replay short --sweep --nodes 1001", "1000"),
        ("replay short --sweep --blocks 1000000001", "1000000000"),
        ("replay short --sweep --blocks " + ",".join(map(str, range(1, 102))), "100"),
        ("bench --total 2TiB", "1 TiB"),
        ("bench --rounds 1001", "1000"),
    ],
    ids=lambda part: part[:40],
)
def test_a_command_refuses_input_past_its_limit(tmp_path, arguments, limit):
    (tmp_path / "short").write_text('{"hash_ids": [1]}')
    (tmp_path / "long").write_text(f'{{"hash_ids": {[1] * (2**20 + 1)}}}')
    with (tmp_path / "huge").open("w") as sparse:
        sparse.truncate(2**30 + 1)
    assert limit in error_output(tmp_path, *arguments.split())


def test_pins_are_limited_on_a_key_and_on_a_node():
    with Node("--dram", "1MiB") as node, Client(node.address) as client:
        keys = [str(number) for number in range(17)]
        client.batch_put(keys, [b""] * 17)
        for key in keys[:16]:
            statuses = client.batch_pin([key] * 65537, 3600, check=False)
            assert statuses.count(Status.OK) == 65536 and statuses[-1] is Status.FULL
        assert client.batch_pin(keys[16:], 3600, check=False) == [Status.FULL]
        client.batch_unpin(keys[:1])
        assert client.batch_pin(keys[16:], 3600) == [Status.OK]


def test_an_admin_request_with_oversized_headers_is_refused(node):
    host, port = node.admin.split(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nx: ".ljust(64 << 10, b"x"))
        assert connection.recv(12) == b"HTTP/1.1 431"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["[quotas]", *(f"{number}=1" for number in range(65537))], "65536 quotas"),
        ([f"unknown{number} = 1" for number in range(5000)], "more errors follow"),
    ],
    ids=["quotas", "problems"],
)
def test_a_long_configuration_is_refused_briefly(tmp_path, lines, message):
    (tmp_path / "node.toml").write_text("\n".join(lines))
    command = [*MEMORY_LIMIT, COMMAND, "config", "check", tmp_path / "node.toml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and message in done.stdout + done.stderr
    assert (done.stdout + done.stderr).count("\n") < 1100


def test_standard_input_is_not_confused_with_a_file_named_dash(tmp_path):
    (tmp_path / "-").write_bytes(bytes(2 << 20))
    command = [COMMAND, "config", "check", "-"]
    done = subprocess.run(command, cwd=tmp_path, input=b"dram.capacity = '1MiB'", timeout=60)
    assert done.returncode == 0


def test_a_client_that_is_out_of_files_says_so_and_goes_on_afterwards(own_node):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with Client(own_node.address, transport="tcp", kind="retained") as client:
        client.submit_put(["k"], [b"v"]).wait()
        with own_node.paused():
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            try:
                # One call has the idle connection, so the other needs a new one.
                calls = [client.submit_exists(["k"]) for _ in range(2)]
                eventually(lambda: any(call.done() for call in calls))
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            waiting, refused = sorted(calls, key=lambda call: call.done())
        with pytest.raises(Error, match="this process has too many open files"):
            refused.wait()
        assert waiting.wait() == [True] and client.get("k") == b"v"

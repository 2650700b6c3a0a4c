"""The calls that engines make around a get, and the deadline of the adapters' lookups."""

import contextlib
import http.client
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from nodes import S3_CREDENTIALS, Node, etcd_server, eventually, free_address

from tensortier import ArgumentError, Client, Status
from tensortier._best_effort_cache import BestEffortCache

BLOCK = bytes(64 << 10)
# Within a test, only a lookup's own deadline can end its wait for a frozen node.
PATIENT = {"timeout": 3600, "namespace": "kv"}


def prompt(name, blocks=16):
    return [f"{name}/{block}" for block in range(blocks)]


def start_node(directory, settings, **options):
    directory.mkdir(exist_ok=True)
    (directory / "node.toml").write_text(settings)
    return Node("--config", directory / "node.toml", **options)


def tiers(client, keys):
    return {stat.tier for stat in client.batch_stat(keys)}


def evict_from_dram(client, keys, tier):
    def is_written():
        return client.node_stats()["tiers"][tier]["pending_objects"] == 0

    eventually(is_written)
    with Client(client.address, "filler", "retained") as filler:
        filler.put("all of DRAM", bytes(filler.max_value_bytes))
        filler.clear()
    assert tiers(client, keys) == {tier}


def test_a_put_that_pins_keeps_its_values_or_stores_nothing(transport):
    with Node("--dram", "2MiB") as node, Client(node.address, transport=transport) as client:
        keys = prompt("pinned", 4)
        client.put(keys[0], BLOCK)
        assert client.put(keys[0], BLOCK, pin_ttl=60) is Status.EXISTS
        assert client.put(keys[1], BLOCK, pin_ttl=60) is Status.OK
        assert client.batch_put(keys[2:3], [BLOCK], pin_ttl=60) == [Status.OK]
        assert client.submit_put(keys[3:], [BLOCK], pin_ttl="1m").wait() == [Status.OK]
        assert node.stats()["pinned_bytes"] == 4 * len(BLOCK)

        more = prompt("more", 64)
        statuses = client.batch_put(more, [BLOCK] * 64, pin_ttl=60, check=False)
        assert set(statuses) == {Status.OK, Status.FULL}
        assert client.batch_exists(more) == list(map(bool, statuses))
        assert client.batch_unpin(keys) == [Status.OK] * 4
        for pin_ttl in 0, -1, "soon":
            with pytest.raises(ArgumentError, match="ttl"):
                client.put("k", b"", pin_ttl=pin_ttl)


def test_a_prefetch_and_a_lookup_bring_values_from_file_into_dram(tmp_path):
    settings = "node.id = 'a'\ndram.capacity = '2MiB'\nfile = { paths = 'a', capacity = '256MiB' }"
    with start_node(tmp_path, settings) as node, Client(node.address, "kv") as client:
        cache = BestEffortCache({"address": node.address, **PATIENT}, "test")
        calls = {
            "prefetch": lambda keys: client.prefetch([*keys, "missing"]),
            "match": lambda keys: cache.match_prefix([*keys, "missing"], prefetch=True),
            "pin": lambda keys: cache.pin(keys, 60),
        }
        for name, call in calls.items():
            keys = prompt(name, 4)
            client.batch_put(keys, [BLOCK] * 4)
            evict_from_dram(client, keys, "file")
            call(keys)
            eventually(lambda keys=keys: tiers(client, keys) == {"dram"})
        assert client.batch_stat(keys)[0].nodes == ("a",)
        cache.close()


def test_a_lookup_misses_while_its_only_node_is_frozen_and_hits_afterwards(own_node):
    cache = BestEffortCache({"address": own_node.address, **PATIENT, "lookup_deadline": 0.2}, "")
    assert cache.put(["k"], [b"1"]) == [Status.OK]
    with own_node.paused():
        assert cache.match_prefix(["k"], 60) == 0 and cache.get(["k"]) == [None]
        assert cache.pin(["k"], 60) == cache.exists(["k"]) == [False]
    eventually(lambda: cache.match_prefix(["k"]) == 1)
    cache.close()
    with pytest.raises(ArgumentError, match="lookup_deadline must be from"):
        BestEffortCache({"address": own_node.address, "lookup_deadline": 0}, "")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Three nodes, none of which is marked down while it is frozen. Each has a prompt of its id."""
    directory = tmp_path_factory.mktemp("cluster")
    etcd = f"http://{free_address()}"
    settings = f"dram.capacity = '16MiB'\ncluster = {{ etcd = '{etcd}', lease = 120 }}\n"
    with etcd_server(directory / "etcd", etcd), contextlib.ExitStack() as stack:
        nodes = {
            name: stack.enter_context(start_node(directory / name, f"{settings}node.id = '{name}'"))
            for name in "abc"
        }
        for name, node in nodes.items():
            with Client(node.address, "kv") as client:
                eventually(lambda: [it["state"] for it in client.cluster()["nodes"]] == ["up"] * 3)
                client.batch_put(prompt(name), [BLOCK] * 16)
                assert {stat.nodes for stat in client.batch_stat(prompt(name))} == {(name,)}
        yield nodes


LOOKUPS = {
    "match": lambda cache, keys: cache.match_prefix(keys, prefetch=True),
    "match and pin": lambda cache, keys: cache.match_prefix(keys, 60),
    "pin": lambda cache, keys: sum(cache.pin(keys, 60)),
    "exists": lambda cache, keys: sum(cache.exists(keys)),
    "get": lambda cache, keys: cache.get(keys).count(BLOCK),
}


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("home", "ac")
def test_with_a_frozen_node_a_lookup_returns_what_the_others_have(cluster, home, lookup):
    cache = BestEffortCache({"address": cluster[home].address, **PATIENT}, "test")
    keys = prompt("a") + prompt("b") + prompt("c")
    eventually(lambda: all(cache.exists(keys)))
    with cluster["c"].paused():
        assert LOOKUPS[lookup](cache, keys) == 32
    cache.close()


def test_a_prefetch_copies_values_to_the_home(cluster):
    keys = prompt("far")
    with Client(cluster["a"].address, "kv") as writer, Client(cluster["b"].address, "kv") as reader:
        eventually(lambda: all(writer.batch_put(keys, [BLOCK] * 16, check=False)))
        reader.prefetch(keys)
        eventually(lambda: all(set(stat.nodes) == {"a", "b"} for stat in reader.batch_stat(keys)))


@contextlib.contextmanager
def proxy(endpoint, is_open):
    """Yield the endpoint of a proxy that holds each request until `is_open` is set."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            is_open.wait()
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with contextlib.closing(http.client.HTTPConnection(endpoint.split("//")[1])) as s3:
                s3.request(self.command, self.path, body, dict(self.headers))
                response = s3.getresponse()
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    if name.lower() not in ("transfer-encoding", "connection"):
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(response.read())

        do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = forward

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            is_open.set()
            server.shutdown()


def test_a_lookup_waits_for_the_object_tier_beyond_its_deadline_but_not_for_a_frozen_node(
    tmp_path, s3
):
    is_open = threading.Event()
    is_open.set()
    with contextlib.ExitStack() as stack:
        endpoint = stack.enter_context(proxy(s3, is_open))
        settings = f"dram.capacity = '2MiB'\nobject.endpoints = '{endpoint}'\n"
        settings += "object.bucket = 'test'\nobject.timeout = 60"
        node = stack.enter_context(start_node(tmp_path, settings, environment=S3_CREDENTIALS))
        client = stack.enter_context(Client(node.address, "kv"))
        cache = BestEffortCache({"address": node.address, **PATIENT, "lookup_deadline": 2}, "")
        stack.callback(cache.close)
        names = ["match and pin", "pin", "get"]
        client.batch_put([f"{name}/1" for name in names], [BLOCK] * 3)
        evict_from_dram(client, [f"{name}/1" for name in names], "object")
        client.batch_put([f"{name}/0" for name in names], [BLOCK] * 3)

        is_open.clear()
        threads = stack.enter_context(ThreadPoolExecutor(3))
        stack.callback(is_open.set)
        lookups = [threads.submit(LOOKUPS[name], cache, prompt(name, 2)) for name in names]
        assert not wait(lookups, timeout=2.5).done
        is_open.set()
        assert [lookup.result() for lookup in lookups] == [2, 2, 2]
        assert node.stats()["pins"] == 4
        with node.paused():
            assert cache.match_prefix(["get/0"], 60) == 0

"""Compare-and-set, waits for keys, and the removal of a prefix."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from nodes import S3_CREDENTIALS, Cluster, Node, eventually, http_get

from tensortier import ArgumentError, AsyncClient, Client, RefusedError, Status, WaitTimeout


def test_a_put_applies_only_to_the_version_that_it_names(address, namespace):
    with Client(address, namespace, "retained") as client:
        assert client.put("k", b"a", if_version=1) == Status.CONFLICT
        assert client.put("k", b"a", if_version=0) == Status.OK
        assert client.put("k", b"b", if_version=0) == Status.CONFLICT
        first = client.batch_stat(["k"])[0].version
        assert client.put("k", b"c", if_version=first) == Status.OK
        assert client.put("k", b"d", if_version=first) == Status.CONFLICT
        assert client.get("k") == b"c"
        client.remove("k")
        client.put("k", b"a")
        assert client.put("k", b"e", if_version=first) == Status.CONFLICT


def test_racing_increments_lose_none(address, namespace):
    def increment(_):
        with Client(address, namespace, "retained") as client:
            for _ in range(25):
                while True:
                    version = client.batch_stat(["n"])[0].version
                    if client.put("n", b"%d" % (int(client.get("n")) + 1), if_version=version):
                        break

    client = Client(address, namespace, "retained")
    client.put("n", b"0")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment, range(4)))
    assert client.get("n") == b"100"


def test_a_version_does_not_come_again_after_a_restart():
    versions = []
    for _ in range(2):
        with Node("--dram", "1MiB") as node, Client(node.address, kind="retained") as client:
            client.put("k", b"v")
            versions.append(client.batch_stat(["k"])[0].version)
    assert versions[0] < versions[1]


def test_a_cache_has_no_versions(client):
    client.put("k", b"v")
    assert client.batch_stat(["k"])[0].version is None
    with pytest.raises(ArgumentError, match="if_version needs one key, of a retained"):
        client.put("k", b"v", if_version=0)


def lookups(nodes):
    texts = [http_get(f"http://{node.admin}/metrics")[1] for node in nodes]
    pattern = r'request_duration_seconds_count\{operation="lookup".*\} (\d+)'
    return sum(int(count) for text in texts for count in re.findall(pattern, text))


@pytest.mark.parametrize("kind", ["cache", "retained"])
@pytest.mark.parametrize("clustered", [False, True])
def test_a_wait_ends_with_the_last_put_and_does_not_poll(
    node, shared_cluster, namespace, kind, clustered
):
    nodes = shared_cluster.nodes if clustered else [node]
    reader, writer = (Client(it.address, namespace, kind) for it in (nodes[0], nodes[-1]))
    before = lookups(nodes)
    with pytest.raises(WaitTimeout, match="still missing after 500ms"):
        reader.wait(["never"], timeout=0.5)
    assert lookups(nodes) - before <= 3
    with ThreadPoolExecutor(1) as pool:
        for keys in (["a"], ["a", "b", "c", "d"]):
            before = lookups(nodes)
            waiting = pool.submit(reader.wait, keys)
            eventually(lambda: lookups(nodes) > before)  # noqa: B023
            for key in keys:
                assert not waiting.done()
                writer.put(key, b"v")
            # A wait that missed its put would look again only after ten seconds.
            waiting.result(8)
    reader.wait([], timeout=0)
    reader.wait(["a", "d"], timeout=0)


def test_many_waits_leave_room_for_other_calls(node, namespace, transport):
    async def main():
        async with AsyncClient(node.address, namespace, transport=transport) as client:
            waits = [asyncio.create_task(client.wait([str(at)], 60)) for at in range(200)]
            for at in range(200):
                assert await client.batch_exists([str(at)]) == [False]
                await client.put(str(at), b"v")
            await asyncio.wait_for(asyncio.gather(*waits), 8)

    asyncio.run(main())


def test_a_wait_outlasts_the_keys_primary(tmp_path):
    with Cluster(tmp_path, 3, "16MiB", lease=1) as cluster, ThreadPoolExecutor(1) as pool:
        client = Client(cluster.addresses, kind="retained")
        client.put("k", b"v")
        cluster.settle()
        primary = cluster.addresses.index(client.batch_stat(["k"])[0].nodes[0])
        client.remove("k")
        before = lookups(cluster.nodes)
        waiting = pool.submit(client.wait, ["k"], 60)
        eventually(lambda: lookups(cluster.nodes) > before)
        cluster.nodes[primary].process.kill()
        eventually(lambda: client.put("k", b"v", check=False))
        waiting.result(8)


@pytest.mark.parametrize("kind", ["cache", "retained"])
def test_a_prefix_is_removed_and_nothing_else(address, namespace, kind):
    keys = [f"step/{step}/{at}" for step in (1, 10) for at in range(700)]
    with Client(address, namespace, kind) as client:
        client.batch_put(keys, [b"v"] * len(keys))
        assert client.remove_prefix("step/1/") == 700
        assert client.batch_exists(keys) == [False] * 700 + [True] * 700
        assert client.remove_prefix(b"step/1/") == 0
        with pytest.raises(ArgumentError, match="the prefix is empty"):
            client.remove_prefix("")
        client.drop()


def test_a_prefix_is_refused_where_the_object_tier_would_keep_its_keys(s3, namespace):
    bucket = {"TENSORTIER_OBJECT_ENDPOINTS": s3, "TENSORTIER_OBJECT_BUCKET": "test"}
    with Node("--dram", "8MiB", environment=S3_CREDENTIALS | bucket) as node:
        client = Client(node.address, namespace)
        client.put("key", b"v")
        with pytest.raises(RefusedError, match="object tier"):
            client.remove_prefix("k")
        assert client.get("key") == b"v"

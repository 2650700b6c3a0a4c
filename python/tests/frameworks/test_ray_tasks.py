"""Clients as the arguments of real Ray tasks and actors."""

import os

import pytest
import ray
import torch
from nodes import Node

from tensortier import AsyncClient, Client, Status, UnreachableError

TOKEN = "7be2d90c4a61f35588aa"


@pytest.fixture
def guarded(ray_cluster):
    with Node("--dram", "16MiB", environment={"TENSORTIER_TOKEN": TOKEN}) as node:
        yield node


def test_a_task_needs_neither_the_token_file_nor_the_variable(guarded, tmp_path):
    file = tmp_path / "token"
    file.write_text(TOKEN)
    client = Client(guarded.address, "tasks", transport="tcp", timeout=120, token_file=file)
    file.unlink()

    @ray.remote
    def double(passed):
        passed.put("doubled", {"x": client.get("sample")["x"] * 2})
        return os.getpid(), passed.transport

    with client:
        client.put("sample", {"x": torch.ones(2)})
        pid, transport = ray.get(double.remote(client))
        assert pid != os.getpid() and transport == "tcp"
        assert client.get("doubled")["x"].tolist() == [2, 2]


def test_an_async_actor_keeps_its_client(guarded):
    @ray.remote
    class Writer:
        def __init__(self, client):
            self.client = client

        async def write(self, key):
            return await self.client.submit_put([key], [b"1"])

    writer = Writer.remote(AsyncClient(guarded.address, timeout=120, token=TOKEN))
    assert ray.get([writer.write.remote(key) for key in "aa"]).count([Status.OK]) == 1
    ray.kill(writer)


def test_the_error_of_a_task_names_the_node_and_not_the_token(guarded):
    @ray.remote
    def read(client):
        return client.get("k")

    with Client(guarded.address, token=TOKEN) as client:
        guarded.close()
        with pytest.raises(UnreachableError) as caught:
            ray.get(read.remote(client))
        assert guarded.address in str(caught.value) and TOKEN not in str(caught.value)
        assert TOKEN.encode() not in ray.cloudpickle.dumps(client)

"""Shared helpers. The tests have their own network namespace, so every port is free."""

from pathlib import Path

from nodes import Node

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "deploy"
ETCD = "http://127.0.0.1:2379"
TOKEN = "a-token-for-tests"


def configured_node(directory, settings):
    """A node with 64 MiB of DRAM. `settings` are lines of TOML, and may name the file `token`."""
    directory.mkdir(exist_ok=True)
    (directory / "token").write_text(TOKEN)
    (directory / "node.toml").write_text(settings)
    return Node("--dram", "64MiB", "--config", directory / "node.toml")

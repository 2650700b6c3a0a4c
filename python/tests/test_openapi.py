"""Checks the admin port against its OpenAPI description, with Schemathesis."""

import subprocess
import sys
from pathlib import Path

import torch
from nodes import Node

from tensortier import Client

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "ignored_auth",
]
# Without a fixed namespace, nearly every generated request would fail with "no such namespace".
SETTINGS = """
[[operations]]
include-path-regex = "keys|clear|events"
parameters = { "path.name" = "default", "query.name" = "default", "query.wait" = 0 }
"""
HOOKS = """
import schemathesis

@schemathesis.serializer("application/toml")
def as_text(context, value):
    return value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass")
"""


def test_schemathesis_finds_no_server_error_and_no_schema_violation(tmp_path):
    (tmp_path / "token").write_text("s3cret")
    (tmp_path / "schemathesis.toml").write_text(SETTINGS)
    (tmp_path / "hooks.py").write_text(HOOKS)
    environment = {"TENSORTIER_SECURITY_TOKEN_FILE": str(tmp_path / "token")}
    with (
        Node("--dram", "4MiB", environment=environment) as node,
        Client(node.address, token="s3cret") as client,
    ):
        client.batch_put([b"\xff", "tensor"], [b"bytes", torch.ones(2, 3)])
        command = [Path(sys.executable).with_name("schemathesis"), "run", "--seed", "1"]
        command += [f"http://{node.admin}/openapi.json", "--header", "Authorization: Bearer s3cret"]
        command += ["--checks", ",".join(CHECKS), "--max-examples", "25", "--no-color"]
        hooks = {"SCHEMATHESIS_HOOKS": "hooks"}
        run = subprocess.run(command, cwd=tmp_path, env=hooks, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        assert "a namespace is cleared" in node.log()

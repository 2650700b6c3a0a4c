"""Runs the programs, commands and configurations of the docs and examples/, and checks links."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from manual import PAGES, ROOT, examples, run_example, run_python
from nodes import COMMAND

from tensortier import Client


def run_shell(script, directory):
    path = f"{Path(COMMAND).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "no_proxy": "*"}
    command = ["bash", "-ec", script]
    done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", ["README.md", "docs/agent.md", "docs/embedding-cache.md"])
def test_a_program_prints_what_it_says(own_node, page):
    printed, promised = run_example(page, own_node)
    assert printed == promised != []


def test_a_real_model_continues_from_its_stored_cache(node):
    printed = run_python(ROOT / "examples/kv_reuse.py", "--address", node.address)
    computed, first, restored, second, _ = printed
    assert "with 0 of 2000" in computed and "with 1984 of 2000" in restored
    assert first == second


def test_the_values_of_a_lease_end_with_its_block(own_node):
    [fragment] = examples("docs/clients.md", "python")
    with Client(own_node.address, kind="retained") as client:
        exec(fragment, {"client": client, "keys": ["a"], "values": [b"x"]})
        assert (client.node_stats()["counters"]["puts"], client.get("a")) == (1, None)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "toml")])
def test_a_configuration_is_valid(tmp_path, page):
    for settings in examples(page, "toml"):
        (tmp_path / "node.toml").write_text(settings)
        run_shell("tensortier config check --other-host node.toml", tmp_path)


def test_settings_are_checked_and_changed(own_node, tmp_path):
    script = "".join(examples("docs/configuration.md", "sh"))
    assert "experiments" in run_shell(script.replace("127.0.0.1:7401", own_node.admin), tmp_path)


def test_a_trace_is_swept(tmp_path):
    (tmp_path / "requests.jsonl").write_text(*examples("docs/command-line.md", "json"))
    assert "33.33%" in run_shell(*examples("docs/eviction.md", "sh"), tmp_path)
    assert (tmp_path / "hits.svg").read_text().startswith("<svg")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]

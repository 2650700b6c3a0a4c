"""The manual's examples run and print what they say, and its links and signatures are right."""

import contextlib
import inspect
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from manual import DEFAULT_ADDRESS, FENCED_BLOCK, PAGES, ROOT, blocks, examples, promised_lines
from nodes import COMMAND

import tensortier
from tensortier import Agent, AsyncClient, Client, Handle, Lease, Range, embedding, weights

# Each reference page, with the classes whose every public member it must show.
REFERENCES = {
    "docs/python.md": [Client, Handle, Lease],
    "docs/agent.md": [Agent, Range],
    "docs/embedding-cache.md": [embedding.EmbeddingCache],
    "docs/weights.md": [weights.Weights, weights.Version],
}

START_DEFAULT_NODE = """
tensortier serve --dram 64MiB 2>node.log &
until tensortier status &>/dev/null; do sleep 0.05; done
"""


def runnable_blocks(page):
    return [it for it in blocks(page) if it.is_runnable and it.language in ("sh", "python")]


def run_shell(script, directory):
    """Run a script on a network of its own, so that it can use the manual's fixed ports."""
    environment = os.environ | {
        "PATH": f"{Path(COMMAND).parent}:{os.environ['PATH']}",
        "XDG_CACHE_HOME": str(directory),
        "XDG_STATE_HOME": str(directory),
        "no_proxy": "*",
    }
    command = [ROOT / "tools/offline", "bash", "-e", "-o", "pipefail", "-c", script]
    output = directory / "output.log"
    with output.open("w") as file:
        shell = subprocess.Popen(
            command, cwd=directory, env=environment, stdout=file, stderr=file, process_group=0
        )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            shell.wait(timeout=120)
    finally:
        # The servers that the script left running are in its process group.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    logs = [f"{log.name}:\n{log.read_text()}" for log in directory.glob("*.log")]
    assert shell.wait() == 0, "\n".join(logs)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in REFERENCES and runnable_blocks(page)]
)
def test_a_page_runs_from_top_to_bottom(page, tmp_path):
    steps = runnable_blocks(page)
    script = "" if any("tensortier serve" in step.code for step in steps) else START_DEFAULT_NODE
    for number, step in enumerate(steps):
        python = shlex.join([sys.executable, "-c", step.code])
        script += f"{{\n{step.code if step.language == 'sh' else python}\n}} >{number}.out\n"
    run_shell(script, tmp_path)

    for number, step in enumerate(steps):
        printed = (tmp_path / f"{number}.out").read_text()
        if step.language == "python":
            assert printed.splitlines() == promised_lines(step.code)
        for promised in re.findall(r"# prints (.*)", step.code):
            assert promised in printed
    if page == "docs/eviction.md":
        assert (tmp_path / "hits.svg").read_text().startswith("<svg")


def reference_examples():
    for page in REFERENCES:
        prelude, *rest = examples(page, "python")
        for number, example in enumerate(rest, start=1):
            yield pytest.param(prelude + example, id=f"{page}-{number}")


@pytest.mark.parametrize("program", list(reference_examples()))
def test_a_reference_example_prints_what_it_says(program, own_node, capsys):
    program = program.replace(DEFAULT_ADDRESS, own_node.address)
    variables = {}
    try:
        exec(program, variables)
    finally:
        for value in variables.values():
            if isinstance(value, Client | Agent | embedding.EmbeddingCache | weights.Weights):
                value.close()
    assert capsys.readouterr().out.splitlines() == promised_lines(program)


def public_members(cls):
    inherited_from_tuple = dir(tuple)
    return [name for name in dir(cls) if name[0] != "_" and name not in inherited_from_tuple]


def documented_signatures(page):
    """Map each name in the page's `text` blocks to its parameters, or to "" if it shows none."""
    text = re.sub(r"\n +", " ", "".join(examples(page, "text")))
    return dict(re.findall(r"^([\w.]+)(.*)", text, re.MULTILINE))


def signature_of(function):
    """Return the parameters as the manual writes them: without `self` and annotations."""
    parameters = inspect.signature(function).parameters.values()
    plain = [it.replace(annotation=it.empty) for it in parameters if it.name != "self"]
    return str(inspect.Signature(plain)).replace("'", '"')


@pytest.mark.parametrize("page", REFERENCES)
def test_every_public_member_has_an_example_and_its_signature(page):
    code = "".join(examples(page, "python"))
    signatures = documented_signatures(page)
    for cls in REFERENCES[page]:
        if cls not in (Handle, Lease, weights.Version):  # Only other calls construct these.
            assert signatures[cls.__name__] == signature_of(cls)
        for name in public_members(cls):
            if name in getattr(cls, "_fields", ()):
                continue
            member = getattr(cls, name)
            assert re.search(rf"\.{name}\b", code), f"{cls.__name__}.{name} has no example"
            expected = signature_of(member) if callable(member) else ""
            assert signatures[f"{cls.__name__}.{name}"] == expected


def test_the_async_client_matches_the_client_and_every_coroutine_has_an_example():
    [code] = [it for it in examples("docs/python.md", "python") if "AsyncClient" in it]
    assert public_members(AsyncClient) == public_members(Client)
    for name in public_members(AsyncClient):
        member = getattr(AsyncClient, name)
        if callable(member) and member is not getattr(Client, name):
            assert signature_of(member) == signature_of(getattr(Client, name))
            assert f"client.{name}(" in code


def test_every_exported_name_and_status_is_in_a_reference():
    text = "".join((ROOT / page).read_text() for page in REFERENCES)
    for name in [*tensortier.__all__, *tensortier.Status.__members__]:
        assert f"`{name}`" in text or f"\n{name}(" in text, name


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "toml")])
def test_a_configuration_is_valid(page, tmp_path):
    for settings in examples(page, "toml"):
        (tmp_path / "node.toml").write_text(settings)
        run_shell("tensortier config check --other-host node.toml", tmp_path)


def test_the_messages_in_troubleshooting_are_in_the_source():
    source = "".join(path.read_text() for path in ROOT.glob("*/src/**/*.rs"))
    source = re.sub(r"\\\n *", "", source)  # This joins strings that continue on the next line.
    page = (ROOT / "docs/troubleshooting.md").read_text()
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE))
    messages = re.findall(r"`(.*?)`", first_cells)
    assert messages
    assert [message for message in messages if message not in source] == []


def prose_of(path):
    return FENCED_BLOCK.sub("", path.read_text())


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", prose_of(path).lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_lead_somewhere(page):
    path = ROOT / page
    broken = []
    for file, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", prose_of(path)):
        target = path.parent / file if file else path
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []

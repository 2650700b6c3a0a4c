"""Finds the code blocks in the README and the docs, and runs them."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_python(*args):
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def run_example(page, node, epilogue=""):
    """Run a page's first program. Return what it prints, and what its comments say it prints."""
    program = examples(page, "python")[0].replace("127.0.0.1:7400", node.address)
    return run_python("-c", program + epilogue), re.findall(r"print\(.*  # (.*)", program)

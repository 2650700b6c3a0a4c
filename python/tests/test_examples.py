import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(*args):
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_readme_prints_what_it_says(own_node):
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    printed = run_python("-c", program.replace("127.0.0.1:7400", own_node.address))
    assert printed == re.findall(r"  # (.*)", program)


def test_a_real_model_continues_from_its_stored_cache(node):
    printed = run_python(ROOT / "examples/kv_reuse.py", "--address", node.address)
    computed, first, restored, second, _ = printed
    assert "with 0 of 2000" in computed and "with 1984 of 2000" in restored
    assert first == second

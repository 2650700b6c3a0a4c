import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_real_model_continues_from_its_stored_cache(node):
    command = [sys.executable, ROOT / "examples/kv_reuse.py", "--address", node.address]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    computed, first, restored, second, _ = done.stdout.splitlines()
    assert "with 0 of 2000" in computed and "with 1984 of 2000" in restored
    assert first == second

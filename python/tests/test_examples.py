"""The programs in examples/."""

from manual import ROOT, run_python


def test_a_real_model_continues_from_its_stored_cache(node):
    printed = run_python(ROOT / "examples/kv_reuse.py", "--address", node.address)
    computed, first, restored, second, _ = printed
    assert "with 0 of 2000" in computed and "with 1984 of 2000" in restored
    assert first == second

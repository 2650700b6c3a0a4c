from pathlib import Path

from manual import run_python


def test_streams_and_devices_against_the_stand_in(monkeypatch):
    """In a process of its own, since the stand-in cannot be unloaded."""
    monkeypatch.setenv("TENSORTIER_TEST_CUDA", "stand-in")
    checks = Path(__file__).parents[1] / "gpu/adapters.py"
    assert "4 passed" in run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", checks)[-1]

"""Runs `gpu/adapters.py` in the frameworks' environment."""

from pathlib import Path

from manual import run_python


def test_streams_and_devices_against_the_mock(monkeypatch):
    """The tests run in a separate process, since the mock driver cannot be unloaded."""
    monkeypatch.setenv("TENSORTIER_TEST_CUDA", "mock")
    checks = Path(__file__).parents[1] / "gpu/adapters.py"
    assert "4 passed" in run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", checks)[-1]

"""What `doctor` and a node find on hosts whose libraries, limits and pages differ."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from nodes import COMMAND
from seeded_values import check, put, tiers

from tensortier import Client


def doctor(name, *prefix, **environment):
    if subprocess.run([*prefix, "true"]).returncode:
        pytest.skip(f"this user cannot run {prefix[0]}")
    command = [*prefix, COMMAND, "doctor", "--json"]
    report = json.loads(subprocess.check_output(command, env=os.environ | environment))
    return next(check for check in report["checks"] if check["name"] == name)


@pytest.fixture
def stubs(mock_gpu, tmp_path):
    """A directory with a stub `libcuda.so`, as in the CUDA toolkit. Every function fails."""
    driver = Path(os.environ["CUDA_MOCK_DIR"], "libcuda.so.1")
    symbols = subprocess.check_output(["nm", "--dynamic", "--just-symbols", driver], text=True)
    names = [name for name in symbols.split() if name.startswith("cu")]
    source = "".join(f"int {name}(void) {{ return 34; }}\n" for name in names)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so"]
    subprocess.run(command, input=source, text=True, check=True)
    return tmp_path


def test_the_stub_of_the_toolkit_is_skipped(mock_gpu, stubs, start):
    path = f"{stubs}:{os.environ['LD_LIBRARY_PATH']}"
    assert doctor("CUDA", LD_LIBRARY_PATH=path)["ok"]
    with Client(
        start("gpu.capacity = '8MiB'\ndram.capacity = '8MiB'", LD_LIBRARY_PATH=path).address
    ) as client:
        put(client, mock_gpu, "a")
        check(client, mock_gpu, "a")
        assert tiers(client, "a") == "g"


def test_a_stub_under_the_name_of_the_driver_is_named(stubs):
    (stubs / "libcuda.so.1").symlink_to("libcuda.so")
    finding = doctor("CUDA", LD_LIBRARY_PATH=str(stubs))
    assert "stub" in finding["found"] and "off LD_LIBRARY_PATH" in finding["remedy"]


def test_the_limit_on_locked_memory_is_found_by_locking():
    limited = ["prlimit", "--memlock=65536"]
    effective = Path("/proc/self/status").read_text().split("CapEff:")[1].split()[0]
    is_host_user = Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]
    has_ipc_lock = is_host_user and bool(int(effective, 16) >> 14 & 1)
    assert doctor("locked memory", *limited)["ok"] == has_ipc_lock
    # In a user namespace the process has every capability, and none of them lifts the limit.
    finding = doctor("locked memory", *limited, "unshare", "--map-root-user")
    assert not finding["ok"] and "LimitMEMLOCK=infinity for containerd" in finding["remedy"]


def test_the_size_of_huge_pages_is_the_kernels(tmp_path):
    (tmp_path / "size").write_text(f"{8 << 20}\n")
    script = 'mount --bind "$0" /sys/kernel/mm/transparent_hugepage/hpage_pmd_size && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path / "size"]
    assert "of 8 MiB each" in doctor("huge pages", *prefix)["found"]

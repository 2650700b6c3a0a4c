"""tools/check-imports, run on small crates and packages."""

import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[2] / "tools" / "check-imports"

Files = dict[str, str]

# `b` imports `a`, so the crate has a cycle if `a` imports `b`.
SIBLINGS = {
    "lib.rs": "mod a; mod b; pub use b::B as Exported;",
    "b.rs": "use crate::a::A; pub struct B;",
}


def check(root: Path, files: Files) -> subprocess.CompletedProcess[str]:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return subprocess.run([sys.executable, TOOL, root], capture_output=True, text=True)


@pytest.mark.parametrize(
    "line",
    [
        "use crate::b::B;",
        "use super::{b::{self, B}};",
        "use crate::b::*;",
        "use crate::Exported;",
        "fn f() { crate::b::g(); }",
        "use crate::b as other; fn f(_: other::B) {}",
        "pub use crate::b::B; fn f(_: B) {}",
        "#[cfg(test)] fn f<X, Y>() {} use crate::b::B;",
        "const QUOTE: char = '\"'; fn f<'a>(_: &'a crate::b::B) {}",
    ],
)
def test_a_cycle_between_rust_modules_is_printed_with_its_lines(tmp_path: Path, line: str) -> None:
    result = check(tmp_path / "src", {**SIBLINGS, "a.rs": f"pub struct A;\n{line}"})
    assert result.returncode == 1
    assert f"a.rs:2: {line}" in result.stdout
    assert "b.rs:1: use crate::a::A;" in result.stdout


@pytest.mark.parametrize(
    "line",
    [
        "// use crate::b::B;",
        "/* /* nested */ use crate::b::B; */",
        'const TEXT: &str = r#"" crate::b::B"#;',
        "pub use crate::b::B;",
        "pub(in crate::b) fn f() {}",
        "use other_crate::b::B;",
        "#[cfg(test)] mod tests { use crate::b::B; }",
        "#[cfg(test)] fn f<X, Y>(_: crate::b::B) {}",
    ],
)
def test_other_mentions_of_a_rust_module_pass(tmp_path: Path, line: str) -> None:
    result = check(tmp_path / "src", {**SIBLINGS, "a.rs": f"pub struct A;\n{line}"})
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_parent_may_use_its_child_or_be_used_by_it_but_not_both(tmp_path: Path) -> None:
    def status(parent: str, child: str) -> int:
        files = {
            "lib.rs": "mod a;",
            "a/mod.rs": f"mod child; pub struct A; {parent}",
            "a/child.rs": f"pub fn f() {{}} {child}",
        }
        return check(tmp_path / "src", files).returncode

    assert status(parent="fn g() { child::f() }", child="") == 0
    assert status(parent="pub use child::f;", child="use super::A;") == 0
    assert status(parent="fn g() { child::f() }", child="use super::A;") == 1


def test_a_module_counts_together_with_its_subtree(tmp_path: Path) -> None:
    files = {**SIBLINGS, "a/mod.rs": "mod deep; pub struct A;", "a/deep.rs": "use crate::b::B;"}
    assert check(tmp_path / "src", files).returncode == 1


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("import package.b", 1),
        ("from package import b", 1),
        ("from package import B", 1),
        ("def f():\n    from .b import B", 1),
        ("import b  # from package import b", 0),
    ],
)
def test_python_imports(tmp_path: Path, source: str, status: int) -> None:
    files = {"__init__.py": "from package.b import B", "a.py": source, "b.py": "from . import a"}
    result = check(tmp_path / "package", files)
    assert result.returncode == status, result.stdout + result.stderr


def test_a_missing_path_is_an_error(tmp_path: Path) -> None:
    assert check(tmp_path / "missing", {}).returncode == 2

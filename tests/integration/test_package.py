"""The package as it is shipped: its wheel and its types."""

import ast
import collections
import shutil
import subprocess
import sys
import zipfile

from support import ROOT, run_python

TYPED = """
from typing import Any, assert_type

from xpcompile import wrap, xp_compile

@xp_compile
def bare(x: list[float], *, xp: Any = None) -> float:
    return sum(x)

@xp_compile(strict=True)
def with_options(x: int, scale: float = 1.0, *, xp: Any = None) -> str:
    return str(x * scale)

assert_type(bare([1.0]), float)
assert_type(with_options(1, scale=2.0), str)
assert_type(wrap(bare)([1.0]), float)
with_options("one")  # type: ignore[arg-type]
"""


def test_types_are_kept(tmp_path):
    (tmp_path / "user.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "-m", "user"]
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT}\n[mypy-torch.*,jax.*]\nfollow_imports = skip\n"
    )
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_wheel_is_complete(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "xpcompile", source / "xpcompile")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*command, "--wheel-dir", tmp_path, source], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    files = [*(ROOT / "xpcompile").rglob("*.py"), ROOT / "xpcompile" / "py.typed"]
    with zipfile.ZipFile(wheel) as archive:
        assert {path.relative_to(ROOT).as_posix() for path in files} <= set(archive.namelist())


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "xpcompile").rglob("*.py"))
    classes = (x for tree in trees for x in ast.walk(tree) if isinstance(x, ast.ClassDef))
    names = collections.Counter(x.name.lstrip("_") for x in classes)
    assert [name for name, count in names.items() if count > 1] == []


def test_the_dispatcher_and_a_trace_exist_without_torch():
    run_python("""
        import sys
        import xpcompile._core.dispatch.dispatcher, xpcompile._core.trace.trace
        assert "torch" not in sys.modules
    """)


def test_a_default_call_on_tensors_loads_no_extension():
    run_python("""
        import sys, torch, xpcompile
        from support import served, remove_timing
        remove_timing()
        served(lambda x: x.sin() + 1, torch.ones(3))
        loaded = {name for name in sys.modules if name.startswith("xpcompile._ext.")}
        assert loaded == {"xpcompile._ext.loader"} and "torch._dynamo" not in sys.modules, loaded
    """)

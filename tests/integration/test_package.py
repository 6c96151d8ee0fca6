"""The package as it is shipped: its wheel and its types."""

import shutil
import subprocess
import sys
import zipfile

from support import ROOT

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

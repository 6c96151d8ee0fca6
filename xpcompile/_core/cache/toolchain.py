"""What Inductor's kernels depend on besides the graph: the processor, compiler and environment."""

import functools
import hashlib
import itertools
import os
import platform
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from xpcompile._core.cache import inductor_cache
from xpcompile._core.util.interrupts import suppress

_CPU_FIELDS = ("vendor_id", "model name", "flags", "CPU implementer", "CPU part", "Features")
#: The prefixes of the environment variables that change what torch or a compiler builds.
_VARIABLES = (
    *("AOT_INDUCTOR_", "ATEN_", "INDUCTOR_", "TORCHDYNAMO_", "TORCHINDUCTOR_", "TRITON_"),
    *("TORCH_COMPILE", "TORCH_DYNAMO_", "TORCH_INDUCTOR_", "XPCOMPILE_SHORTCUTS"),
    *("COMPILER_PATH", "CPATH", "CPLUS_INCLUDE_PATH", "GCC_EXEC_PREFIX"),
    *("LD_RUN_PATH", "LIBRARY_PATH", "OMP_PREFIX"),
)
#: The suffixes of those among them that only set a folder or a speed, or that torch sets itself.
_HARMLESS = ("_DIR", "_COMPILE_THREADS", "_LIBDEVICE_PATH", "_PTXAS_PATH")


def digest(*parts: object) -> str:
    """Return a hash of the parts' text that can be in a file's name."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def processor() -> object:
    """Describe the exact processor that kernels are built for, as ``-march=native`` finds it."""
    return platform.machine(), _cpu_model()


@functools.cache
def _cpu_model() -> object:
    info = Path("/proc/cpuinfo")
    with info.open() if info.exists() else open(os.devnull) as lines:
        first = itertools.takewhile(str.strip, lines)
        return [line for line in first if line.startswith(_CPU_FIELDS)] or platform.node()


def variables(environ: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the environment variables that change the kernels."""
    names = (x for x in environ if x.startswith(_VARIABLES) and not x.endswith(_HARMLESS))
    return sorted((name, environ[name]) for name in names)


def compiler(environ: Mapping[str, str]) -> str:
    """Return a hash of the C++ compiler that Inductor would call, or "" if there is none.

    Its size and time stand for its version, since asking for that would start a process.
    """
    name = environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    with suppress(OSError):
        if path := shutil.which(name, path=environ.get("PATH")):
            status = os.stat(path)
            target = os.path.realpath(path, strict=True)  # It would swallow a `TimeoutError`.
            return digest(name, target, status.st_size, int(status.st_mtime))
    return ""


def cache_variables() -> dict[str, str]:
    """Return the environment that has Inductor and Triton use the private folder.

    Inductor's own keys leave out the processor and much of the toolchain, and machines may share
    a home folder. So each combination gets a folder of its own. Raises a `Failure`.
    """
    environ = os.environ.copy()
    folder = _machine_folder() / digest(variables(environ), compiler(environ))
    return {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TRITON_CACHE_DIR": str(folder / "triton")}


def header_folder() -> str:
    """Return the folder for precompiled headers, whose keys cover all but the processor."""
    return str(_machine_folder() / "headers")


def _machine_folder() -> Path:
    return inductor_cache.create() / digest(processor())

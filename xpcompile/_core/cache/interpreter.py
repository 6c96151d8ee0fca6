"""The command that starts the worker, in a Python that imports the same packages as this one."""

import functools
import os
import sys
import sysconfig
from pathlib import Path

from xpcompile._core.util.advice import TRY_FIRST
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._core.util.installation import torch_folder

_POSIX_FUNCTIONS = ("geteuid", "killpg", "register_at_fork", "setpriority")
_FLAGS = {"isolated": "-I", "ignore_environment": "-E", "no_site": "-S", "no_user_site": "-s"}
_PROGRAM = """
import sys
sys.path[:0] = sys.argv[1:]
from xpcompile._core.cache.worker import main
main()
"""


def require_support() -> None:
    """Raise a `Failure` if this process cannot have a worker, nor therefore a disk cache."""
    if not all(hasattr(os, name) for name in _POSIX_FUNCTIONS):
        raise Failure("the worker needs a POSIX system", TRY_FIRST, hint=Hint.OUTAGE)
    # The executable of a frozen application, or of a program that embeds Python, is that program.
    if getattr(sys, "frozen", False) or not _is_python(sys.executable):
        raise Failure(
            "the worker cannot be started without a Python executable", TRY_FIRST, hint=Hint.OUTAGE
        )


@functools.cache
def _is_python(executable: str | None) -> bool:
    return "python" in Path(os.path.realpath(executable or "/")).name.lower()


def command() -> list[str]:
    """Return the worker's command line."""
    flags = [flag for name, flag in _FLAGS.items() if getattr(sys.flags, name)]
    flags += ["-B"] * sys.dont_write_bytecode
    return [sys.executable, *flags, "-P", "-W", "ignore", "-c", _PROGRAM, *_import_path()]


def working_directory() -> str:
    """Return this process's working directory, or the root: torch fails in one that is gone."""
    try:
        return os.getcwd()
    except OSError:
        return "/"


def _import_path() -> list[str]:
    """Return `sys.path`, in an order in which none of the user's scripts can shadow a module."""
    here = working_directory()
    path = [os.path.normpath(os.path.join(here, x)) for x in sys.path if isinstance(x, str)]
    # A program may have taken these off the path again, and an editable install is never on it.
    homes = [str(Path(__file__).parents[3]), str(torch_folder().parent)]
    script = getattr(sys.modules.get("__main__"), "__file__", None) or "-c"
    scripts = {here, os.path.dirname(os.path.realpath(os.path.join(here, script)))}

    def rank(folder: str) -> int:
        if folder == sysconfig.get_path("stdlib") or folder.endswith("lib-dynload"):
            return 0
        return 2 if folder in scripts and folder not in homes else 1

    return sorted([*(x for x in homes if x not in path), *path], key=rank)

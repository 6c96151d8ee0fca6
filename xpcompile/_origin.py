"""Whose code something is, and where it stands."""

import functools
import inspect
import linecache
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any, NamedTuple

_OWN = os.path.dirname(__file__) + os.sep


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    return (_OWN, "<frozen", *(os.path.join(folder, "") for folder in folders))


def is_own_file(filename: str) -> bool:
    return filename.startswith(_OWN)


def is_library_file(filename: str) -> bool:
    """Whether a file belongs to Python or an installed package, rather than to the user."""
    return filename.startswith(_library_folders()) or f"{os.sep}site-packages{os.sep}" in filename


def is_library_scope(scope: Mapping[str, Any]) -> bool:
    """Whether the globals of a module are those of Python or of an installed package."""
    filename = scope.get("__file__")
    if isinstance(filename, str):
        return is_library_file(filename)
    name = scope.get("__name__")
    return name in sys.builtin_module_names or (
        isinstance(name, str) and "." in name and is_library_module(name.rpartition(".")[0])
    )


def is_library_module(name: str | None) -> bool:
    module = sys.modules.get(name or "builtins")
    return module is not None and is_library_scope(vars(module))


class Location(NamedTuple):
    filename: str
    line: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.filename, self.line).strip()


def stack_of(frame: FrameType | None, stop: FrameType | None = None) -> list[Location]:
    """The frames from `stop` (excluded) in to `frame`, outermost first."""
    stack = []
    while frame is not None and frame is not stop:
        stack.append(Location(frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return stack[::-1]


def innermost_of_user(stack: Iterable[Location]) -> Location | None:
    """The last of the user's own lines in a stack, preferring one whose source can be shown."""
    theirs = [place for place in stack if not is_library_file(place.filename)]
    return next(
        (place for place in reversed(theirs) if place.source), theirs[-1] if theirs else None
    )


def definition_of(fn: Any) -> Location | None:
    while isinstance(fn, functools.partial):
        fn = fn.func
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return Location(code.co_filename, code.co_firstlineno) if code else None


def name_of(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__qualname__", None) or getattr(fn, "__name__", type(fn).__qualname__)
    return str(name).rpartition("<locals>.")[2]


def caller_level() -> int:
    """The ``stacklevel`` that makes a warning of the calling function point outside xpcompile."""
    level = 1
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_own_file(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    return level

"""Says where things come from: the location and name of code, and the module of a global."""

import functools
import inspect
import linecache
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from xpcompile._core.util.ownership import is_own_file, is_users_file


class Overlay(dict[str, Any]):
    """A copy of a module's globals, which a function runs with in their place."""

    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__(original)
        self.original = true_globals(original)


def true_globals(scope: dict[str, Any]) -> dict[str, Any]:
    """Return the module's own globals, if `scope` is an `Overlay` of them."""
    return scope.original if isinstance(scope, Overlay) else scope


@dataclass(frozen=True)
class Global:
    """A global variable of some module."""

    name: str
    scope_id: int
    scope: Mapping[str, object] = field(compare=False, repr=False)

    @classmethod
    def of(cls, scope: Mapping[str, object], name: str) -> "Global":
        return cls(name, id(scope), scope)

    def get(self) -> object:
        return self.scope.get(self.name)


class Location(NamedTuple):
    """A line of a source file."""

    filename: str
    line: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.filename, self.line).strip()

    @property
    def quoted(self) -> str:
        """The location, followed by the text of its line if that is available."""
        return f"{self}: {self.source}" if self.source else str(self)


def location_in(frame: FrameType, line: int | None) -> Location:
    """Return a line of a frame. Some instructions have none, as at the end of a ``try``."""
    return Location(frame.f_code.co_filename, line or frame.f_code.co_firstlineno)


def stack_of(frame: FrameType | None, stop: FrameType | None = None) -> list[Location]:
    """Return the locations from `stop` (excluded) to `frame`, outermost first."""
    stack = []
    while frame is not None and frame is not stop:
        stack.append(location_in(frame, frame.f_lineno))
        frame = frame.f_back
    return stack[::-1]


def places_in(error: BaseException) -> list[Location]:
    """Return the locations in an exception's traceback, outermost first."""
    return [location_in(*step) for step in traceback.walk_tb(error.__traceback__)]


def innermost_of_user(stack: Iterable[Location]) -> Location | None:
    """Return the last of the user's own lines in a stack, preferring one that has its source."""
    theirs = [place for place in stack if is_users_file(place.filename)]
    last = theirs[-1] if theirs else None
    return next((place for place in reversed(theirs) if place.source), last)


def code_of(fn: Callable[..., object]) -> CodeType | None:
    """Return the code behind partials and decorators, or ``None`` if it is not Python."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return code if isinstance(code, CodeType) else None


def definition_of(fn: Callable[..., object]) -> Location | None:
    code = code_of(fn)
    return Location(code.co_filename, code.co_firstlineno) if code else None


def name_of(fn: object) -> str:
    """Return the name by which messages refer to a callable."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__qualname__", None) or getattr(fn, "__name__", type(fn).__qualname__)
    return str(name).rpartition("<locals>.")[2]


def caller_level() -> int:
    """Return the ``stacklevel`` that makes the caller's warning point outside xpcompile."""
    level = 1
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_own_file(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    return level

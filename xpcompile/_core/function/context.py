"""The state that the calls in progress in this thread or task pass to the code under them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from xpcompile._core.util.aliases import Namespace
from xpcompile._core.util.cleanup import Cleanup

if TYPE_CHECKING:
    from xpcompile._core.control.engine import Engine


@dataclass
class Replay:
    """Tells a plain run which callbacks to skip, since an abandoned graph has delivered them.

    So none happens twice. If a callback's `error` has ended the graph, the last skipped one raises
    it.
    """

    delivered: int = 0
    error: BaseException | None = None
    #: Whether to skip every callback, since the user has not asked for this run.
    silent: bool = False
    #: False if the run is on made-up values, about which a check has nothing to say.
    checks: bool = True

    def skips(self) -> bool:
        """Return whether to skip the next callback, and count it."""
        if self.silent or self.delivered == 0:
            return self.silent
        self.delivered -= 1
        if self.delivered == 0 and self.error is not None:
            raise self.error
        return True


class Context(NamedTuple):
    """The value of `CURRENT`."""

    #: What `xpcompile.mode` has set, if anything.
    mode: str | None = None
    #: The namespace of the decorated call that is running plain.
    xp: Namespace = None
    #: The engine that is tracing.
    engine: "Engine | None" = None
    replay: Replay | None = None
    #: How the graph that is running reaches Python. The library that runs it gives it a type.
    link: object = None


DEFAULT = Context()
CURRENT: ContextVar[Context] = ContextVar("xpcompile", default=DEFAULT)


@contextmanager
def changed(**fields: Any) -> Iterator[None]:
    """Replace fields of the current context for the length of a ``with`` block."""
    outer = CURRENT.get()
    with Cleanup(CURRENT.set, outer):
        CURRENT.set(outer._replace(**fields))
        yield


@contextmanager
def in_mode(mode: str) -> Iterator[None]:
    """Set the mode for a block of the user's, which may be suspended, unlike one of `changed`."""
    outer = CURRENT.get()
    try:
        CURRENT.set(outer._replace(mode=mode))
        yield
    finally:
        CURRENT.set(outer)


def is_silent() -> bool:
    """Return whether this run is xpcompile's own, so that its callbacks are skipped."""
    replay = CURRENT.get().replay
    return replay is not None and replay.silent


def under_dynamo() -> bool:
    """Return whether Dynamo is reading the caller. Ask this first: it cannot read `CURRENT`."""
    compiler = sys.modules.get("torch.compiler")
    try:
        return compiler is not None and compiler.is_dynamo_compiling()
    except AttributeError:  # Another thread is halfway through importing torch.
        return False

"""What the calls in progress in this thread or task have set up for the code under them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from xpcompile._core.util.aliases import Namespace

if TYPE_CHECKING:
    from xpcompile._core.control.engine import Engine


@dataclass
class Replay:
    """The callbacks that an abandoned run of a graph has delivered already.

    The plain run that takes over passes these in silence, so that none happens twice, and raises
    `error` from the last of them if that is what ended the graph.
    """

    delivered: int = 0
    error: BaseException | None = None
    #: The run is not one that the user asked for, so no callback is meant.
    silent: bool = False
    #: False if the run is on made-up values, about which a check has nothing to say.
    checks: bool = True

    def skips(self) -> bool:
        if self.silent or self.delivered == 0:
            return self.silent
        self.delivered -= 1
        if self.delivered == 0 and self.error is not None:
            raise self.error
        return True


class Context(NamedTuple):
    mode: str | None = None
    #: The namespace of the decorated call that is running plain.
    xp: Namespace = None
    #: The engine that is tracing or recording.
    engine: "Engine | None" = None
    replay: Replay | None = None
    #: How the graph that is running reaches Python. The library that runs it gives it a type.
    link: object = None


DEFAULT = Context()
CURRENT: ContextVar[Context] = ContextVar("xpcompile", default=DEFAULT)


@contextmanager
def changed(**fields: Any) -> Iterator[None]:
    token = CURRENT.set(CURRENT.get()._replace(**fields))
    try:
        yield
    finally:
        CURRENT.reset(token)


def is_silent() -> bool:
    replay = CURRENT.get().replay
    return replay is not None and replay.silent


def under_dynamo() -> bool:
    """Whether Dynamo is reading the caller. Ask this first: it cannot read a context variable."""
    compiler = sys.modules.get("torch.compiler")
    try:
        return compiler is not None and compiler.is_dynamo_compiling()
    except AttributeError:  # Another thread is halfway through importing torch.
        return False

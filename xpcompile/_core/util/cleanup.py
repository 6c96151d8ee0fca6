"""Undoes changes to the state of the process, wherever an interrupt strikes.

A ``with`` or ``finally`` is not enough: Ctrl-C or a timeout can skip it or cut it short, and is
likely to while a profile hook slows it down. So pending cleanups are kept on a stack, and each
block also runs those that inner blocks have left.
"""

import contextlib
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from types import GeneratorType

_PENDING: ContextVar[tuple["Cleanup", ...]] = ContextVar("xpcompile cleanups", default=())


class Cleanup:
    """Calls ``undo(*args)`` when its block ends. Make the change inside the block.

    `undo` has to work on a change that is half made or half undone. Blocks have to be nested, so
    none may stay open across a ``yield`` or ``await`` of the user's.
    """

    def __init__(self, undo: Callable[..., object], *args: object) -> None:
        self._undo, self._args = undo, args

    def __enter__(self) -> None:
        _PENDING.set((*_PENDING.get(), self))

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if error is not None:
            _close_abandoned(error)
        while self in (pending := _PENDING.get()):
            # The garbage collector may close an abandoned generator under an unrelated block.
            last = self if kind is GeneratorExit else pending[-1]
            rest = tuple(x for x in pending if x is not last)
            _PENDING.set(pending if last is self else rest)  # Each gets one more try, if it fails.
            last._undo(*last._args)
            _PENDING.set(rest)


def _close_abandoned(error: BaseException) -> None:
    """Finish each ``contextmanager`` that `error` has hit between its block and its generator.

    Python would do so only once the traceback is dropped, and torch's would then bring back the
    modes of a trace that has ended.
    """
    for raised_in, _ in traceback.walk_tb(error.__traceback__):
        for frame in (raised_in, raised_in.f_back):  # A traceback may leave out a hook's caller.
            if frame is not None and frame.f_globals is vars(contextlib):
                generator = getattr(frame.f_locals.get("self"), "gen", None)
                if type(generator) is GeneratorType and generator.gi_suspended:
                    generator.close()

"""Reads ``numpy.errstate``, which decides the floating-point errors that a graph may let pass."""

import contextvars
import functools

import numpy as np

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import Guard


def ignored_errors() -> str:
    """Return the floating-point errors that ``numpy.errstate`` silences, underflow aside."""
    return " ".join(x for x, action in np.geterr().items() if action == "ignore" and x != "under")


def _error_settings() -> "contextvars.ContextVar[object]":
    """Return the variable to which NumPy gives a new value for each change of ``errstate``."""
    # It is private, but it is the only one that `seterr` sets in an empty context.
    empty = contextvars.Context()
    empty.run(np.seterr, all="ignore")
    (variable,) = empty
    return variable


@functools.lru_cache(16)
def _ignored_under(present_settings: object) -> str | None:
    """Return the errors that are ignored, or ``None`` if more is asked than a graph can do.

    That is to raise, or to see underflow. The argument is only the key of the cache.
    """
    actions = np.geterr()
    is_strict = actions["under"] != "ignore" or not {"ignore", "warn"}.issuperset(actions.values())
    return None if is_strict else ignored_errors()


_settings = _error_settings().get


def same_errstate() -> Guard:
    """Return the guard that ``errstate`` is as it is now."""
    ignored = ex.call(_ignored_under, ex.call(_settings))
    return Guard("numpy.errstate", (ex.equal(ignored, _ignored_under(_settings())),))


def has_strict_errstate() -> bool:
    """Return whether ``errstate`` heeds underflow, or does more than warn of any error."""
    return _ignored_under(_settings()) is None

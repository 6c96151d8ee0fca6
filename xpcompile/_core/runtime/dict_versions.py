"""A shortcut for the guards on libraries, which hardly ever fail."""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import MISS, Guard, LibraryGuard, guarded_function

#: Takes some dicts, and returns a value that differs once any of them has changed.
Stamp: TypeAlias = Callable[[tuple[dict[Any, Any], ...]], object]
#: Python 3.13.0 does not report that an object's attribute has changed its dict (CPython's 125608).
_REPORTS_ALL_CHANGES = sys.version_info[:3] != (3, 13, 0)


def by_versions(libraries: tuple[LibraryGuard, ...], stamp: Stamp) -> tuple[LibraryGuard, ...]:
    """Skip the guards on dicts for as long as none of those dicts has changed."""
    on_dicts, scope = [x for x in libraries if x.scope is not None], ex.Scope()
    if not on_dicts or not _REPORTS_ALL_CHANGES:
        return libraries
    check = scope.define(guarded_function((x.guard for x in on_dicts), ["return None"], scope))
    dicts = tuple({id(x): x for _, x in libraries if x is not None}.values())
    checked: object = None

    def hold() -> bool:
        nonlocal checked
        if (versions := stamp(dicts)) != checked and check((), {}) is MISS:
            return False
        checked = versions
        return True

    combined = LibraryGuard(Guard("a library", (ex.call(hold),)), None)
    return combined, *(x for x in libraries if x.scope is None)

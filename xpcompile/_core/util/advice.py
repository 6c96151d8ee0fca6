"""What to tell the user to do about a failure."""

import linecache
import os
import sys
from collections.abc import Sequence

from xpcompile._core.util.origin import Location, innermost_of_user
from xpcompile._core.util.ownership import library_in

WHILE = "Write the loop with xpcompile.while_loop(cond_fn, body_fn, init)."
CHECK = "Write `if ...: raise` as xpcompile.check(ok, message, error)."
BRANCH = "Write the branch with xpcompile.cond(pred, true_fn, false_fn) or xp.where."
CALLBACK = "Move it out of the function, or do it in xpcompile.callback(fn, *args)."
KEEP_ARRAY = "Keep the value as an array, or hand it to xpcompile.callback(fn, *args)."
USE_XP = "Use the functions of xp, not those of NumPy."
FIRST = 'Only when="first" may compile that: a call that waits has Dynamo as a last resort.'
EXPLAIN = "xpcompile.explain(fn, *args) tells more."


class ForCaller(str):
    """Advice that can be followed without editing the code that has caused the failure."""


TRY_FIRST = ForCaller('With when="first" it is compiled in this process instead.')


def for_control_flow(stack: Sequence[Location]) -> str:
    """Return advice for the user's innermost line, which needs the value of an array in Python."""
    place = innermost_of_user(stack)
    if place is None:
        return ""
    line = place.source
    both = f"{line} {linecache.getline(place.filename, place.line + 1).strip()}"
    if line.startswith("while") or (line.startswith(("if", "elif")) and " break" in both):
        return WHILE
    if line.startswith("assert") or (line.startswith(("if", "elif")) and " raise " in both):
        return CHECK
    if line.startswith("for ") and "range(" in line:
        return "Write the loop with xpcompile.fori_loop(lo, hi, body_fn, init)."
    return BRANCH if line.startswith(("if", "elif")) or " if " in line else ""


def fitted(remedy: str, stack: Sequence[Location], *, has_switches: bool) -> str:
    """Return `remedy`, or other advice if array API support is off or a library is to blame."""
    if isinstance(remedy, ForCaller):
        return remedy
    packages = [library_in(place.filename) for place in stack]
    if not has_switches:
        return _for_whoever_can_follow(remedy, packages)
    if switches := switches_to_set(packages):
        return switches
    # The ufuncs of SciPy are written in C, and so are in no stack.
    may_be_ufunc = remedy.startswith(USE_XP) and "scipy.special" in sys.modules
    if may_be_ufunc and (switches := switches_to_set(["scipy"])):
        return f"{_for_whoever_can_follow(remedy, packages)} For scipy.special: {switches}"
    return _for_whoever_can_follow(remedy, packages)


def _for_whoever_can_follow(remedy: str, packages: Sequence[str | None]) -> str:
    """Return `remedy` if the failure is in the user's own code, or else point at the library."""
    # What happens inside Python or an array library is the doing of whoever has called them.
    packages = [x for x in packages if x not in ("jax", "numpy", "torch", *sys.stdlib_module_names)]
    if None not in packages:
        return "That is the library's own doing. Call it without wrap to avoid this warning."
    if packages[-1] is not None:
        return f"That happens inside {packages[-1]}. Make that call outside the compiled function."
    return remedy


def switches_to_set(packages: Sequence[str | None] = ("sklearn",)) -> str:
    """Return how to turn on the array API support of `packages`, or ``""`` if it is on."""
    steps = []
    sklearn = sys.modules.get("sklearn") if "sklearn" in packages else None
    override = sys.modules.get("scipy._lib._array_api_override")
    scipy_is_on = getattr(override, "SCIPY_ARRAY_API", os.environ.get("SCIPY_ARRAY_API"))
    if (sklearn is not None or "scipy" in packages) and not scipy_is_on:
        steps.append("Set the environment variable SCIPY_ARRAY_API=1 before importing SciPy.")
    if sklearn is not None and not sklearn.get_config().get("array_api_dispatch"):
        steps.append("Call sklearn.set_config(array_api_dispatch=True).")
    return " ".join(steps)

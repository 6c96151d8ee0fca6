"""What to write in place of Python control flow that depends on an array."""

import linecache
from collections.abc import Sequence

from xpcompile._core.origin import Location, innermost_of_user

WHILE = "Write the loop with xpcompile.while_loop(cond_fn, body_fn, init)."
CHECK = "Write `if ...: raise` as xpcompile.check(ok, message, error)."
BRANCH = "Write the branch with xpcompile.cond(pred, true_fn, false_fn) or xp.where."
CALLBACK = "Move it out of the function, or do it in xpcompile.callback(fn, *args)."
KEEP_ARRAY = "Keep the value as an array, or hand it to xpcompile.callback(fn, *args)."


def for_control_flow(stack: Sequence[Location]) -> str:
    """Advice for the user's innermost line, which needs the value of an array in Python."""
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

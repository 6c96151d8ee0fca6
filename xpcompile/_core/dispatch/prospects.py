"""What the bytecode of a function says about how it is best traced."""

import inspect
import itertools
import sys
from collections.abc import Mapping
from types import CodeType, FunctionType
from typing import NamedTuple

from xpcompile._core.function.arguments import has_elements
from xpcompile._core.function.budget import Meter
from xpcompile._core.state import effects
from xpcompile._core.state.walk import PythonState
from xpcompile._core.util import bytecode, interrupts
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.ownership import users_function, with_nested

#: The search stops after this many seconds, and goes by the code that it has found.
_SECONDS = 0.02


class Prospects(NamedTuple):
    """What is known about a function before it has run."""

    #: Whether the function has control flow that could be rewritten, if that is called for.
    is_rewritable: bool
    #: Whether it, or a function of the user's that it can reach, has a loop that counts or tests.
    may_loop: bool
    #: Whether one of those names ``torch.while_loop`` or ``torch.cond``.
    uses_torch_control_flow: bool
    #: Whether one of those names ``callback``.
    may_call_back: bool


def prospects_of(fn: object) -> Prospects:
    """Inspect the bytecode of a function, and of the user's other functions that it can reach."""
    meter = Meter(_SECONDS)
    state = PythonState(
        is_array=has_elements, follows_libraries=True, makes_guards=False, meter=meter
    )
    with meter.calling(), interrupts.suppress(Exception):
        state.add_function(fn)
    with interrupts.suppress(Failure):
        return _prospects_in(fn, state.user_codes() if users_function(fn) else {})
    # The trace will report what is wrong.
    return Prospects(users_function(fn) is not None, False, False, False)


def _prospects_in(fn: object, own: Mapping[CodeType, dict[str, object]]) -> Prospects:
    codes = [inner for code in own for inner in with_nested(code)]

    # A library's loops are not rewritten, but its calls of torch's control flow have rules too.
    inner = inspect.unwrap(fn) if type(fn) is FunctionType else None
    scopes = own or ({inner.__code__: inner.__globals__} if type(inner) is FunctionType else {})
    uses_torch = any(itertools.starmap(_uses_torch_control_flow, scopes.items()))
    return Prospects(
        is_rewritable=users_function(fn) is not None or uses_torch,
        may_loop=uses_torch or any(map(bytecode.has_while_or_range, codes)),
        uses_torch_control_flow=uses_torch,
        may_call_back=any(bytecode.loads(code, "callback") for code in codes),
    )


def _uses_torch_control_flow(code: CodeType, scope: dict[str, object]) -> bool:
    torch = getattr(sys.modules.get("torch"), "__dict__", {})
    functions = [torch[name] for name in ("while_loop", "cond") if name in torch]
    named = (effects.resolved(path, scope) for path, _ in bytecode.uses_of_globals(code))
    return bool(functions) and any(x is fn for x in named for fn in functions)

"""The table of rules.

A rule gets the arguments of NumPy's function. It returns a tensor with the right values and shape,
or a `Kernel`, and raises for arguments that it does not cover. It need not mind the dtype of the
result, its layout, or whether that is a copy.
"""

from collections.abc import Callable
from typing import TypeVar

from xpcompile._core.util.aliases import Function

F = TypeVar("F", bound=Function)

RULES: dict[Function, Function] = {}


def primitive(*functions: Function) -> Callable[[F], F]:
    """Add the rule for some of the `primitives`."""

    def add(rule: F) -> F:
        RULES.update(dict.fromkeys(functions, rule))
        return rule

    return add

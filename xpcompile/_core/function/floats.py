"""Finds the floats in the user's globals that change, and so count as a call's numbers."""

from collections.abc import Hashable, Iterable

from xpcompile._core.function.arguments import signature_of
from xpcompile._core.function.numbers import FLOAT_TYPES, MAX_NUMBERS
from xpcompile._core.util.origin import Global


class GlobalFloats:
    """The globals in which the traces of one function have found a float."""

    def __init__(self) -> None:
        self._first: dict[Global, Hashable] = {}
        self._changing: dict[Global, None] = {}

    def add(self, variables: Iterable[Global]) -> None:
        """Note the globals that a trace has read, and keep the first value of each."""
        self._first = {x: _signature(x) for x in variables} | self._first

    def changed(self) -> Hashable:
        """Return the floats that are not as they were first, as a part of a call's signature."""
        found = []
        for variable, first in self._first.items():
            if (now := _signature(variable)) not in (None, first):
                if len(self._changing) < MAX_NUMBERS:
                    self._changing[variable] = None
                found.append((variable, now))
        return tuple(found)

    def changing(self) -> dict[Global, object]:
        """Return the present float of each global that `changed` has ever found."""
        values = {variable: variable.get() for variable in list(self._changing)}
        return {variable: x for variable, x in values.items() if type(x) in FLOAT_TYPES}


def _signature(variable: Global) -> Hashable:
    value = variable.get()
    return signature_of(value) if type(value) in FLOAT_TYPES else None

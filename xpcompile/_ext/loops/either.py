"""The values for a variable whose kind depends on the data, and for one that is unset.

Where two paths leave different kinds of value, such as ``None`` and an array, the merged variable
is an `Either`: all of them, and a data-dependent number that says which one counts.
"""

import operator
from collections.abc import Callable
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from xpcompile._core.state.facts import Fact
from xpcompile._core.state.values import Conditions, Placeholder, Values
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.errors import Failure
from xpcompile._ext.dynamic.proxies import BINARY, value_of
from xpcompile._ext.loops.stage import Refusal

#: Stands for the value of a variable that is not assigned.
UNSET: Any = type("Unset", (), {})()


class Either(Placeholder):
    """One of several `options`: the one whose key is the data-dependent `tag`.

    `split` calls a function on each option, and merges the results.
    """

    def __init__(self, tag: Any, options: dict[int, Any], split: Function) -> None:
        self._xpc = Alternatives(tag, options, split)

    def _guard(self, fact: Fact, state: Values) -> Conditions:
        for option in (self._xpc.tag, *options_of(self)):
            state.add_child(fact, fact.variable, option, fact.label)
        return ()  # It never outlives a trace.

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._xpc.split(self, operator.attrgetter(name))


class Alternatives(NamedTuple):
    """The state of an `Either`, which is kept apart since that forwards its attributes."""

    tag: Any
    by_key: dict[int, Any]
    split: Function


def options_of(value: object) -> list[Any]:
    """Return the options of an `Either`, or any other value as its only option."""
    return list(value._xpc.by_key.values()) if type(value) is Either else [value]


def narrowed(either: Either, keep: Callable[[object], bool]) -> Any:
    """Return `either` with only the options to `keep`, for a path that rules the others out."""
    tag, by_key, split = either._xpc
    kept = {key: x for key, x in by_key.items() if keep(x)}
    return Either(tag, kept, split) if len(kept) > 1 else next(iter(kept.values()))


def _add_methods() -> None:
    def forwarding(fn: Function) -> Function:
        return lambda self, *rest: self._xpc.split(self, lambda x: fn(x, *rest))

    def refusing(self: Either, *rest: object) -> None:
        kinds = " and ".join(sorted({x.__class__.__name__ for x in options_of(self)}))
        raise Refusal(Failure(f"the data decides between {kinds}, where Python needs one"))

    def in_place(name: str) -> Function:
        def method(self: Either, other: object) -> object:
            mutable = (x for x in options_of(self) if hasattr(x.__class__, f"__i{name}__"))
            if not all(hasattr(x, "shape") for x in mutable):  # A branch may change only arrays.
                refusing(self)
            return forwarding(getattr(operator, f"__i{name}__"))(self, other)

        return method

    for name in (*BINARY, "matmul"):
        fn = getattr(operator, f"__{name}__")
        setattr(Either, f"__{name}__", forwarding(fn))
        if hasattr(np.ndarray, f"__r{name}__"):
            setattr(Either, f"__r{name}__", forwarding(lambda x, y, fn=fn: fn(y, x)))
    for name in ("neg", "pos", "abs", "invert", "getitem"):
        setattr(Either, f"__{name}__", forwarding(getattr(operator, f"__{name}__")))
    for name in (x for x in BINARY if hasattr(np.ndarray, f"__i{x}__")):
        setattr(Either, f"__i{name}__", in_place(name))
    for name in "bool contains float format hash index iter len repr str".split():
        setattr(Either, f"__{name}__", refusing)


_add_methods()


def current_option(value: Any) -> Any:
    """Return the option of an `Either` that the call at hand has, or else `value` itself."""
    if type(value) is not Either:
        return value
    return value._xpc.by_key.get(value_of(value._xpc.tag), UNSET)


def read_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


def write_cell(cell: CellType, value: object) -> None:
    if value is UNSET:
        del cell.cell_contents
    else:
        cell.cell_contents = value

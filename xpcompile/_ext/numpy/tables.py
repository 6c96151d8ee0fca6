"""Lets a table, a pandas Series or DataFrame, stand for an array if a call only converts it.

Pandas' own arithmetic aligns labels and skips NaN, so a call that uses any of that runs plain.
Pandas is never imported here: a program that has a table has done that.
"""

import sys
from types import CodeType, FrameType
from typing import Any

import numpy as np

from xpcompile._core.function.budget import Meter
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import Guard
from xpcompile._core.state.facts import Fact
from xpcompile._core.state.paths import BranchLog
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.aliases import Array
from xpcompile._core.util.containers import walk
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.origin import stack_of

#: The methods and properties that convert a table, or tell only what is guarded. The last three
#: are how libraries find out what they have been given.
_HARMLESS = frozenset(
    "__array__ __len__ dtype dtypes name ndim shape size to_numpy values "
    "__get__ __getattr__ iloc".split()
)
_INDEXING = "__getitem__", "__setitem__"
_REMEDY = ForCaller("Pass its .to_numpy() if the labels do not matter.")


def is_table(value: object) -> bool:
    name, pandas = type(value).__name__, sys.modules.get("pandas")
    return name in ("Series", "DataFrame") and type(value) is getattr(pandas, name, None)


def table_as_array(table: Any) -> Array | None:
    """Return a table as an array, or ``None`` unless all its columns hold NumPy's own numbers."""
    if not all(isinstance(x, np.dtype) and x.kind in "biufc" for x in _dtypes(table)):
        return None
    array = np.asarray(table)
    return None if array.dtype.hasobject else array


def _dtypes(table: Any) -> list[object]:
    return [table.dtype] if table.ndim == 1 else table.dtypes.tolist()


def _headings(table: Any) -> list[object]:
    return [table.name] if table.ndim == 1 else table.columns.tolist()


class TableAccessLog(BranchLog):
    """A branch log that also sees what a call does with the `tables` among its arguments."""

    def __init__(self, meter: Meter, tables: list[Any]) -> None:
        super().__init__(meter)
        self._tables = {id(part) for x in tables for part in (x, x.index)}
        self._has_read_name = self._has_converted = False
        #: The failure for the first use of a table that is more than a conversion.
        self._use: Failure | None = None

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        if _package(frame) == "pandas" and _package(frame.f_back) != "pandas":
            self._on_entering_pandas(frame)
        tracer = super()._on_call(frame, event, arg)
        # To read `index` runs no Python, and a tensor has a method of that name.
        if tracer and "index" in _words_in(frame.f_code) and self._use is None:
            self._use = Failure("it may look at pandas' labels", _REMEDY, stack_of(frame))
        return tracer

    def _on_entering_pandas(self, frame: FrameType) -> None:
        name, variables = frame.f_code.co_name, frame.f_locals
        is_on_table = not self._tables.isdisjoint(map(id, walk(list(variables.values()))))
        if name == "__getattr__" and is_on_table:  # It finds columns and rows by their labels.
            wanted, table = variables["name"], variables["self"]
            is_harmless = wanted.startswith("_") or wanted not in table.keys()  # noqa: SIM118
        elif name == "__iter__" and is_on_table:
            is_harmless = frame.f_back is not None and frame.f_back.f_code is np.iterable.__code__
        else:
            is_harmless = name in _HARMLESS if is_on_table else name not in _INDEXING
        self._has_read_name |= is_on_table and name == "name"
        self._has_converted |= is_on_table and name in ("__array__", "to_numpy", "values")
        if not is_harmless and self._use is None:
            cause = "it computes with pandas, whose rules are not those of arrays"
            self._use = Failure(cause, _REMEDY, stack_of(frame.f_back or frame))

    def failure(self) -> Failure | None:
        """Return why the finished call's tables cannot stand for arrays, or ``None`` if they can.

        Under a debugger or a coverage tool nothing has been seen, which is a failure too.
        """
        if self._use is not None or self._has_converted:
            return self._use
        return Failure("it is not seen to convert its pandas object to an array", _REMEDY)

    def guard(self, fact: Fact, table: Any) -> Guard:
        """Return a guard on what the call may have seen of a table that its array does not show."""
        aspects = [_dtypes, *([_headings] if table.ndim == 2 or self._has_read_name else [])]
        conditions = (ex.equal(ex.call(x, fact.variable), x(table)) for x in aspects)
        return Guard(fact.label, tuple(conditions))


def _words_in(code: CodeType) -> tuple[object, ...]:
    return *code.co_names, *(x for x in code.co_consts if type(x) is str)


def _package(frame: FrameType | None) -> str:
    return str(frame and frame.f_globals.get("__name__")).partition(".")[0]

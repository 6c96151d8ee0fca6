"""`wait` and `report`, which concern every compiled function in the process."""

import html
from dataclasses import dataclass

from xpcompile._api.function import FUNCTIONS, RETIRED
from xpcompile._core.dispatch.deferral import forget_throwaways
from xpcompile._core.function import pending
from xpcompile._core.function.budget import BUDGET
from xpcompile._core.function.stats import Stats

_HEADER = ("function", "calls", "compiled", "compiles", "compile time", "time saved", "plain calls")


def wait(timeout: float | None = None) -> bool:
    """Block until no compile is pending, or for `timeout` seconds. Return whether none is.

    A graph serves calls once it has passed validation, which takes a few more calls.

    Examples
    --------
    >>> import xpcompile
    >>> xpcompile.wait()
    True
    """
    dispatchers = [
        dispatcher for function in list(FUNCTIONS) for dispatcher in function.dispatchers()
    ]
    for dispatcher in dispatchers:
        dispatcher.start_waiting()
    if not pending.wait(timeout):
        return False
    if timeout != 0:  # A program that only polls has not agreed to spend time on warm-up.
        for dispatcher in dispatchers:
            dispatcher.finish_waiting()
        BUDGET.refill()
        forget_throwaways()
    return True


@dataclass(frozen=True)
class Overview:
    """The result of `report`. Print it, or let a notebook show it."""

    #: The last cell of a row may have several lines.
    _rows: tuple[tuple[str, ...], ...]

    def __str__(self) -> str:
        table = (_HEADER, *self._rows)
        first, *widths, _ = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = []
        for name, *figures, reasons in table:
            cells = "  ".join([name.ljust(first), *map(str.rjust, figures, widths), ""])
            lines.append((cells + reasons.replace("\n", "\n" + " " * len(cells))).rstrip())
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def row(tag: str, cells: tuple[str, ...]) -> str:
            start = f'<{tag} style="text-align: left; white-space: pre-wrap">'
            return f"<tr>{''.join(f'{start}{html.escape(x)}</{tag}>' for x in cells)}</tr>"

        return f"<table>{row('th', _HEADER)}{''.join(row('td', x) for x in self._rows)}</table>"


def report() -> Overview:
    """Return one table of the `stats` of every function that has been called, the busiest first.

    Examples
    --------
    >>> import numpy as np, xpcompile
    >>> double = xpcompile.xp_compile(lambda x: 2 * x)
    >>> _ = double(np.ones(3))
    >>> "1: its array library has no compiler" in str(xpcompile.report())
    True
    """
    all_stats = {function.stats for function in list(FUNCTIONS)}.union(RETIRED.copy())
    named = [(running.name, running.snapshot()) for running in all_stats]
    named.sort(key=lambda pair: (-pair[1].calls, pair[0]))
    return Overview(tuple((name, *_cells(stats)) for name, stats in named if stats.calls))


def _cells(stats: Stats) -> tuple[str, ...]:
    counts = (f"{count:,}" for count in (stats.calls, stats.compiled_calls, stats.compiles))
    times = (f"{seconds:z.2f} s" for seconds in (stats.compile_time, stats.time_saved))
    reasons = "\n".join(f"{count:,}: {cause}" for cause, count in stats.plain_calls.items())
    return *counts, *times, reasons

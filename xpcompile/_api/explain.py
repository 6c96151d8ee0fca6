"""`explain`: compiles a call apart from the function's own graphs, and reports what happened."""

import copy
import html
import inspect
import sys
import textwrap
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from xpcompile._api.decorator import compiled_function_of, unbind, undecorated
from xpcompile._api.function import CompiledFunction
from xpcompile._core.function import context, reasons
from xpcompile._core.function.arguments import arrays_in
from xpcompile._core.function.options import IMPLIED, Options
from xpcompile._core.function.resolver import library_of
from xpcompile._core.util import containers, interrupts
from xpcompile._core.util.advice import EXPLAIN
from xpcompile._core.util.aliases import Args, Array, Function, Kwargs
from xpcompile._core.util.errors import CompileError, Failure, Hint

#: A function is whole by its third call with a signature, and gets one more.
_MAX_CALLS = 4

_READ_BY_DYNAMO = "Dynamo reads it as a last resort, since the tracer fails because"
_LAST_RESORT = 'Only when="first" compiles it, with Dynamo. By default it runs plain because'


@dataclass(frozen=True)
class Report:
    """The result of `explain`. Print it, or let a notebook show it."""

    #: Whether a warm call runs one graph, and none of the function's Python.
    whole: bool
    #: ``"trace"``, ``"dynamo"``, ``"jax.jit"`` or ``"plain"``.
    route: str
    _headline: str
    _rows: tuple[tuple[str, str], ...]
    #: The graph as source code. On the route ``"trace"``, with its prologue and epilogue.
    graph: str = ""

    def __str__(self) -> str:
        lines = [self._headline]
        for label, text in self._rows:
            lines.append(f"  {label:<11}" + textwrap.indent(text, " " * 13).lstrip())
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr><th>{html.escape(label)}</th>"
            f'<td style="text-align: left; white-space: pre-wrap">{html.escape(text)}</td></tr>'
            for label, text in self._rows
        )
        page = f"<p><b>{html.escape(self._headline)}</b></p><table>{rows}</table>"
        if self.graph:
            source = f"<pre>{html.escape(self.graph)}</pre>"
            page += f"<details><summary>The whole graph</summary>{source}</details>"
        return page


def explain(fn: Function, /, *args: object, **kwargs: object) -> Report:
    """Say whether ``fn(*args, **kwargs)`` compiles whole, and if not, why and what to change.

    `fn` need not be decorated. It is called a few times with its callbacks silenced, on copies of
    the arguments that can be copied, and its own graphs and statistics are left alone. What it
    changes in a global or an enclosing variable does change.

    Examples
    --------
    >>> import torch, xpcompile
    >>> xpcompile.explain(lambda x: 2 * x, torch.ones(3)).whole
    True
    """
    # Failures show up in tracing, so a slow backend would only keep the user waiting.
    side = SideCall(fn, args, kwargs, torch={"backend": "eager"})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        side.warm_up()
    if side.whole and (failure := side.known_failure()) is not None:
        side.whole, side.stats.failure = False, failure
    return side.report()


def copied(value: object, change: Callable[[Array], Array] | None = None) -> Any:
    """Return a deep copy, as far as one can be made. A tensor's autograd history is replaced.

    If `change` is given, it gets the copy of each array, and returns what is to take its place.
    """
    memo: dict[int, object] = {}
    for array in arrays_in(value, sys.maxsize, through_objects=True):
        if change is not None and (own := copied(array)) is not array:
            memo[id(array)] = change(own)
        elif getattr(array, "grad_fn", None) is not None:
            leaf = array.detach().clone().requires_grad_()
            memo[id(array)] = computed if (computed := leaf.clone()).requires_grad else leaf

    def each(item: object) -> object:
        try:
            return copy.deepcopy(item, memo)
        except Exception as error:  # An object's own copy hooks may raise anything.
            interrupts.reraise(error)
            return item if containers.children(item) is None else containers.map_leaves(each, item)

    return each(value)


class SideCall:
    """One call of a function, compiled strictly, with graphs and stats of its own."""

    def __init__(self, fn: Function, args: Args, kwargs: Kwargs, **overrides: Any) -> None:
        if not callable(fn):
            raise TypeError(f"Expected a function, not {fn!r}.")
        fn, args, kwargs = unbind(fn, args, kwargs)
        # `own` serves the user's real calls. It is ``None`` if `fn` is not decorated.
        self.own, fn = compiled_function_of(fn), undecorated(fn)
        if not inspect.isroutine(fn):
            fn = copied(fn)  # An nn.Module, say.
        options = self.own.options if self.own else Options()
        self.is_auto = not options.waits
        options = replace(options, numpy="torch") if options.numpy == IMPLIED else options
        options = replace(options, strict=True, when="first", **overrides)
        has_own_xp = self.own is not None and self.own.has_own_xp
        self._function, self._given = CompiledFunction(fn, options, has_own_xp), (args, kwargs)
        self._dispatcher, self._args, self._kwargs = self._function.resolve(args, kwargs)
        self.job, self.stats = self._dispatcher.job, self._function.stats
        self._dispatcher.load()
        self.whole = False

    def known_failure(self) -> Failure | None:
        """Return a failure that real calls like this one have met, if any.

        The side call may miss it, if it comes from the backend, from the worker or only over time.
        """
        if self.own is None:
            return None
        dispatcher, args, kwargs = self.own.resolve(*self._given)
        failure = dispatcher.known_failure(args, kwargs)
        # The last resort has been tried here, and the report says how that has gone.
        has_needed_dynamo = self.stats.graph and self.stats.graph.why_not_traced
        return None if has_needed_dynamo and self.is_auto else failure

    def arguments(self, change: Callable[[Array], Array] | None = None) -> tuple[Args, Kwargs]:
        """Return new copies of the arguments, without ``xp``."""
        args, kwargs = copied((self._args, self._kwargs), change)
        return args, kwargs

    def run(self, args: Args, kwargs: Kwargs) -> object:
        """Call the compiled function, and set `whole` if the plain one did not have to run."""
        before = self.stats.plain_runs
        with context.changed(mode="on", replay=context.Replay(silent=True)):
            result = self._dispatcher.run(args, kwargs)
        self.whole = self.stats.plain_runs == before and self.stats.graph is not None
        return result

    def warm_up(self) -> None:
        """Repeat the call until it is whole, has failed, or has had its chance to warm up."""
        try:
            for _ in range(_MAX_CALLS):
                if self._dispatcher.frontend is not None and not self.whole:
                    self.run(*self.arguments())
        except CompileError:
            if self.stats.failure is None:
                raise

    def report(self) -> Report:
        stats = self.stats
        graph, failure = stats.graph, stats.failure
        # The side call waits and so may use Dynamo, but on default settings real calls do not.
        is_elsewhere = self.whole and self.is_auto and self.own is not None
        if only_first := (is_elsewhere and graph and graph.why_not_traced):
            failure = only_first.copy(hint=Hint.NEEDS_WAITING)
        elif self.whole and graph is not None:
            rows = [("route", graph.route), ("guards", _listed(graph.guards))]
            if graph.host_calls:
                rows.append(("host calls", _listed(graph.host_calls)))
            remarks = (
                ("note", _LAST_RESORT if self.is_auto else _READ_BY_DYNAMO, graph.why_not_traced),
                ("paths", "Each needs a graph:", stats.not_rewritten),
            )
            for label, lead, why in remarks:
                if why is not None:
                    lines = stats.details(why)[: None if why.advice else -1]
                    rows.append((label, "\n".join([f"{lead} {why.cause}", *lines])))
            rows += self._history()
            rows.append(("graph", f"{graph.operations} operations\n{_excerpt(graph.text)}"))
            headline = f"{stats.name} compiles whole."
            return Report(True, graph.route, headline, tuple(rows), graph.text)
        if failure is not None:
            *places, advice = stats.details(failure)
            rows = [("cause", failure.cause), ("where", "\n".join(places))]
            rows += [] if advice == EXPLAIN else [("next step", advice)]
        elif self._dispatcher.frontend is None:
            library = library_of(self.job.xp)
            other = ", or use numpy='torch'" if library == "numpy" else ""
            advice = f"Pass torch or JAX arrays{other}."
            rows = [("cause", f"{library} has no compiler"), ("next step", advice)]
        else:
            rows = [("cause", "its graph does not apply to this data, or a check warns about it")]
        rows += [row for row in self._history() if rows[0][1] not in row[1]]
        but = ', but with when="first" Dynamo compiles it whole' if only_first else ""
        headline = f"{stats.name} is not compiled{but}."
        return Report(False, "plain", headline, (("route", "plain"), *rows))

    def _history(self) -> list[tuple[str, str]]:
        """Return rows on why real calls have run plain, which the side call may not reveal."""
        if self.own is None:
            return []
        stats = self.own.stats
        met = stats.warned | ({stats.failure.cause: stats.failure} if stats.failure else {})
        remedies = {cause: stats.remedy(x).removesuffix(EXPLAIN) for cause, x in met.items()}
        remedies |= {x: "" for x in stats.plain_calls if x == reasons.SLOWER.cause}
        rows = [
            ("earlier", f"A call ran plain because {cause}.\n{remedy}".strip())
            for cause, remedy in remedies.items()
        ]
        if (why := stats.specialized) is not None:
            places = stats.details(why)[:-1]
            rows.append(("static", "\n".join([f"Each value needs a graph: {why.cause}", *places])))
        return rows


def _excerpt(text: str, limit: int = 12) -> str:
    lines = text.splitlines()
    if len(lines) > limit:
        lines[limit - 1 :] = ["... The report's .graph has all of it."]
    return "\n".join(lines)


def _listed(names: list[str]) -> str:
    shown = [*names[:40], f"and {len(names) - 40} more"] if len(names) > 40 else names
    return textwrap.fill(", ".join(shown), 80) or "nothing"

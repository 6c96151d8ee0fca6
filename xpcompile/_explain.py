"""Compiles a call on the side, and reports what happened."""

import copy
import dataclasses
import html
import inspect
import textwrap
import warnings
from dataclasses import dataclass
from typing import Any

from . import _context, _tree
from ._arguments import arrays_in
from ._backends import compiler_for
from ._compile import runtime_of, unbind
from ._config import Options
from ._errors import CompileError
from ._namespace import library_of
from ._runtime import Runtime
from ._typing import Args, Function, Kwargs

#: A function is whole by its third call with a signature.
WARM_UP = 3


@dataclass(frozen=True)
class Report:
    """What `explain` has found. Print it, or let a notebook show it."""

    #: Whether a warm call runs one graph, and none of the function's Python.
    whole: bool
    #: ``"dynamo"``, ``"recording"``, ``"jax.jit"`` or ``"plain"``.
    route: str
    _headline: str
    _rows: tuple[tuple[str, str], ...]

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
        return f"<p><b>{html.escape(self._headline)}</b></p><table>{rows}</table>"


def explain(fn: Function, /, *args: Any, **kwargs: Any) -> Report:
    """Say whether ``fn(*args, **kwargs)`` compiles whole, and if not, why and what to change.

    `fn` need not be decorated. It is called a few times on copies of the arguments, with its
    callbacks silenced, and its own graphs and statistics are left alone.

    Examples
    --------
    >>> import torch, xpcompile
    >>> xpcompile.explain(lambda x: 2 * x, torch.ones(3)).whole
    True
    """
    # Tracing finds the obstacles, so a slow backend would only keep the user waiting.
    trial = Trial(fn, args, kwargs, torch={"backend": "eager"})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trial.warm_up()
    return trial.report()


def copied(value: Any) -> Any:
    """A deep copy, as far as one can be made. Tensors with a history become leaves."""
    memo: dict[int, Any] = {}
    for array in arrays_in(value, through_objects=True):
        if getattr(array, "grad_fn", None) is not None:
            memo[id(array)] = array.detach().clone().requires_grad_()

    def each(item: Any) -> Any:
        try:
            return copy.deepcopy(item, memo)
        except Exception:
            return item if _tree.children(item) is None else _tree.map_leaves(each, item)

    return each(value)


class Trial:
    """One call of a function, on a runtime of its own."""

    def __init__(self, fn: Function, args: Args, kwargs: Kwargs, **overrides: Any) -> None:
        if not callable(fn):
            raise TypeError(f"Expected a function, not {fn!r}.")
        fn, self._args, self._kwargs = unbind(fn, args, kwargs)
        self.own = own = runtime_of(fn)
        if (own and not inspect.isroutine(own.fn)) or not inspect.isroutine(fn):
            fn = copied(own.fn if own else fn)  # An nn.Module, say.
        elif own:
            fn = own.fn
        options = dataclasses.replace(
            own.options if own else Options(), strict=True, when="first", **overrides
        )
        self.runtime = Runtime(fn, options)
        self.job = self.runtime.job(self._args, self._kwargs)[0]
        self.compiler = compiler_for(self.job)
        self.whole = False

    def arguments(self) -> tuple[Args, Kwargs]:
        """New copies of the arguments, without ``xp``."""
        _, args, kwargs = self.runtime.parameters.split(self._args, self._kwargs)
        args, kwargs = copied((args, kwargs))
        return args, kwargs

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        """A call of the compiled function. Sets `whole` by whether the plain one had to run."""
        assert self.compiler is not None
        ledger = self.runtime.ledger
        before = ledger.plain_runs
        with _context.changed(mode="on", replay=_context.Replay(rehearsal=True)):
            result = self.compiler.run(args, kwargs)
        self.whole = ledger.plain_runs == before and ledger.graph is not None
        return result

    def warm_up(self) -> None:
        try:
            for _ in range(WARM_UP + 1):
                if self.compiler is not None and not self.whole:
                    self.run(*self.arguments())
        except CompileError:
            if self.runtime.ledger.obstacle is None:
                raise

    def report(self) -> Report:
        ledger = self.runtime.ledger
        graph, obstacle = ledger.graph, ledger.obstacle
        if self.whole and graph is not None:
            rows = [("route", graph.route), ("graph", f"{graph.operations} operations")]
            rows += [("guards", _listed(graph.guards))]
            rows += [("host calls", _listed(graph.host_calls))] * bool(graph.host_calls)
            if graph.detour is not None:
                detour = graph.detour
                lines = ledger.details(detour)[: None if detour.advice else -1]
                rows.append(("note", "\n".join([f"It is recorded because {detour.cause}", *lines])))
            elsewhere = self.own.ledger.obstacle if self.own else None
            if elsewhere is not None:
                rows.append(("earlier", f"A call ran plain because {elsewhere.cause}."))
            return Report(True, graph.route, f"{ledger.name} compiles whole.", tuple(rows))
        if obstacle is not None:
            *places, advice = ledger.details(obstacle)
            rows = [("cause", obstacle.cause), ("where", "\n".join(places)), ("next step", advice)]
        elif self.compiler is None:
            library = library_of(self.job.xp)
            advice = "Pass torch or JAX arrays" + ", or use numpy='torch'" * (library == "numpy")
            rows = [("cause", f"{library} has no compiler"), ("next step", f"{advice}.")]
        else:
            rows = [("cause", "its graph does not apply to this data, or a check warns about it")]
        return Report(
            False, "plain", f"{ledger.name} is not compiled.", (("route", "plain"), *rows)
        )


def _listed(names: list[str]) -> str:
    shown = [*names[:40], *[f"and {len(names) - 40} more"] * (len(names) > 40)]
    return textwrap.fill(", ".join(shown), 80) or "nothing"

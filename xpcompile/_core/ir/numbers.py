"""The part of a prologue that computes with dynamic sizes and numbers.

::

    def numbers(x_shape, s):
        n1 = x_shape[0]
        if not (n1 >= 8): return MISS
        n2 = log(s)
        n3 = n1 * n2
        return (n3,)

This is Python's own arithmetic, so it rounds as the plain call does. If it raises, the call runs
plain, and raises that itself.
"""

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.expressions import Constant, Expression, Scope, Variable
from xpcompile._core.ir.guards import MISS, Guard
from xpcompile._core.util.errors import Failure, Suspects
from xpcompile._core.util.origin import Global, Location

#: The index of a leaf among the arguments, with an axis for a size or ``None`` for a number.
#: A float in a global has that variable in the place of an index.
Position: TypeAlias = tuple[int | Global, int | None]
#: Among the origins of a number, this stands for the data of the arrays.
DATA: Position = -1, None
#: Inductor decides from the first size whether to use threads, so arrays with at least this many
#: elements do not share a graph with smaller ones.
LARGE = 1 << 15
SPECIALIZED = "it needs the very value of a size or number that changes"
#: Stands for the definition of a size that is only known once the graph has been compiled.
UNKNOWN = Expression("...")

_MAX_LINES = 4000
#: How many results are cached, if they depend on sizes and integers alone.
_CACHED = 4096
_RESULTS = Variable("given")


class Line(NamedTuple):
    """The assignment ``name = expression``, or without a name, a guard that it is true."""

    name: str
    expression: Expression


class Specialization(NamedTuple):
    """A guard that a number keeps its value, because the last line in `stack` has needed that."""

    name: str
    condition: Expression
    #: The sizes and numbers among the arguments that the number may depend on.
    origins: frozenset[Position]
    stack: Sequence[Location]

    def failure(self) -> Failure:
        return Failure(SPECIALIZED, "", self.stack, suspects=Suspects(self.origins))


@dataclass(eq=False)
class NumberPrologue:
    """The arithmetic and the tests that Python has done on one call's dynamic sizes and numbers."""

    #: Maps each parameter to the expression by which the guards get its value.
    parameters: dict[str, Expression] = field(default_factory=dict)
    lines: list[Line] = field(default_factory=list)
    specializations: list[Specialization] = field(default_factory=list)
    #: The value that each number has had in the traced call.
    samples: dict[str, Any] = field(default_factory=dict)
    #: Whether it computes with NumPy's scalars, which warn where Python's numbers raise.
    uses_numpy: bool = False

    def add(self, expression: Expression, name: str = "") -> None:
        """Append a guard, or with a name, a definition."""
        if len(self.lines) + len(self.specializations) > _MAX_LINES:
            raise Failure("it computes too much with a number that changes")
        self.lines.append(Line(name, expression))

    def define(self, expression: Expression, sample: object) -> str:
        """Append a definition, and return its name."""
        name = f"n{len(self.samples)}"
        self.samples[name] = sample
        self.add(expression, name)
        return name

    def drop_guards_on_unknown(self, but: Container[str]) -> None:
        """Drop the guards on the `UNKNOWN` sizes of arrays that are not in the graph after all.

        Those come from a loop's body that has been traced again, and would stay constants.
        """
        lost = {name for name, x in self.lines if x is UNKNOWN and name not in but}
        for name, expression in self.lines:
            if name and not lost.isdisjoint(expression.variables()):
                lost.add(name)
        self.lines = [x for x in self.lines if x.name or lost.isdisjoint(x.expression.variables())]

    def key(self) -> object:
        """Return a value that is equal for two calls that have done the same to any numbers."""
        return self.lines, [x.condition for x in self.specializations]

    def conflict(self, other: "NumberPrologue") -> Specialization | None:
        """Return a specialization that `other` has made to another value, if there is one."""
        theirs = {(x.name, *x.stack): x.condition for x in other.specializations}
        for own in self.specializations:
            if theirs.get((own.name, *own.stack), own.condition) != own.condition:
                return own
        return None

    def link(
        self,
        results: Mapping[str, Expression],
        sizes: Mapping[str, Expression] = {},
        conditions: Iterable[Expression] = (),
        *,
        is_cached: bool = False,
    ) -> tuple[list[Guard], str]:
        """Return guards that run it and assign `results` to variables, and its source code.

        `sizes` has the definition of each name that is `UNKNOWN`. `conditions` must hold too.
        """
        tests = (*(x.condition for x in self.specializations), *conditions)
        defined = (Line(name, sizes.get(name, x)) for name, x in self.lines)
        lines, replaced = self._simplified([*defined, *(Line("", x) for x in tests)])

        scope = Scope({"MISS": MISS})
        body = [line for guard in lines for line in guard.lines(scope)]
        returned = ex.display(tuple, (x.substitute(replaced) for x in results.values()))
        body.append(f"return {returned.render(scope)}")
        source = [f"def numbers({', '.join(self.parameters)}):", *(f"    {x}" for x in body)]
        numbers = scope.define(source)
        if self.uses_numpy:
            numbers = np.errstate(all="raise")(numbers)
        if is_cached:
            numbers = functools.lru_cache(_CACHED)(numbers)

        holds = ex.operation("{} is not {}", _RESULTS, MISS)
        run = ex.call(numbers, *self.parameters.values())
        assignments = (Guard("", (), x, ex.item(_RESULTS, i)) for i, x in enumerate(results))
        guards = [Guard("a size or number", (holds,), _RESULTS.form, run), *assignments]
        return guards, "\n".join(source)

    def _simplified(self, lines: list[Line]) -> tuple[list[Guard], dict[Expression, Expression]]:
        """Fold constants and drop repeats. Return guards, and what replaces each dropped name."""
        kept: list[Guard] = []
        replaced: dict[Expression, Expression] = {}
        names: dict[Expression, str] = {}
        for name, original in lines:
            expression = original.substitute(replaced)
            if not any(expression.variables()):
                replaced[Variable(name)] = Constant(self.samples.get(name))
            elif name and type(expression) is Variable:
                replaced[Variable(name)] = expression
            elif name and names.get(expression):
                replaced[Variable(name)] = Variable(names[expression])
            elif name or expression not in names:
                names[expression] = name
                kept.append(Guard("", (), name, expression) if name else Guard("", (expression,)))
        return kept, replaced

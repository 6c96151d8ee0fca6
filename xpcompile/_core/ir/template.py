"""A Python value with holes for arrays, so that it can be built again around new ones."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xpcompile._core.ir.expressions import Expression, Scope, Variable, display
from xpcompile._core.util.aliases import Function


def hole(index: int) -> Expression:
    """Return the expression that stands in a template for the array at `index`."""
    return Expression(f"t[{index}]")


@dataclass(frozen=True)
class Template:
    """An expression over arrays and the variables of the guards, such as ``{'mean': t[0]}``."""

    expression: Expression

    def __str__(self) -> str:
        return str(self.expression)

    def __getstate__(self) -> dict[str, Expression]:
        """Leave out the cached function, which cannot be pickled."""
        return {"expression": self.expression}

    @functools.cached_property
    def variables(self) -> tuple[str, ...]:
        """The names of the guards' variables that it uses."""
        return tuple(dict.fromkeys(self.expression.variables()))

    @functools.cached_property
    def _function(self) -> Function:
        scope, header = Scope(), f"def build(t, {', '.join(self.variables)}):"
        return scope.define([header, f"    return {self.expression.render(scope)}"])

    def build(self, arrays: Sequence[object], variables: Mapping[str, object]) -> Any:
        """Return the value, with `arrays` in its holes."""
        if not variables:
            return self._function(arrays)
        return self._function(arrays, *map(variables.__getitem__, self.variables))


def variables_of(templates: Iterable[Template]) -> Expression:
    """Return an expression for the dict of the variables that some templates need, by name."""
    names = dict.fromkeys(name for template in templates for name in template.variables)
    return display(dict, (part for name in names for part in (name, Variable(name))))

"""A Python value with holes for tensors, so that it can be built again around new ones."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xpcompile._core.aliases import Function
from xpcompile._torch.ir.expressions import Expression, Local, Scope, item


def hole(index: int) -> Expression:
    """The place of a tensor in a template."""
    return item(Local("t"), index)


@dataclass(frozen=True)
class Template:
    """An expression over the tensors ``t`` and the variables of the guards.

    >>> from xpcompile._torch.ir.expressions import Constant, Display
    >>> template = Template(Display(dict, (Constant("mean"), hole(0))))
    >>> print(template)
    {'mean': t[0]}
    >>> template.build([1.5], {})
    {'mean': 1.5}
    """

    expression: Expression

    def __str__(self) -> str:
        return str(self.expression)

    @functools.cached_property
    def variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.expression.variables()))

    @functools.cached_property
    def _function(self) -> Function:
        scope = Scope()
        header = f"def build({', '.join(('t', *self.variables))}):"
        return scope.define([header, f"    return {self.expression.render(scope)}"])

    def build(self, tensors: Sequence[object], variables: Mapping[str, object]) -> Any:
        return self._function(tensors, *map(variables.__getitem__, self.variables))

    def __reduce__(self) -> tuple[type, tuple[Expression]]:
        return Template, (self.expression,)

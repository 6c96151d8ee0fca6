"""A recorded call as guards, a graph's inputs and a result template, and the code that serves it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from xpcompile._core.aliases import Args, Kwargs
from xpcompile._torch import compat
from xpcompile._torch.ir import guards
from xpcompile._torch.ir.expressions import (
    Compare,
    Constant,
    Display,
    Expression,
    Local,
    Scope,
    Variable,
    call,
    equal,
    item,
    same,
)
from xpcompile._torch.ir.guards import Guard
from xpcompile._torch.ir.template import Template
from xpcompile._torch.runtime import host, shortcuts
from xpcompile._torch.runtime.program import Program
from xpcompile._torch.runtime.surroundings import Layout, Settings

#: Takes a call's ``args`` and ``kwargs``. Returns its result or `MISS`, or raises `Unmet`.
Serve: TypeAlias = Callable[[Args, Kwargs], Any]

_SETTING, _LAYOUT = "a setting of torch", "the type or layout of an array"


@dataclass(frozen=True)
class Guards:
    """All that a recording depends on, other than the data in its tensors."""

    #: For Python's state. They also fetch the variables that the rest of a plan uses.
    python: tuple[Guard, ...]
    #: The variables that hold tensors.
    tensors: tuple[tuple[str, Layout], ...]
    settings: Settings

    def __str__(self) -> str:
        scope = Scope()
        return "\n".join(line for guard in self.listed() for line in guard.lines(scope))

    def listed(self) -> list[Guard]:
        layouts = [equal(call(Layout.of, Variable(name)), layout) for name, layout in self.tensors]
        return self._with(Guard(_SETTING, (call(self.settings.hold),)), Guard(_LAYOUT, (*layouts,)))

    def _with(self, settings: Guard, layouts: Guard) -> list[Guard]:
        # `x is y` may have decided something.
        names = [Variable(name) for name, _ in self.tensors]
        if len(names) > 2:
            identities = Display(set, tuple(call(id, name) for name in names))
            distinct: tuple[Expression, ...] = (equal(call(len, identities), len(names)),)
        else:
            distinct = (Compare(names[0], "is not", names[1]),) if len(names) == 2 else ()
        return [*self.python, settings, layouts, Guard("which arrays are the same", distinct)]

    def accelerated(self) -> list[Guard]:
        """The same guards, with torch's checks in C++. The settings must hold just now."""
        examples = [layout.example() for _, layout in self.tensors]
        layouts = compat.TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        settings = compat.GlobalStateGuard()
        if not (layouts.check(*examples) is True and settings.check() is True):
            raise ValueError("The guards fail on what they were made of.")
        no_mode = same(call(torch.overrides.has_torch_function_unary, None), False)
        is_usual = self.settings.default_device is None
        return self._with(
            Guard(
                _SETTING, (call(settings.check), no_mode if is_usual else call(self.settings.hold))
            ),
            Guard(_LAYOUT, (call(layouts.check, *(Variable(name) for name, _ in self.tensors)),)),
        )

    def first_change(self, args: Args, kwargs: Kwargs) -> str | None:
        """The label of the first guard that fails for a call."""
        failed = guards.first_failure(self.listed(), args=args, kwargs=kwargs)
        return None if failed is None else failed.label


@dataclass(frozen=True)
class Plan:
    guards: Guards
    program: Program
    inputs: tuple[Expression, ...]
    #: For each tensor of `result`, its position among the program's results, or the input that it
    #: is. ``None`` if those results are in the right order already.
    outputs: tuple[int | Expression, ...] | None
    result: Template
    host_calls: Sequence[host.HostCall] = ()

    def __str__(self) -> str:
        return "\n".join(self._lines(self.guards.listed(), Scope()))

    def function(self) -> Serve:
        checks = shortcuts.attempt("guards", self.guards.accelerated) or self.guards.listed()
        scope = Scope()
        return scope.define(self._lines(checks, scope))

    def _lines(self, checks: list[Guard], scope: Scope) -> list[str]:
        run = call(self.program, *self.inputs)
        if self.host_calls:
            names = dict.fromkeys(name for x in self.host_calls for name in x.variables)
            pairs = tuple(part for name in names for part in (Constant(name), Variable(name)))
            link = call(host.Link, self.host_calls, Display(dict, pairs))
            run = call(host.run_linked, link, self.program, *self.inputs)
        body = [f"t = {run.render(scope)}"]
        if self.outputs is not None:
            picked = (item(Local("t"), x) if isinstance(x, int) else x for x in self.outputs)
            body.append(f"t = {Display(tuple, tuple(picked)).render(scope)}")
        body.append(f"return {self.result.expression.render(scope)}")
        return guards.guarded_function(checks, body, scope)

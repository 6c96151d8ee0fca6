"""Emits a Python value as an expression that builds it again around new arrays."""

import enum
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from xpcompile._core.control.engine import local_collector
from xpcompile._core.function.arguments import ATOMS
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.template import Template
from xpcompile._core.state.facts import is_atom
from xpcompile._core.state.kinds import PROXY, is_bound_builtin, slots_of, torch_classes
from xpcompile._core.state.objects import build, take_apart
from xpcompile._core.state.values import is_fixed_function
from xpcompile._core.state.walk import PythonState
from xpcompile._core.util import bytecode, containers
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.arrays import DataProxy
from xpcompile._core.util.clones import make_function
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.origin import true_globals

#: A function with its arguments.
Invocation = tuple[Function, Args, Kwargs]

#: The types whose instances a warm call can share with the traced call.
_SHARED = (
    *(type, CodeType, ModuleType, enum.Enum, range),
    *(type(...), type(NotImplemented), np.dtype, np.ufunc, np.generic),
)
_SHARED_IN_TORCH = ("dtype", "device", "Size", "finfo", "iinfo")
#: A callback cannot collect values in these, so a copy is as good as the original.
_NEVER_COLLECTING = (tuple, frozenset, slice, MethodType, functools.partial)
_MAX_DEPTH = 64
_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__")


def _with_attributes(owner: object, attributes: Kwargs) -> object:
    for name, value in attributes.items():
        setattr(owner, name, value)
    return owner


@dataclass
class Emitter:
    """Turns values into expressions over arrays, the variables of `state`, and constants."""

    state: PythonState
    #: Is asked first. It emits arrays and other special objects, and returns ``None`` for others.
    special: Callable[[object], ex.Expression | None]
    #: Whether to refuse mutable objects that the call has made, because a copy would not do.
    frozen: bool = False
    #: The variable of each object built so far, by id. The object is kept so its id is not reused.
    built: dict[int, tuple[str, object]] = field(default_factory=dict)
    depth: int = 0

    def emit(self, value: object) -> ex.Expression:
        """Return an expression for `value`. An object that comes up twice is built only once."""
        if id(value) in self.built:
            return ex.Expression(self.built[id(value)][0])
        if (expression := self.special(value)) is not None:
            return self._named(value, expression) if isinstance(value, DataProxy) else expression
        is_shared = isinstance(value, (*_SHARED, *torch_classes(*_SHARED_IN_TORCH)))
        if is_atom(value) or (is_shared and not issubclass(type(value), PROXY)):
            return ex.Constant(value)
        if fact := self.state.fact_of(value):
            return fact.variable
        if isinstance(value, str) and not (
            getattr(value, "__dict__", None) or slots_of(type(value))
        ):
            return ex.Constant(value)
        if self.depth > _MAX_DEPTH:
            raise Failure("it builds a value that is cyclic, or nested very deep")
        self.depth += 1
        expression = self._build(value)
        self.depth -= 1
        return self._named(value, expression)

    def _named(self, value: object, expression: ex.Expression) -> ex.Expression:
        """Return an expression that also assigns the new object to a variable."""
        if isinstance(expression, (ex.Constant, ex.Variable)):
            return expression
        self.built[id(value)] = f"o{len(self.built)}", value
        return ex.operation("(" + self.built[id(value)][0] + " := {})", expression)

    def _each(self, items: Iterable[object], kind: type = tuple) -> ex.Expression:
        return ex.display(kind, tuple(map(self.emit, items)))

    def _pairs(self, mapping: Mapping[Any, object]) -> ex.Expression:
        return self._each((part for pair in mapping.items() for part in pair), dict)

    def _build(self, value: Any) -> ex.Expression:
        kind = type(value)
        if kind is tuple:
            return self._each(value)
        if kind is FunctionType:
            return self._function(value)
        if is_bound_builtin(value):
            return ex.call(getattr, self.emit(value.__self__), value.__name__)
        parts = take_apart(value)
        if kind is object or _is_global(value, is_opaque=parts is None):
            return ex.Constant(value)
        if self.frozen and not isinstance(value, _NEVER_COLLECTING):
            raise local_collector(value)
        if kind is list or kind is set:
            return self._each(value, kind)
        if kind is dict:
            return self._pairs(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            return ex.method(value.copy("K"), "copy", "K")
        if parts is None or not all(type(key) in ATOMS for key in parts[0].keys):
            raise Failure(
                f"it returns or passes on a {kind.__name__}, which cannot be rebuilt",
                "Return arrays, scalars, and containers or dataclasses of them.",
            )
        return ex.call(build, parts[0], self._each(parts[1]))

    def _function(self, fn: FunctionType) -> ex.Expression:
        code = fn.__code__
        if is_fixed_function(fn) and "<locals>" not in fn.__qualname__:
            return ex.Constant(fn)
        if bytecode.names(code).assigned & set(code.co_freevars):
            raise Failure(
                f"{fn.__name__}, which outlives the graph, assigns to a variable of the function",
                "Define it outside the function, or let it append to a list that is passed in.",
            )
        try:
            cells = [cell.cell_contents for cell in fn.__closure__ or ()]
        except ValueError:
            raise Failure(f"{fn.__name__} uses a variable that is assigned only later") from None
        parts = self._each(cells), self.emit(fn.__defaults__), self.emit(fn.__kwdefaults__)
        made = ex.call(make_function, code, true_globals(fn.__globals__), *parts)
        blank = make_function(code, fn.__globals__, cells)
        changed = (x for x in _FUNCTION_FIELDS if getattr(fn, x) != getattr(blank, x))
        attributes = {name: getattr(fn, name) for name in changed} | vars(fn)
        return ex.call(_with_attributes, made, self._pairs(attributes)) if attributes else made


def _is_global(value: object, *, is_opaque: bool) -> bool:
    """Return whether `value` is a function written in C, or a singleton of its class's module."""
    if callable(value) and is_opaque:
        return not issubclass(type(value), PROXY)
    module = sys.modules.get(type(value).__module__)
    return module is not None and any(value is other for other in vars(module).values())


def callback_template(
    emit: Function, fn: Function, args: Args, is_array: Callable[[object], bool]
) -> Template:
    """Return the template of a callback's ``(fn, args, {})``.

    ``emit(value, frozen=...)`` must return the expression for a value, as an `Emitter` does.
    """
    callee = emit(fn, frozen=True)
    # A container without arrays may be where the callback collects, so a copy would not do.
    emitted = [emit(x, frozen=not any(map(is_array, containers.flatten(x)[0]))) for x in args]
    return Template(ex.display(tuple, (callee, ex.display(tuple, emitted), ex.display(dict, ()))))

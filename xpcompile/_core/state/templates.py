"""Spells a Python value as an expression that builds it again around new tensors."""

import enum
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch

from xpcompile._core.control.engine import local_collector
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.operators import is_operator
from xpcompile._core.state.facts import PROXY, is_atom
from xpcompile._core.state.kinds import is_bound_builtin
from xpcompile._core.state.values import is_fixed_function
from xpcompile._core.state.walk import State
from xpcompile._core.util import bytecode
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.layouts import bases_in_c, slots_of
from xpcompile._core.util.origin import true_globals

#: A function with its arguments.
Call = tuple[Function, Args, Kwargs]

#: What a call may as well share with the one that was recorded.
_SHARED = (
    *(type, CodeType, ModuleType, enum.Enum, range),
    *(type(...), type(NotImplemented), np.dtype, np.ufunc, np.generic),
    *(torch.dtype, torch.device, torch.Size, torch.finfo, torch.iinfo),
)
_MAX_DEPTH = 64
_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__")


def make_function(
    code: CodeType,
    scope: dict[str, object],
    cells: Sequence[object],
    defaults: Args | None = None,
    keyword_defaults: Kwargs | None = None,
) -> FunctionType:
    fn = FunctionType(code, scope, None, defaults, tuple(map(CellType, cells)))
    fn.__kwdefaults__ = keyword_defaults
    return fn


def _partial(fn: Function, args: Args, keywords: Kwargs) -> Function:
    return functools.partial(fn, *args, **keywords)


def _with_attributes(owner: object, attributes: Kwargs) -> object:
    for name, value in attributes.items():
        setattr(owner, name, value)
    return owner


def _instance(cls: Any, items: Args, attributes: Kwargs) -> object:
    if issubclass(cls, tuple):
        value = cls(items) if hasattr(cls, "n_fields") else tuple.__new__(cls, items)
    elif issubclass(cls, dict):
        base = OrderedDict if issubclass(cls, OrderedDict) else dict
        value = base.__new__(cls)
        for key, item in items:
            base.__setitem__(value, key, item)
    else:
        value = object.__new__(cls)
    for name, item in attributes.items():
        if isinstance(getattr(cls, name, None), MemberDescriptorType):
            object.__setattr__(value, name, item)
        else:
            vars(value)[name] = item
    return value


@dataclass
class Emitter:
    """Spells values in terms of tensors, the variables of `state`, and constants."""

    state: State
    #: Spells a tensor, and any other object that it knows better, or returns ``None``.
    special: Callable[[object], ex.Expression | None]
    #: Refuse objects that the call has made and that can change, whose copy would not do.
    frozen: bool = False
    #: The ids of objects to build anew, although the guards have variables for them.
    rebuilt: Collection[int] = ()
    #: Starts the name of each object that it builds.
    prefix: str = "o"
    #: What has been built already, by its id. The object is kept so that no id is used again.
    built: dict[int, tuple[str, object]] = field(default_factory=dict)
    depth: int = 0

    def emit(self, value: object) -> ex.Expression:
        if (spelled := self.special(value)) is not None:
            return spelled
        if id(value) in self.built:
            return ex.Expression(self.built[id(value)][0])
        if is_atom(value) or (isinstance(value, _SHARED) and not issubclass(type(value), PROXY)):
            return ex.Constant(value)
        if (fact := self.state.fact_of(value)) and id(value) not in self.rebuilt:
            return fact.variable
        if isinstance(value, str) and not (
            getattr(value, "__dict__", None) or slots_of(type(value))
        ):
            return ex.Constant(value)
        if self.depth > _MAX_DEPTH:
            raise Failure("it builds a value that is cyclic, or nested very deep")
        self.depth += 1
        spelled = self._build(value)
        self.depth -= 1
        if isinstance(spelled, ex.Constant):
            return spelled
        self.built[id(value)] = f"{self.prefix}{len(self.built)}", value
        return ex.operation("(" + self.built[id(value)][0] + " := {})", spelled)

    def _each(self, items: Iterable[object], kind: type = tuple) -> ex.Expression:
        return ex.display(kind, tuple(map(self.emit, items)))

    def _pairs(self, mapping: Mapping[Any, object]) -> ex.Expression:
        return self._each((part for pair in mapping.items() for part in pair), dict)

    def _build(self, value: Any) -> ex.Expression:
        kind, emit = type(value), self.emit
        if kind is tuple:
            return self._each(value)
        if kind is frozenset:
            return ex.call(frozenset, self._each(value))
        if kind is slice:
            return ex.call(slice, emit(value.start), emit(value.stop), emit(value.step))
        if kind is FunctionType:
            return self._function(value)
        if kind is MethodType:
            return ex.call(MethodType, emit(value.__func__), emit(value.__self__))
        if kind is functools.partial:
            parts = emit(value.func), self._each(value.args), self._pairs(value.keywords)
            return self._attributed(ex.call(_partial, *parts), vars(value))
        if is_bound_builtin(value):
            return ex.call(getattr, emit(value.__self__), value.__name__)
        if kind is object or is_operator(value) or _is_global(value):
            return ex.Constant(value)
        if self.frozen and not isinstance(value, tuple):
            raise local_collector(value)
        if kind is list or kind is set:
            return self._each(value, kind)
        if kind is dict:
            return self._pairs(value)
        if kind is SimpleNamespace:
            return self._attributed(ex.call(SimpleNamespace), vars(value))
        if kind is np.ndarray and not value.dtype.hasobject:
            return ex.method(value.copy("K"), "copy", "K")
        if not _is_plain_class(kind):
            raise Failure(
                f"it returns or passes on a {kind.__name__}, which cannot be rebuilt",
                "Return arrays, scalars, and containers or dataclasses of them.",
            )
        items = value if isinstance(value, tuple) else ()
        attributes = {name: getattr(value, name) for name in slots_of(kind) if hasattr(value, name)}
        attributes |= getattr(value, "__dict__", {})
        spelled = self._each(value.items() if isinstance(value, dict) else items)
        return ex.call(_instance, kind, spelled, self._pairs(attributes))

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
        return self._attributed(made, {name: getattr(fn, name) for name in changed} | vars(fn))

    def _attributed(self, made: ex.Expression, attributes: Kwargs) -> ex.Expression:
        return ex.call(_with_attributes, made, self._pairs(attributes)) if attributes else made


def _is_global(value: object) -> bool:
    """Whether `value` is a function written in C, or a singleton of its class's module."""
    if callable(value) and not _is_plain_class(type(value)):
        return not issubclass(type(value), PROXY)
    module = sys.modules.get(type(value).__module__)
    return module is not None and any(value is other for other in vars(module).values())


def _is_plain_class(cls: type) -> bool:
    """Whether items and attributes are all there is to an instance."""
    if hasattr(cls, "n_fields"):
        return issubclass(cls, tuple)
    if not bases_in_c(cls) <= {tuple, dict, OrderedDict}:
        return False
    try:
        return issubclass(cls, (tuple, dict)) or object.__new__(cls) is not None
    except TypeError:
        return False

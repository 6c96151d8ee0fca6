"""Source code that builds a Python value again around new tensors."""

import enum
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch

from .... import _bytecode
from ...._errors import Obstacle
from ...base import local_collector
from .. import _private
from .facts import contents, is_atom
from .state import PROXY, State, is_bound_builtin, is_fixed_function

_SHARED = (
    *(
        type,
        CodeType,
        ModuleType,
        enum.Enum,
        range,
        frozenset,
        type(Ellipsis),
        type(NotImplemented),
        str,
    ),
    *(
        np.dtype,
        np.ufunc,
        np.generic,
        torch.dtype,
        torch.device,
        torch.Size,
        torch.finfo,
        torch.iinfo,
    ),
)
_MAX_DEPTH = 64


def _instance(cls: Any, items: Any, attributes: dict[str, Any]) -> Any:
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


def function(
    code: Any, scope: Any, cells: Sequence[Any], defaults: Any = None, keywords: Any = None
) -> Any:
    fn = FunctionType(code, scope, None, defaults, tuple(map(CellType, cells)))
    fn.__kwdefaults__ = keywords
    return fn


class Template:
    """A value as an expression over the tensors ``t``, guarded variables and constants.

    Parameters
    ----------
    special
        Spells a tensor, and any other object that it knows better, or returns ``None``.
    frozen
        Refuse objects that the call has made and that can change, whose copy would not do.
    """

    def __init__(
        self,
        value: Any,
        state: State,
        special: Callable[[Any], str | None],
        *,
        frozen: bool = False,
    ) -> None:
        self.constants: list[Any] = []
        #: The variables of `state` that it uses.
        self.variables: list[str] = []
        self.source = _Speller(self, state, special, frozen).spell(value, 0)

    def equals(self, other: "Template") -> bool:
        return self.source == other.source and all(map(_equal, self.constants, other.constants))

    def compile(self) -> Callable[..., Any]:
        """A function of ``t`` and the variables."""
        scope = {"c": self.constants, "instance": _instance, "function": function}
        build: Callable[..., Any] = eval(
            f"lambda t, {', '.join(self.variables)}: {self.source}", scope
        )
        return build


def _equal(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, np.ndarray):
        return bool(contents(a) == contents(b))
    return repr(a) == repr(b) if is_atom(a) else bool(a == b)


class _Speller:
    def __init__(
        self, template: Template, state: State, special: Callable[[Any], str | None], frozen: bool
    ):
        self.template = template
        self.state = state
        self.special = special
        self.frozen = frozen
        self.built: dict[int, str] = {}
        self.alive: list[Any] = []  # So that no id in `built` is used again.

    def constant(self, value: Any) -> str:
        self.template.constants.append(value)
        return f"c[{len(self.template.constants) - 1}]"

    def spell(self, value: Any, depth: int) -> str:
        spelled = self.special(value) or self.built.get(id(value))
        if spelled is not None:
            return spelled
        if is_atom(value) or (isinstance(value, _SHARED) and not issubclass(type(value), PROXY)):
            return self.constant(value)
        fact = self.state.fact_of(value)
        if fact is not None:
            self.template.variables += [fact.name] * (fact.name not in self.template.variables)
            return fact.name
        if depth > _MAX_DEPTH:
            raise Obstacle("it builds a value that is cyclic, or nested very deep")
        source = self._build(value, lambda item: self.spell(item, depth + 1))
        self.alive.append(value)
        name = self.built[id(value)] = f"o{len(self.built)}"
        return f"({name} := {source})"

    def _build(self, value: Any, spell: Callable[[Any], str]) -> str:
        kind = type(value)

        def each(items: Any) -> str:
            return "".join(f"{spell(item)}, " for item in items)

        def pairs(mapping: Any) -> str:
            return "{" + "".join(f"{spell(k)}: {spell(v)}, " for k, v in mapping.items()) + "}"

        if kind is tuple:
            return f"({each(value)})"
        if kind is slice:
            return f"slice({each((value.start, value.stop, value.step))})"
        if kind is FunctionType:
            return self._function(value, spell)
        if kind is MethodType:
            return f"{spell(value.__func__)}.__get__({spell(value.__self__)})"
        if kind is functools.partial:
            return (
                f"{self.constant(kind)}({each((value.func, *value.args))}**{pairs(value.keywords)})"
            )
        if is_bound_builtin(value):
            return f"{spell(value.__self__)}.{value.__name__}"
        if kind is object or _private.is_operator(value) or _is_global(value):
            return self.constant(value)
        if self.frozen and not isinstance(value, tuple):
            raise local_collector(value)
        if kind is list:
            return f"[{each(value)}]"
        if kind is dict:
            return pairs(value)
        if kind is set:
            return f"set(({each(value)}))"
        if kind is np.ndarray and not value.dtype.hasobject:
            return f"{self.constant(value.copy('K'))}.copy('K')"
        if not _is_plain_class(kind):
            raise Obstacle(
                f"it returns or passes on a {kind.__name__}, which cannot be rebuilt",
                "Return arrays, scalars, and containers or dataclasses of them.",
            )
        items = (
            value.items() if isinstance(value, dict) else value if isinstance(value, tuple) else ()
        )
        slots = [
            n
            for cls in kind.__mro__
            if "__slots__" in vars(cls)
            for n, m in vars(cls).items()
            if isinstance(m, MemberDescriptorType)
        ]
        attributes = {name: getattr(value, name) for name in slots if hasattr(value, name)}
        attributes |= getattr(value, "__dict__", {})
        return f"instance({self.constant(kind)}, ({each(items)}), {pairs(attributes)})"

    def _function(self, fn: FunctionType, spell: Callable[[Any], str]) -> str:
        code = fn.__code__
        if is_fixed_function(fn) and "<locals>" not in fn.__qualname__:
            return self.constant(fn)
        if _bytecode.names(code).assigned & set(code.co_freevars):
            raise Obstacle(
                f"{fn.__name__}, which outlives the graph, assigns to a variable of the function",
                "Define it outside the function, or let it append to a list that is passed in.",
            )
        try:
            cells = "".join(f"{spell(cell.cell_contents)}, " for cell in fn.__closure__ or ())
        except ValueError:
            raise Obstacle(f"{fn.__name__} uses a variable that is assigned only later") from None
        where = f"{self.constant(code)}, {self.constant(fn.__globals__)}"
        return f"function({where}, ({cells}), {spell(fn.__defaults__)}, {spell(fn.__kwdefaults__)})"


def _is_global(value: Any) -> bool:
    """Whether `value` is a function written in C, or a singleton of its class's module."""
    if callable(value) and not _is_plain_class(type(value)):
        return not issubclass(type(value), PROXY)
    module = sys.modules.get(type(value).__module__)
    return module is not None and any(value is other for other in vars(module).values())


def _is_plain_class(cls: type) -> bool:
    """Whether items and attributes are all there is to an instance."""
    if hasattr(cls, "n_fields"):
        return issubclass(cls, tuple)
    immutable = 1 << 8  # Set on the types that are written in C.
    in_c = [
        base for base in cls.__mro__ if base.__flags__ & immutable or "__pyx_vtable__" in vars(base)
    ]
    if not {*in_c} <= {object, tuple, dict, OrderedDict}:
        return False
    try:
        return issubclass(cls, (tuple, dict)) or object.__new__(cls) is not None
    except TypeError:
        return False

"""The expressions that guards and result templates are made of.

They can be compared and hashed, and each renders as the Python that computes it.

>>> scope = Scope()
>>> Compare(call(type, Variable("x")), "is", Constant(float)).render(scope)
'type(x) is float'
"""

import keyword
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, Literal

import numpy as np
import torch

from xpcompile._core.aliases import Function
from xpcompile._core.arguments import ATOMS
from xpcompile._core.containers import walk
from xpcompile._torch.ir.blocks import Spec
from xpcompile._torch.ir.operators import same_data

_NAMED = (type, FunctionType, BuiltinFunctionType, MethodType)


class Scope:
    """The globals of generated code. It gives readable names to objects that have no literal."""

    def __init__(self, given: Mapping[str, object] | None = None) -> None:
        self.values = dict(given or {})
        self._names = {id(value): name for name, value in self.values.items()}

    def spell(self, value: object) -> str:
        kind = type(value)
        if value is None or kind is bool or (type(value) is str and len(value) < 80):
            return repr(value)
        if isinstance(value, (int, float)) and kind in (int, float) and abs(value) < 1e80:
            return repr(value)
        if id(value) not in self._names:
            name = value.__name__ if isinstance(value, _NAMED) else ""
            if not name.isidentifier() or keyword.iskeyword(name):
                name = "constant"
            # Generated code keeps the names that are short or end in a digit for its variables.
            if name in self.values or re.fullmatch(r"args|kwargs|.|.*\d", name):
                name = f"{name}_{len(self.values)}_"
            self._names[id(value)], self.values[name] = name, value
        return self._names[id(value)]

    def define(self, lines: Iterable[str]) -> Function:
        """The function that `lines` define."""
        defined: dict[str, Function] = {}
        exec(compile("\n".join(lines), "<xpcompile>", "exec"), self.values, defined)
        (function,) = defined.values()
        return function


class Expression:
    def render(self, scope: Scope) -> str:
        raise NotImplementedError

    def __str__(self) -> str:
        return self.render(Scope())

    def evaluate(self, variables: Mapping[str, object]) -> object:
        scope = Scope()
        return eval(self.render(scope), scope.values, variables)

    def variables(self) -> Iterator[str]:
        """The names of the `Variable`s in it."""
        for part in walk(tuple(vars(self).values())):
            if isinstance(part, Expression):
                yield from part.variables()


@dataclass(frozen=True)
class Variable(Expression):
    name: str

    def render(self, scope: Scope) -> str:
        return self.name

    def variables(self) -> Iterator[str]:
        yield self.name


@dataclass(frozen=True)
class Local(Expression):
    """A name that the generated code itself assigns, such as that of a `Named` value."""

    text: str

    def render(self, scope: Scope) -> str:
        return self.text


@dataclass(frozen=True)
class Source(Expression):
    """One of Dynamo's expressions, over the locals ``L``, the globals ``G`` and its `helpers`."""

    text: str
    helpers: Mapping[str, object] = field(compare=False, repr=False)

    def render(self, scope: Scope) -> str:
        scope.values.update(self.helpers)
        return self.text

    def variables(self) -> Iterator[str]:
        yield from ("L", "G")


@dataclass(frozen=True, eq=False)
class Constant(Expression):
    value: Any

    def render(self, scope: Scope) -> str:
        return scope.spell(self.value)

    def variables(self) -> Iterator[str]:
        yield from ()

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant) or type(self.value) is not type(other.value):
            return False
        a, b = self.value, other.value
        if a is b or isinstance(a, dict):  # A dict here is some module's globals.
            return a is b
        if isinstance(a, np.ndarray):
            return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
        if isinstance(a, torch.Tensor):
            return Spec.of(a) == Spec.of(b) and same_data(a, b)
        if type(a) in ATOMS or isinstance(a, np.generic):
            return repr(a) == repr(b)  # Tells -0.0 from 0.0, and makes NaN equal to itself.
        return (a == b) is True


@dataclass(frozen=True)
class Attribute(Expression):
    owner: Expression
    name: str

    def render(self, scope: Scope) -> str:
        return f"{self.owner.render(scope)}.{self.name}"


@dataclass(frozen=True)
class Item(Expression):
    owner: Expression
    key: Expression

    def render(self, scope: Scope) -> str:
        return f"{self.owner.render(scope)}[{self.key.render(scope)}]"


@dataclass(frozen=True)
class Call(Expression):
    function: Expression
    args: tuple[Expression, ...] = ()

    def render(self, scope: Scope) -> str:
        return f"{self.function.render(scope)}({', '.join(x.render(scope) for x in self.args)})"


@dataclass(frozen=True)
class Compare(Expression):
    left: Expression
    operator: Literal["is", "is not", "==", "<"]
    right: Expression

    def render(self, scope: Scope) -> str:
        return f"{self.left.render(scope)} {self.operator} {self.right.render(scope)}"


@dataclass(frozen=True)
class Display(Expression):
    """A tuple, list or set, or a dict with its keys and values in turn."""

    kind: type
    items: tuple[Expression, ...]

    def render(self, scope: Scope) -> str:
        items = [item.render(scope) for item in self.items]
        if self.kind is tuple:
            return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
        if self.kind is list:
            return f"[{', '.join(items)}]"
        if self.kind is dict:
            items = [f"{key}: {item}" for key, item in zip(items[::2], items[1::2], strict=True)]
        return "{" + ", ".join(items) + "}" if items or self.kind is dict else "{*()}"


@dataclass(frozen=True)
class Named(Expression):
    """A value that comes up again later, as ``Local(name)``."""

    name: str
    value: Expression

    def render(self, scope: Scope) -> str:
        return f"({self.name} := {self.value.render(scope)})"


def _lifted(value: object) -> Expression:
    return value if isinstance(value, Expression) else Constant(value)


def call(function: object, *args: object) -> Call:
    """``function(*args)``. Here and below, what is not an expression is a constant."""
    return Call(_lifted(function), tuple(map(_lifted, args)))


def method(owner: object, name: str, *args: object) -> Call:
    return call(Attribute(_lifted(owner), name), *args)


def item(owner: object, key: object) -> Item:
    return Item(_lifted(owner), _lifted(key))


def same(left: Expression, right: object) -> Compare:
    return Compare(left, "is", _lifted(right))


def equal(left: Expression, right: object) -> Compare:
    return Compare(left, "==", _lifted(right))

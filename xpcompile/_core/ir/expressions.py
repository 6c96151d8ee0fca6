"""Python expressions as data. Guards, arithmetic on sizes and result templates are made of them.

Expressions can be compared, hashed and pickled, and each renders as the Python that computes it.

>>> print(same(call(type, Variable("x")), float))
type(x) is float
"""

import ast
import functools
import keyword
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np

from xpcompile._core.function.arguments import ATOMS, has_elements
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.arrays import same_data

_NAMED = (type, FunctionType, BuiltinFunctionType, MethodType)

#: The syntax that needs no parentheses as an operand.
_PRIMARIES = (ast.Attribute, ast.Call, ast.Constant, ast.Name, ast.Subscript)


class Scope:
    """The globals of generated code. It gives readable names to objects that have no literal."""

    def __init__(self, given: Mapping[str, object] | None = None) -> None:
        self.values = dict(given or {})
        self._names = {id(value): name for name, value in self.values.items()}

    def emit(self, value: Any) -> str:
        """Return source text for `value`: a literal, or the name of a global that holds it."""
        kind = type(value)
        is_short = (kind is str and len(value) < 80) or (kind in (int, float) and abs(value) < 1e80)
        if value is None or kind is bool or is_short:
            return f"({value!r})" if repr(value).startswith("-") else repr(value)
        if id(value) not in self._names:
            name = value.__qualname__ if issubclass(kind, _NAMED) else kind.__name__.lower()
            name = re.sub(r"\W", "", name.rpartition("<locals>.")[2].replace(".", "_"))
            # Generated code keeps the names that are short or end in a digit for its variables.
            is_taken = name in self.values or re.fullmatch(r"args|kwargs|.?|.*\d|\d.*", name)
            if is_taken or keyword.iskeyword(name) or not issubclass(kind, _NAMED):
                name = f"_{name}_{len(self.values)}"
            self._names[id(value)], self.values[name] = name, value
        return self._names[id(value)]

    def define(self, lines: Iterable[str]) -> Function:
        """Execute `lines`, and return the one function that they define."""
        defined: dict[str, Function] = {}
        exec(compile("\n".join(lines), "<xpcompile>", "exec"), self.values, defined)
        (function,) = defined.values()
        return function


@dataclass(frozen=True)
class Expression:
    """An operation, such as ``{}[{}]``, on other expressions. The functions below make these."""

    form: str
    operands: tuple["Expression", ...] = ()

    def __str__(self) -> str:
        return self.render(Scope())

    def render(self, scope: Scope) -> str:
        """Return the Python source, and add the objects that it needs to `scope`."""
        return self.form.format(*(operand.render(scope) for operand in self.operands))

    def evaluate(self, variables: Mapping[str, object]) -> object:
        scope = Scope()
        return eval(self.render(scope), scope.values, variables)

    def variables(self) -> Iterator[str]:
        """Yield the name of each `Variable` in it."""
        return (name for operand in self.operands for name in operand.variables())

    def substitute(self, new: Mapping["Expression", "Expression"]) -> "Expression":
        """Return the expression with each part that is a key of `new` replaced by its value."""
        if self in new or not self.operands:
            return new.get(self, self)
        return Expression(self.form, tuple(x.substitute(new) for x in self.operands))


class Variable(Expression):
    """A name that the guards assign. Any other name is an `Expression` without operands."""

    def variables(self) -> Iterator[str]:
        yield self.form


@dataclass(frozen=True)
class Source(Expression):
    """One of Dynamo's expressions, over the locals ``L``, the globals ``G`` and its `helpers`."""

    helpers: Mapping[str, object] = field(default_factory=dict, compare=False, repr=False)

    def render(self, scope: Scope) -> str:
        scope.values.update(self.helpers)
        return self.form

    def variables(self) -> Iterator[str]:
        yield from ("L", "G")


class Constant(Expression):
    """An object that is known when the code is generated."""

    value: Any

    def __init__(self, value: object) -> None:
        vars(self).update(form="constant", operands=(), value=value)

    def render(self, scope: Scope) -> str:
        return scope.emit(self.value)

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant) or type(self.value) is not type(other.value):
            return False
        a, b = self.value, other.value
        if a is b or isinstance(a, dict):  # A dict here is some module's globals.
            return a is b
        if has_elements(a):
            if (a.dtype, a.shape) != (b.dtype, b.shape):
                return False
            return a.tobytes() == b.tobytes() if isinstance(a, np.ndarray) else same_data(a, b)
        if type(a) in ATOMS or isinstance(a, np.generic):
            return repr(a) == repr(b)  # Tells -0.0 from 0.0, and makes NaN equal to itself.
        return (a == b) is True


def of(value: object) -> Expression:
    """Return `value` itself if it is an expression, and otherwise a constant."""
    return value if isinstance(value, Expression) else Constant(value)


def operation(form: str, *operands: object) -> Expression:
    """Return an operation. Here and below, an operand that is not an expression is a constant."""
    return Expression(form, tuple(map(of, operands)))


def call(function: object, *args: object) -> Expression:
    return operation("{}(" + ", ".join("{}" for _ in args) + ")", function, *args)


def attribute(owner: object, name: str) -> Expression:
    return operation("{}." + name, owner)


def method(owner: object, name: str, *args: object) -> Expression:
    return call(attribute(owner, name), *args)


def item(owner: object, key: object) -> Expression:
    return operation("{}[{}]", owner, key)


def same(left: Expression, right: object) -> Expression:
    return operation("{} is {}", left, right)


def equal(left: Expression, right: object) -> Expression:
    return operation("{} == {}", left, right)


def distinct(items: Sequence[Expression]) -> Expression:
    """Return the condition that no two of the items are the same object."""
    if len(items) == 2:
        return operation("{} is not {}", *items)
    return equal(call(len, display(set, (call(id, x) for x in items))), len(items))


def display(kind: type, items: Iterable[object]) -> Expression:
    """Return a tuple, list, set or dict of the items. For a dict, keys and values alternate."""
    items = list(items)
    holes = ", ".join(["{}: {}"] * (len(items) // 2) if kind is dict else ["{}"] * len(items))
    if kind is tuple:
        return operation(f"({holes},)" if len(items) == 1 else f"({holes})", *items)
    if kind is set and not items:
        return call(set)
    return operation(f"[{holes}]" if kind is list else "{{" + holes + "}}", *items)


@functools.lru_cache(1024)
def parse(text: str) -> Expression:
    """Return the expression for Python source, in which each name becomes a `Variable`."""
    return _from_syntax(ast.parse(text, mode="eval").body)


def _from_syntax(node: ast.expr) -> Expression:
    if isinstance(node, (ast.Name, ast.Constant)):
        return Variable(node.id) if isinstance(node, ast.Name) else Constant(node.value)
    operands: list[Expression] = []

    class Holes(ast.NodeTransformer):
        def visit(self, child: ast.AST) -> ast.AST:
            if not isinstance(child, ast.expr):
                return self.generic_visit(child)
            # Holes are numbered, since `a if b else c` is not visited in the order of its text.
            hole = f"{{{len(operands)}}}"
            operands.append(_from_syntax(child))
            is_primary = isinstance(child, _PRIMARIES)
            return ast.Name(hole if is_primary else f"({hole})")

    return Expression(ast.unparse(Holes().generic_visit(node)), tuple(operands))

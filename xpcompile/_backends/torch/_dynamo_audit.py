"""Looks over the objects that a trace has used, for what Dynamo is known to get wrong."""

import functools
import re
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch

from ... import _bytecode
from ..._errors import Obstacle
from ..._origin import is_library_file, is_library_module, is_library_scope
from . import _private
from ._dynamo_callbacks import Callback, evaluate, scope_of
from ._recording.state import PROXY, State

_CACHED = type(functools.cache(int))


def _chain(source: Any) -> Iterator[Any]:
    while source is not None:
        yield source
        source = getattr(source, "base", None)


def _last_name(expression: str) -> str:
    return str(re.findall(r"\w+", expression)[-1])


class Audit:
    """Raises an `Obstacle` if the trace cannot be trusted."""

    def __init__(self, traced: Any, callbacks: Sequence[Callback], parameters: Sequence[str]):
        self._parameters = parameters
        self._output = output = traced.output_graph
        self._codes = [code for code in traced.traced_code if not is_library_file(code.co_filename)]
        self._scope = scope_of(output)
        self._values: dict[str, Any] = {}
        for guard in output.guards:
            for source in _chain(guard.originating_source):
                if source.name and source.name not in self._values:
                    try:
                        self._values[source.name] = evaluate(source.name, self._scope)
                    except Exception:  # A guard that something is absent.
                        self._values[source.name] = None
        for value in self._values.values():
            _require_understood(value)
        #: Conditions that Dynamo's own guards leave out, as expressions like its sources.
        self.conditions: list[str] = []
        if callbacks:
            self._keep_apart(callbacks)
        self.conditions += [*self._special_floats(), *self._methods(set(traced.traced_code))]
        if any(isinstance(value, torch.nn.Module) for value in self._values.values()):
            self.conditions += [
                f"len({self._keep(x)}) == {len(x)}" for x in _private.global_hooks()
            ]

    def _keep(self, value: Any) -> str:
        """An expression for `value`."""
        key = f"kept{len(self._scope['G'])}"
        self._scope["G"][key] = value
        return f"G[{key!r}]"

    def _special_floats(self) -> Iterator[str]:
        """Dynamo compares floats with ``==``, which takes -0.0 for 0.0, and assumes them finite."""
        for name, value in self._values.items():
            if name.startswith("___as_tensor("):
                yield f"abs({name.removeprefix('___as_tensor')}) < {sys.float_info.max}"
            for part in {float: ("real",), complex: ("real", "imag")}.get(type(value), ()):
                if getattr(value, part) == 0:
                    yield f"{name}.{part} != 0 or repr({name}.{part}) == '{getattr(value, part)}'"

    def _methods(self, traced: set[CodeType]) -> Iterator[str]:
        """Dynamo takes the methods of a class for granted, and looks through their wrappers."""
        seen = set()
        for name, value in self._values.items():
            owner = value if isinstance(value, type) else type(value)
            for i, cls in enumerate(owner.__mro__):
                if (owner, cls) in seen or is_library_module(cls.__module__):
                    continue
                seen.add((owner, cls))
                for attribute, member in vars(cls).items():
                    if getattr(getattr(member, "__func__", member), "__code__", None) in traced:
                        _require_understood(member)
                        path = name if value is owner else f"{name}.__class__"
                        for j, nearer in enumerate(owner.__mro__[: i + 1]):
                            expected = self._keep(vars(nearer).get(attribute))
                            yield f"{path}.__mro__[{j}].__dict__.get({attribute!r}) is {expected}"

    def _keep_apart(self, callbacks: Sequence[Callback]) -> None:
        """The graph reads Python's state before any callback runs."""
        samples = [callback.sample(self._scope) for callback in callbacks]
        for fn, *_ in samples:
            self._forget_list(getattr(fn, "__self__", None))
            self._forget_identity(fn)
        state = State()
        state.add("callbacks", samples, "callbacks")
        for name, value in self._values.items():
            if state.can_change(value) or _last_name(name) in state.assigned:
                raise Obstacle("a callback may change something that the function reads")

    def _forget_list(self, receiver: Any) -> None:
        """Dynamo guards all of ``seen`` for a mere ``seen.append``, which is about to change it."""
        names = [name for name, value in self._values.items() if value is receiver]
        variables = map(self._variable, names)
        if type(receiver) is list and not any(
            _bytecode.looks_into(code, variable) for variable in variables for code in self._codes
        ):
            self._forget(names)

    def _forget_identity(self, fn: Any) -> None:
        """A callback that the function only passes on may be any object of the same type."""
        for name in [name for name, value in self._values.items() if value is fn]:
            inside = [other for other in self._values if other != name and name in other]
            if type(fn) is not FunctionType and all(map(_is_about_type, inside)):
                self._forget([name])
                self.conditions.append(f"type({name}) is {self._keep(type(fn))}")

    def _forget(self, names: Sequence[str]) -> None:
        guards = self._output.guards
        for guard in list(guards):
            if any(source.name in names for source in _chain(guard.originating_source)):
                guards.inner.remove(guard)
        self._values = {
            name: value
            for name, value in self._values.items()
            if not any(outer in name for outer in names)
        }

    def _variable(self, name: str) -> str:
        """What the function's own code calls the value of a source."""
        position = re.fullmatch(r"L\['args'\]\[(\d+)\]", name)
        if position:
            return [*self._parameters[int(position[1]) :], f"args[{position[1]}]"][0]
        cell = re.fullmatch(r"(.*)\.__closure__\[(\d+)\]\.cell_contents", name)
        if cell:
            return str(self._values[cell[1]].__code__.co_freevars[int(cell[2])])
        return _last_name(name)

    def guarded(self) -> list[str]:
        """The user's variables that the graph depends on."""
        codes = self._codes
        known = {
            n for code in codes for n in (*code.co_names, *code.co_freevars, *code.co_varnames)
        }
        data = (
            n for n, x in self._values.items() if not callable(x) and not hasattr(x, "__spec__")
        )
        return [x for x in dict.fromkeys(map(self._variable, data)) if x in known]


def _is_about_type(expression: str) -> bool:
    return expression.startswith("type(") or expression.endswith((".__class__", ".__name__"))


def _require_understood(value: Any) -> None:
    """Dynamo leaves out a wrapper and traces what is inside, and ignores a deque's `maxlen`."""
    if issubclass(type(value), PROXY):
        raise Obstacle("it calls a wrapt wrapper")
    if type(value) is deque and value.maxlen is not None:
        raise Obstacle("it uses a deque with a maximum length")
    if type(value) is _CACHED and not is_library_scope(
        getattr(value.__wrapped__, "__globals__", {})
    ):
        raise Obstacle("it calls a function with a cache")

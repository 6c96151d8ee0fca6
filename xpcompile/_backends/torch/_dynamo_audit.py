"""Looks over the objects that a trace has used, for what Dynamo is known to get wrong."""

import functools
import re
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from ... import _bytecode
from ..._errors import Obstacle
from ..._origin import is_library_file, is_library_module, is_library_scope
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

    def __init__(self, traced: Any, callbacks: Sequence[Callback]) -> None:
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
            _require_transparent(value)
        if callbacks:
            self._keep_apart(callbacks)
        #: Conditions that Dynamo's own guards leave out, as expressions like its sources.
        self.conditions = [*self._special_floats(), *self._methods(set(traced.traced_code))]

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
                if cls in seen or is_library_module(cls.__module__):
                    continue
                seen.add(cls)
                for attribute, member in vars(cls).items():
                    if getattr(getattr(member, "__func__", member), "__code__", None) in traced:
                        _require_transparent(member)
                        path = name if value is owner else f"{name}.__class__"
                        key = f"method{len(self._scope['G'])}"
                        self._scope["G"][key] = member
                        yield f"{path}.__mro__[{i}].__dict__.get({attribute!r}) is G[{key!r}]"

    def _keep_apart(self, callbacks: Sequence[Callback]) -> None:
        """The graph reads Python's state before any callback runs."""
        samples = [callback.sample(self._scope) for callback in callbacks]
        for fn, *_ in samples:
            self._forget_contents(getattr(fn, "__self__", None))
        state = State()
        state.add("callbacks", samples, "callbacks")
        for name, value in self._values.items():
            if state.can_change(value) or _last_name(name) in state.assigned:
                raise Obstacle("a callback may change something that the function reads")

    def _forget_contents(self, receiver: Any) -> None:
        """Dynamo guards all of ``seen`` for a mere ``seen.append``, which is about to change it."""
        if type(receiver) is not list:
            return
        names = {name for name, value in self._values.items() if value is receiver}
        variables = {v for code in self._codes for v in (*code.co_varnames, *code.co_freevars)}
        spelled = {_last_name(name) for name in names}
        if not spelled <= {name for code in self._codes for name in code.co_names}:
            spelled |= variables  # It came by position, so any variable could hold it.
        if any(_bytecode.looks_into(code, name) for code in self._codes for name in spelled):
            return
        guards = self._output.guards
        for guard in list(guards):
            if any(source.name in names for source in _chain(guard.originating_source)):
                guards.inner.remove(guard)
        self._values = {
            name: value
            for name, value in self._values.items()
            if not any(outer in name for outer in names)
        }

    def guarded(self, parameters: Sequence[str]) -> list[str]:
        """The user's variables that the graph depends on, by the names in their source."""
        known = {n for code in self._codes for n in (*code.co_names, *code.co_freevars)}
        found = []
        for name, value in self._values.items():
            argument = re.fullmatch(r"L\['args'\]\[(\d+)\]|L\['kwargs'\]\['(\w+)'\]", name)
            if argument:
                position, keyword = argument.groups()
                found.append(keyword or [*parameters[int(position) :], f"args[{position}]"][0])
            elif isinstance(value, FunctionType) and not is_library_scope(value.__globals__):
                for i, variable in enumerate(value.__code__.co_freevars):
                    found += [variable] * (f"{name}.__closure__[{i}]" in self._values)
            elif not callable(value) and _last_name(name) in known and "__class__" not in name:
                found += [_last_name(name)] * (not hasattr(value, "__spec__"))
        return list(dict.fromkeys(found))


def _require_transparent(value: Any) -> None:
    """Dynamo traces the function inside these wrappers, and leaves out the wrapper."""
    if issubclass(type(value), PROXY):
        raise Obstacle("it calls a wrapt wrapper")
    if type(value) is _CACHED and not is_library_scope(
        getattr(value.__wrapped__, "__globals__", {})
    ):
        raise Obstacle("it calls a function with a cache")

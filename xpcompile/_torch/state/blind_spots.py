"""Looks over the objects that Dynamo has used, for what its guards are known to miss."""

import os
import re
import sys
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType

import torch

from xpcompile._core import bytecode
from xpcompile._core.errors import Obstacle
from xpcompile._core.origin import is_installed, is_installed_file, is_installed_module, is_library
from xpcompile._torch import compat
from xpcompile._torch.ir import expressions as ex
from xpcompile._torch.ir.guards import Guard
from xpcompile._torch.state.facts import CACHED, PROXY
from xpcompile._torch.state.walk import State


class Audit:
    """Raises an `Obstacle` if a trace cannot be trusted.

    `values` are what Dynamo's guards look at, by its expression for each, and `codes` the functions
    that it has traced. `parameters` are the names of the positional arguments, and `callbacks` the
    function and the arguments of each callback.
    """

    def __init__(
        self,
        values: Mapping[str, object],
        codes: Collection[CodeType],
        parameters: Sequence[str],
        callbacks: Sequence[tuple[object, ...]],
    ) -> None:
        self._values, self._parameters = dict(values), parameters
        self._codes = [code for code in codes if not is_installed_file(code.co_filename)]
        for value in values.values():
            _require_understood(value)
        #: To check beside Dynamo's own.
        self.guards: list[Guard] = []
        #: The sources whose guards have to go, since they could never hold twice.
        self.dropped: list[str] = []
        if callbacks:
            self._keep_apart(callbacks)
        self.guards += [*self._special_floats(), *self._methods(set(codes))]
        if any(isinstance(value, torch.nn.Module) for value in self._values.values()):
            sizes = tuple(
                ex.equal(ex.call(len, hooks), len(hooks)) for hooks in compat.global_hooks()
            )
            self.guards.append(Guard("torch's global hooks", sizes))
        known = {x for c in self._codes for x in (*c.co_names, *c.co_freevars, *c.co_varnames)}
        data = [x for x, v in self._values.items() if not (callable(v) or type(v) is ModuleType)]
        #: The user's variables that the graph depends on.
        self.labels = [name for name in dict.fromkeys(map(self._variable, data)) if name in known]
        self._values.clear()

    def _special_floats(self) -> Iterator[Guard]:
        """Dynamo compares floats with ``==``, which takes -0.0 for 0.0, and assumes them finite."""
        for text, value in self._values.items():
            if (number := compat.as_float_source(text)) is not None:
                size, limit = ex.call(abs, _source(number)), ex.Constant(sys.float_info.max)
                yield Guard(self._variable(text), (ex.operation("{} < {}", size, limit),))
            for part in {float: ("real",), complex: ("real", "imag")}.get(type(value), ()):
                if getattr(value, part) == 0:
                    fetched = ex.attribute(_source(text), part)
                    condition = ex.call(_is_no_other_zero, fetched, repr(getattr(value, part)))
                    yield Guard(self._variable(text), (condition,))

    def _methods(self, traced: set[CodeType]) -> Iterator[Guard]:
        """Dynamo takes the methods of a class for granted, and looks through their wrappers."""
        owners = {x if isinstance(x, type) else type(x): text for text, x in self._values.items()}
        for owner, text in owners.items():
            is_class = self._values[text] is owner
            mro = ex.attribute(_source(text if is_class else f"{text}.__class__"), "__mro__")
            for i, cls in enumerate(owner.__mro__):
                members = () if is_installed_module(cls.__module__) else vars(cls).items()
                for name, member in members:
                    if getattr(getattr(member, "__func__", member), "__code__", None) in traced:
                        _require_understood(member)
                        for j, nearer in enumerate(owner.__mro__[: i + 1]):
                            found = ex.method(
                                ex.attribute(ex.item(mro, j), "__dict__"), "get", name
                            )
                            condition = ex.same(found, vars(nearer).get(name))
                            yield Guard(f"{owner.__name__}.{name}", (condition,))

    def _keep_apart(self, callbacks: Sequence[tuple[object, ...]]) -> None:
        """The graph reads Python's state before any callback runs."""
        for fn, *_ in callbacks:
            self._drop_list(getattr(fn, "__self__", None))
            self._drop_identity(fn)
        state = State(follows_libraries=True)
        state.add(ex.Constant(callbacks), callbacks, "callbacks")
        for text, value in self._values.items():
            if state.can_change(value) or _last_name(text) in state.assigned:
                raise Obstacle("a callback may change something that the function reads")

    def _drop_list(self, receiver: object) -> None:
        """Dynamo guards all of ``seen`` for a mere ``seen.append``, which is about to change it."""
        texts = [text for text, value in self._values.items() if value is receiver]
        reads = (bytecode.looks_into(c, self._variable(x)) for x in texts for c in self._codes)
        if type(receiver) is list and not any(reads):
            self._drop(texts)

    def _drop_identity(self, fn: object) -> None:
        """A callback that the function only passes on may be any object of the same type."""
        for text in [text for text, value in self._values.items() if value is fn]:
            inside = [other for other in self._values if other != text and text in other]
            if type(fn) is not FunctionType and all(map(_is_about_type, inside)):
                condition = ex.same(ex.call(type, _source(text)), type(fn))
                self.guards.append(Guard(self._variable(text), (condition,)))
                self._drop([text])

    def _drop(self, texts: Sequence[str]) -> None:
        self.dropped += texts
        for inner in [x for x in self._values if any(outer in x for outer in texts)]:
            del self._values[inner]

    def _variable(self, text: str) -> str:
        """What the function's own code calls the value of a source."""
        if position := re.fullmatch(r"L\['args'\]\[(\d+)\]", text):
            return [*self._parameters[int(position[1]) :], f"args[{position[1]}]"][0]
        cell = re.fullmatch(r"(.*)\.__closure__\[(\d+)\]\.cell_contents", text)
        if cell and isinstance(fn := self._values.get(cell[1]), FunctionType):
            return fn.__code__.co_freevars[int(cell[2])]
        return _last_name(text)


def _source(text: str) -> ex.Expression:
    return ex.Source(text, helpers=compat.guard_helpers())


def _is_no_other_zero(number: float, zero: str) -> bool:
    return number != 0 or repr(number) == zero


def _last_name(text: str) -> str:
    return str(re.findall(r"\w+", text)[-1])


def _is_about_type(text: str) -> bool:
    return text.startswith("type(") or text.endswith((".__class__", ".__name__"))


def _require_understood(value: object) -> None:
    """Dynamo leaves out a wrapper and traces what is inside, and ignores a deque's `maxlen`."""
    if issubclass(type(value), PROXY):
        raise Obstacle("it calls a wrapt wrapper")
    if type(value) is deque and value.maxlen is not None:
        raise Obstacle("it uses a deque with a maximum length")
    if type(value) is CACHED and not _may_skip_cache(value.__wrapped__):
        raise Obstacle("it calls a function with a cache")
    if value is os.environ or value is os.getenv:  # A variable that is not set gets no guard.
        raise Obstacle("it reads an environment variable")


def _may_skip_cache(fn: object) -> bool:
    """Whether running a function can be trusted to give what its cache holds."""
    if type(fn) is not FunctionType:
        return False
    if any("rand" in name for name in fn.__code__.co_names):
        return str(fn.__module__).startswith("torch.")  # It lists functions, and calls none.
    # Array API code caches what it has found out about a class or a namespace.
    is_about_class = fn.__code__.co_varnames[:1] == ("cls",) and "." not in fn.__qualname__
    is_lookup = is_about_class or "array_api_" in str(fn.__module__)
    return is_installed(fn.__globals__) or (is_lookup and is_library(fn.__globals__))

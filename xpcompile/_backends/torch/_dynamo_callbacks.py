"""Finds, on each call, the function and arguments of a callback that Dynamo has traced past.

The callback may be another object on every call, or a lambda that only exists in the trace. So it
is kept as an expression over the call's own arguments and globals, and the graph's tensors.
"""

from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

import torch

from ... import _bytecode
from ..._errors import Obstacle
from . import _private
from ._host import HostCall


def _function(code: Any, scope: Any, defaults: Any, cells: Sequence[Any]) -> FunctionType:
    return FunctionType(code, scope, None, defaults, tuple(map(CellType, cells)))


def _holds_nothing(value: Any) -> bool:
    """Dynamo also calls a list of constants a constant, and in torch 2.16 its ``append`` too."""
    if isinstance(value, BuiltinFunctionType):
        return value.__self__ is None or isinstance(value.__self__, ModuleType)
    kinds = (
        int,
        float,
        complex,
        str,
        bytes,
        type,
        FunctionType,
        ModuleType,
        torch.dtype,
        torch.device,
    )
    return value is None or isinstance(value, kinds)


def evaluate(expression: Any, scope: Mapping[str, Any]) -> Any:
    """The value of one of Dynamo's sources. `scope` has the locals as L and the globals as G."""
    return eval(expression, _private.guard_helpers(), scope)


def scope_of(output: Any) -> dict[str, Any]:
    return {"L": output.local_scope, "G": output.global_scope}


class Callback:
    def __init__(self, tx: Any, fn: Any, args: Sequence[Any], *, is_own: bool) -> None:
        """`is_own` says that xpcompile runs the graph, and so can tell it the call's arguments."""
        self._tx = tx
        self._is_own = is_own
        self._inputs: list[Any] = []
        self._constants: list[Any] = []
        spelled = [self._spell(fn, is_argument=False)]
        spelled += [self._spell(arg, is_argument=True) for arg in args]
        self._code = compile(f"[{', '.join(spelled)}]", "<xpcompile callback>", "eval")
        self._count = len(self._inputs)

    def take_inputs(self) -> list[Any]:
        """The proxies that the graph must deliver. Lets go of the trace."""
        inputs, self._inputs, self._tx = self._inputs, [], None
        return inputs

    def build(self, tensors: Sequence[Any], scope: Mapping[str, Any]) -> list[Any]:
        """The function, followed by its arguments."""
        names = {**scope, "t": tensors, "c": self._constants, "function": _function}
        return list(evaluate(self._code, names))

    def sample(self, scope: Mapping[str, Any]) -> list[Any]:
        return self.build([torch.zeros(())] * self._count, scope)

    def host_call(self) -> HostCall:
        def perform(tensors: Sequence[torch.Tensor], scope: Any) -> Sequence[torch.Tensor]:
            fn, *args = self.build([x.clone() for x in tensors], scope or {})
            fn(*args)
            return []

        return HostCall("callback", perform, is_callback=True)

    def _constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"c[{len(self._constants) - 1}]"

    def _spell(self, variable: Any, *, is_argument: bool) -> str:
        kinds = _private.variables
        source = variable.source
        if source is not None:
            value = evaluate(source.name, scope_of(self._tx.output))
            if not (is_argument and isinstance(value, torch.Tensor)):
                return self._existing(source, value)
        variable = variable.realize()

        def each(items: Sequence[Any]) -> str:
            return "".join(self._spell(item, is_argument=is_argument) + ", " for item in items)

        if isinstance(variable, (kinds.TensorVariable, kinds.SymNodeVariable)):
            self._inputs.append(variable.as_proxy())
            item = ".item()" * isinstance(variable, kinds.SymNodeVariable)
            return f"t[{len(self._inputs) - 1}]{item}"
        if isinstance(variable, kinds.NestedUserFunctionVariable):
            return self._closure(variable)
        if isinstance(variable, kinds.UserMethodVariable):
            owner = self._spell(variable.obj, is_argument=False)
            return f"{self._constant(variable.fn)}.__get__({owner})"
        if hasattr(variable, "obj") and isinstance(getattr(variable, "name", None), str):
            return f"{self._spell(variable.obj, is_argument=False)}.{variable.name}"
        kind = variable.python_type()
        if kind is tuple:
            return f"({each(variable.items)})"
        if kind in (list, dict) and is_argument and variable.items:
            if kind is list:
                return f"[{each(variable.items)}]"
            keys = self._constant([key.vt.as_python_constant() for key in variable.items])
            return f"dict(zip({keys}, [{each(list(variable.items.values()))}]))"
        if variable.is_python_constant() and _holds_nothing(variable.as_python_constant()):
            return self._constant(variable.as_python_constant())
        raise Obstacle("a callback uses an object that the function itself creates")

    def _existing(self, source: Any, value: Any) -> str:
        if self._is_own:
            return str(source.name)
        # The user's graph is compiled for this very object. A method is a new one on each access.
        is_method = source.name.endswith(f".{getattr(value, '__name__', None)}")
        owner = source.base if is_method and hasattr(value, "__self__") else source
        _private.install_guard(owner.make_guard(_private.GuardBuilder.ID_MATCH))
        return self._constant(value)

    def _closure(self, variable: Any) -> str:
        code = variable.get_code()
        if _bytecode.names(code).assigned & set(code.co_freevars) or variable.kwdefaults:
            raise Obstacle("a callback assigns to a variable of the function")
        effects = self._tx.output.side_effects
        cells = (
            [effects.load_cell(cell) for cell in variable.closure.items] if variable.closure else []
        )
        contents = ", ".join(self._spell(cell, is_argument=False) for cell in cells)
        defaults = self._spell(variable.defaults, is_argument=False) if variable.defaults else None
        scope = self._constant(variable.f_globals)
        return f"function({self._constant(code)}, {scope}, {defaults}, [{contents}])"

"""Finds the function and arguments of a callback inside the user's own ``torch.compile``.

The callback may be a lambda that only exists in Dynamo's trace. So it is kept as a template over
the graph's tensors, and over objects whose identity Dynamo guards.
"""

from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType

import torch
from torch import fx

from xpcompile._core.function.arguments import ATOMS
from xpcompile._core.ir.expressions import Constant, Expression, call, display, method
from xpcompile._core.ir.template import Template, hole
from xpcompile._core.runtime.host import HostCall
from xpcompile._core.util import bytecode
from xpcompile._core.util.clones import make_function
from xpcompile._core.util.compat import DynamoFrame, DynamoValue
from xpcompile._core.util.errors import Failure


class Callback:
    """One call of `xpcompile.callback`, whose frame Dynamo is tracing."""

    def __init__(self, frame: DynamoFrame) -> None:
        self._frame = frame
        #: The tensors and symbolic numbers that the graph must pass to the callback.
        self.inputs: list[fx.Proxy] = []
        fn = self._emit(frame["fn"], is_argument=False)
        args = [self._emit(arg, is_argument=True) for arg in frame["args"].items().values()]
        parts = fn, display(tuple, args), display(dict, ())
        self.call = HostCall("callback", Template(display(tuple, parts)))

    def _emit(self, value: DynamoValue, *, is_argument: bool) -> Expression:
        """Return an expression that rebuilds one of Dynamo's values when the callback runs."""
        source = value.source()
        if source is not None:
            real = self._frame.evaluate(source)
            if not (is_argument and isinstance(real, torch.Tensor)):
                return self._existing(value, source, real)
        if (proxy := value.proxy()) is not None:
            self.inputs.append(proxy)
            tensor = hole(len(self.inputs) - 1)
            return tensor if issubclass(value.kind(), torch.Tensor) else method(tensor, "item")
        if (function := value.local_function()) is not None:
            code, scope, cells, defaults, keyword_defaults = function
            if bytecode.names(code).assigned & set(code.co_freevars) or keyword_defaults:
                raise Failure("a callback assigns to a variable of the function")
            contents = display(list, [self._emit(cell, is_argument=False) for cell in cells])
            emitted = defaults and self._emit(defaults, is_argument=False)
            return call(make_function, code, scope, contents, emitted)
        if (bound := value.method()) is not None:
            owner, member = self._emit(bound[0], is_argument=False), bound[1]
            is_named = isinstance(member, str)
            return call(getattr, owner, member) if is_named else call(MethodType, member, owner)
        kind = value.kind()
        # An empty list or dict is most likely for the callback to fill, so a copy will not do.
        if kind is tuple or (kind in (list, dict) and is_argument and value.items()):
            items = {k: self._emit(x, is_argument=is_argument) for k, x in value.items().items()}
            pairs = [part for pair in items.items() for part in pair]
            return display(kind, pairs if kind is dict else items.values())
        if (constant := value.constant()) is not None and _holds_nothing(*constant):
            return Constant(*constant)
        raise Failure("a callback uses an object that the function itself creates")

    def _existing(self, value: DynamoValue, source: str, real: object) -> Expression:
        """Return a constant for an object from outside the trace, and guard its identity."""
        # The user's graph is compiled for this very object. A method is a new one on each access.
        is_method = source.endswith(f".{getattr(real, '__name__', None)}")
        value.guard_identity(of_owner=is_method and hasattr(real, "__self__"))
        return Constant(real)


def _holds_nothing(value: object) -> bool:
    """Return whether a constant of Dynamo's neither is a container nor is bound to one.

    Dynamo also calls a list of constants a constant, and in torch 2.16 its ``append`` too.
    """
    if isinstance(value, BuiltinFunctionType):
        return value.__self__ is None or isinstance(value.__self__, ModuleType)
    return isinstance(value, (*ATOMS, type, FunctionType, ModuleType, torch.dtype, torch.device))

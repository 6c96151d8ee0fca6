"""Finds, on each call, the function and arguments of a callback that Dynamo has traced past.

The callback may be another object on every call, or a lambda that only exists in the trace. So it
is kept as a template over the call's own arguments and globals, and the graph's tensors.
"""

from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType

import torch
from torch import fx

from xpcompile._core.function.arguments import ATOMS
from xpcompile._core.ir.expressions import Constant, Expression, Source, call, display, method
from xpcompile._core.ir.template import Template, hole
from xpcompile._core.runtime.host import HostCall
from xpcompile._core.state.templates import make_function
from xpcompile._core.util import bytecode, compat
from xpcompile._core.util.compat import Frame, Traced
from xpcompile._core.util.errors import Failure


class Callback:
    """`is_own` says that xpcompile runs the graph, and so can tell it the call's arguments."""

    def __init__(self, frame: Frame, *, is_own: bool) -> None:
        self._frame, self._is_own = frame, is_own
        #: What the graph must deliver: tensors and symbolic numbers.
        self.inputs: list[fx.Proxy] = []
        fn = self._emit(frame["fn"], is_argument=False)
        args = [self._emit(arg, is_argument=True) for arg in frame["args"].items().values()]
        parts = fn, display(tuple, args), display(dict, ())
        self.call = HostCall("callback", Template(display(tuple, parts)))

    def sample(self) -> tuple[object, ...]:
        """The function and the arguments in the call that is being traced."""
        tensors = [torch.zeros(())] * len(self.inputs)
        fn, args, _ = self.call.template.build(tensors, self._frame.scope)
        return fn, *args

    def _emit(self, value: Traced, *, is_argument: bool) -> Expression:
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
            spelled = defaults and self._emit(defaults, is_argument=False)
            return call(make_function, code, scope, contents, spelled)
        if (bound := value.method()) is not None:
            owner, member = self._emit(bound[0], is_argument=False), bound[1]
            is_named = isinstance(member, str)
            return call(getattr, owner, member) if is_named else call(MethodType, member, owner)
        kind = value.kind()
        # An empty list or dict is most likely where the callback is to collect.
        if kind is tuple or (kind in (list, dict) and is_argument and value.items()):
            items = {k: self._emit(x, is_argument=is_argument) for k, x in value.items().items()}
            pairs = [part for pair in items.items() for part in pair]
            return display(kind, pairs if kind is dict else items.values())
        if (constant := value.constant()) is not None and _holds_nothing(*constant):
            return Constant(*constant)
        raise Failure("a callback uses an object that the function itself creates")

    def _existing(self, value: Traced, source: str, real: object) -> Expression:
        if self._is_own:
            return Source(source, helpers=compat.guard_helpers())
        # The user's graph is compiled for this very object. A method is a new one on each access.
        is_method = source.endswith(f".{getattr(real, '__name__', None)}")
        value.guard_identity(of_owner=is_method and hasattr(real, "__self__"))
        return Constant(real)


def _holds_nothing(value: object) -> bool:
    """Dynamo also calls a list of constants a constant, and in torch 2.16 its ``append`` too."""
    if isinstance(value, BuiltinFunctionType):
        return value.__self__ is None or isinstance(value.__self__, ModuleType)
    return isinstance(value, (*ATOMS, type, FunctionType, ModuleType, torch.dtype, torch.device))

"""Finds library code that hands a tensor's data to NumPy or C, where it cannot be traced.

The smallest library function around that code which takes and returns tensors becomes a *host
call*: one opaque node of the graph, which calls the function again.
"""

import inspect
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from types import CodeType, FrameType, ModuleType

import numpy as np
from torch import Tensor

from xpcompile._core.ir.blocks import Block
from xpcompile._core.ir.specs import tensors_in
from xpcompile._core.state.facts import is_instance
from xpcompile._core.state.templates import Invocation
from xpcompile._core.trace.tensors.tracer import TensorTracer
from xpcompile._core.util import advice, bytecode
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.arrays import same_data
from xpcompile._core.util.clones import make_function
from xpcompile._core.util.containers import walk
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.origin import Location, stack_of
from xpcompile._core.util.ownership import is_library

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE
#: What such a function may return beside tensors.
_LABELS = (type(None), bool, str)


@dataclass
class _Start:
    """The state when a library function started, in case it has to become a host call."""

    variables: Kwargs
    nodes: int
    take_back: Callable[[], None]
    depth: int
    #: Each container or ``__dict__`` among the variables, with a copy of it.
    copies: list[tuple[Collection[object], Collection[object]]] = field(default_factory=list)


class HostCallFinder:
    """Watches the calls of library functions, and makes host calls of those that export data."""

    def __init__(self, tracer: TensorTracer, fn: object) -> None:
        self.tracer = tracer
        #: The code of the function being compiled, which must not become a node.
        self.own_codes = set()
        while fn is not None:
            callee = fn if hasattr(fn, "__code__") else type(fn).__call__
            self.own_codes.add(getattr(callee, "__code__", None))
            fn = getattr(fn, "__wrapped__", None) or getattr(fn, "func", None)
        self._starts: dict[FrameType, _Start] = {}
        #: While data is outside torch: the frame that has to return before tracing can go on.
        self.open: FrameType | None = None
        self._stack: list[Location] = []
        self._exported: list[tuple[Tensor, Tensor]] = []
        self._numpy_errors = np.geterr()

    def on_call(self, frame: FrameType) -> None:
        """Save the arguments of a library function that is starting, and the tracer's position."""
        if self.open is not None or frame.f_code.co_flags & _RESUMABLE:
            return
        tracer, variables = self.tracer, dict(frame.f_locals)
        nodes, depth = len(tracer.open[-1].nodes), len(tracer.open)
        entry = self._starts[frame] = _Start(variables, nodes, tracer.checkpoint(), depth)
        for name, value in variables.items():
            if type(value) in (dict, list) and not tracer.run.state.fact_of(value):
                variables[name] = value.copy()
                if name != inspect.getargs(frame.f_code).varkw:
                    entry.copies.append((value, variables[name]))
            elif is_instance(value) and not isinstance(value, Tensor):
                entry.copies.append((vars(value), vars(value).copy()))

    def export(self, tensor: Tensor, how: str) -> None:
        """Pause tracing, as the data of `tensor` is about to leave torch by the method `how`."""
        tracer = self.tracer
        if self.open is None:
            if how == "tolist" and tracer.is_constant(tensor):
                return
            frame = tracer.run.caller()
            self._stack = stack_of(frame, tracer.run.entry)
            self._wait_for(frame)
            tracer.run.paused += 1
        if tensor in tracer.values or tracer.run.state.fact_of(tensor):
            self._exported.append((tensor, tensor.detach().clone()))

    def _wait_for(self, frame: FrameType | None) -> None:
        """Pick the innermost library function from `frame` outwards, or raise a `Failure`."""
        for outer in self.tracer.run.frames(frame):
            if not is_library(outer) or outer.f_code in self.own_codes:
                break
            if outer in self._starts:
                self.open = outer
                return
        remedy = f"{advice.USE_XP} {advice.KEEP_ARRAY}"
        raise Failure("it converts a tensor to NumPy or to Python data", remedy, self._stack)

    def on_return(self, frame: FrameType, result: object) -> None:
        """Make a node of the awaited function as it returns, or else wait for its caller."""
        entry = self._starts.pop(frame, None)
        if frame is not self.open or entry is None:
            return
        if not self._close(frame, entry, result):
            self._wait_for(frame.f_back)

    def _close(self, frame: FrameType, entry: _Start, result: object) -> bool:
        """Make a host call of a returning function, and return whether that was possible.

        It is only if the function has had no effect, and no data gets out of it but in new tensors.
        """
        tracer, block = self.tracer, self.tracer.open[-1]
        inner, outputs = Block([], block.nodes[entry.nodes :]), tensors_in(result)
        made = {id(x) for node in inner.nodes for x in walk(node.result)}
        written = (x.base for node in inner.all_nodes() for x in node.writes)
        if (
            not bytecode.is_returning(frame.f_code, frame.f_lasti)
            or len(tracer.open) != entry.depth
            or not all(isinstance(x, Tensor) or type(x) in _LABELS for x in walk(result))
            or not all(_is_unchanged(now, before) for now, before in entry.copies)
            or any(id(x) not in made and tracer.homes[x] is block for x in written)
            or not all(same_data(now, before) for now, before in self._exported)
            or any(_shares_memory(y, x) for y in outputs for x in tensors_in(entry.variables))
            or any(y.requires_grad for y in outputs)
            or any(node.effect for node in inner.all_nodes())  # It would draw twice.
        ):
            return False
        try:
            call = self._call(frame, entry.variables)
            tracer.emit(call, [])
        except Failure:
            return False
        entry.take_back()
        name = f"{frame.f_globals['__name__']}.{frame.f_code.co_qualname}"
        tracer.bind(tracer.host_call(name, call, result), outputs)
        self.open = None
        self._exported.clear()
        tracer.run.paused -= 1
        return True

    def _call(self, frame: FrameType, variables: Kwargs) -> Invocation:
        """Return a function with its arguments, which repeats what `frame` did."""
        code = frame.f_code
        if not variables.keys() >= set(code.co_freevars) or bytecode.names(code).assigned:
            raise Failure("it assigns to variables outside itself")
        names, more_args, more_kwargs = inspect.getargs(code)
        args = [variables[name] for name in names[: code.co_argcount]]
        args += variables[more_args] if more_args else []
        kwargs = {name: variables[name] for name in names[code.co_argcount :]}
        kwargs |= variables[more_kwargs] if more_kwargs else {}
        cells = tuple(variables[name] for name in code.co_freevars)
        errors = {} if np.geterr() == self._numpy_errors else dict(np.geterr())
        module = sys.modules[frame.f_globals["__name__"]]
        return _call_again, (code, module, cells, errors, *args), kwargs


def _call_again(
    code: CodeType, module: ModuleType, cells: Args, errors: Kwargs, /, *args: object, **kw: object
) -> object:
    with np.errstate(**errors):
        return make_function(code, vars(module), cells)(*args, **kw)


def _is_unchanged(now: Collection[object], before: Collection[object]) -> bool:
    now, before = ([*x, *x.values()] if isinstance(x, dict) else x for x in (now, before))
    return len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True))


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    storage = b.untyped_storage()
    return bool(a.numel()) and 0 <= a.data_ptr() - storage.data_ptr() < storage.nbytes()

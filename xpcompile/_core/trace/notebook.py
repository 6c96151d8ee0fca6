"""The running account of a recording: whether it is on, and where its tensors have come from."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Like, Node, Spec, Value, values_in
from xpcompile._core.ir.builder import GraphBuilder
from xpcompile._core.ir.expressions import Constant, Variable
from xpcompile._core.ir.operators import aten
from xpcompile._core.runtime.host import HostCall
from xpcompile._core.state.libraries import NamesRead
from xpcompile._core.state.templates import Call
from xpcompile._core.state.walk import State
from xpcompile._core.trace.aliased import AliasedBuffers
from xpcompile._core.trace.failures import Abort, Passing, Warned, as_failure
from xpcompile._core.util import arrays, compat, interrupts
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.origin import Location, stack_of
from xpcompile._core.util.ownership import is_own_file, is_trusted

T = TypeVar("T")


@dataclass(eq=False, kw_only=True)
class Notes:
    """What the watchers note beside the graph, and a finished recording keeps."""

    #: For each parameter of the graph, a variable of the guards or a constant tensor.
    inputs: list[Variable | Constant] = field(default_factory=list)
    #: Those of the constants that are older than the call, but that the guards cannot reach.
    unguarded: list[Tensor] = field(default_factory=list)
    host_calls: list[HostCall] = field(default_factory=list)
    #: The values that Python has read from the data, in order, and where it read them.
    path: list[str] = field(default_factory=list)
    reads: list[list[Location]] = field(default_factory=list)
    #: Why the graph does not hold, if Python has computed with a float from the data.
    float_read: Failure | None = None
    #: What callbacks have changed, and whether by assigning it.
    volatile: list[tuple[str, bool]] = field(default_factory=list)
    #: Whether torch has warned. Many of its warnings come only once.
    torch_warned: bool = False
    #: Whether the user's code has put a tensor in a set, or looked one up in a dict.
    hashes_tensors: bool = False
    #: Whether the user's code has branched on the data, and whether it was rewritten not to.
    user_branches: bool = False
    is_rewritten: bool = False
    #: Whether a result is an input, or a view of one, on some path. That path runs plain.
    may_return_input: bool = False
    #: The user's functions that have run.
    codes: list[CodeType] = field(default_factory=list)
    #: What the installed functions that have run name.
    libraries: NamesRead = field(default_factory=dict)


class _Pause:
    """A context manager. One from `contextlib` would take a tenth of a recording's time."""

    def __init__(self, notebook: "Notebook") -> None:
        self.notebook = notebook

    def __enter__(self) -> None:
        self.notebook.paused += 1

    def __exit__(self, *exception: object) -> None:
        self.notebook.paused -= 1


class Notebook(GraphBuilder):
    def __init__(self, state: State, entry: FrameType, *, needs_grad: bool) -> None:
        super().__init__(needs_grad=needs_grad)
        self.state = state
        #: The frame that makes the call.
        self.entry = entry
        self.notes, self.aliased = Notes(), AliasedBuffers()
        self.failure: Failure | None = None
        #: One that is going to end the call at its next use of torch.
        self.overdue: Failure | None = None
        #: How many reasons there are not to record just now.
        self.paused = 0
        #: Whether the tensors stand for NumPy's arrays.
        self.is_for_numpy = False
        #: Whether this is a second run of the call, and whether that is under way.
        self.is_retrace = self._is_running = False
        #: The state that each open speculative run can reach, and must not change.
        self.speculations: list[State] = []
        #: How many of those runs are of a loop's body.
        self.looping = 0
        #: The steps of functions that have become host calls. They count only if others need them.
        self.superseded: set[Node] = set()
        self._constants: set[Value] = set()
        self._modes: list[Any] = []

    @property
    def active(self) -> bool:
        return not self.paused and self.failure is None

    @property
    def aborts(self) -> bool:
        """Whether `stop` ends what is running."""
        return bool(self.speculations) or (self.is_retrace and self._is_running)

    def pause(self) -> "_Pause":
        return _Pause(self)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        paused, self.paused = self.paused, 0
        try:
            yield
        finally:
            self.paused = paused

    @contextmanager
    def watching(self, interceptor: TorchFunctionMode) -> Iterator[None]:
        had_cache = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # A cast from the cache would look like a constant.
        try:
            modes: list[Any] = [self, interceptor]
            for mode in modes:
                self._modes.append(mode)
                mode.__enter__()
            self._is_running = True
            with suppress(*[Abort] * self.is_retrace):
                yield
        finally:
            self._is_running = False
            self.leave()
            torch.set_autocast_cache_enabled(had_cache)

    @contextmanager
    def without_interceptor(self) -> Iterator[None]:
        """For a long stretch of a pause. Under it, a small operation takes thrice as long."""
        with ExitStack() as stack:
            for top in compat.function_modes()[-1:]:
                if any(top is mode for mode in self._modes):
                    top.__exit__(None, None, None)
                    stack.callback(top.__enter__)
            yield

    def leave(self) -> bool:
        """Get out of the way of a call that is no longer recorded. False if that has to wait."""
        on_top = (compat.dispatch_mode(), *compat.function_modes()[-1:])
        for mode in [mode for mode in self._modes if any(mode is top for top in on_top)]:
            self._modes.remove(mode)
            mode.__exit__(None, None, None)
        return not self._modes

    def stop(self, failure: Failure, frame: FrameType | None = None) -> None:
        """Give up recording. The call goes on as a plain one, unless this `aborts`."""
        if self.failure is None:
            stack = failure.stack or stack_of(frame or sys._getframe(), self.entry)
            kind = Passing if isinstance(failure, Warned) and self.notes.path else type(failure)
            self.failure = kind(failure.cause, failure.advice, stack)
            self.state.meter.is_abandoned = True
        if self.aborts:
            raise Abort

    def attempt(self, note: Callable[..., T], *args: object) -> T | None:
        """Take a note, unless that meets an obstacle."""
        try:
            return note(*args) if self.failure is None else None
        except Exception as error:
            interrupts.reraise(error)
            self.stop(as_failure(error))
            return None

    def caller(self) -> FrameType:
        """The innermost frame that is neither xpcompile's nor torch's."""
        frame = sys._getframe()
        while frame.f_back is not None and frame is not self.entry:
            module = frame.f_globals.get("__name__", "")
            if not (is_own_file(frame.f_code.co_filename) or module.partition(".")[0] == "torch"):
                break
            frame = frame.f_back
        return frame

    # Where tensors come from

    def unknown(self, tensor: Tensor) -> Value:
        fact = self.state.fact_of(tensor)
        self.notes.inputs.append(Constant(tensor) if fact is None else fact.variable)
        if fact is None:
            self.notes.unguarded.append(tensor)
        value = self.add_param(tensor, self.root)
        self._note_special(tensor, value)
        return value

    def _note_special(self, tensor: Tensor, value: Value) -> None:
        """A NumPy call's graph for finite data needs fewer checks, so other data get another."""
        if self.is_for_numpy and not self.is_finite(tensor):
            self.root.nodes.append(Node(primitives.tolerate, (value, "")))
            self.note_path("not finite")

    def is_finite(self, tensor: Tensor) -> bool:
        with self.pause(), compat.without_modes():
            return arrays.is_finite(tensor.numpy(force=True))

    def literal(self, tensor: Tensor) -> None:
        """Note a tensor that was made from Python or NumPy data."""
        with self.pause():
            if tensor.nbytes > arrays.MAX_COPY:
                cause = "it makes a large tensor of other data, which a graph would copy"
                raise Failure(cause, "Convert it once, outside the function.")
            if tensor.ndim == 0:
                options = {"dtype": tensor.dtype, "device": tensor.device}
                value = self.compute(aten.full.default, [], tensor.item(), **options)
            else:
                self.notes.inputs.append(Constant(tensor.detach().clone()))
                self.root.params.append(self.new_value(Spec.of(tensor), self.root))
                self._note_special(tensor, self.root.params[-1])
                value = self.compute(aten.clone.default, self.root.params[-1])
            if self._is_aliased(tensor):
                self.aliased.add_array(value, tensor)
        self.values[tensor] = value
        self._constants.add(value)

    def _is_aliased(self, tensor: Tensor) -> bool:
        """A library is trusted with the arrays that it has made itself."""
        if tensor.untyped_storage().resizable():
            return False
        if not is_trusted(self.caller()):
            return True
        return tensor.is_cpu and any(
            np.may_share_memory(tensor.numpy(), x) for x in self.state.arrays()
        )

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether the signature of the call alone decides the data of `tensor`."""
        value = self.values.get(tensor)
        return value is not None and value.base in self._constants

    def vary(self, value: Value) -> None:
        self._constants.discard(value.base)

    def propagate(self, node: Node) -> None:
        """What is computed from constants alone is one too."""
        if not node.effect and all(value.base in self._constants for value in node.operands()):
            self._constants.update(values_in(node.result))
        else:
            for value in node.writes:
                self.vary(value)

    def note_path(self, outcome: object) -> None:
        """Note something that Python has learnt from the data."""
        self.notes.path.append(repr(outcome))
        self.notes.reads.append(stack_of(self.caller(), self.entry))

    def before_graph(self, call: Call, likes: list[Like]) -> list[Value] | None:
        """Inputs for the results of a call, with any sizes, if it can be made before the graph.

        Those sizes depend on the data, and are `likes` just now. The inputs must not be changed.
        """
        return None

    def mark(self) -> tuple[int, ...]:
        """For `forget_reads`."""
        return (len(self.notes.path),)

    def forget_reads(self, mark: tuple[int, ...]) -> None:
        """What Python has learnt since `mark` no longer matters."""
        del self.notes.path[mark[0] :], self.notes.reads[mark[0] :]

"""Notes the ATen operations of a real call, and each value that Python reads from them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

import torch

from .... import _advice, _bytecode
from ...._errors import Obstacle, summary
from ...._origin import is_library_scope, is_own_file, stack_of
from .. import _private, _safety
from .._host import HostCall, Unmet
from .._ir import Spec, Step, Value, tensors_in, transform, values_in, written_by
from .._lowering import Lowering
from .._tracer import Tracer
from .masks import Masks
from .state import State
from .template import Template

aten = torch.ops.aten
Tensor = torch.Tensor
T = TypeVar("T")


class Abort(BaseException):
    """Ends a speculative run before it does anything that cannot be undone."""


class Warned(Obstacle):
    """The call has issued a warning, which a graph would not."""

    def __init__(self) -> None:
        super().__init__(
            "it issues a warning", "Issue it with xpcompile.check(ok, message, Warning)."
        )


class Passing(Obstacle):
    """An obstacle that other data may well avoid."""


def as_obstacle(error: Exception) -> Obstacle:
    """Nothing that goes wrong in taking notes may disturb the call."""
    if isinstance(error, Obstacle):
        return error
    return Obstacle(f"recording it failed ({summary(error)})")


def holds(lowering: Lowering, x: Tensor, value: Any) -> None:
    """A step: `x` still has the value that Python read."""
    x = x.reshape(())
    if isinstance(value, bool):
        lowering.expect(x.bool() if value else ~x.bool())
    elif isinstance(value, (float, complex)):
        same = x.isnan() if value != value else x == value
        lowering.expect(same & (1 / x == 1 / torch.full_like(x, value)) if value == 0 else same)
    else:
        lowering.expect((x.trunc() if x.is_floating_point() else x) == value)


class Recorder(Tracer):
    def __init__(self, state: State, entry: FrameType, *, needs_grad: bool) -> None:
        super().__init__(needs_grad=needs_grad)
        self.state = state
        #: The frame that makes the call.
        self.entry = entry
        #: For each parameter of the graph, the name of a guarded variable or a constant tensor.
        self.feeds: list[str | Tensor] = []
        #: Tensors that existed before the call, but that the guards cannot reach.
        self.strangers: list[Tensor] = []
        self.host_calls: list[HostCall] = []
        self.templates: list[Template] = []
        #: The values that Python has read, in order, and where it read them.
        self.path: list[Any] = []
        self.reads: list[Any] = []
        self.masks = Masks(self)
        self.obstacle: Obstacle | None = None
        #: How many reasons there are not to record just now.
        self.paused = 0
        #: How many speculative runs are open, and how many of them are of a loop's body.
        self.speculating = self.looping = 0
        self._constants: set[Value] = set()
        self._outcomes: dict[Any, Any] = {}
        self._modes: list[Any] = []

    @property
    def active(self) -> bool:
        return not self.paused and self.obstacle is None

    @contextmanager
    def pause(self) -> Iterator[None]:
        self.paused += 1
        try:
            yield
        finally:
            self.paused -= 1

    @contextmanager
    def watching(self, interceptor: Any) -> Iterator[None]:
        self._modes = [mode.__enter__() for mode in (self, interceptor)]
        try:
            yield
        finally:
            for mode in reversed(self._modes):
                mode.__exit__(None, None, None)

    def leave(self) -> None:
        """Get out of the way of a call that is no longer recorded, as far as is safe now."""
        on_top = (_private.dispatch_mode(), *_private.function_modes()[-1:])
        for mode in [mode for mode in self._modes if any(mode is top for top in on_top)]:
            self._modes.remove(mode)
            mode.__exit__(None, None, None)

    def stop(self, obstacle: Obstacle, frame: FrameType | None = None) -> None:
        """Give up recording. The call goes on as a plain one."""
        if self.obstacle is None:
            stack = obstacle.stack or stack_of(frame or sys._getframe(), self.entry)
            passes = isinstance(obstacle, Passing) or (isinstance(obstacle, Warned) and self.path)
            kind = Passing if passes else Obstacle
            self.obstacle = kind(obstacle.cause, obstacle.advice, stack)
        if self.speculating:
            raise Abort

    def attempt(self, note: Callable[..., T], *args: Any) -> T | None:
        """Take a note, unless that meets an obstacle."""
        try:
            return note(*args) if self.obstacle is None else None
        except Exception as error:
            self.stop(as_obstacle(error))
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
        value = self.masks.materialise(tensor)
        if value is not None:
            return value
        fact = self.state.fact_of(tensor)
        self.feeds.append(tensor if fact is None else fact.name)
        self.strangers += [tensor] * (fact is None)
        return self.add_param(tensor, self.root)

    def literal(self, tensor: Tensor) -> None:
        """Note a tensor that was made from Python or NumPy data."""
        with self.pause():
            if tensor.ndim == 0:
                options = {"dtype": tensor.dtype, "device": tensor.device}
                value = self.compute(aten.full.default, [], tensor.item(), **options)
            else:
                self.feeds.append(tensor.detach().clone())
                self.root.params.append(Value(self.root))
                value = self.compute(aten.clone.default, self.root.params[-1])
        self.values[tensor] = value
        self._constants.add(value)

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether the signature of the call alone decides the data of `tensor`."""
        value = self.values.get(tensor)
        return value is not None and value.base in self._constants

    def vary(self, value: Value) -> None:
        self._constants.discard(value.base)

    # Operators

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.active or op.namespace in ("prim", "profiler"):
            if self.obstacle is None and self.speculating:
                for tensor in written_by(op, args, kwargs):
                    if tensor in self.values or self.state.fact_of(tensor):
                        self.attempt(self.writable, tensor)
            return op(*args, **kwargs)
        if _private.is_composite(op):
            with self:
                result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        with self.pause():
            finish = self.attempt(self._begin, op, args, kwargs)
            try:
                result = op(*self._harmless(op, args, kwargs), **kwargs)
            except Exception as error:
                if isinstance(error, NotImplementedError) and finish is not None:
                    self._drop_last(op)
                else:
                    self.stop(Obstacle(f"it catches an error from {op}", _advice.CHECK))
                raise
            if finish is not None:
                self.attempt(finish, result)
        return result

    def _drop_last(self, op: Any) -> None:
        steps = self.open[-1].steps
        if steps and steps[-1].op is op:
            steps.pop()

    def _harmless(self, op: Any, args: Any, kwargs: Any) -> Any:
        """A speculative run may have data that the program would never let through."""
        rule = _safety.RULES.get(op.overloadpacket) if self.speculating else None
        if rule is None:
            return args
        args = list(args)
        self.attempt(rule, lambda ok: None, args, kwargs)
        return args

    def _begin(self, op: Any, args: Any, kwargs: Any) -> Callable[[Any], None]:
        """Look at an operator before it runs. Returns what to do with its result."""
        if self.needs_grad and _private.inside_custom_function():
            raise Obstacle(
                "it uses a custom torch.autograd.Function", "Compile the code around it."
            )
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            return self.literal
        if op is _private.READ_SCALAR:
            return lambda value: self.read(args[0], value)
        if torch.Tag.nondeterministic_seeded in op.tags and _is_random(op, args, kwargs):
            raise Obstacle("it draws random numbers", "Draw them outside, and pass them in.")
        if op in (aten.equal.default, aten.allclose.default):
            return lambda outcome: self._compared(op, args, kwargs, outcome)
        finish = self.masks.begin(op, args, kwargs)
        if finish is not None:
            return finish
        if torch.Tag.dynamic_output_shape in op.tags and op is not aten.index.Tensor:
            return lambda result: self._on_host(op, args, kwargs, result)
        if torch.Tag.data_dependent_output in op.tags:
            raise Obstacle(f"it reads data into Python through {op}", _advice.KEEP_ARRAY)
        step = self.prepare(op, args, kwargs)
        shapes = [(tensor, tensor.shape) for tensor in written_by(op, args, kwargs)]

        def finish_ordinary(result: Any) -> None:
            if step.writes and any(tensor.shape != shape for tensor, shape in shapes):
                raise Obstacle("it resizes an array that it passes as out=")
            self.complete(step, result)
            self._propagate(step)

        return finish_ordinary

    def _propagate(self, step: Step) -> None:
        if all(value.base in self._constants for value in step.operands()):
            self._constants.update(values_in(step.result))
        else:
            for value in step.writes:
                self.vary(value)

    def _compared(self, op: Any, args: Any, kwargs: Any, outcome: bool) -> None:
        if op is aten.allclose.default:
            same = self.compute(aten.isclose.default, *args, **kwargs)
        elif args[0].shape == args[1].shape:
            same = self.compute(aten.eq.Tensor, *args)
        else:
            return
        self.pin(self.compute(aten.all.default, same), outcome)

    def _on_host(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        """An operator whose result's shape depends on the data runs outside the kernels."""
        if self.needs_grad and any(x.requires_grad for x in tensors_in((args, kwargs))):
            raise Obstacle(f"it needs gradients through {op}, whose shape depends on the data")
        self.host_call(str(op), op, args, kwargs, result)

    # Calls to Python

    def template(self, value: Any, inputs: list[Tensor], *, frozen: bool = False) -> Template:
        """A template for `value`, whose tensors are added to `inputs`."""

        def special(item: Any) -> str | None:
            if not isinstance(item, Tensor) or (frozen and self.state.fact_of(item)):
                return None
            inputs.extend([item] * all(item is not other for other in inputs))
            return f"t[{[id(x) for x in inputs].index(id(item))}]"

        return Template(value, self.state, special, frozen=frozen)

    def host_call(self, name: str, fn: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Add a call of `fn`, which must give results like `result` again."""
        inputs: list[Tensor] = []
        template = self.template((fn, args, kwargs), inputs)
        build, expected = template.compile(), _outline(result)

        def perform(tensors: Any, scope: Any) -> list[Tensor]:
            fn, args, kwargs = build(tensors, *map(scope.get, template.variables))
            result = fn(*args, **kwargs)
            if _outline(result) != expected:
                raise Unmet
            return [x.resolve_conj() for x in tensors_in(result)]

        outputs = tensors_in(result)
        likes = [(list(y.shape), y.dtype, y.device) for y in outputs]
        self.bind(self.add_host_call(HostCall(name, perform), [template], inputs, likes), outputs)
        self.note_path(expected)

    def add_host_call(
        self, call: HostCall, templates: list[Template], inputs: Any, likes: Any
    ) -> Step:
        step = self.append(Lowering.host, (len(self.host_calls), inputs, likes))
        self.host_calls.append(call)
        self.templates += templates
        return step

    # Values that Python reads

    def read(self, tensor: Tensor, value: Any) -> None:
        """Python has read `value` from a tensor, and may do anything with it."""
        if self.is_constant(tensor):
            return
        frame = self.caller()
        is_users = not is_library_scope(frame.f_globals)
        # Another call would hardly have the same float, unless it is a count or a setting.
        is_count = not is_users and isinstance(value, float) and value.is_integer()
        if isinstance(value, (float, complex)) and not is_count and not self.state.fact_of(tensor):
            advice = _advice.for_control_flow(stack_of(frame, self.entry)) or _advice.KEEP_ARRAY
            raise Obstacle("it computes in Python with the value of an array", advice)
        if is_users:
            self._judge(tensor, value, frame)
        self.pin(self.value_of(tensor), value)

    def _judge(self, tensor: Tensor, value: Any, frame: FrameType) -> None:
        """Refuse the reads in the user's code whose guard could hardly ever hold."""
        advice = _advice.for_control_flow(stack_of(frame, self.entry))
        if self.looping and self.value_of(tensor).block is not self.root:
            raise Obstacle(
                "the body of a loop reads the value of an array in Python",
                advice or _advice.KEEP_ARRAY,
            )
        place = id(frame), frame.f_code, frame.f_lineno
        repeats = isinstance(value, bool) and frame.f_lineno in _bytecode.lines_in_loops(
            frame.f_code
        )
        if repeats and self._outcomes.setdefault(place, value) != value:
            cause = "a Python loop depends on the values in an array"
            raise Obstacle(cause, advice or _advice.WHILE)

    def pin(self, value: Value, outcome: Any) -> None:
        self.append(holds, (value, outcome))
        self.note_path(outcome)

    def note_path(self, outcome: Any) -> None:
        self.path.append(repr(outcome))
        self.reads.append(stack_of(self.caller(), self.entry))

    def describe(self, tensor: Tensor) -> Spec:
        return Spec.of(tensor)


def _outline(result: Any) -> Any:
    return transform(lambda x: (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x, result)


def _is_random(op: Any, args: Any, kwargs: Any) -> bool:
    """Attention is tagged as random whether or not it drops anything."""
    names = [parameter.name for parameter in _private.schema(op).arguments]
    return "dropout_p" not in names or bool(
        {**dict(zip(names, args, strict=False)), **kwargs}.get("dropout_p")
    )

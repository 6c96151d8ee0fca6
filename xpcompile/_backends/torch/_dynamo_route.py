"""The first route: Dynamo reads the function's bytecode, and says what its graph depends on.

Dynamo is called directly, not through ``torch.compile``. So nothing runs until the graph is ready,
and a warm call is its guards and its rewritten bytecode, without the cost of frame evaluation.
"""

import builtins
import functools
import itertools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch

from ... import _advice
from ..._errors import Obstacle, summary
from ..._events import Graph
from ..._origin import Location
from ..._typing import Args, Kwargs
from ..base import MAX_OPERATIONS, Job, too_large
from . import _private, _program
from ._dynamo_audit import Audit
from ._dynamo_callbacks import evaluate
from ._dynamo_numbers import without_values
from ._dynamo_resolvers import resolving_namespaces
from ._host import run_with
from ._ir import all_steps
from ._lowering import Lowered, Lowering
from ._plan import MISS, Plan, require_ordinary
from ._replay import Replay, fake_input
from ._session import fake_tensors_allowed

_SETTINGS = {
    # Dynamo's imitation of NumPy has other dtypes and no warnings.
    "trace_numpy": False,
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": False,
    "do_not_emit_runtime_asserts": True,
    "record_runtime_overhead": False,
    "skip_nnmodule_hook_guards": False,
    "specialize_float": False,
    "suppress_errors": False,
}
#: Dynamo takes a few seconds for this many.
_MAX_INSTRUCTIONS = 100_000
_MAX_SINGLE_USE = 8
_SOURCE = "def entry(args, kwargs): return fn(*args, **kwargs)"
_ENTRY = compile(_SOURCE, __file__, "exec").co_consts[0]
_serials = itertools.count()


class Unreadable(Exception):
    """Dynamo cannot make one sound graph of the function, though a recording might."""

    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle.cause)
        self.obstacle = obstacle


class DynamoRoute:
    def __init__(self, job: Job) -> None:
        self.job = job
        # Dynamo makes a size dynamic once it has seen two, and keeps that history by this name.
        self._code = _ENTRY.replace(co_name=f"entry_{next(_serials)}")
        self._last_guards: Any = None
        self._single_use = 0

    def compile(self, args: Args, kwargs: Kwargs) -> Plan:
        """Raises `Unreadable`, or an `Obstacle` that would stop a recording too."""
        job, options = self.job, self.job.options.torch
        scope = {"fn": job.fn, "__name__": __name__, "__builtins__": builtins}
        with ExitStack() as stack:
            with _unreadable_on_error():
                stack.enter_context(_private.settings(dynamo=_SETTINGS))
                if options.get("dynamic") is not None:
                    stack.enter_context(_private.set_enable_dynamic(options["dynamic"]))
                stack.enter_context(_private.dynamo_frame())
                capture, callbacks, has_side_effects = _capture(
                    FunctionType(self._code, scope), args, kwargs
                )
                traced, given = capture.graph_capture_output, capture.backend_input
                audit = Audit(traced, callbacks, job.parameters.names)
                graph = _lower(given, options) if given else None
                self._require_reusable(given, has_side_effects)
            if graph is not None:
                account = job.ledger.compiling(
                    job.describe(args, kwargs), self._why_again(args, kwargs)
                )
                scope[given.backend_id] = _program.build(graph, options, account)
            with _unreadable_on_error():
                guards = _Guards(traced, self._code, audit.conditions, scope)
        self._last_guards = guards
        job.ledger.graph = Graph(
            "dynamo",
            sum(1 for _ in all_steps(graph.block)) if graph else 0,
            audit.guarded(),
            ["callback"] * bool(callbacks),
        )
        calls = [callback.host_call() for callback in callbacks]
        return _plan(guards, FunctionType(traced.bytecode, scope), calls)

    def _require_reusable(self, given: Any, has_side_effects: bool) -> None:
        """Give up on graphs that each serve one value. A recording can share one among many."""
        shapes = given.fake_mode.shape_env if given else None
        fixed = [x for x, value in shapes.replacements.items() if value.is_number] if shapes else []
        if any(".size()" in shapes.var_to_sources[x][0].name for x in fixed):  # type: ignore[union-attr]
            raise Obstacle("it needs the value of a size that changes")
        # A list that the function appends to is guarded by its length.
        self._single_use += has_side_effects or not all(symbol.is_integer for symbol in fixed)
        if self._single_use > _MAX_SINGLE_USE:
            raise Obstacle(
                "it needs the value of a float, or of a side effect, that keeps changing"
            )

    def _why_again(self, args: Args, kwargs: Kwargs) -> str:
        guards = self._last_guards
        return guards.why_not({"args": args, "kwargs": kwargs}) if guards else ""


@contextmanager
def _unreadable_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Unreadable(_explain(error)) from None


def _explain(error: BaseException) -> Obstacle:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, Obstacle):
        cause = cause.__cause__ or cause.__context__
    frames = getattr(error, "real_stack", None) or ()
    stack = [Location(frame.filename, frame.lineno) for frame in frames]
    if cause is not None:
        return Obstacle(cause.cause, cause.advice, cause.stack or stack)
    reason = summary(error).partition(": ")[2]
    return Obstacle(f"Dynamo cannot read it ({reason})", _advice.for_control_flow(stack), stack)


def _capture(entry: FunctionType, args: Args, kwargs: Kwargs) -> tuple[Any, list[Any], bool]:
    """Dynamo's trace, the callbacks in it, and whether it changes Python's state."""
    from ._dynamo_engine import TRACE

    steps = itertools.count()
    outputs: list[Any] = []

    def limited(step: Any, translator: Any) -> Any:
        outputs[:] = [translator.output]
        if next(steps) > _MAX_INSTRUCTIONS or len(translator.output.graph.nodes) > MAX_OPERATIONS:
            raise too_large()
        return step(translator)

    callbacks = TRACE.callbacks = []
    try:
        with (
            _private.intercept(_private.Translator, "step", limited),
            without_values(),
            resolving_namespaces(),
            _private.function_mode_state,
        ):
            capture = _private.fullgraph_capture(entry, (args, kwargs))
    finally:
        TRACE.callbacks = TRACE.structure = None
    # Both would happen outside the graph: before a failed check, or after every callback.
    if outputs[0].random_calls:
        raise Obstacle("it draws random numbers in Python")
    has_side_effects = _private.has_side_effects(outputs[0])
    if callbacks and has_side_effects:
        raise Obstacle("it has both callbacks and other side effects")
    return capture, callbacks, has_side_effects


def _lower(given: Any, options: Any) -> Lowered:
    for real in given.example_inputs:
        if isinstance(real, torch.Tensor):
            require_ordinary(real)
    module, fake_mode = given.graph_module, given.fake_mode
    placeholders = module.graph.find_nodes(op="placeholder")
    conjugated = [
        i for i, x in enumerate(given.example_inputs) if isinstance(x, torch.Tensor) and x.is_conj()
    ]
    grad_mode = torch.is_grad_enabled()
    with fake_tensors_allowed():
        inputs = [fake_input(node.meta["example_value"], fake_mode) for node in placeholders]
        needs_grad = grad_mode and any(getattr(x, "requires_grad", False) for x in inputs)
        lowering = Lowering(
            fake_mode, needs_grad=needs_grad, repair=_program.needs_repairs(options)
        )
        state = _private.GlobalStateGuard()
        graph = lowering.lower(inputs, Replay(module, lowering).run, conjugated)
        if not state.check():
            raise Obstacle("it changes a setting of torch")
    return graph


class _Guards:
    """Dynamo's guards for one graph."""

    def __init__(self, traced: Any, code: Any, conditions: list[str], scope: dict[str, Any]):
        watched = []

        def watch(id_ref: Any, manager: Any, value: Any, name: str) -> int:
            # A guard on an object's id must not outlive the object. Dynamo's own way of seeing to
            # that needs its cache, and would keep the function alive.
            try:
                watched.append(weakref.ref(value, expire))
            except TypeError:
                watched.append(value)
            return id(value)

        state = self.state = [True]

        def expire(reference: Any) -> None:
            state[0] = False

        with _private.intercept(_private.CheckFunctionManager, "id_ref", watch):
            self.root = traced.build_guards(code).guard_manager.root
        self.watched = watched
        self.scope = scope
        self.more = None
        if conditions:
            source = f"lambda L, G: ({') and ('.join(conditions)})"
            self.more = functools.partial(evaluate(source, {}), G=scope)

    def __del__(self) -> None:
        # torch 2.11 never frees its guards, and they hold the scope with the function in it.
        vars(self).get("scope", {}).clear()

    def why_not(self, local: dict[str, Any]) -> str:
        parts = self.root.check_verbose(local).verbose_code_parts
        return (
            f"this no longer held: {parts[0].partition('#')[0].strip()}" if parts else "a new state"
        )


def _plan(guards: _Guards, run: FunctionType, calls: list[Any]) -> Plan:
    check, alive, more = guards.root.check, guards.state, guards.more

    def plan(args: Args, kwargs: Kwargs) -> Any:
        local = {"args": args, "kwargs": kwargs}
        if not (alive[0] and check(local)) or (more is not None and not more(local)):
            return MISS
        if calls:
            return run_with(calls, {"L": local, "G": guards.scope}, run, args, kwargs)
        return run(args, kwargs)

    return plan

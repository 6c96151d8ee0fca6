"""One call of ``torch.compile``, for a printed graph or for a function that Dynamo reads.

Compiling is kept apart from running. It takes a lock and silences warnings, and the first run of a
graph must do neither. So the call that compiles is a *dry run*, in which the graph does not start.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import fx

from xpcompile._core.backend import backend, reader
from xpcompile._core.backend.options import TorchOptions, call_torch_compile
from xpcompile._core.function import context
from xpcompile._core.ir.blocks import Graph
from xpcompile._core.ir.printer import to_text
from xpcompile._core.ir.prologue import Program
from xpcompile._core.ir.specs import tensors_in
from xpcompile._core.passes import pipeline
from xpcompile._core.runtime.surroundings import require_ordinary
from xpcompile._core.util import advice, compat, interrupts
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.errors import Failure, summary
from xpcompile._core.util.origin import Location


class Output(NamedTuple):
    """A placeholder that a dry run gets for one of the graph's results."""

    position: int


class Stopped(Exception):
    """Raised to end a dry run before Dynamo's bytecode applies the side effects after the graph."""


@dataclass
class DryRun:
    """A call that compiles a graph but does not run it. It is the context's `link` meanwhile."""

    #: Whether to raise `Stopped` at the graph, rather than go on with `Output`s.
    stops: bool
    #: The inputs that the graph would have been called with.
    inputs: Sequence[object] = ()
    #: The text of each symbolic size that the trace has asked about, by the name that it gave.
    sizes: dict[str, str] = field(default_factory=dict, kw_only=True)


@dataclass(eq=False)
class _Backend:
    """The backend that ``torch.compile`` is given.

    torch keeps it until a reset, so `work` is deleted after the compile, lest it keep the graph
    alive.
    """

    work: Function
    reset: Callable[[], None]
    __name__ = "xpcompile"

    def __call__(self, module: fx.GraphModule, inputs: list[object], **keywords: object) -> object:
        return self.work(module, inputs, keywords)


class Compilation:
    """The compile of `entry`, a function whose code and globals are used for nothing else.

    `build` calls the user's backend, inside the context that `account` returns. `review` is called
    before that, and may end the compile by raising a `Failure`.
    """

    def __init__(
        self,
        entry: FunctionType,
        options: TorchOptions,
        account: Callable[[], AbstractContextManager[None]],
        review: Callable[[], None] = lambda: None,
        build: Callable[[Graph, str | Function, Mapping[str, Any]], Program] = backend.build,
    ) -> None:
        self.entry = entry
        #: The graph's text and size before the passes. Both stay empty if it has no operations.
        self.text, self.operations = "", 0
        self.program: Program = lambda *inputs: ()
        #: Calls `entry` the ordinary way, but as plain Python wherever torch would compile again.
        self.run: Function = entry
        self._options, self._account, self._review = options, account, review
        self._build = build
        #: The backend's failure, kept here because Dynamo wraps what a backend raises.
        self._refusal: Failure | None = None
        # torch never frees the guards of a code object, and they hold the globals with the graph.
        scope = entry.__globals__
        weakref.finalize(self, lambda: scope.update(dict.fromkeys(scope))).atexit = False

    def compile(self, dry_run: DryRun, *inputs: object) -> Any:
        """Compile `entry` by a dry run, and return its result. Call this inside a `session`.

        Raises `Stopped` if the dry run asks for that, or a `Failure`, which has a hint if the
        backend is to blame.
        """
        options, (stance, forced) = self._options, compat.stance()
        # These would have torch use another backend, or allow graph breaks. The dispatcher has
        # done what they ask for.
        overrides = forced is not None or stance.endswith("then_compile")
        ours, depth = _Backend(self._compile_graph, options.on_reset), compat.transform_depth()
        try:
            compat.cached_module.cache_clear()  # A module may have been imported anew.
            with (
                torch.compiler.set_stance("default") if overrides else nullcontext(),
                compat.configured(compat.dynamo_config, compat.DYNAMO_SETTINGS),
                compat.without_fake_gpu(),
                context.changed(link=dry_run),
            ):
                self.run = compat.run_only(self.entry)
                compiled = call_torch_compile(
                    self.entry, backend=ours, dynamic=options.dynamic, **options.keywords
                )
                return compiled(*inputs)
        except Exception as error:
            interrupts.reraise(compat.inner_error(error))
            if isinstance(error, Stopped) or stance == "fail_on_recompile":
                raise
            failure = self._refusal or _unreadable(error)
        finally:
            while compat.transform_depth() > depth:
                compat.leave_transform()
            del ours.work, self._account, self._review, self._build
            # torch 2.16 prints an error if this dies late in the exit, as it would with `__main__`.
            with suppress(AttributeError, ImportError):
                self.entry.__globals__["__compiled_codes__"] = compat.compiled_codes(self.entry)
        raise failure

    def _compile_graph(
        self, module: fx.GraphModule, inputs: list[object], keywords: dict[str, object]
    ) -> Function:
        chosen = self._options.backend
        for tensor in tensors_in(inputs):
            require_ordinary(tensor)
        conjugated = [
            i for i, x in enumerate(inputs) if isinstance(x, torch.Tensor) and x.is_conj()
        ]
        graph = reader.read(module, conjugated, has_fallback=True)
        # A callable, or a backend of another name, may be Inductor underneath.
        lowered = pipeline.lower(graph, for_inductor=chosen not in ("eager", "aot_eager"))
        self._review()
        try:
            with self._account():
                self.program = self._build(lowered, chosen, keywords)
        except Failure as failure:
            self._refusal = failure.copy()
            raise
        self.text, self.operations = to_text(graph.block), graph.operations()
        return _unless_dry(self.program, graph)


def _unless_dry(program: Program, graph: Graph) -> Function:
    """Return a function that runs `program`, except during a dry run."""
    outputs = [Output(i) for i in range(len(graph.block.results))]

    def run(*inputs: object) -> Sequence[object]:
        link = context.CURRENT.get().link
        if not isinstance(link, DryRun):
            return program(*inputs)
        if link.stops:
            raise Stopped
        link.inputs = inputs
        return outputs

    return run


def _unreadable(error: BaseException) -> Failure:
    """Return the failure for an error of Dynamo's, preferring a `Failure` among its causes."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, Failure):
        inner = compat.inner_error(cause)
        cause = cause.__cause__ or cause.__context__ if inner is cause else inner
    stack = [Location(x.filename, x.lineno or 0) for x in compat.user_stack(error)]
    if cause is not None:
        return Failure(cause.cause, cause.advice, cause.stack or stack)
    reason = summary(compat.inner_error(error)).partition(": ")[2]
    return Failure(f"Dynamo cannot read it ({reason})", advice.for_control_flow(stack), stack)

"""Serves the JAX calls of one function.

A number among the arguments is first traced as a constant. Once it changes, it is traced as an
array if the function allows that, so nothing needs marking as static.
"""

import inspect
import threading
import traceback
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ... import _advice, _bytecode, _context
from ..._config import require_known
from ..._errors import BranchMismatchError, Obstacle, summary
from ..._events import Graph
from ..._origin import Location
from ..._typing import Args, Kwargs
from ..base import Compiler, Job
from ._engine import RUNS, InlineEngine, TraceEngine, is_staging, start_run
from ._values import Arguments, Builder, Outline, is_array, substitute

_MAX_KEYS = 256
#: These name the function's own parameters, which ``jax.jit`` does not get to see.
_BY_PARAMETER = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
_NO_RUN = np.int32(0)


@dataclass
class _Graph:
    call: Any = None
    build: Builder | None = None
    flagged: bool = False
    has_callbacks: bool = False
    outputs: int = 0


@dataclass
class _Family:
    """The graphs for calls that differ only in their arrays and numbers."""

    first: Sequence[int | float]
    #: The positions of the numbers that must be constants.
    fixed: set[int]
    is_expired: Callable[[], bool]
    #: By the positions of the numbers that are inputs, then by types and the other numbers.
    graphs: dict[tuple[int, ...], dict[Hashable, _Graph | Obstacle]] = field(default_factory=dict)
    outputs: int | None = None


def _signature(given: Arguments, dynamic: Sequence[int]) -> Hashable:
    return (
        *[(x.shape, x.dtype, x.weak_type) for x in given.arrays],
        *[repr(x) for i, x in enumerate(given.numbers) if i not in dynamic or not _fits(x)],
        jax.config.jax_enable_x64,
    )


def _fits(number: int | float) -> bool:
    """Whether a number survives becoming a 32-bit array."""
    return (
        abs(number) < 2**31
        if type(number) is int
        else not 0 < abs(number) < 1e-37 and not 1e38 < abs(number) < np.inf
    )


class JaxCompiler(Compiler):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        known = list(inspect.signature(jax.jit).parameters)[1:]
        require_known(job.options.jax, known, "jax={...}")
        self._families: dict[Hashable, _Family] = {}
        self._lock = threading.RLock()

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        try:
            given = Arguments((args, kwargs))
        except Obstacle as error:
            obstacle = error.detached()
        else:
            return self._serve(given, args, kwargs)
        return self.fall_back(obstacle, args, kwargs)

    def _serve(self, given: Arguments, args: Args, kwargs: Kwargs) -> Any:
        if any(isinstance(x, jax.core.Tracer) for x in given.arrays):
            return self._inline(args, kwargs)
        dynamic, graph = self._find(given)
        if graph is None:
            if is_staging():
                return self._inline(args, kwargs)
            with self._lock:
                dynamic, graph = self._find(given)
                if graph is None:
                    dynamic, graph = self._compile(given, args, kwargs)
        if isinstance(graph, Obstacle):
            return self.fall_back(graph, args, kwargs)
        if graph.flagged and is_staging():
            return self._inline(args, kwargs)
        assert graph.build is not None
        serial = start_run(given.objects) if graph.has_callbacks else _NO_RUN
        try:
            ok, arrays = graph.call(*given.arrays, *(given.numbers[i] for i in dynamic), serial)
            if not graph.flagged or ok:
                return graph.build(arrays, given.objects)
        finally:
            run = RUNS.pop(int(serial)) if graph.has_callbacks else None
        return self.job.plain(args, kwargs, run.replay if run else None)

    def _inline(self, args: Args, kwargs: Kwargs) -> Any:
        with _context.changed(engine=InlineEngine() if is_staging() else None):
            return self.job.plain(args, kwargs)

    def _find(self, given: Arguments) -> tuple[tuple[int, ...], _Graph | Obstacle | None]:
        family = self._families.get(given.key)
        for dynamic, graphs in list(family.graphs.items()) if family else ():
            graph = graphs.get(_signature(given, dynamic))
            if graph is not None:
                return dynamic, graph
        return (), None

    def _compile(
        self, given: Arguments, args: Args, kwargs: Kwargs
    ) -> tuple[tuple[int, ...], _Graph | Obstacle]:
        family = self._family(given, args, kwargs)
        known = set().union(*family.graphs)
        changed = {i for i, x in enumerate(given.numbers) if repr(x) != repr(family.first[i])}
        wanted = {i for i in (known | changed) - family.fixed if _fits(given.numbers[i])}
        floats = {i for i in wanted if type(given.numbers[i]) is float}
        # From the most inputs to none, since one number that must be a constant spoils a trace.
        attempts = [
            wanted,
            *(wanted - {i} for i in wanted - known),
            floats | known & wanted,
            known & wanted,
            set(),
        ]
        graph: _Graph | Obstacle
        try:
            self.job.ledger.require_room()
            for dynamic in dict.fromkeys(tuple(sorted(attempt)) for attempt in attempts):
                graph, finish = self._trace(given, dynamic, args, kwargs)
                # A number that the function returns must not turn into an array.
                if isinstance(graph, _Graph) and (
                    not dynamic or family.outputs in (None, graph.outputs)
                ):
                    with self.job.ledger.compiling(
                        self.job.describe(args, kwargs), "another object was passed"
                    ):
                        finish()
                    family.outputs = graph.outputs
                    family.fixed |= wanted.difference(dynamic)
                    break
        except Obstacle as obstacle:
            return (), obstacle.detached()
        graphs = family.graphs.setdefault(dynamic, {})
        if len(graphs) >= _MAX_KEYS:
            del graphs[next(key for key, x in graphs.items() if isinstance(x, Obstacle))]
        graphs[_signature(given, dynamic)] = graph
        return dynamic, graph

    def _family(self, given: Arguments, args: Args, kwargs: Kwargs) -> _Family:
        for key, family in list(self._families.items()):
            compiled = sum(
                isinstance(x, _Graph) for graphs in family.graphs.values() for x in graphs.values()
            )
            if family.is_expired() or (not compiled and len(self._families) > _MAX_KEYS):
                self.job.ledger.graphs -= compiled
                del self._families[key]
        if given.key not in self._families:
            fixed = self._positions(args, kwargs, "static", lambda x: x.numbers)
            self._families[given.key] = _Family(given.numbers, set(fixed), given.expiry())
        return self._families[given.key]

    def _positions(
        self, args: Args, kwargs: Kwargs, option: str, leaves: Callable[[Arguments], list[Any]]
    ) -> list[int]:
        """The leaves of the parameters that ``<option>_argnums`` and ``_argnames`` name."""
        options, parameters = self.job.options.jax, self.job.parameters
        numbers, names = (
            np.atleast_1d(options.get(f"{option}_{x}") or ()).tolist()
            for x in ("argnums", "argnames")
        )
        if options.get(f"{option}_argnums") == 0:
            numbers = [0]
        names += [parameters.names[i] for i in numbers if i < len(parameters.names)]
        code = getattr(inspect.unwrap(parameters.fn), "__code__", None)
        positions: list[int] = []
        start = 0
        for i, (name, value) in enumerate(parameters.named(args, kwargs)):
            count = len(leaves(Arguments(value)))
            # An array would answer a question about its type otherwise, without any error.
            is_asked = (
                option == "static"
                and code
                and _bytecode.passes_to(code, name, ("isinstance", "type"))
            )
            if name in names or (i in numbers and i < len(args)) or is_asked:
                positions += range(start, start + count)
            start += count
        return positions

    def _trace(
        self, given: Arguments, dynamic: Sequence[int], args: Args, kwargs: Kwargs
    ) -> tuple[_Graph | Obstacle, Callable[[], None]]:
        """A graph, and what compiles it."""
        job, graph = self.job, _Graph()
        count = len(given.arrays)
        # JAX may trace again, for another device or setting. The arrays of this call are left out.
        blank = substitute((args, kwargs), lambda x: _ARRAY if is_array(x) else x)
        pending = [blank]

        def traced(*inputs: Any) -> Any:
            arrays, numbers = (
                iter(inputs[:count]),
                dict(zip(dynamic, inputs[count:-1], strict=True)),
            )
            position = iter(range(len(given_numbers)))

            def fill(x: Any) -> Any:
                if x is _ARRAY:
                    return next(arrays)
                return numbers.get(next(position), x) if type(x) in (int, float) else x

            args, kwargs = filled = substitute(pending[0], fill)
            before = Arguments(filled)
            engine = TraceEngine(inputs[-1], before.objects)
            with _context.changed(engine=engine, xp=job.xp):
                result = job.fn(*args, **kwargs)
            after = Arguments(filled)
            if (after.key, after.numbers, [*map(id, after.arrays)]) != (
                before.key,
                before.numbers,
                [*map(id, before.arrays)],
            ):
                raise Obstacle("it changes one of its arguments", "Return the new values instead.")
            outline = Outline(before.objects)
            graph.build, graph.outputs = outline.builder(result), len(outline.arrays)
            graph.flagged, graph.has_callbacks = engine.flagged, engine.has_callbacks
            return engine.ok if engine.flagged else None, outline.arrays

        given_numbers = given.numbers
        traced.__name__ = job.ledger.name
        options = {name: x for name, x in job.options.jax.items() if name not in _BY_PARAMETER}
        inputs = (*given.arrays, *(given.numbers[i] for i in dynamic), _NO_RUN)
        try:
            graph.call = jax.jit(traced, **options)
            stage = graph.call.trace(*inputs)
            donated = self._positions(args, kwargs, "donate", lambda x: x.arrays)
            if donated and not graph.flagged:  # After a failed check, the plain call needs them.
                graph.call = jax.jit(traced, **options, donate_argnums=donated)
                stage = graph.call.trace(*inputs)
        except BranchMismatchError:
            raise
        except Exception as error:
            return _explain(error), lambda: None

        def finish() -> None:
            try:
                stage.lower().compile()
            except Exception as error:
                raise Obstacle(f"XLA failed ({summary(error)})") from None
            guards = [name for name, _ in job.parameters.named(args, kwargs)]
            job.ledger.graph = Graph(
                "jax.jit", len(stage.jaxpr.eqns), guards, ["callback"] * graph.has_callbacks
            )

        return graph, finish


_ARRAY = object()


def _explain(error: Exception) -> Obstacle:
    stack = [
        Location(frame.filename, frame.lineno or 0)
        for frame in traceback.extract_tb(error.__traceback__)
    ]
    if isinstance(error, Obstacle):
        return Obstacle(error.cause, error.advice, stack)
    advice = _advice.for_control_flow(stack) or _advice.KEEP_ARRAY
    return Obstacle(f"JAX cannot trace it ({summary(error)})", advice, stack)

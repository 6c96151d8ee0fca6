"""Runs a graph beside the plain call, to see whether it gives the same answer, and sooner.

The plain call goes first and is the one that counts: its result goes to the caller, and only its
effects happen. The graph then starts from the inputs and random state that the plain call had.

A graph with a loop that seems wrong gets another chance in `perturbation`.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from xpcompile._core.cache.stored import StoredGraph
from xpcompile._core.dispatch import perturbation
from xpcompile._core.dispatch.perturbation import Observed
from xpcompile._core.dispatch.timings import Timing
from xpcompile._core.function import context
from xpcompile._core.function.arguments import has_elements
from xpcompile._core.ir.guards import MISS, GuardFailure
from xpcompile._core.ir.prologue import Program, Serve
from xpcompile._core.state.compare import is_inexact, magnitude
from xpcompile._core.util import interrupts
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.aliases import Args, Array, Kwargs
from xpcompile._core.util.arrays import MAX_COPY
from xpcompile._core.util.errors import Failure, out_of_time
from xpcompile._core.util.warning_filters import warning_filter

#: A quick graph runs again for as long as this, since its first runs are much slower than later.
_WARM_UP_SECONDS, _MAX_RUNS = 2e-3, 6
_DATA_ERRORS = (ArithmeticError, LookupError, RuntimeError, ValueError)


class _Captured(Exception):
    """Raised in the place of the graph's first run, once its inputs have been captured."""


class Validation:
    """Validates a graph on one call. Use `admits`, `time_plain` and `judge`, in that order.

    `serving` links a program with the prologue and the epilogue. A subclass adds what depends on
    the array library. If the graph has a loop, `data` has the positions of the user's arrays among
    its inputs.
    """

    def __init__(
        self, serving: Callable[[Program], Serve], graph: StoredGraph, data: Sequence[int]
    ) -> None:
        self._serve, self._program = serving(self._capture), graph.program
        self._mutated, self._timed = graph.mutated, graph.timed
        self._setup_seconds = graph.setup_seconds
        #: The graph's inputs: the real ones, as they were before the call, and after the last run.
        self._real: Sequence[Any] = ()
        self._before: list[Any] | None = None
        self._after: list[Any] = []
        self._results: Sequence[Array] = ()
        self._plain_seconds = 0.0
        self._is_flagged, self._data = graph.flagged, data
        #: The seconds that the runs on perturbed inputs have taken.
        self.extra_seconds = 0.0

    def would_disturb(self) -> bool:
        """Return whether rewinding the generators could make another thread repeat a draw."""
        return False

    def admits(self, args: Args, kwargs: Kwargs) -> bool:
        """Return whether the guards hold. If so, save what the graph starts from."""
        try:
            self._serve(args, kwargs)
        except _Captured:
            return True
        except GuardFailure:
            pass
        return False

    def time_plain(self, run: Callable[[], object]) -> object:
        """Run and time the plain call, and return its result."""
        result, self._plain_seconds = self._timed(run)
        return result

    def judge(self, args: Args, kwargs: Kwargs, expected: object, spare: float) -> Timing | None:
        """Run and time the graph, and compare its result with the plain call's, `expected`.

        Returns ``None`` if the graph is not for this data, and raises a `Failure` if it is wrong,
        or if to tell would take more than the `spare` seconds.
        """
        times: list[float] = []
        with (
            context.changed(replay=context.Replay(silent=True)),
            warning_filter(lambda text: True),
        ):
            while _needs_another_run(times, self._setup_seconds):
                self._rewind()
                try:
                    actual, seconds = self._timed(lambda: self._serve(args, kwargs))
                except GuardFailure:
                    return None
                except Exception as error:
                    interrupts.reraise(error)
                    # On data that takes another path, an operator may raise before the flag tells.
                    if self._is_flagged and isinstance(error, _DATA_ERRORS):
                        return None
                    raise wrong_answer(f"it raises {type(error).__name__}: {error}") from None
                times.append(seconds)
                if actual is MISS:
                    return None

            self._require_same_effects()
            scale = magnitude(filter(has_elements, self._before or ()))
            plain = _observed(expected, map(self._plain_input, self._mutated))
            reruns = self._perturbed_runs(args, kwargs, min(times), spare)
            if found := perturbation.difference(self._last_run(actual), plain, scale, reruns):
                raise wrong_answer(found)
        return Timing(self._plain_seconds, min(times))

    def _last_run(self, result: object) -> Observed:
        return _observed(result, (self._after[i] for i in self._mutated))

    def _perturbed_runs(
        self, args: Args, kwargs: Kwargs, seconds: float, spare: float
    ) -> Iterator[Observed]:
        """Yield what the graph gives for inputs with noise. Each run takes about `seconds`."""
        assert self._before is not None
        given, random, started = self._before, np.random.default_rng(0), time.perf_counter()
        # No input is copied that is much larger than the graph's own arrays may be.
        largest = max([MAX_COPY, *(x.nbytes for x in self._results if has_elements(x))])
        chosen = [i for i in self._data if is_inexact(given[i]) and given[i].nbytes <= largest]
        for _ in range(perturbation.MAX_PERTURBED_RUNS if chosen else 0):
            if self.extra_seconds + seconds > spare:
                raise out_of_time()
            self._rewind()
            result = MISS
            with interrupts.suppress(Exception):  # These inputs may take another path.
                self._before = [
                    perturbation.perturb(self._copy(x), random) if i in chosen else x
                    for i, x in enumerate(given)
                ]
                with perturbation.time_limit(seconds):
                    result = self._serve(args, kwargs)
            self.extra_seconds = time.perf_counter() - started
            if result is not MISS:
                yield self._last_run(result)

    def _capture(self, *inputs: object) -> Sequence[Array]:
        """Act as the program: only save the inputs at first, and run on those from then on."""
        if self._before is None:
            self._require_apart(inputs)
            self._real, self._before = inputs, self._copied(inputs)
            raise _Captured
        self._after = self._copied(self._before)
        self._results = self._program(*self._after)
        return self._results

    def _copied(self, inputs: Sequence[Any]) -> list[Any]:
        """Return the inputs, with a copy of each one that the graph changes in place."""
        return [self._copy(x) if i in self._mutated else x for i, x in enumerate(inputs)]

    def _copy(self, x: Array) -> Array:
        """Return a copy of an input, with the same strides."""
        raise NotImplementedError

    def _require_apart(self, inputs: Sequence[Any]) -> None:
        """Raise `GuardFailure` if an input that the graph changes overlaps another."""
        raise NotImplementedError

    def _plain_input(self, position: int) -> Array:
        """Return an input as the plain call has left it."""
        return self._real[position]

    def _require_same_effects(self) -> None:
        """Raise a `Failure` if a run of the graph has not had the effects of the plain call."""

    def _rewind(self) -> None:
        """Restore what a run of the graph changes, apart from its inputs."""


def _observed(result: object, changed: Iterable[Array]) -> Observed:
    return {"the result": result, "the changed arguments": list(changed)}


def _needs_another_run(times: Sequence[float], setup_seconds: float) -> bool:
    is_quick = sum(times[:1]) < setup_seconds and sum(times[1:]) < _WARM_UP_SECONDS
    return is_quick and len(times) < _MAX_RUNS


def wrong_answer(difference: str) -> Failure:
    """Return the failure for a graph that differs from the plain call."""
    detail = " ".join(difference.split())[:300].rstrip(".")
    remedy = f"In its validation: {detail}. Rounding can do that, if the function magnifies it."
    return Failure("its graph gives another answer than the plain call", ForCaller(remedy))

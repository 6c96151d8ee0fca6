"""Assertions with which a library's own tests keep its functions whole and correct."""

import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np

from xpcompile._api.explain import SideCall, copied
from xpcompile._core.dispatch import perturbation
from xpcompile._core.dispatch.perturbation import Observed
from xpcompile._core.function import context
from xpcompile._core.state.compare import is_inexact
from xpcompile._core.state.kinds import is_tensor
from xpcompile._core.state.walk import PythonState
from xpcompile._core.util import interrupts
from xpcompile._core.util.aliases import Args, Array, Function, Kwargs
from xpcompile._core.util.arrays import same_data

__all__ = ["assert_compiles"]


def assert_compiles(fn: Function, /, *args: object, **kwargs: object) -> None:
    """Raise ``AssertionError`` unless ``fn(*args, **kwargs)`` is whole and equals the plain call.

    Results and changes to arrays are compared: types, dtypes and shapes exactly, and values to
    rounding, which a loop may magnify. The calls run on copies of the arguments, with the
    function's own backend. What it changes in a global or an enclosing variable does change.

    Examples
    --------
    >>> import torch, xpcompile.testing
    >>> double = xpcompile.xp_compile(lambda x: 2 * x, torch={"backend": "eager"})
    >>> xpcompile.testing.assert_compiles(double, torch.ones(3))
    """
    __tracebackhide__ = True
    side = SideCall(fn, args, kwargs)
    side.warm_up()
    if not side.whole:
        raise AssertionError(str(side.report()))
    runs = _Runs(side)
    actual, expected = runs.compiled(), runs.plain(side.arguments())
    found = perturbation.difference(actual, expected, 0.0, iter(()))
    # The plain call is the one to run again, and so is the first to be compared.
    if found and perturbation.difference(expected, actual, 0.0, runs.perturbed()):
        raise AssertionError(found)


class _Runs:
    """Makes each call from the same random state, and the same data in the arrays it captures."""

    def __init__(self, side: SideCall) -> None:
        self._side, self._torch = side, sys.modules.get("torch")
        self._random_state = self._torch.get_rng_state() if self._torch else None
        state = PythonState(is_array=_is_mutable, follows_libraries=True, makes_guards=False)
        with interrupts.suppress(Exception):  # Dynamo compiles some functions that defy the walk.
            state.add_function(side.job.parameters.fn)
        # No graph changes a sparse or a meta tensor, and their data cannot be compared.
        self._captured = [_detached(x) for x in state.tensors().values() if _has_dense_data(x)]
        self._before = [copied(x) for x in self._captured]
        self._plain_seconds = 0.0

    def compiled(self) -> Observed:
        arguments = self._side.arguments()
        self._rewind()
        return self._observed(self._side.run(*arguments), arguments)

    def plain(self, arguments: tuple[Args, Kwargs], *, is_limited: bool = False) -> Observed:
        self._rewind()
        limit = perturbation.time_limit(self._plain_seconds) if is_limited else nullcontext()
        started = time.perf_counter()
        with context.changed(mode="off"), limit:
            result = self._side.job.plain(*arguments, context.Replay(silent=True))
        if not is_limited:
            self._plain_seconds = time.perf_counter() - started
        return self._observed(result, arguments)

    def perturbed(self) -> Iterator[Observed]:
        """Yield what the plain call gives for arguments with noise, if its graph has a loop."""
        graph, random = self._side.stats.graph, np.random.default_rng(0)

        def with_noise(x: Array) -> Array:
            if _is_mutable(x) and is_inexact(x):
                perturbation.perturb(_detached(x), random)
            return x

        for _ in range(perturbation.MAX_PERTURBED_RUNS if graph and graph.has_loop else 0):
            observed = None
            with interrupts.suppress(Exception):  # These arguments may take another path.
                observed = self.plain(self._side.arguments(with_noise), is_limited=True)
            if observed is not None:
                yield observed

    def _rewind(self) -> None:
        if self._torch:
            self._torch.set_rng_state(self._random_state)
        for array, before in zip(self._captured, self._before, strict=True):
            if not same_data(array, before):
                array[...] = before

    def _observed(self, result: object, arguments: tuple[Args, Kwargs]) -> Observed:
        named = self._side.job.parameters.named(*arguments)
        return {
            "the result": result,
            **{f"the argument {name}": x for name, x in named},
            "the list of captured arrays": [copied(x) for x in self._captured],
        }


def _is_mutable(value: object) -> bool:
    return is_tensor(value) or type(value) is np.ndarray


def _has_dense_data(x: Array) -> bool:
    return not is_tensor(x) or (str(x.layout) == "torch.strided" and not x.is_meta)


def _detached(x: Array) -> Array:
    return x.detach() if is_tensor(x) else x

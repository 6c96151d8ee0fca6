"""Allows for a loop that magnifies rounding, when a graph is compared with the plain call.

In a Krylov solver, two correct runs soon have few digits in common, and stop at different steps. So
a call with a loop that seems wrong runs again on inputs that are perturbed in the second half of
their digits. It passes if that changes its result as much.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from types import FrameType
from typing import TypeAlias

import numpy as np

from xpcompile._core.ir.guards import GuardFailure
from xpcompile._core.ir.primitives import module_of
from xpcompile._core.state.compare import assert_same
from xpcompile._core.util.aliases import Array
from xpcompile._core.util.hooks import profile_hook

#: The most runs on perturbed inputs, and the perturbation as a share of half the digits.
MAX_PERTURBED_RUNS, _PERTURBATION = 12, 1 / 16
#: A loop may never end on such inputs. So a run is stopped once it is this many times as long as
#: usual, and so many seconds more.
_MAX_SLOWDOWN, _GRACE_SECONDS = 10, 0.05

#: What a run has returned and what it may have changed, each by its name in a message.
Observed: TypeAlias = Mapping[str, object]


def difference(
    actual: Observed, expected: Observed, scale: float, reruns: Iterator[Observed]
) -> str | None:
    """Say how two runs differ, unless `reruns` of the first on perturbed inputs differ as much."""
    seen: list[Observed] = []
    while True:
        try:
            for what in expected:
                assert_same(actual[what], expected[what], what, scale, [x[what] for x in seen])
            return None
        except AssertionError as error:
            found = str(error)
        if (rerun := next(reruns, None)) is None:
            return found
        seen.append(rerun)


def perturb(x: Array, random: np.random.Generator) -> Array:
    """Add noise in place to a floating-point tensor or NumPy array, and return that."""
    xp = module_of(x)
    size = _PERTURBATION * float(xp.finfo(x.dtype).eps) ** 0.5
    noise = np.asarray(random.uniform(-size, size, tuple(x.shape)))
    x += x * xp.asarray(noise, dtype=x.dtype, device=x.device)
    return x


def time_limit(usual_seconds: float) -> AbstractContextManager[None]:
    """Return a context in which any call raises once time is up. Each iteration makes one."""
    deadline = time.perf_counter() + _GRACE_SECONDS + _MAX_SLOWDOWN * usual_seconds

    def hook(frame: FrameType, event: str, arg: object) -> None:
        if event == "c_call" and time.perf_counter() > deadline:
            raise GuardFailure

    return profile_hook(hook)

"""Prints the table in ``docs/coverage.md``: each listed call on NumPy input and Inductor."""

import os
import sys
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
sys.path.append(str(Path(__file__).parent.parent / "tests" / "ecosystem"))

import argparse
import cProfile
import math
import pstats
import re
import statistics
import warnings
from typing import NamedTuple

import calls
import numpy as np
from timing import take_turns

import xpcompile
from xpcompile._core.function.reasons import SLOWER
from xpcompile._core.runtime.host import HostCall
from xpcompile._core.state.compare import assert_same, magnitude
from xpcompile._core.util.containers import walk

SMALL, LARGE = 256, 131_072
#: For a call whose result grows much quicker than its input, this takes the place of `LARGE`.
LARGE_IF_QUADRATIC = 512
_SHORT = {SLOWER.cause: "slower"}


class Outcome(NamedTuple):
    #: Why the call does not count as compiled, if so.
    failure: str
    #: Seconds.
    plain: float
    ours: float
    #: The share of `ours` that is spent in host calls.
    on_host: float


def inputs(seed, size):
    """Vectors and matrices with about `size` values each."""
    rng = np.random.default_rng(seed)
    rows = 2 ** (int(math.log2(size)) // 2)
    vectors = *rng.normal(size=(2, size)), *rng.uniform(0.1, 2, (2, size))
    return [*vectors, rng.normal(size=(rows, size // rows)), rng.normal(size=(size // 3, 3))]


def large_size(fn):
    small, larger = (sum(map(np.size, walk(fn(*inputs(0, n))))) for n in (64, 1024))
    return LARGE_IF_QUADRATIC if larger > 32 * small else LARGE


def on_its_arguments(expression):
    """The call as a function of only the arrays that it names, and what picks those."""
    used = [
        i for i, name in enumerate(calls.NAMES) if re.search(rf"(?<![.\w]){name}\b", expression)
    ]
    fn = calls.as_function(expression, [calls.NAMES[i] for i in used])
    return fn, lambda arrays: [arrays[i] for i in used]


def share_on_host(call):
    with cProfile.Profile() as profile:
        for _ in range(10):
            call()
    found = pstats.Stats(profile)
    code = HostCall.perform.__code__
    entry = found.stats.get((code.co_filename, code.co_firstlineno, code.co_name))
    return entry[3] / found.total_tt if entry else 0.0


def measure(expression, size, when):
    fn, pick = on_its_arguments(expression)
    fast = xpcompile.xp_compile(fn, numpy="torch", when=when)
    for seed in range(12):
        args = pick(inputs(seed, size))
        assert_same(fast(*args), fn(*args), expression, magnitude(args))
        xpcompile.wait()
    for _ in range(3 * (when == "auto")):  # For the validation to come to a result.
        for _ in range(16):
            fast(*args)
        xpcompile.wait()
    before = xpcompile.stats(fast)
    fast(*args)
    reasons = [
        k for k, n in xpcompile.stats(fast).plain_calls.items() if n > before.plain_calls.get(k, 0)
    ]
    failure, on_host = (
        "".join(f"plain: {_SHORT.get(x, x)}" for x in reasons),
        share_on_host(lambda: fast(*args)),
    )
    times = take_turns({"plain": lambda: fn(*args), "ours": lambda: fast(*args)}, 5, 0.02)
    return Outcome(failure, **times, on_host=on_host)


def row(expression, small, large, size):
    status = small.failure or large.failure or "yes"
    if bool(small.failure) != bool(large.failure):
        status = f"{'large' if small.failure else 'small'} only; {status}"
    on_host = f"{small.on_host:.0%}, {large.on_host:.0%}" if small.on_host or large.on_host else ""
    ratios = (f"{x.plain / x.ours:.1f}" for x in (small, large))
    return (
        "| "
        + " | ".join([f"`{expression}`", status, on_host, *ratios])
        + " †" * (size != LARGE)
        + " |"
    )


def summary(title, outcomes):
    whole = sum(not x.failure for x in outcomes.values())
    mean = statistics.geometric_mean(x.plain / x.ours for x in outcomes.values())
    name, worst = max(outcomes.items(), key=lambda x: (x[1].ours - 5e-6) / x[1].plain)
    return (
        f"{title}: {whole} of {len(outcomes)} are served, and the geometric mean is {mean:.2f}. "
        f"The worst is {name}, with {worst.ours * 1e6:.0f} µs for NumPy's {worst.plain * 1e6:.0f}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lists", nargs="*", default=[calls.LIST], help="of tests/ecosystem/")
    parser.add_argument("--calls", nargs="*", default=[""], help="only those with one of these")
    parser.add_argument("--when", default="auto", choices=["first", "auto"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    listed = (line for path in options.lists for line in calls.expressions(path))
    small, large = {}, {}
    print("| call | served | in host calls | small | large |\n|---|---|---|---|---|")
    for line in (x for x in listed if any(word in x for word in options.calls)):
        size = large_size(calls.as_function(line))
        small[line], large[line] = (measure(line, n, options.when) for n in (SMALL, size))
        print(row(line, small[line], large[line], size), flush=True)
    print("", summary("Small", small), summary("Large", large), sep="\n")


if __name__ == "__main__":
    main()

"""Prints, for each listed call, the time of a graph for any size over that of one for its size."""

import argparse
import statistics
import warnings

import listed_calls as listed  # It sets up the environment, so it comes first.
import numpy as np
import sklearn
import torch
from timing import take_turns

import xpcompile

COLUMNS = ("small tensors", "large tensors", "small NumPy", "large NumPy")


def inputs(size):
    rng = np.random.default_rng(size)
    vectors = *rng.normal(size=(2, size)), *rng.uniform(0.1, 2, (2, size))
    return [*vectors, rng.normal(size=(size // 16, 16)), rng.normal(size=(size // 3, 3))]


def ratio(expression, size, convert):
    """``None`` unless both graphs serve the call. The one for any size has never seen `size`."""
    fn, pick = listed.on_its_arguments(expression)
    fixed, dynamic = (xpcompile.xp_compile(fn, numpy="torch", when="first") for _ in range(2))
    for step in range(1, 9):
        dynamic(*map(convert, pick(inputs(size + 32 * step))))
    args = list(map(convert, pick(inputs(size))))
    for _ in range(4):
        fixed(*args)
    for fast in (fixed, dynamic):
        before = xpcompile.stats(fast)
        listed.assert_same(fast(*args), fn(*args), expression, listed.magnitude(args))
        after = xpcompile.stats(fast)
        if after.compiled_calls == before.compiled_calls or after.compiles > before.compiles:
            return None
    times = take_turns({"fixed": lambda: fixed(*args), "any": lambda: dynamic(*args)}, 9, 0.01)
    return times["any"] / times["fixed"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", nargs="*", default=[""], help="only those with one of these")
    words = parser.parse_args().calls
    sklearn.set_config(array_api_dispatch=True)
    warnings.simplefilter("ignore")
    print(f"| call | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|")
    rows = []
    for line in listed.calls.expressions(listed.calls.LIST):
        if any(word in line for word in words):
            sizes = listed.SMALL, listed.large_size(listed.calls.as_function(line))
            rows.append([ratio(line, n, x) for x in (torch.from_numpy, np.asarray) for n in sizes])
            cells = (f"{x:.2f}" if x else "" for x in rows[-1])
            print(f"| `{line}` | {' | '.join(cells)} |", flush=True)
    print("\n| input | calls served | any / fixed, geometric mean | highest |\n|---|---|---|---|")
    for name, column in zip(COLUMNS, zip(*rows, strict=True), strict=True):
        if found := list(filter(None, column)):
            mean = statistics.geometric_mean(found)
            print(f"| {name} | {len(found)} | {mean:.2f} | {max(found):.2f} |")


if __name__ == "__main__":
    main()

"""Each lowered operation agrees with NumPy's or SciPy's own, over dtypes, layouts and edge values.

By default each runs on float64 and on one more dtype, which its text picks. ``-m slow`` runs all.
"""

import inspect
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from support import Counter, outcome, plain_runs, slow

import xpcompile

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64".split()
DTYPES += ["complex64", "complex128"]
COMMON = ("int32", "int64", "float32", "float64")
SPECIAL = "entr erf erfinv exp2 expit expm1 i0e i1e log1p ndtri xlog1py xlogy gammaln ndtr".split()


def setitem(x, index, value):
    x[index] = value


def iadd(x, y):
    x += y


SCOPE = {"np": np, "setitem": setitem, "iadd": iadd}
SCOPE |= {name: inspect.unwrap(getattr(scipy.special, name)) for name in SPECIAL}
LINES = Path(__file__).with_name("numpy_operations.txt").read_text().splitlines()
UFUNCS = {
    f"np.{x.__name__}": x for x in vars(np).values() if isinstance(x, np.ufunc) and not x.signature
} | {name: SCOPE[name] for name in SPECIAL}
#: These are host calls on integers.
INTEGER_KERNELS = ("bitwise_count", "gcd", "lcm", "reciprocal")
ELEMENTWISE = [
    f"{'!' if x.__name__ in INTEGER_KERNELS else '~'}{name}({', '.join('ab'[: x.nin])})"
    for name, x in sorted(UFUNCS.items())
]
OPERATIONS = [line for line in LINES if not line.startswith("#")] + ELEMENTWISE


def laid_out(x, layout):
    if layout == "strided":
        return np.repeat(x, 2, axis=-1)[..., ::2]
    return np.asarray(x, order=layout)


def ordinary(rng, dtype, shape):
    if dtype.kind in "biu":
        return rng.integers(dtype.kind != "b", 2 if dtype.kind == "b" else 5, shape).astype(dtype)
    parts = rng.uniform(0.1, 0.9, (2, *shape))
    return (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)


def edges(rng, dtype, shape):
    """Values at which implementations differ, among ordinary ones."""
    if dtype.kind == "b":
        return ordinary(rng, dtype, shape)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, info.bits, info.max, info.max // 2 + 1, info.min]
        values += [-1, -3] if dtype.kind == "i" else []
        return rng.choice(np.array(values, dtype), shape)
    values = [0.0, -0.0, 1, -1, 0.5, 2.5, -1.5, 30, -30, 1e-4, np.nan, np.inf, -np.inf]
    x = rng.choice(values, shape).astype(dtype)
    if dtype.kind == "c":
        x.imag = rng.choice([0.0, 1, -2.5], shape)
    return x


def arguments(make, dtype, layout, seed):
    rng, shapes = np.random.default_rng(seed), [(3, 4), (3, 4), (4,), (4, 4)]
    mask = rng.permutation(12).reshape(3, 4) < 5
    mask[:, 0] = True, False, True
    mask[:, 1:] = rng.permutation(9).reshape(3, 3) < 4
    arrays = [laid_out(make(rng, np.dtype(dtype), shape), layout) for shape in shapes]
    return [*arrays, mask, rng.integers(4, size=5)]


def assert_alike(got, want, largest):
    assert type(got) is type(want)
    if isinstance(want, (tuple, list)):
        for a, b in zip(got, want, strict=True):
            assert_alike(a, b, largest)
    elif getattr(want, "dtype", np.dtype(int)).kind in "fc":
        eps = np.finfo(want.dtype).eps
        scale = np.max(abs(want), initial=0, where=np.isfinite(want))
        if want.dtype.kind == "c":  # Which part of a product is NaN depends on its formula.
            got, want = (np.where(np.isfinite(x), x, np.nan).astype(x.dtype) for x in (got, want))
        np.testing.assert_allclose(
            got, want, rtol=64 * eps, atol=8 * eps * max(min(scale, 1e3), largest), strict=True
        )
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def serves(fast, fn, make, dtype, layout, seeds):
    """Compare results, warnings and changed arguments. Returns whether the last call was served."""
    for seed in seeds:
        given, copies = (arguments(make, dtype, layout, seed) for _ in range(2))
        before = plain_runs(fast)
        (got, said), (want, warned) = outcome(fast, *given), outcome(fn, *copies)
        assert said == warned
        # Large integers may cancel, once they are floats.
        largest = 2.0**63 if make is edges and dtype in ("int32", "int64") else 0
        assert_alike((got, given), (want, copies), largest)
    return plain_runs(fast) == before


def compare(line, dtype, backend="eager"):
    sign, text = (line[0], line[1:]) if line[0] in "~!" else ("", line)
    fn, counter = eval(f"lambda a, b, v, s, m, i: ({text})", SCOPE), Counter(backend)
    layout = ("C", "F", "strided")[zlib.crc32(f"{line}{dtype}".encode()) % 3]
    layout = "C" if ".flat" in line else layout
    result, warned = outcome(fn, *arguments(ordinary, dtype, layout, 0))
    if isinstance(result, tuple) and isinstance(result[0], str):
        return  # NumPy refuses the dtype.
    fast = counter.compile(fn, numpy="torch", strict=False)
    with warnings.catch_warnings(action="ignore", category=xpcompile.FallbackWarning):
        is_served = serves(fast, fn, ordinary, dtype, layout, [0, 0, 0])
        serves(fast, fn, ordinary, dtype, layout, [1])
        if (
            not warned
            and sign != "!"
            and (dtype in COMMON or not (sign or dtype in ("bool", "float16")))
        ):
            assert is_served, xpcompile.stats(fast)
            assert "host_call" not in counter.graphs[0].code
        serves(fast, fn, edges, dtype, layout, [2])
        with np.errstate(all="ignore"):  # Now a graph may give NaN and infinities too.
            serves(fast, fn, edges, dtype, layout, [3, 3, 3, 4, 5, 6])
    return


def cases():
    for line in OPERATIONS:
        picked = DTYPES[zlib.crc32(line.encode()) % len(DTYPES)]
        is_sampled = zlib.crc32(line.encode()) % 3 == 0
        for dtype in DTYPES:
            is_quick = dtype == ("float64" if is_sampled else picked)
            yield (line, dtype) if is_quick else slow(line, dtype)


@pytest.mark.parametrize(("line", "dtype"), list(cases()))
def test_operation(line, dtype):
    compare(line, dtype)
